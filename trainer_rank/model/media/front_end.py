"""Finds the parts of a multimodal model, and runs its front end for one request."""

import inspect
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.media import is_per_token
from trainer_rank.model.discovery import is_pretrained
from trainer_rank.model.patches import masks_from, tree_attention_for
from trainer_rank.requests import Media
from trainer_rank.utils.device import upload
from trainer_rank.utils.diverting import answering_calls, usual_call
from trainer_rank.utils.patching import Function, Patch, patched, preserved, shadow
from trainer_rank.utils.torch_internals import forward_before_accelerate, leaves_of, map_leaves

Keywords = dict[str, Any]

_ENCODING_METHOD = re.compile(r"get_\w+_features")
_MODALITIES = ("image", "video", "audio")
_MARKERS = re.compile(r"(image|video|visual)_((start|end)_token_id|\w*token_ids)")


def placeholder_ids(config: Any) -> dict[str, int]:
    """The token that stands for each kind of media that the model takes. Any markers around those
    follow under other names. They count as placeholders, since a front end may replace them too."""
    found = {}
    for part in (*(getattr(config, name, None) for name in config.sub_configs), config):
        for modality in _MODALITIES:
            for name in (f"{modality}_token_index", f"{modality}_token_id"):
                if isinstance(token := getattr(part, name, None), int) and token >= 0:
                    found[modality] = token
    for name in filter(_MARKERS.fullmatch, vars(config)):
        tokens = leaves_of(getattr(config, name)) if found else ()
        found |= {f"{name} {i}": token for i, token in enumerate(tokens) if isinstance(token, int)}
    return found


class _Reached(Exception):
    """Ends a forward at the call of the language model."""


class FrontEnd:
    """The part of a model's forward that comes before its language model.

    Attributes:
        language_model: The module that the front end calls last.
        first_layer: If the encoders lie inside that module, the layer at which the front end ends.
        wrappers: The modules whose code the front end consists of, the outermost first.
        encoders: Their other parts, such as a vision tower and its projector.
        methods: Their methods that call those, such as `get_image_features`.
        towers: The encoders, or the parts of them, that are models or stacks of layers.
        layers: The encoders' layers, which take most of their time and memory.
        tables: The embeddings, which look tokens up.
        own_parts: The wrappers, and every module of the encoders.
        parts: Those and every module of the tables, whose weights are all that the front end reads.
    """

    def __init__(
        self, modules: Sequence[nn.Module], head: nn.Module, embeddings: nn.Module, name: str
    ) -> None:
        self._name, self._module = name, modules[0]
        top: Any = next(filter(is_pretrained, modules))
        self._top = top
        self.language_model: nn.Module = top.get_decoder()
        path = next(p for p, part in self._top.named_modules() if part is self.language_model)
        steps = path.split(".") if path else []
        self.wrappers = [self._top.get_submodule(".".join(steps[:n])) for n in range(len(steps))]
        others = {*self.wrappers, self.language_model, head, embeddings}
        parts = (part for wrapper in self.wrappers for part in wrapper.children())
        self.encoders = list(_outermost((p for p in parts if p not in others), _is_callable))
        self.first_layer: nn.Module | None = None
        if not self.encoders:
            self.wrappers.append(self.language_model)
            parts = (part for part in self.language_model.children() if _has_a_model(part))
            self.encoders = list(_outermost(parts, _is_an_encoder))
            rest = (part for part in self.language_model.children() if not _has_a_model(part))
            self.first_layer = next(_outermost(rest, _is_layer), None)
            if not self.encoders or self.first_layer is None:
                raise self.refusal("it has no encoder that is apart from its language model")
        self.methods = [
            (wrapper, name)
            for wrapper in self.wrappers
            for name in dir(type(wrapper))
            if _ENCODING_METHOD.fullmatch(name)
        ]
        self.towers = list(_outermost(self.encoders, _is_tower))
        self.layers = list(dict.fromkeys(_outermost(self.encoders, _is_layer)))
        apart = {part for module in (*self.towers, embeddings) for part in module.modules()}
        tables = (m for m in modules if isinstance(m, nn.Embedding) and m not in apart)
        self.tables = [embeddings, *tables]
        self.own_parts = {*self.wrappers, *(m for part in self.encoders for m in part.modules())}
        self.parts = self.own_parts.union(*(table.modules() for table in self.tables))

    @cached_property
    def patch_embeddings(self) -> set[nn.Module]:
        """What transformers takes for the input embeddings of the towers."""
        found = set()
        parts: Iterable[Any] = (part for tower in self.towers for part in tower.modules())
        for model in filter(is_pretrained, parts):
            with suppress(NotImplementedError):
                found.add(model.get_input_embeddings())
        return {module for module in found if isinstance(module, nn.Module)}

    def refusal(self, reason: str) -> TrainerRankRuntimeSupportError:
        return TrainerRankRuntimeSupportError(f"{self._name} cannot be given media: {reason}.")

    def run(
        self, arguments: Keywords, patches: Sequence[Patch], *, in_a_call: bool = True
    ) -> Keywords:
        """The keywords with which the model would call its language model. Where those would have a
        square mask, they have its `RequestMask`.

        Unless it is `in_a_call` of the model already, it makes one, because the model's hooks or a
        wrapper of its `forward` may change the media.
        """
        calls: list[Keywords] = []

        def stop(_usual: Function, /, *args: Any, **kwargs: Any) -> None:
            calls.append(keywords_of(args, kwargs))
            raise _Reached

        def stop_at_layer(_usual: Function, /, *args: Any, **kwargs: Any) -> None:
            stop(_usual, inputs_embeds=next(filter(torch.is_tensor, (*args, *kwargs.values()))))

        config = self._top.config
        if self.first_layer is None:
            patches = [*patches, *answering_calls(self.language_model, stop)]
        else:  # a child may be in its own call of the language model
            patches = [*patches, *answering_calls(self.language_model, operator.call)]
            patches += answering_calls(self.first_layer, stop_at_layer)
            patches.append(shadow(self.first_layer, "gradient_checkpointing", False))
        patches += [*tree_attention_for(config), *tree_attention_for(config.get_text_config())]
        forward: Function = partial(type(self._top).forward, self._top)
        if not in_a_call:
            forward = usual_call(self._module)
            if own := forward_before_accelerate(self._module):  # whose autocast would cache casts
                patches.append(shadow(self._module, "forward", own))
        try:  # Qwen's front end notes its positions on the module
            with preserved(map(vars, self.wrappers)), patched(patches), masks_from(None):
                forward(**arguments, use_cache=False)
        except _Reached:
            return self._without_unused(calls.pop(), arguments)
        raise self.refusal("it does not call its language model")

    def _without_unused(self, keywords: Keywords, arguments: Keywords) -> Keywords:
        """A forward hands on the entries of the media that it has no use for, in its `**kwargs`."""
        named = inspect.signature(type(self.language_model).forward).parameters
        return {
            name: value
            for name, value in keywords.items()
            if name in named or name not in arguments or is_per_token(name)
        }


