"""How a model's activation checkpointing is set up, and which of its layers are ours to choose.

`checkpointing.py` runs the checkpointed layers of a child.
"""

import enum
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import torch.utils.checkpoint
from torch import nn

from trainer_rank.model.discovery import is_pretrained
from trainer_rank.model.hf_internals import CHECKPOINT_FUNCTION
from trainer_rank.sharding.fsdp2_state import is_unit
from trainer_rank.utils.modules import by_class, having

Recompute = Literal["auto", "model"]

WRAPPERS_CHECKPOINT = "checkpoint_fn"  # the function of PyTorch's `checkpoint_wrapper`
_FLAG = "gradient_checkpointing"
# The options of PyTorch's `checkpoint` that ours can do without. A `context_fn` may change results.
_DISPENSABLE = {"use_reentrant", "preserve_rng_state", "determinism_check", "debug", "early_stop"}


class Checkpointing(enum.Enum):
    """Whether the model's own activation checkpointing is in effect."""

    OURS = enum.auto()  # each child's plan says which layers, and they are never reentrant
    ON = enum.auto()  # of any kind
    IDLE_IN_EVAL_MODE = enum.auto()  # transformers checkpoints only layers that are in train mode
    OFF = enum.auto()
    UNSUPPORTED = enum.auto()  # `gradient_checkpointing_enable()` would raise


def checkpointing_of(modules: Sequence[nn.Module]) -> Checkpointing:
    """`modules` are all of a model's, the outermost first."""
    if checkpoint_wrappers(modules):
        return Checkpointing.ON
    flagged = set(flagged_modules(modules))
    # transformers also flags the backbone around the layers, whose own mode does not matter.
    layers = [module for module in flagged if flagged.intersection(module.modules()) == {module}]
    if layers:
        training = any(layer.training for layer in layers)
        return Checkpointing.ON if training else Checkpointing.IDLE_IN_EVAL_MODE
    return Checkpointing.OFF if _supports_checkpointing(modules) else Checkpointing.UNSUPPORTED


def _supports_checkpointing(modules: Sequence[nn.Module]) -> bool:
    for module in modules:
        declared = getattr(type(module), "supports_gradient_checkpointing", None)
        if declared is not None:
            return bool(declared)
    return False


def is_checkpoint_wrapper(namespace: dict[str, Any]) -> bool:
    return WRAPPERS_CHECKPOINT in namespace and "checkpoint_impl" in namespace


def checkpoint_wrappers(modules: Sequence[nn.Module]) -> list[nn.Module]:
    return [m for m in having(modules, WRAPPERS_CHECKPOINT) if is_checkpoint_wrapper(vars(m))]


def flagged_modules(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Those for which transformers' checkpointing is switched on."""
    return [module for module in having(modules, _FLAG) if vars(module)[_FLAG]]


def checkpoint_options(checkpoint: object) -> dict[str, Any] | None:
    """The keywords that are bound to PyTorch's `checkpoint`, or None for any other function."""
    if not isinstance(checkpoint, functools.partial):
        return None
    return checkpoint.keywords if checkpoint.func is torch.utils.checkpoint.checkpoint else None


def may_be_reentrant(namespaces: Iterable[dict[str, Any]]) -> bool:
    """Whether one of these modules has a checkpoint in force that is reentrant or of unknown kind.
    Such a layer's forward builds no graph, so only its results can carry gradients."""
    for namespace in namespaces:
        if is_checkpoint_wrapper(namespace):
            options = checkpoint_options(namespace[WRAPPERS_CHECKPOINT])
        elif namespace.get(_FLAG) and namespace.get("training"):
            options = checkpoint_options(namespace.get(CHECKPOINT_FUNCTION))
        else:
            continue
        if options is None or options.get("use_reentrant") is not False:
            return True
    return False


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
        with_a_default = by_class(modules, lambda module: hasattr(type(module), _FLAG))
        with_a_flag = dict.fromkeys(with_a_default + having(modules, _FLAG))
        self._with_a_flag: list[dict[str, Any]] = list(map(vars, with_a_flag))
        self._layers: list[nn.Module] = []
        if _supports_checkpointing(modules) and not checkpoint_wrappers(modules):
            layers = list(dict.fromkeys(_layers_in(modules[0], text_config, in_text_model=True)))
            parts = (part for layer in layers for part in layer.modules() if part is not layer)
            self._layers = [] if by_class(modules, is_unit) and any(map(is_unit, parts)) else layers

    def now(self) -> list[nn.Module]:
        """The layers. Ask for each child, as a loop body may switch the model's checkpointing."""
        for checkpoint in {namespace.get(CHECKPOINT_FUNCTION) for namespace in self.flagged()}:
            options = checkpoint_options(checkpoint)
            if options is None or not options.keys() <= _DISPENSABLE:
                return []
        return self._layers

    def flagged(self) -> list[dict[str, Any]]:
        """The namespaces of the modules whose checkpointing is switched on."""
        return [namespace for namespace in self._with_a_flag if namespace.get(_FLAG)]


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
