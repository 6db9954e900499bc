"""Makes a tiny model of any type from its default configuration, by the names of its options.

Every kind of layer is kept. Windows and other spans shrink to a length that the trial's sequences
pass and the self-check's few tokens do not, as with a real model.
"""

import copy
import re
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.architectures import randomize

VOCABULARY = 512
FIRST_SPECIAL_TOKEN = 470
_WIDTH, _HEADS, _HEAD_WIDTH, _SPAN = 64, 4, 16, 16
_FEWEST_LAYERS, _MOST_LAYERS = 3, 10

# An integer option becomes the number beside the first pattern that is found in its name.
_SIZES = {
    r"vocab|codebook_size|num_embeddings": VOCABULARY,
    r"position|_ctx|seq_len|context_length|image|patch_size|theta|seed|hash|kernel": None,
    r"index.*_n_heads": 32,  # with few, the scores by which sparse attention picks its keys tie
    r"per_tok|moe_top_?k|moe_k$|^top_k|n_group$|shared_experts$": 2,
    r"topk_group|expand$|first_k_dense|dense_layers|shared_layers|feature_layer|kv_heads": 1,
    r"experts$|expert_num": 8,
    r"window|chunk_size|index_topk$|indexer_budget|floor|block_size": _SPAN,
    r"index.*head_dim": 2 * _HEAD_WIDTH,
    r"head_?(dim|size)|d_head|dim_head|d_kv|kv_channels|rotary_dim|state|rank|scalar": _HEAD_WIDTH,
    r"heads?$|heads_per_layer|groups$": _HEADS,
    r"size|dim|width|channels|n_embd|d_model|d_ssm|d_inner|d_?ff|multiple": _WIDTH,
    r"layers|blocks|depth": _FEWEST_LAYERS,
}
_LAYER_COUNT = r"(num|n)_(hidden_)?layers?|(num_)?(de|en)coder_layers|layers|depth"
_LAYER_LIST = r"layers$|_idxs$|layer_ids$|indexes$|indices$"  # it names some of the layers
_NEEDED_SIZE = r"expert|head|index|window|moe"
_TOKEN = r"token|_id$|_index$"

_PLACEHOLDER = r"(image|video|audio)_token_(id|index)"
_PATCH, _SIDE = 4, 16
_MEDIA_OPTIONS = {
    **dict.fromkeys(["image_size", "crop_size", "resolution", "num_patches"], _SIDE),
    **dict.fromkeys(["mm_tokens_per_image", "resampler_n_latents"], 4),
    **dict.fromkeys(["max_source_positions", "position_embedding_size"], 32),
    "downsample_channels": _WIDTH,
    "num_position_embeddings": 16,
    "image_grid_pinpoints": [[_SIDE, _SIDE]],
    "projector_patch_to_query_dict": {16: 4},
    "deepstack_visual_indexes": [0, 1],
}
_VISION_START = {"vision_start_token_id": VOCABULARY - 4}
_CODES = {"<image>": VOCABULARY - 1, "<|extra_200|>": VOCABULARY - 4}
_CODES |= {f"<|visual token {code:06}|>": 20 + code for code in range(_WIDTH)}
_CODES |= {f"IMGIMG{code}Z": 100 + code for code in range(_WIDTH)}
# What a model needs beyond that, by the type of its configuration.
_TIED_OPTIONS: dict[str, dict[str, Any]] = {
    "chameleon": {"vocabulary_map": _CODES},
    "chameleon_vqgan": {"num_embeddings": _WIDTH, "channel_multiplier": [1, 1, 1]},
    "emu3": {"vocabulary_map": _CODES},
    "emu3_vqgan": {"codebook_size": _WIDTH, "channel_multiplier": [1, 1], "attn_resolutions": []},
    "gemma4_audio": {"subsampling_conv_channels": [128, 4]},
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0], [-2, 1]]}
    | {"spatial_target_layers": [2]},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 2 * _WIDTH},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "muse_glimmer": {"out_hidden_size": 4 * _WIDTH},
    "muse_spark": {"out_hidden_size": 4 * _WIDTH},
    "nemotron_h_omni": {"audio_config": None, "vision_hidden_size": _WIDTH},
    "phi4_multimodal_audio": dict.fromkeys(
        ["ext_pw_out_channel", "depthwise_separable_out_channel"], _WIDTH
    ),
    "qwen2_5_omni_thinker": _VISION_START,
    "qwen3_omni_moe_thinker": _VISION_START,
    "qwen3_asr_encoder": {"n_window": 50, "n_window_infer": 100},
    "qwen3_omni_moe_audio_encoder": {"n_window": 50, "n_window_infer": 100},
    "vipllava": {"vision_feature_layers": [-2, 1]},
    "llama4_vision_model": {"intermediate_size": 4 * _WIDTH},
    "voxtral_encoder": {"intermediate_size": 4 * _WIDTH},
    "glmasr_encoder": {"intermediate_size": 4 * _WIDTH},
}

