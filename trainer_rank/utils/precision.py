"""Autocast and gradient mode, for code that has its own kernels and backward passes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.function import once_differentiable


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def matmul_dtype(operand: torch.Tensor) -> torch.dtype:
    """The type that a matmul with `operand` would have under the present autocast."""
    if operand.dtype == torch.float64:
        return operand.dtype
    return autocast_dtype(operand.device) or operand.dtype


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are added up: float32, or a wider one."""
    return torch.promote_types(dtype, torch.float32)


def no_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


def concatenate(parts: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """`torch.cat` under any autocast. The CPU's raises on the 16-bit type that is not its own."""
    with no_autocast(parts[0].device):
        return torch.cat(list(parts), dim)


def split(whole: torch.Tensor, sizes: Sequence[int]) -> Sequence[torch.Tensor]:
    """`whole.split(sizes)`, with a backward that can `concatenate` under any autocast."""
    parts: Sequence[torch.Tensor] = _Split.apply(whole, list(sizes))
    return parts


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, sizes: list[int]) -> Sequence[torch.Tensor]:
        return whole.split_with_sizes(sizes)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return concatenate(gradients), None


@contextmanager
def gradient_mode(grad: bool) -> Iterator[None]:
    """Turns gradients on or off for a child, whatever mode the caller is in.

    It also turns autocast's cache off. A cast made for a child without gradients must not serve one
    with them, and a cached copy of each weight would outlive the child that was charged for it.
    """
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False) if grad else torch.no_grad(), torch.set_grad_enabled(grad):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def backward_without_autocast(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a hand-written backward, which the caller may run inside an autocast block."""

    @functools.wraps(backward)
    def wrapped(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        with no_autocast(ctx.device):
            return backward(ctx, *gradients)

    return once_differentiable(wrapped)