def keywords_of(args: tuple[Any, ...], kwargs: Keywords) -> Keywords:
    """The arguments of a call of a language model, by name."""
    return dict(zip(["input_ids", "attention_mask"], args, strict=False), **kwargs)


def token_arguments(media: Media, device: torch.device) -> Keywords:
    """The arguments of a request's own forward that have a value for each token."""
    arrays = {"input_ids": media.tokens, "attention_mask": np.ones_like(media.tokens)}
    return {
        name: upload(array[None], device) for name, array in {**arrays, **media.per_token}.items()
    }


def content_arguments(media: Media, device: torch.device, copied: Collection[str]) -> Keywords:
    """The others. Those that are not `copied` to the device are given as they are on the host."""
    return {
        name: map_leaves(partial(_copy, device), value) if name in copied else value
        for name, value in media.content.values.items()
    }


def _copy(device: torch.device, value: object) -> object:
    """Even on the CPU, since a model may write to its input."""
    if not isinstance(value, torch.Tensor):
        return value
    return (
        value.clone() if device.type == "cpu" else value.pin_memory().to(device, non_blocking=True)
    )


def _outermost(
    modules: Iterable[nn.Module], is_wanted: Callable[[nn.Module], bool]
) -> Iterator[nn.Module]:
    for module in modules:
        if is_wanted(module):
            yield module
        else:
            yield from _outermost(module.children(), is_wanted)


def _is_callable(module: nn.Module) -> bool:
    return not isinstance(module, nn.ModuleList | nn.ModuleDict)


def _has_a_model(module: nn.Module) -> bool:
    return any(map(is_pretrained, module.modules()))


def _is_an_encoder(module: nn.Module) -> bool:
    """A module around a tower may be given the tokens too, so its parts count instead."""
    return is_pretrained(module) or (_is_callable(module) and not _has_a_model(module))


def _is_tower(module: nn.Module) -> bool:
    if _has_a_model(module):
        return is_pretrained(module)
    stacks = (m for m in module.modules() if isinstance(m, nn.ModuleList | nn.Sequential))
    is_deep = (len(stack) > 1 and len(set(map(type, stack))) == 1 for stack in stacks)
    return _is_callable(module) and any(is_deep)


def _is_layer(module: nn.Module) -> bool:
    from transformers import GradientCheckpointingLayer

    return isinstance(module, GradientCheckpointingLayer)
