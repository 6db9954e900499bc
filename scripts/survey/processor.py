"""Makes up what a tiny model's processor would return, without knowing the model.

Processors return a few forms of entries. Each form whose names the model takes is tried, and the
model itself tells how many placeholders that needs: given too many, it fails while it holds the
features.
"""

import inspect
import math
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import ones, randn, tensor

from trainer_rank.utils.torch_internals import leaves_of

Entries = dict[str, torch.Tensor]

_TOO_MANY = 211
_BEFORE = {
    "image": "visual_indicator_token_ids vision_start_token_id image_start_token_id boi_token_id",
    "audio": "audio_start_token_id",
}
_AFTER = {
    "image": "vision_end_token_id image_end_token_id eoi_token_id",
    "audio": "audio_end_token_id",
}
_TYPE_IDS = {"image": 1, "audio": 3}


class Processor(NamedTuple):
    """For one modality of one model."""

    model: Any
    modality: str
    form: Callable[[int], Entries]  # a larger number gives larger media, or more of them
    counts: dict[int, int]  # of the placeholders, by that number

    def __call__(self, size: int, seed: int, before: torch.Tensor, after: torch.Tensor) -> Entries:
        """The entries for media of this size and seed between two texts, with `input_ids`."""
        config, modality = self.model.config, self.modality
        placeholder = _option(config, f"{modality}_token_id")
        opening, closing = (_option(config, names[modality], []) for names in (_BEFORE, _AFTER))
        parts = before, opening, [placeholder] * self.counts[size], closing, after
        ids = torch.cat([torch.as_tensor(part, dtype=torch.long).view(-1) for part in parts])[None]
        torch.manual_seed(seed)
        entries = self.form(size) | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        for name in _keywords(self.model):
            if name.endswith("token_type_ids"):
                entries[name] = (ids == placeholder) * _TYPE_IDS[modality]
        return entries


def processors(model: Any) -> list[Processor]:
    """One for each modality that the model can be made to run. It raises if there is none."""
    found, errors = [], []
    for modality, forms in ("image", _image_forms), ("audio", _audio_forms):
        if _option(model.config, f"{modality}_token_id") is None:
            continue
        known = [entries.keys() for entries in forms(model.config, 1)]
        fitting = [index for index, names in enumerate(known) if names <= _keywords(model)]
        for index in sorted(fitting, key=lambda index: -len(known[index])):
            processor = Processor(model, modality, partial(_form, forms, model.config, index), {})
            try:
                for size in 1, 2:
                    _count_placeholders(processor, size)
            except Exception as error:
                errors.append(error)
            else:
                found.append(processor)
                break
    if not found:
        raise errors[0] if errors else LookupError("no known form or placeholder fits it")
    return found


def _form(forms: Callable[..., Iterator[Entries]], config: Any, index: int, size: int) -> Entries:
    return list(forms(config, size))[index]


@torch.no_grad()
def _count_placeholders(processor: Processor, size: int) -> None:
    def logits(count: int, seed: int = 0) -> torch.Tensor:
        processor.counts[size] = count
        entries = processor(size, seed, tensor([5, 6]), tensor([7]))
        return torch.as_tensor(processor.model(**entries, use_cache=False).logits)

    try:
        logits(_TOO_MANY)
        counts = [1]  # it does not put the features in their place
    except Exception as error:
        counts = _rows_held(error, processor.model.get_input_embeddings().weight.shape[1]) or [1]
    for count in counts:
        try:
            first = logits(count)
            break
        except Exception:
            if count == counts[-1]:
                raise
    if torch.equal(first, logits(count, seed=1)) or not first.isfinite().all():
        raise ValueError("its logits do not follow the media")


