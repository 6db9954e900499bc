"""Runs the model's head and the user's `fn` on one tile of rows at a time.

`RowFunction` joins the two. `size_tiles` tries that on a few rows, to measure its memory and to see
that it treats rows apart. `map_tiles` then runs it on every tile, and again in backward.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from trainer_rank.head.module import write_rows
from trainer_rank.head.protocol import Head
from trainer_rank.logit_map.gradient_sums import GradientSums
from trainer_rank.memory import ledgers
from trainer_rank.requests import Ints
from trainer_rank.utils.checking import Tolerances
from trainer_rank.utils.cleanup import Undo
from trainer_rank.utils.device import Download
from trainer_rank.utils.precision import autocast_dtype, concatenate, gradient_mode, split
from trainer_rank.utils.recomputation import Comparison, PendingChecks, Recomputation, Refusals
from trainer_rank.utils.rng import RandomState

# Tiles may always have this many rows. Split evenly, none then has a single row, which a
# `squeeze()` in `fn` would take for no dimension at all.
_FEWEST_ROWS = 3
_SAMPLED_ROWS = 5

_UNREPEATABLE = (
    "map_logits ran fn again in backward and got another result, so the gradient would be wrong. "
    "Run backward before changing the head's weights, the inputs, or any variable that fn uses, "
    "and draw random numbers only from PyTorch's default generator."
)
_REFUSALS = Refusals(
    RuntimeError,
    saved_other_tensors=_UNREPEATABLE,
    ran_a_backward="fn must not run a backward of its own.",
    changed_in_place=(
        "A tensor of shape {shape} that backward needs was changed by an in-place operation in fn."
    ),
)


@dataclass(frozen=True, eq=False)
class BoundHead:
    """A model's head as it was at the call, so that backward computes the same logits."""

    head: Head  # which applies its own adapter, train mode and transform
    precision: Callable[[], AbstractContextManager[object]]  # the model's own autocast
    sums: GradientSums
    on_backward: Callable[[], float] | None  # see `before_head_backward`

    def logits(self, hidden: Tensor) -> Tensor:
        with self.precision(), self.sums:
            logits = self.head.logits(hidden.flatten(0, -2))
        return logits.unflatten(0, hidden.shape[:-1]) if hidden.ndim > 2 else logits


class _Running(threading.local):
    function: "RowFunction | None" = None  # the one whose `fn` this thread is inside


running = _Running()


class RowFunction:
    """Computes `fn(logits, *per_row)` for some rows, in the gradient mode of the call.

    It takes and returns tensors with one dimension of rows. `fn` is given as many dimensions as the
    caller passed, so for `[B, T, H]` hidden states it sees `[1, rows, V]` logits.

    `fn` may call `map_logits` itself, as for a teacher's logits. That inner call is already inside
    a tile, so it runs directly, with a head that is bound once and kept here.
    """

    def __init__(
        self, fn: Callable[..., Tensor], head: BoundHead, row_dimensions: int, device: torch.device
    ) -> None:
        self.device, self.grad = device, torch.is_grad_enabled()
        self._fn, self._head, self._leading = fn, head, (None,) * (row_dimensions - 1)
        self._inner_heads: dict[Hashable, BoundHead] = {}
        self._inner_calls: Iterator[int] = itertools.count()

    @property
    def heads(self) -> list[BoundHead]:
        return [self._head, *self._inner_heads.values()]

    def __call__(self, operands: Sequence[Tensor]) -> Tensor:
        """`operands` are the hidden states of the rows, and then their part of each `per_row`."""
        outer, self._inner_calls = running.function, itertools.count()
        with Undo(lambda: setattr(running, "function", outer)), gradient_mode(self.grad):
            running.function = self
            # `fn` gets copies, because it runs several times and may write to them.
            hidden, *per_row = (operand[self._leading].clone() for operand in operands)
            values = self._fn(self._head.logits(hidden), *per_row)
            check_values(values, hidden.shape[:-1])
            return values.flatten(0, len(self._leading))

    def inner_head(self, key: Hashable, bind: Callable[[], BoundHead]) -> BoundHead:
        """The head for the next `map_logits` that `fn` calls. It is the same in every run."""
        key = key, next(self._inner_calls)
        if key not in self._inner_heads:
            self._inner_heads[key] = bind()
        return self._inner_heads[key]


