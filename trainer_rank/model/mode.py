"""Reads the model's settings that a measurement of its memory depends on.

Their digests are part of the keys in `cost/profile_keys.py`, and follow its rule: the digest of a
set-up must never change, so a new setting adds to it only where it is in use.
"""

import functools
import weakref
from collections.abc import Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import nn

from trainer_rank.cost.profile_keys import OwnCheckpointing
from trainer_rank.model import hf_internals
from trainer_rank.model.layers import checkpoint_options
from trainer_rank.utils.keys import digest, stable_str
from trainer_rank.utils.torch_internals import saved_tensor_hooks

# Attributes of modules that change what they save. `p` is a dropout's probability.
_SWITCHES = ("gradient_checkpointing", "p", "attention_dropout", "merged_adapters")
_EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
# The flags for these attention kernels are in `torch.backends.cuda`, but hold on the CPU too.
_SDP_BACKENDS = ("flash", "mem_efficient")

_described: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


class Mode:
    """Reads the settings that change a model's memory, such as train mode and what is frozen.

    The loop body may change them, so they are read for every micro-batch. To make that quick, the
    modules and parameters are listed once, and the digest is computed only when something differs.
    """

    def __init__(
        self, modules: Sequence[nn.Module], parameters: Mapping[str, nn.Parameter], config: Any
    ) -> None:
        self._config, self._parameters = config, list(parameters.values())
        namespaces: list[dict[str, Any]] = [vars(module) for module in modules]
        # The wrapper that `torch.compile` returns has no mode of its own.
        self._with_train_mode = _having("training", namespaces)
        self._switches: list[tuple[dict[str, Any], str]] = []
        for name in _SWITCHES:
            self._switches += [(namespace, name) for namespace in _having(name, namespaces)]
        self._checkpointable = _having("gradient_checkpointing", namespaces)
        self._with_config = _having("config", namespaces)
        shapes = [(name, *parameter.shape) for name, parameter in parameters.items()]
        self._structure = digest(([type(module).__name__ for module in modules], shapes))
        self._last: tuple[object, str] | None = None

    def digest(self, numerics: object) -> str:
        state = (
            self._structure,
            numerics,
            self._options(),
            self.train_modes(),
            [stable_str(space[name]) if space[name] else "" for space, name in self._switches],
            self._checkpoint_options(),
            list(map(attrgetter("dtype", "requires_grad"), self._parameters)),
        )
        if self._last is None or self._last[0] != state:
            self._last = state, digest(state)
        return self._last[1]

    def train_modes(self) -> list[bool]:
        return list(map(itemgetter("training"), self._with_train_mode))

    @property
    def dtypes(self) -> list[str]:
        dtypes = set(map(attrgetter("dtype"), self._parameters))
        return sorted(str(dtype).removeprefix("torch.") for dtype in dtypes)

    @property
    def input_requires_grad(self) -> bool:
        """Whether transformers' `enable_input_require_grads()` is in effect."""
        return any(map(hf_internals.requires_input_gradients, self._with_config))

    def _options(self) -> list[object]:
        return [
            hf_internals.experts_implementation(self._config),
            *(getattr(self._config, name, None) for name in _EXTRA_OUTPUTS),
            self.input_requires_grad,
            saved_tensor_hooks() is not None,
            *(getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _SDP_BACKENDS),
        ]

    def _checkpoint_options(self) -> list[str]:
        enabled = filter(itemgetter("gradient_checkpointing"), self._checkpointable)
        functions = {namespace.get(hf_internals.CHECKPOINT_FUNCTION) for namespace in enabled}
        return sorted(set(map(_options_of, functions)))


def own_checkpointing(layers: Sequence[nn.Module]) -> OwnCheckpointing:
    """`layers` are those whose checkpointing is ours to choose."""
    active = [layer for layer in layers if layer.gradient_checkpointing and layer.training]
    functions = [vars(layer).get(hf_internals.CHECKPOINT_FUNCTION) for layer in active]
    return OwnCheckpointing(
        layers=len(active) if len(active) in (0, len(layers)) else None,
        is_like_ours=all(checkpoint_options(f) == {"use_reentrant": False} for f in functions),
    )


def _having(name: str, namespaces: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [namespace for namespace in namespaces if name in namespace]


def _options_of(checkpoint: object) -> str:
    """Describes a checkpoint function's keywords once, so that a `context_fn` may keep counters."""
    if not isinstance(checkpoint, functools.partial):
        return str(None)
    if checkpoint not in _described:
        _described[checkpoint] = stable_str(checkpoint.keywords)
    return _described[checkpoint]