def _rows_held(error: Exception, width: int) -> list[int]:
    """How many rows of this width each variable of the failed call has, the most first."""
    counts = set()
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in frame.f_locals.values():
            tensors = filter(torch.is_tensor, leaves_of(value))
            counts.add(sum(x.numel() // width for x in tensors if x.shape[-1:] == (width,)))
    return sorted((count for count in counts if 0 < count < _TOO_MANY), reverse=True)


def _keywords(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def _option(config: Any, names: str, default: Any = None) -> Any:
    """The first option with one of these names, in this config or else in one of its parts."""
    for name in names.split():
        if (value := getattr(config, name, None)) is not None:
            return value
    parts = (value for value in vars(config).values() if hasattr(value, "sub_configs"))
    return next((x for part in parts if (x := _option(part, names)) is not None), default)


def _image_forms(config: Any, n: int) -> Iterator[Entries]:
    vision = getattr(config, "vision_config", None) or config
    patch, side = (
        int(torch.as_tensor(_option(vision, names, default)).view(-1)[-1])
        for names, default in [("patch_size spatial_patch_size", 4), ("image_size resolution", 16)]
    )
    across, values = side // patch, 3 * patch * patch
    square, sizes = randn(n, 3, side, side), tensor([[side, side]] * n)
    crops = randn(n, 2, 3, side, side)

    # The patches of all the images, end to end
    grid, frames = tensor([[1, 4 * n, 4]]), _option(vision, "temporal_patch_size patch_temporal", 1)
    for shape in [frames * values], [values], [3, patch, patch], [frames, patch, patch, 3]:
        patches = {"pixel_values": randn(16 * n, *shape), "image_grid_thw": grid}
        yield patches
        yield patches | {"image_merge_sizes": tensor([2])}
    yield {"pixel_values": randn(16 * n, values), "image_grid_hw": grid[:, 1:]}
    yield {"pixel_values": randn(16 * n, 2 * patch, 2 * patch, 3), "image_grid_thw": grid}
    yield {"pixel_values": randn(1, 3, patch, 16 * n * patch), "target_sizes": grid[:, 1:]}

    # Whole images, or their crops
    yield {"pixel_values": square, "image_sizes": sizes}
    yield {"pixel_values": crops, "image_sizes": sizes}
    mask = ones(1, n, side, side, dtype=torch.bool)
    yield {"pixel_values": square[None], "pixel_attention_mask": mask}
    yield {"pixel_values": square[None], "pixel_attention_mask": mask[..., 0, 0]}
    yield {"pixel_values": square, "pixel_mask": mask[0]}
    yield {"pixel_values": square, "high_res_pixel_values": randn(n, 3, side, side)}
    local = {"pixel_values_local": crops[:, 0], "num_local_patches": ones(n, dtype=torch.long)}
    yield {"pixel_values": square} | local
    mask = ones(n, 2, across, across)
    yield {"image_pixel_values": crops, "image_sizes": sizes, "image_attention_mask": mask}
    ratios = {"aspect_ratio_ids": tensor([[1] * n]), "aspect_ratio_mask": ones(1, n, 4).long()}
    yield {"pixel_values": randn(1, n, 4, 3, side, side)} | ratios
    yield {"pixel_values_images": square}
    yield {"pixel_values": square}

    # The patches of each image
    pooling = _option(vision, "pooling_kernel_size", 1)
    for count, width in (2 * pooling, values), (2, values * pooling**2):
        places = torch.cartesian_prod(torch.arange(count), torch.arange(count)).repeat(n, 1, 1)
        yield {"pixel_values": torch.rand(n, count**2, width), "image_position_ids": places}
    shapes = {"spatial_shapes": tensor([[4, 4]] * n), "pixel_attention_mask": ones(n, 16).int()}
    yield {"pixel_values": randn(n, 16, values)} | shapes
    pools = torch.arange(across**2).view(-1, 4).repeat(n, 1)
    pooled = {"image_token_pooling": pools, "image_num_crops": ones(n, dtype=torch.long)}
    pooled["image_grids"] = tensor([[1, across**2 // 4, 0, 0]] * n)
    yield {"pixel_values": randn(n, across**2, values)} | pooled
    yield {"pixel_values": randn(1, 6 * n, values)}


def _audio_forms(config: Any, n: int) -> Iterator[Entries]:
    audio = getattr(config, "audio_config", None) or getattr(config, "encoder_config", config)
    bins = _option(audio, "num_mel_bins input_dim input_size input_feat_size audio_embed_dim", 128)
    frames = 2 * _option(audio, "n_window max_source_positions", 32)
    mask = ones(n, frames, dtype=torch.long)
    for features in randn(n, bins, frames), randn(n, frames, bins):
        yield {"input_features": features, "feature_attention_mask": mask}
        yield {"input_features": features, "input_features_mask": mask.bool()}
        yield {"input_features": features}
        yield {"audio_input_features": features, "audio_embed_sizes": tensor([frames // 8] * n)}
    samples = 4 * math.prod(_option(audio, "conv_stride downsampling_ratios", [640]))
    for signal in randn(n, samples), randn(n, 1, samples):
        yield {"input_values": signal, "padding_mask": ones(n, samples, dtype=torch.long)}
