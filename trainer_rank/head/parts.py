"""Gives each request its part of a child's results.

Nothing here waits for the device, or launches a kernel for each request.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer_rank.requests import Ints
from trainer_rank.utils.precision import concatenate
from trainer_rank.utils.transfer import upload

Shapes = Sequence[tuple[int, ...]]


def select(values: Tensor, rows: Ints) -> Tensor:
    return values.index_select(0, upload(rows, values.device))


def gather(values: Tensor, rows: Sequence[Ints]) -> Sequence[Tensor]:
    """`[values[part] for part in rows]`."""
    shapes = [(len(part), *values.shape[1:]) for part in rows]
    parts: Sequence[Tensor] = _Split.apply(select(values, np.concatenate(rows)), shapes)
    return parts


def scatter(values: Tensor, slots: Ints, shapes: Shapes) -> Sequence[Tensor]:
    """Zeros of these shapes, with `values` in the `slots`, which count through all of them."""
    together = values.new_zeros(sum(map(math.prod, shapes)))
    together.index_copy_(0, upload(slots, values.device), values)
    parts: Sequence[Tensor] = _Split.apply(together, shapes)
    return parts


class _Split(torch.autograd.Function):
    """Cuts the elements of a tensor into copies, so that the caller may keep or change each one.

    Autograd has no formula for the one operator that makes all the copies in a single launch.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, shapes: Shapes) -> tuple[Tensor, ...]:
        ctx.shape, ctx.sizes = values.shape, [math.prod(shape) for shape in shapes]
        ctx.set_materialize_grads(False)
        parts = tuple(values.new_empty(shape) for shape in shapes)
        if values.numel():  # CUDA's kernel cannot be launched for nothing
            flat = [part.view(-1) for part in parts]
            torch.split_with_sizes_copy(values.view(-1), ctx.sizes, out=flat)
        return parts

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None]:
        given = next((one for one in gradients if one is not None), None)
        if given is None:
            return None, None
        row, zero = ctx.shape[1:], given.new_zeros(())
        rows = [
            zero.expand(size // math.prod(row), *row) if one is None else one.reshape(-1, *row)
            for one, size in zip(gradients, ctx.sizes, strict=True)
        ]
        return concatenate(rows), None
