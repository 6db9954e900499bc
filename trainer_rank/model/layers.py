"""The layers whose activation checkpointing is ours to choose under `recompute="auto"`."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from torch import nn

from trainer_rank.model.checkpointing import (
    checkpoint_options,
    is_checkpoint_wrapper,
    supports_checkpointing,
)
from trainer_rank.model.discovery import is_pretrained
from trainer_rank.model.hf_internals import CHECKPOINT_FUNCTION
from trainer_rank.sharding.fsdp2_state import is_unit

Recompute = Literal["auto", "model"]

_FLAG = "gradient_checkpointing"
# The options of PyTorch's `checkpoint` that ours can do without. A `context_fn` may change results.
_DISPENSABLE = {"use_reentrant", "preserve_rng_state", "determinism_check", "debug", "early_stop"}


class OwnCheckpointing(NamedTuple):
    """What the model's own settings would checkpoint. Profiles leave that out of their keys."""

    layers: int | None = 0  # None if it is some layers, and not all
    is_like_ours: bool = True  # whether it is non-reentrant, and so takes the same memory


class SwitchableLayers:
    """The text model's layers, first to last, where transformers could checkpoint them all.

    There are none if the model does not support checkpointing, or if the user has set it up in a
    way that ours could not replace: PyTorch's `checkpoint_wrapper`, or a function of their own,
    such as one that offloads. Nor are there any if FSDP2 shards a part of a layer by itself. Its
    hooks would run in a recomputation, so ranks that recompute other layers could deadlock.

    Args:
        modules: All of the model's, the outermost first. None at all under `recompute="model"`.
    """

    def __init__(self, modules: Sequence[nn.Module], text_config: Any) -> None:
        namespaces = [vars(module) for module in modules]
        self._with_a_flag = [
            vars(one) for one in modules if hasattr(type(one), _FLAG) or _FLAG in vars(one)
        ]
        self._layers: list[nn.Module] = []
        if supports_checkpointing(modules) and not any(map(is_checkpoint_wrapper, namespaces)):
            layers = list(dict.fromkeys(_layers_in(modules[0], text_config, in_text_model=True)))
            parts = (part for layer in layers for part in layer.modules() if part is not layer)
            self._layers = [] if any(map(is_unit, parts)) else layers

    def now(self) -> list[nn.Module]:
        """A loop body may switch the model's checkpointing, so this is asked for each child."""
        options = (checkpoint_options(one.get(CHECKPOINT_FUNCTION)) for one in self.flagged())
        ordinary = all(one is not None and one.keys() <= _DISPENSABLE for one in options)
        return self._layers if ordinary else []

    def flagged(self) -> list[dict[str, Any]]:
        """The namespaces of the modules whose checkpointing is switched on."""
        return [one for one in self._with_a_flag if one.get(_FLAG)]

    def own_checkpointing(self) -> OwnCheckpointing:
        layers = self.now()
        active = [vars(one) for one in layers if one.gradient_checkpointing and one.training]
        options = (checkpoint_options(one.get(CHECKPOINT_FUNCTION)) or {} for one in active)
        return OwnCheckpointing(
            layers=len(active) if len(active) in (0, len(layers)) else None,
            is_like_ours=all(one == {"use_reentrant": False} for one in options),
        )


def _layers_in(module: Any, text_config: Any, *, in_text_model: bool) -> Iterator[nn.Module]:
    """The outermost layers. Those of a vision or audio model inside have another config."""
    from transformers import GradientCheckpointingLayer

    if isinstance(module, GradientCheckpointingLayer):
        if in_text_model:
            yield module
        return
    if is_pretrained(module):
        in_text_model = module.config.get_text_config().model_type == text_config.model_type
    for part in module.children():
        yield from _layers_in(part, text_config, in_text_model=in_text_model)
