"""Checks what a scan's kernel really does with the state and the boundaries that it is given.

A kernel may ignore the state, treat it as a constant, or drop the keywords that keep segments
apart. None of that need show in a model's outputs, whose state may fade within a few rows. So the
kernel in use is given made-up operands under which the state lasts, once whole and once in parts.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trainer_rank.model.recurrence import Operand, Scan, boundaries
from trainer_rank.utils.checking import Tolerances, agree, problem_in
from trainer_rank.utils.device import upload
from trainer_rank.utils.precision import gradient_mode
from trainer_rank.utils.torch_internals import leaves_of, map_leaves

_FIRST_ROWS, _SECOND_ROWS = 4, 3


class ScanCheck:
    """Keeps one of each kind of scan that a forward runs, without its activations or weights."""

    def __init__(self) -> None:
        self._scans: dict[object, Scan] = {}

    def add(self, scan: Scan) -> None:
        with gradient_mode(True):  # a copy made in inference mode could not be saved for backward
            operands = [part._replace(rows=_copy(part.rows[:, :0])) for part in scan.operands]
            sample = replace(scan, operands=operands, options=map_leaves(_copy, scan.options))
        self._scans.setdefault((scan.kernel.__code__, forms_of(sample)), sample)

    @property
    def block_rows(self) -> int | None:
        return max((scan.block_rows for scan in self._scans.values()), default=None)

    @property
    def varlen(self) -> bool:
        return any(scan.varlen for scan in self._scans.values())

    def problem(self, tolerance: float) -> str | None:
        """None if each one's outputs and gradients are the same in two parts as in one. Otherwise
        it completes "its recurrent kernel"."""
        for scan in self._scans.values():
            if problem := problem_in(partial(_difference_in_parts, scan, tolerance)):
                return problem
        return None


def forms_of(scan: Scan) -> Hashable:
    """What tells one kind of call of a kernel from another, whatever its number of rows."""
    values = leaves_of([[operand.rows[0, :0] for operand in scan.operands], scan.options])
    tensors = filter(torch.is_tensor, values)
    return tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)


def problem_as_varlen(scan: Scan) -> str | None:
    """None if the kernel keeps a launch's segments apart, and starts each from its own state."""
    return problem_in(partial(_difference_as_varlen, scan))


@torch.no_grad()
def _difference_as_varlen(scan: Scan) -> str | None:
    """Runs a sequence's second part and then its first in one launch. A kernel that ran on from one
    into the other would give the whole sequence's results only in the opposite order."""
    second_rows = scan.block_rows + _SECOND_ROWS
    whole, zeros = _sample(scan, _FIRST_ROWS + second_rows, torch.Generator().manual_seed(0))
    _, middle = _varlen(scan, [rows[:, :_FIRST_ROWS] for rows in whole], zeros, [_FIRST_ROWS])
    swapped = [rows.roll(-_FIRST_ROWS, 1) for rows in whole]
    found, finals = _varlen(scan, swapped, torch.cat([middle, zeros]), [second_rows, _FIRST_ROWS])
    expected, final = _varlen(scan, whole, zeros, [_FIRST_ROWS + second_rows])
    pairs = (found.roll(_FIRST_ROWS, 1), expected), (finals, torch.cat([final, middle]))
    if all(agree(*pair, Tolerances.VARLEN_SCAN) for pair in pairs):
        return None
    return "does not keep the segments of one launch apart"


def _varlen(
    scan: Scan, operands: list[torch.Tensor], states: torch.Tensor, lengths: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    bounds = boundaries(lengths, scan.block_rows, states.device)
    return scan.kernel(*operands, state=states, **scan.options | bounds)


def _difference_in_parts(scan: Scan, tolerance: float) -> str | None:
    """The parts are differentiated one after the other, so that one block is alive at a time."""
    with gradient_mode(True):
        random = torch.Generator().manual_seed(0)
        whole, zeros = _sample(scan, _FIRST_ROWS + _SECOND_ROWS, random)
        first = [rows[:, :_FIRST_ROWS] for rows in whole]
        second = [rows[:, _FIRST_ROWS:] for rows in whole]
        with torch.no_grad():
            outputs = _run(scan, whole, zeros)[0]
            weights = _made_up(Operand(outputs), outputs.shape[1], random)
            state = _run(scan, first, zeros)[1]
        expected, _ = _results(scan, whole, zeros, weights, zeros)
        late, state_gradient = _results(scan, second, state, weights[:, _FIRST_ROWS:], zeros)
        early, _ = _results(scan, first, zeros, weights[:, :_FIRST_ROWS], state_gradient)
    if zeros.is_cuda:
        tolerance = max(tolerance, Tolerances.SCAN_ON_CUDA)
    for *parts, wanted in zip(early, late, expected, strict=True):
        if not agree(torch.cat(parts, 1), wanted, tolerance):
            return "does not go on from a given state with exact results and gradients"
    return None


def _results(
    scan: Scan,
    operands: list[torch.Tensor],
    state: torch.Tensor,
    output_gradient: torch.Tensor,
    final_gradient: torch.Tensor,
) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The outputs with the operands' gradients, and then the initial state's gradient."""
    leaves = [tensor.detach().requires_grad_() for tensor in (*operands, state)]
    outputs, final = _run(scan, leaves[:-1], leaves[-1])
    loss = (outputs * output_gradient).sum() + (final * final_gradient).sum()
    *gradients, state_gradient = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [outputs.detach(), *gradients], state_gradient


def _run(
    scan: Scan, operands: list[torch.Tensor], state: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """One segment, beside what a tree may put with it: another segment, or padding."""
    if scan.varlen:
        rows = operands[0].shape[1]
        beside = [torch.cat([operand.detach().flip(1), operand], 1) for operand in operands]
        states = torch.cat([torch.ones_like(state), state])
        outputs, finals = _varlen(scan, beside, states, [rows, rows])
        return outputs[:, rows:], finals[1:]
    padded = map(_with_a_row_of_padding, operands, scan.operands)
    outputs, final = scan.kernel(*padded, state=state, **scan.options)
    return outputs[:, :-1], final


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _sample(
    scan: Scan, rows: int, random: torch.Generator
) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Made-up operands, and a state of zeros."""
    operands = [_made_up(operand, rows, random) for operand in scan.operands]
    zeros = torch.zeros(1, *scan.state_shape, dtype=torch.float32, device=operands[0].device)
    return operands, zeros


def _made_up(like: Operand, rows: int, random: torch.Generator) -> torch.Tensor:
    shape = 1, rows, *like.rows.shape[2:]
    values = torch.rand(shape, generator=random, dtype=torch.float32, device="cpu")
    values = 2 * values - 1 if like.mild_gate is None else like.mild_gate * (values + 0.5)
    return upload(values.numpy(), like.rows.device).to(like.rows.dtype)


def _with_a_row_of_padding(rows: torch.Tensor, like: Operand) -> torch.Tensor:
    last = rows[:, -1:] if like.mild_gate is None else torch.zeros_like(rows[:, -1:])
    return torch.cat([rows, last], 1)