def check_values(values: object, rows: torch.Size) -> None:
    if not isinstance(values, Tensor):
        raise TypeError(
            f"fn must return one tensor; found {type(values).__name__}. For several values in each "
            "row, return torch.stack(values, dim=-1)."
        )
    if values.shape[: len(rows)] != rows:
        raise ValueError(
            f"fn must return a value for each row. For logits of shape {[*rows, 'V']} it returned "
            f"shape {list(values.shape)}. Reduce only over the vocabulary (dim=-1, or "
            "reduction='none'), and sum over the rows after map_logits."
        )


def _check_same_kind(values: Tensor, others: Tensor) -> None:
    if (values.shape[1:], values.dtype) != (others.shape[1:], others.dtype):
        raise ValueError(
            f"fn must return the same shape and type for every row; found {others.dtype} "
            f"{list(others.shape[1:])} for some, and {values.dtype} {list(values.shape[1:])} for "
            "others. Check that it does not broadcast one row against another."
        )


def saving_as_usual() -> AbstractContextManager[object]:
    """Inside this block, tensors are saved past the hooks of any tile or checkpoint around it."""
    return saved_tensors_hooks(*_REFUSALS.hooks())


def size_tiles(
    function: RowFunction, operands: Sequence[Tensor], workspace_bytes: int, free_bytes: int
) -> tuple[int, Download | None]:
    """The most rows whose memory is within `workspace_bytes`, and within half of what is free.

    The other half is a margin, and is there for what the rest of the loss allocates before
    backward. The second result is for `refuse_coupling`, unless the trials cannot tell whether `fn`
    treats rows apart. The trials leave the random state and all gradients as they were.
    """
    count = len(operands[0])
    if count <= _FEWEST_ROWS:
        return _FEWEST_ROWS, None
    # The samples are spread out, because the rows at either end are often padding or masked.
    a, b, middle, c, d = ((2 * i + 1) * count // (2 * _SAMPLED_ROWS) for i in range(_SAMPLED_ROWS))
    # The first trial is not measured, since it pays for anything that is set up only once.
    swapped = _try(function, operands, [a, middle, d], backward=False)
    three = _try(function, operands, [b, middle, c], backward=function.grad)
    two = _try(function, operands, [b, middle], backward=function.grad)
    _check_same_kind(two.values, three.values)
    coupling = None
    if not any(trial.drew_random_numbers for trial in (swapped, three, two)):
        dtype = autocast_dtype(function.device) or operands[0].dtype
        coupled = _couples_rows(swapped.values, three.values, two.values, dtype)
        coupling = Download([coupled], coupled.device)
        if coupling.has_arrived():
            refuse_coupling(coupling)

    # Memory is linear in the rows at each moment, if both trials had the same moments.
    if len(two.levels) == len(three.levels):
        row_bytes = np.maximum(three.levels - two.levels, 1)
        fixed_bytes = np.maximum(three.levels - len(three.values) * row_bytes, 0)
    else:
        row_bytes = np.maximum(three.levels // len(three.values), 1)
        fixed_bytes = np.zeros_like(row_bytes)

    free_bytes -= count * three.values[0].nbytes
    if function.grad:
        # An input's gradient is there twice, while the tiles' parts are being joined.
        free_bytes -= 2 * sum(operand.nbytes for operand in operands if operand.requires_grad)
        free_bytes -= sum(head.sums.nbytes for head in function.heads)
    rows = np.minimum(workspace_bytes, (free_bytes - fixed_bytes) // 2) // row_bytes
    return max(_FEWEST_ROWS, int(rows.min(initial=count))), coupling


class _Trial(NamedTuple):
    values: Tensor
    levels: Ints  # the live bytes after each allocation and release
    drew_random_numbers: bool


def _try(
    function: RowFunction, operands: Sequence[Tensor], rows: list[int], *, backward: bool
) -> _Trial:
    """Runs on detached copies of `rows`, and differentiates only with respect to those."""
    samples, leaves = [], []
    for operand in operands:
        samples.append(concatenate([operand.detach()[row, None] for row in rows]))
        if backward and (operand.requires_grad or operand is operands[0]):
            leaves.append(samples[-1].requires_grad_())
    device, random = function.device, RandomState(function.device)
    with random.restored():
        with ledgers.meter(device, record=True) as meter, saving_as_usual():
            values = function(samples)
            if leaves and values.requires_grad:
                torch.autograd.grad(values, leaves, torch.ones_like(values), allow_unused=True)
        drew = not random.same_as(RandomState(device))
    return _Trial(values.detach().clone(), np.cumsum(meter.events(), dtype=np.int64), drew)


def _couples_rows(swapped: Tensor, three: Tensor, two: Tensor, dtype: torch.dtype) -> Tensor:
    """`swapped` has only its middle row in common with `three`, and `two` has the first two."""

    def moved(found: Tensor, expected: Tensor, tolerance: float, noise: float) -> Tensor:
        found, expected = _as_table(found), _as_table(expected)
        change = (found - expected).abs().sum(1)
        return change > tolerance * expected.abs().sum(1) + noise * expected.shape[1]

    coupled = moved(swapped[1:2], three[1:2], Tolerances.ROWS_SWAPPED, 0).any()
    if three.is_floating_point():
        noise = Tolerances.ROWS_COUNTED_ABSOLUTE.of(dtype)
        coupled |= moved(two, three[:2], Tolerances.ROWS_COUNTED, noise).all()
    return coupled


def refuse_coupling(coupling: Download) -> None:
    """Raises if the trials found that rows affect each other. It may wait for the trials."""
    [coupled] = coupling.arrays()
    if coupled:
        raise ValueError(
            "fn must treat rows apart, but it gave one row another value when the rows beside it "
            "were changed. It sees only a chunk at a time, so take any mean, count or shift over "
            "rows outside map_logits. Draw random numbers only from PyTorch's default generator."
        )


def map_tiles(function: RowFunction, operands: Sequence[Tensor], most_rows: int) -> Tensor:
    """`function(operands)`, from tiles of nearly equal size. No rows make one empty tile."""
    rows = len(operands[0])
    count = max(1, -(-rows // most_rows))
    sizes = [(rows + index) // count for index in range(count)]
    checks, result, start = PendingChecks(), None, 0
    for parts in zip(*(split(operand, sizes) for operand in operands), strict=True):
        values = _recomputed(function, parts, checks) if function.grad else function(parts)
        if result is None:
            result = values.new_empty(rows, *values.shape[1:])
        _check_same_kind(values, result)
        result = write_rows(result, slice(start, start + len(values)), values)
        start += len(values)
        del values  # it may be a view of the tile's logits
    assert result is not None
    if result.requires_grad:
        # The hook must not keep `fn` alive, with all that it closes over.
        result.register_hook(functools.partial(_begin_backward, function.heads))
    return result


def _recomputed(function: RowFunction, parts: Sequence[Tensor], checks: PendingChecks) -> Tensor:
    """`function(parts)`, with a graph that holds no tensor until backward reaches it."""
    comparison = Comparison(checks, function.device, lambda: RuntimeError(_UNREPEATABLE))

    def compare(again: Tensor) -> None:
        # A change moves both of a row's sums, so each gets half of the tolerance.
        comparison.compare([_row_sums(again)], Tolerances.REPEATED_ROWS.of(again.dtype) / 2)

    run = functools.partial(function, parts)
    with Recomputation(run, function.device, _REFUSALS, compare).recording():
        values = run()
    comparison.expect([_row_sums(values)])
    return values


def _row_sums(values: Tensor) -> Tensor:
    """The sums of each row's values, and of their magnitudes. The values may cancel, and only the
    magnitudes then say how much rounding to allow."""
    table = _as_table(values.detach()).nan_to_num(0, 0, 0)
    return concatenate([table.sum(1), table.abs_().sum(1)])


def _as_table(values: Tensor) -> Tensor:
    return values[..., None].flatten(1).float()


def _begin_backward(heads: Sequence[BoundHead], _gradient: Tensor) -> None:
    for head in heads:
        head.sums.begin_backward(1.0 if head.on_backward is None else head.on_backward())
