"""Keeps the self-check's NaNs away from hooks that only watch the model.

A hook that guards against NaN, or that keeps statistics, should not see a NaN that we put there.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from trainer_rank.utils.patching import Patch
from trainer_rank.utils.torch_internals import (
    forward_hook_tables,
    leaves_of,
    map_leaves,
    version_counter,
)


def shield_hooks(modules: Iterable[nn.Module]) -> list[Patch]:
    """Patches under which these modules' forward hooks see zeros in place of NaNs."""
    return [
        (table, key, functools.partial(_call_shielded, hook))
        for table in forward_hook_tables(modules)
        for key, hook in table.items()
        # PyTorch's own, such as FSDP2's, do not mind NaNs, and must run exactly once.
        if not str(getattr(hook, "__module__", "")).startswith("torch.")
    ]


def _call_shielded(hook: Callable[..., Any], module: nn.Module, *values: Any) -> Any:
    """A hook that changes what it is given is part of the model, and could mix rows itself. So it
    is called a second time, on the real values."""
    if not any(map(_has_nan, leaves_of(values))):
        return hook(module, *values)
    grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad):  # so that writes are counted
        shown = map_leaves(_without_nan, values)
    leaves = leaves_of(shown)
    before = _marks(leaves)
    returned = leaves_of(hook(module, *shown))
    ids = set(map(id, [None, *leaves]))
    only_watched = _marks(leaves_of(shown)) == before and ids.issuperset(map(id, returned))
    return None if only_watched else hook(module, *values)


def _marks(leaves: list[Any]) -> list[tuple[int, int]]:
    """These change if a value is replaced, or written in place."""
    return [(id(one), version_counter(one) if torch.is_tensor(one) else 0) for one in leaves]


def _has_nan(value: object) -> bool:
    return isinstance(value, torch.Tensor) and bool(value.isnan().any())


def _without_nan(value: Any) -> Any:
    return value.masked_fill(value.isnan(), 0) if isinstance(value, torch.Tensor) else value