# The first of these that knows a type loads it. The second adds the multimodal models.
_LOADERS = (
    (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    (transformers.AutoModelForMultimodalLM, modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES),
)


def model_types(*, media: bool = False) -> list[str]:
    return sorted({name for _, known in _LOADERS[media:] for name in known})


def tiny_model(model_type: str, *, media: bool = False) -> torch.nn.Module:
    """In float32 and eval mode, with eager attention and weights that make leaks visible.

    With `media` it has its encoders, for images of a few patches and recordings of a few frames.

    Some default configurations leave sizes to the checkpoint. If the model does not run without
    those, it is made again with every size set.
    """
    with suppress(Exception):
        model = _build(model_type, _Shrinker(sets_missing_sizes=False, for_media=media))
        model(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False)
        return model
    with suppress(Exception):
        return _build(model_type, _Shrinker(sets_missing_sizes=True, for_media=media))
    return _build(model_type, _Shrinker(sets_missing_sizes=False, for_media=media))


def _build(model_type: str, shrinker: "_Shrinker") -> torch.nn.Module:
    loader = next(loader for loader, known in _LOADERS[shrinker.for_media :] if model_type in known)
    config = shrinker.config(transformers.AutoConfig.for_model(model_type))
    torch.manual_seed(0)
    model = loader.from_config(config, dtype=torch.float32, attn_implementation="eager")
    return randomize(model, width=_WIDTH).eval()


@dataclass(frozen=True)
class _Shrinker:
    """Shrinks one model's configuration, and those of its parts."""

    sets_missing_sizes: bool
    for_media: bool
    special_tokens: dict[int, int] = field(default_factory=dict)  # the new id of each

    def config(self, config: Any) -> Any:
        old_layers = getattr(config, "num_hidden_layers", None)
        layers = _layers_to_keep(config, old_layers)
        options = {}
        for name, value in _declared_options(config).items():
            if self.for_media and value is None and name in ("vision_config", "audio_config"):
                value = _default_part(config, name)
            if isinstance(value, transformers.PreTrainedConfig):
                options[name] = self.config(value)
            elif value == old_layers and re.fullmatch(_LAYER_COUNT, name):
                options[name] = layers
            elif not isinstance(value, list | tuple):
                options[name] = self._option(name, value)
            elif re.search(_LAYER_LIST, name) and _ascends(value):
                options[name] = [index for index in value if index < layers]
            elif len(value) == old_layers or "layer" in name:
                options[name] = [self._option(name, entry) for entry in value[:layers]]
            else:
                options[name] = value
        _complete(options, layers)
        if self.for_media:
            self._fit_to_media(options, config.model_type)
        shrunk = type(config)(**options)
        if overrides := shrunk.to_dict().get("per_layer_config"):  # which it may have derived
            shrunk.per_layer_config = {
                int(layer): {name: self._option(name, value) for name, value in own.items()}
                for layer, own in overrides.items()
            }
        return shrunk

    def _fit_to_media(self, options: dict[str, Any], model_type: str) -> None:
        for name, value in options.items():
            if re.fullmatch(_PLACEHOLDER, name) and (value or 0) < FIRST_SPECIAL_TOKEN:
                options[name] = VOCABULARY - 1 - ("image", "video", "audio").index(name[:5])
            elif name.endswith("token_ids") and value:
                options[name] = [self._option(name, token) for token in value]
        if "patch_size" in options:
            options["patch_size"] = _like(options["patch_size"], _PATCH)
        for name in options.keys() & _MEDIA_OPTIONS:
            options[name] = _like(options[name], _MEDIA_OPTIONS[name])
        options |= copy.deepcopy(_TIED_OPTIONS.get(model_type, {}))

    def _option(self, name: str, value: Any) -> Any:
        size = next((size for pattern, size in _SIZES.items() if re.search(pattern, name)), None)
        if value is None and self.sets_missing_sizes and re.search(_NEEDED_SIZE, name):
            return size
        if type(value) is not int or value <= 0:
            return value
        if re.search(_TOKEN, name) and value >= FIRST_SPECIAL_TOKEN:
            unused = FIRST_SPECIAL_TOKEN + len(self.special_tokens)
            return self.special_tokens.setdefault(value, unused)
        if size is None:
            return value
        # The heads' widths must add up to the model's. Any other size may as well stay smaller.
        return size if "d_head" in name else min(value, size)


def _declared_options(config: Any) -> dict[str, Any]:
    """Without those that it derives from them. Some are stored under another name."""
    stored = vars(config)
    names = {
        field.name: config.attribute_map.get(field.name, field.name) for field in fields(config)
    }
    return {name: stored[key] for name, key in names.items() if key in stored}


def _layers_to_keep(config: Any, layers: int | None) -> int:
    """Enough of the first layers that each kind occurs, and one more."""
    if not isinstance(layers, int):
        return _FEWEST_LAYERS
    lists = [getattr(config, "layer_types", None), *vars(config).values()]
    kinds = [
        values for values in lists if isinstance(values, list | tuple) and len(values) == layers
    ]
    needed = [
        values.index(kind) + 2 for values in kinds if values.count(values[0]) > 1 for kind in values
    ]
    return min(layers, max([_FEWEST_LAYERS, *(n for n in needed if n <= _MOST_LAYERS)]))


def _default_part(config: Any, name: str) -> Any:
    """The configuration of an encoder that the default model lacks."""
    return getattr(type(config)(**{name: {}}), name)


def _like(old: Any, new: Any) -> Any:
    """`new`, or as many of it as the old option has numbers."""
    return [new] * len(old) if isinstance(old, list | tuple) and type(new) is int else new


def _ascends(values: Any) -> bool:
    return all(type(value) is int for value in values) and list(values) == sorted(set(values))


def _complete(options: dict[str, Any], layers: int) -> None:
    """Sets what a real checkpoint has, and a default configuration lacks."""
    if "is_decoder" in options:  # BERT and its kin are causal only with this
        options["is_decoder"] = True
    for name, value in list(options.items()):
        # A hybrid that is told to attend in every layer would not be tried as a hybrid.
        if "attn" in name and value == list(range(layers)):
            options |= {name: value[1::2], "layer_types": None}
    rope = options.get("rope_parameters")
    if isinstance(rope, dict) and "rope_type" in rope:
        # Multimodal RoPE divides a head's frequencies between three axes.
        frequencies = int(_HEAD_WIDTH * rope.get("partial_rotary_factor", 1)) // 2
        part = frequencies // 3
        options["rope_parameters"] = rope | {"mrope_section": [part, part, frequencies - 2 * part]}
