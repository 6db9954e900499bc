"""Tries a model on real media, since no made-up ones could be trusted to suit it.

`inspect_media` runs for each new size of media. It finds whether they match their placeholders, and
how large their features are. That depends on no value, so the encoders' layers are skipped, which
leaves a few percent of their work.

`why_not_shared` runs once for each kind of media. It compares a packed tree with a request's own
forward.
"""

import inspect
from collections.abc import Callable, MutableMapping, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer_rank.attention.layout import NotPackableError, RequestMask, lay_out, pad
from trainer_rank.cost.media_memory import MediaSize
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.trials import TrialResult, Trials, sample_tokens
from trainer_rank.model.media.encoding import Encoding, encode
from trainer_rank.model.media.front_end import Keywords
from trainer_rank.model.media.packing import axis_of_rows, marked_positions, masks_in, media_patches
from trainer_rank.model.media.pieces import Pieces
from trainer_rank.planning.plan import Child
from trainer_rank.planning.tree import PackingOptions, PrefixIndex
from trainer_rank.requests import Ints, Media, OutputSpec, Request
from trainer_rank.utils.checking import attempt, describe_error, holds
from trainer_rank.utils.patching import Args, Function, Interceptor, Kwargs, patched, shadow
from trainer_rank.utils.precision import gradient_mode
from trainer_rank.utils.torch_internals import tensors_of

# For each tower that has been given several images at once, whether it treats them apart.
Verdicts = MutableMapping[nn.Module, bool]

_BRANCH = 4  # made-up tokens after the last placeholder
_OPENING = 16  # the most that are kept before the first, since a check cannot run in chunks
_FEATURE_SCALE = 0.05  # about that of a token's embedding


def inspect_media(model: CausalLM, media: Media, verdicts: Verdicts) -> tuple[MediaSize, Encoding]:
    """Raises `ValueError` unless the model can run these media. The encoding has the real one's
    shapes, but not its values."""
    _check_names(model, media)
    inspection = partial(_Inspection, model, _shortened(media), verdicts)
    with gradient_mode(False), patched(model.repeatable(packed=False)):
        found = attempt(inspection(skips_layers=True).run)
        if isinstance(found, Exception):  # a layer may change the number of rows
            found = attempt(inspection(skips_layers=False).run)
    if isinstance(found, TrainerRankRuntimeSupportError):
        raise found
    if isinstance(found, Exception):
        raise ValueError(
            f"{model.name} cannot run these media with the {len(media.placeholders):,} "
            f"placeholders in input_tokens ({describe_error(found)}). Both must come from one call "
            "of its processor for this one request, and the tokens must not be cut inside the media"
        ) from found
    return found


def _shortened(media: Media) -> Media:
    return media.up_to_its_end().after_at_most(_OPENING)


def _check_names(model: CausalLM, media: Media) -> None:
    """A forward takes any keyword, and silently drops one that is misspelt."""
    front_end = model.front_end
    modules = *front_end.wrappers, *front_end.towers, front_end.language_model
    functions = [type(module).forward for module in modules]
    functions += [getattr(type(owner), name) for owner, name in front_end.methods]
    taken = {name for function in functions for name in inspect.signature(function).parameters}
    for name in media.content.values.keys() - taken:
        similar = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, taken, 1))
        raise ValueError(f"{model.name} does not take media[{name!r}].{similar}")


