"""Tries a `RowFunction` on a few rows, to find how many rows a chunk can have."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from trainer_rank.logit_map.chunks import Saved, check_same_kind
from trainer_rank.logit_map.function import RowFunction
from trainer_rank.logit_map.verdict import Verdict
from trainer_rank.memory import ledgers
from trainer_rank.requests import Ints
from trainer_rank.utils.precision import concatenate
from trainer_rank.utils.rng import RandomState

# Chunks may always have this many rows. Split evenly, none then has a single row, which a
# `squeeze()` in `fn` would take for no dimension at all.
_FEWEST_ROWS = 3
_SAMPLED_ROWS = 5

# A row's values must not move by more than this part of their size when other rows are swapped.
_SWAP_TOLERANCE = 0.02
# Another number of rows may be rounded differently, so only large changes count there.
_COUNT_TOLERANCE, _NOISE, _SIXTEEN_BIT_NOISE = 0.2, 1e-3, 0.05


class _Trial(NamedTuple):
    values: Tensor
    levels: Ints  # the live bytes after each allocation and release
    drew_random_numbers: bool


class Sizing(NamedTuple):
    most_rows: int
    rows_apart: Verdict | None = None  # whether `fn` treats them so, if the trials can tell


def size_chunks(
    function: RowFunction, operands: Sequence[Tensor], workspace_bytes: int, free_bytes: int
) -> Sizing:
    """The most rows whose memory is within `workspace_bytes`, and within half of what is free.

    The other half is a margin, and is there for what the rest of the loss allocates before
    backward. The trials leave the random state and all gradients as they were.
    """
    count = len(operands[0])
    if count <= _FEWEST_ROWS:
        return Sizing(_FEWEST_ROWS)
    # The samples are spread out, because the rows at either end are often padding or masked.
    a, b, middle, c, d = ((2 * i + 1) * count // (2 * _SAMPLED_ROWS) for i in range(_SAMPLED_ROWS))
    # The first trial is not measured, since it pays for anything that is set up only once.
    swapped = _try(function, operands, [a, middle, d], backward=False)
    three = _try(function, operands, [b, middle, c], backward=function.grad)
    two = _try(function, operands, [b, middle], backward=function.grad)
    check_same_kind(two.values, three.values)
    rows_apart = None
    if not any(trial.drew_random_numbers for trial in (swapped, three, two)):
        sixteen_bits = function.under_autocast or operands[0].itemsize < torch.float32.itemsize
        coupled = _couples_rows(swapped.values, three.values, two.values, sixteen_bits)
        rows_apart = Verdict(coupled, _coupling_error)
        rows_apart.confirm_if_arrived()

    # Memory is linear in the rows at each moment, if both trials had the same moments.
    if len(two.levels) == len(three.levels):
        row_bytes = np.maximum(three.levels - two.levels, 1)
        fixed_bytes = np.maximum(three.levels - len(three.values) * row_bytes, 0)
    else:
        row_bytes = np.maximum(three.levels // len(three.values), 1)
        fixed_bytes = np.zeros_like(row_bytes)

    free_bytes -= count * three.values[0].nbytes
    if function.grad:
        # An input's gradient is there twice, while the chunks' parts are being joined.
        free_bytes -= 2 * sum(one.nbytes for one in operands if one.requires_grad)
        free_bytes -= sum(head.sums.nbytes for head in function.heads)
    rows = np.minimum(workspace_bytes, (free_bytes - fixed_bytes) // 2) // row_bytes
    return Sizing(max(_FEWEST_ROWS, int(rows.min(initial=count))), rows_apart)


def _try(
    function: RowFunction, operands: Sequence[Tensor], rows: list[int], *, backward: bool
) -> _Trial:
    """Runs on detached copies of `rows`, and differentiates only with respect to those."""
    samples = [concatenate([one.detach()[row, None] for row in rows]) for one in operands]
    leaves = [
        sample.requires_grad_()
        for sample, one in zip(samples, operands, strict=True)
        if backward and (one.requires_grad or one is operands[0])
    ]
    device, random = function.device, RandomState(function.device)
    with random.restored():
        with ledgers.meter(device, record=True) as meter, saved_tensors_hooks(Saved, Saved.checked):
            values = function(samples)
            if leaves and values.requires_grad:
                torch.autograd.grad(values, leaves, torch.ones_like(values), allow_unused=True)
        drew = not random.same_as(RandomState(device))
    return _Trial(values.detach().clone(), np.cumsum(meter.events(), dtype=np.int64), drew)


def _couples_rows(swapped: Tensor, three: Tensor, two: Tensor, sixteen_bits: bool) -> Tensor:
    """`swapped` has only its middle row in common with `three`, and `two` has the first two."""

    def moved(found: Tensor, expected: Tensor, tolerance: float, noise: float) -> Tensor:
        found, expected = (one[..., None].flatten(1).float() for one in (found, expected))
        change = (found - expected).abs().sum(1)
        return change > tolerance * expected.abs().sum(1) + noise * expected.shape[1]

    coupled = moved(swapped[1:2], three[1:2], _SWAP_TOLERANCE, 0).any()
    if three.is_floating_point():
        noise = _SIXTEEN_BIT_NOISE if sixteen_bits else _NOISE
        coupled |= moved(two, three[:2], _COUNT_TOLERANCE, noise).all()
    return coupled


def _coupling_error() -> ValueError:
    return ValueError(
        "fn must treat rows apart, but it gave one row another value when the rows beside it "
        "were changed. It sees only a chunk at a time, so take any mean, count or shift over "
        "rows outside map_logits. Draw random numbers only from PyTorch's default generator."
    )