class _Inspection(Interceptor):
    """One run of the encoders and the front end, which notes what the towers are given."""

    def __init__(
        self, model: CausalLM, media: Media, verdicts: Verdicts, *, skips_layers: bool
    ) -> None:
        super().__init__()
        self._model, self._media, self._verdicts = model, media, verdicts
        self._skips_layers = skips_layers
        self._parts: list[int] = []  # the floating-point values in each call of a tower
        self._work = self._scattered_width = 0

    def run(self) -> tuple[MediaSize, Encoding]:
        media, front_end = self._media, self._model.front_end
        with self:
            encoding, keywords = encode(front_end, media, self._model.device, self._run_tower)
        if not encoding.answers and not encoding.read_outside:
            raise ValueError(f"it reads none of {', '.join(media.content.values)}")
        self._check_text_is_causal(keywords)
        copied = (media.content.values[name] for name in encoding.read_outside)
        values = sum(self._parts) or _values_in(media.content.values)
        text_row_bytes, more_bytes = self._row_bytes(keywords)
        size = MediaSize(
            values=values,
            largest_part=max(self._parts, default=values),
            placeholders=len(media.placeholders),
            feature_bytes=encoding.nbytes,
            row_bytes=text_row_bytes + more_bytes,
            text_row_bytes=text_row_bytes,
            scattered_width=self._scattered_width,
            copied_bytes=sum(tensor.nbytes for tensor in tensors_of(list(copied))),
            is_two_way=any(
                not isinstance(mask, RequestMask) or mask.sees_next(media.placeholders, media).any()
                for _, mask in masks_in(keywords.get("attention_mask"))
            ),
            work=self._work,
        )
        return size, encoding

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Some models put as many features into the placeholders as there is room for. They
        scatter them, or index them with a tile and a row for each placeholder."""
        if func in (torch.Tensor.masked_scatter, torch.Tensor.masked_scatter_) and len(args) == 3:
            target, mask, source = args
            room = int(mask.sum()) * (target.numel() // mask.numel())
            is_of_tokens = target.shape[:2] == (1, len(self._media.tokens))
            if is_of_tokens and not holds(room == source.numel(), target.device):
                raise ValueError(f"they have features for {source.numel() // target.shape[-1]:,}")
            if is_of_tokens and target.is_cuda:
                self._scattered_width = max(self._scattered_width, target.shape[2:].numel())
        if func is torch.Tensor.__getitem__ and args[0].ndim == 3 and isinstance(args[1], tuple):
            source, room = args[0], len(self._media.placeholders)
            is_by_row = [getattr(index, "shape", None) for index in args[1][:2]] == [(room,)] * 2
            is_of_features = source.shape[2] == getattr(self._model.config, "hidden_size", None)
            if is_by_row and is_of_features and room < source.shape[:2].numel():
                raise ValueError(f"they have features for {source.shape[:2].numel():,}")
        return func(*args, **kwargs)

    def _run_tower(self, tower: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> Any:
        pieces = Pieces.of(args, kwargs)
        if pieces is not None and tower not in self._verdicts:
            self._verdicts[tower] = pieces.are_apart_in(call)
        if pieces is not None and self._verdicts[tower]:
            return pieces.one_by_one(partial(self._run_part, call))
        return self._run_part(call, args, kwargs)

    def _run_part(self, call: Function, args: Args, kwargs: Kwargs) -> Any:
        self._parts.append(_values_in((args, kwargs)))
        layers = self._model.front_end.layers
        with patched(shadow(x, "forward", partial(self._layer, x, x.forward)) for x in layers):
            return call(*args, **kwargs)

    def _layer(self, layer: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        hidden = next(filter(torch.is_tensor, (*args, *kwargs.values())))
        self._work += hidden.shape[:-1].numel() * sum(p.numel() for p in layer.parameters())
        return hidden if self._skips_layers else forward(*args, **kwargs)

    def _check_text_is_causal(self, keywords: Keywords) -> None:
        """Token types are continued with zeros. If those attend both ways, as in PaliGemma, a
        completion would see its own targets."""
        media, last = self._media, len(self._media.tokens) - 1
        is_marked = any(values[last].any() for values in media.per_token.values())
        if is_marked or last == media.placeholders[-1]:
            return
        for _, mask in masks_in(keywords.get("attention_mask")):
            if isinstance(mask, RequestMask) and mask.sees_next(np.array([last - 1]), media).any():
                raise self._model.front_end.refusal(
                    "it is not causal on text whose token type is 0. Give a type for every token"
                )

    def _row_bytes(self, keywords: Keywords) -> tuple[int, int]:
        """The bytes the language model gets for any token, and besides for a placeholder."""
        media, total, more = self._media, 0, 0
        for name, value in keywords.items():
            for tensor in tensors_of(value):
                if axis_of_rows(tensor, len(media.tokens)) is not None:
                    total += tensor.nbytes // len(media.tokens)
                elif marked_positions(tensor, media, keywords) is not None:
                    more += tensor.nbytes // len(tensor)
                elif tensor.is_floating_point() and not name.endswith("mask"):
                    # No probe on text could measure the layers that read it.
                    raise self._model.front_end.refusal(f"its language model attends to {name}")
        return total, more


def _values_in(nested: object) -> int:
    tensors = tensors_of(nested)
    return max(1, sum(tensor.numel() for tensor in tensors if tensor.is_floating_point()))


def why_not_shared(
    model: CausalLM, media: Media, encoding: Encoding, *, packed: bool
) -> str | None:
    """None, or what completes "Each request runs in its own forward because". It raises if not even
    that works. `packed` is whether the model's text can be packed.

    The tree has two requests with these media, and one of text alone with the same beginning.
    """
    trials, made_up = Trials(model, grad=False), sample_tokens(model, 3 * _BRANCH)
    made_up[np.isin(made_up, list(model.placeholder_ids.values()))] = made_up.min() // 2
    generator = torch.Generator().manual_seed(0)

    def noise(like: torch.Tensor) -> torch.Tensor:
        """Real features could be zeros, if a projector has not been trained."""
        values = torch.randn(like.shape, generator=generator, device="cpu")
        return values.mul_(_FEATURE_SCALE).to(like)

    encoding = encoding.with_features(noise)
    prompt = _shortened(media)
    longer, checked = (
        _request(continued.tokens, continued)
        for continued in map(prompt.followed_by, (made_up[: _BRANCH + 1], made_up[-_BRANCH:]))
    )
    text = _request(np.append(prompt.tokens[: prompt.placeholders[0]], made_up[_BRANCH:-_BRANCH]))
    run = partial(_run, trials, lambda _: encoding)

    expected = trials.attempt(partial(run, [checked], checked, None, packed=False))
    if isinstance(expected, Exception) or not expected.is_finite:
        fault = describe_error(expected) if isinstance(expected, Exception) else "it computes NaN"
        raise model.front_end.refusal(f"its forward cannot be followed with them ({fault})")
    if not packed:
        return "its text cannot be packed"
    logits = trials.response.logits
    for request, alone in (checked, expected), (text, run([text], text, None, packed=False)):
        found = trials.attempt(partial(run, [longer, checked, text], request, alone, packed=True))
        if isinstance(found, NotPackableError):
            return str(found)
        if isinstance(found, Exception):
            return f"it fails when requests with media are packed ({describe_error(found)})"
        same_logits = holds(torch.equal(trials.response.logits, logits), model.device)
        if not same_logits or not holds(trials.agree(found, alone), model.device):
            return "its results change when requests with media are packed"
    return None


def _request(tokens: Ints, media: Media | None = None) -> Request:
    return Request(0, (), tokens, OutputSpec(len(tokens)), "", False, media)


def _run(
    trials: Trials,
    encoding_of: Callable[[Request], Encoding],
    requests: Sequence[Request],
    watched: Request,
    like: TrialResult | None,
    *,
    packed: bool,
) -> TrialResult:
    [tree] = PrefixIndex(requests, PackingOptions(packed)).trees(requests)
    layout = lay_out(tree) if packed else pad([watched.tokens])
    patches = media_patches(trials.model, Child(tree), encoding_of)
    return trials.run(layout, layout.rows[tree.requests.index(watched)], like=like, patches=patches)
