"""Checks that a scan's kernel really goes on from a state, and passes that state's gradient back.

A kernel may ignore the state that it is given, or treat it as a constant. Neither need show in a
model's outputs, whose state may fade within a few rows. So the kernel in use is given made-up
operands under which the state lasts, once whole and once in two padded parts.
"""

from dataclasses import replace
from typing import Any

import torch

from trainer_rank.recurrence.scan import Operand, Scan
from trainer_rank.utils.precision import gradient_mode, relative_difference
from trainer_rank.utils.torch_internals import leaves_of, map_leaves
from trainer_rank.utils.transfer import upload

_FIRST_ROWS, _SECOND_ROWS = 4, 3


class ScanCheck:
    """Keeps one of each kind of scan that a forward runs, without its activations or weights."""

    def __init__(self) -> None:
        self._scans: dict[object, Scan] = {}

    def add(self, scan: Scan) -> None:
        tensors = leaves_of([[one.rows for one in scan.operands], scan.options])
        forms = tuple((one.shape, one.dtype) for one in tensors if isinstance(one, torch.Tensor))
        with gradient_mode(True):  # a copy made in inference mode could not be saved for backward
            operands = [one._replace(rows=_copy(one.rows[:, :0])) for one in scan.operands]
            sample = replace(scan, operands=operands, options=map_leaves(_copy, scan.options))
        self._scans.setdefault((scan.kernel.__code__, forms), sample)

    @property
    def block_rows(self) -> int | None:
        return max((scan.block_rows for scan in self._scans.values()), default=None)

    def continue_exactly(self, tolerance: float) -> bool:
        """Whether each one's outputs and gradients are the same in two parts as in one."""
        try:
            return all(_same_in_parts(scan, tolerance) for scan in self._scans.values())
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError):  # a kernel may say that it has no such gradient
            return False


def _same_in_parts(scan: Scan, tolerance: float) -> bool:
    """The parts are differentiated one after the other, so that one block is alive at a time."""
    with gradient_mode(True):
        random = torch.Generator().manual_seed(0)
        whole = [_made_up(one, random) for one in scan.operands]
        first = [rows[:, :_FIRST_ROWS] for rows in whole]
        second = [rows[:, _FIRST_ROWS:] for rows in whole]
        zeros = torch.zeros(1, *scan.state_shape, dtype=torch.float32, device=whole[0].device)
        with torch.no_grad():
            weights = _made_up(Operand(_run(scan, whole, zeros)[0]), random)
            state = _run(scan, first, zeros)[1]
        expected, _ = _results(scan, whole, zeros, weights, zeros)
        late, state_gradient = _results(scan, second, state, weights[:, _FIRST_ROWS:], zeros)
        early, _ = _results(scan, first, zeros, weights[:, :_FIRST_ROWS], state_gradient)
    found = (torch.cat(parts, 1) for parts in zip(early, late, strict=True))
    return all(relative_difference(*two) <= tolerance for two in zip(found, expected, strict=True))


def _results(
    scan: Scan,
    operands: list[torch.Tensor],
    state: torch.Tensor,
    output_gradient: torch.Tensor,
    final_gradient: torch.Tensor,
) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The outputs with the operands' gradients, and then the initial state's gradient."""
    leaves = [one.detach().requires_grad_() for one in (*operands, state)]
    outputs, final = _run(scan, leaves[:-1], leaves[-1])
    loss = (outputs * output_gradient).sum() + (final * final_gradient).sum()
    *gradients, state_gradient = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [outputs.detach(), *gradients], state_gradient


def _run(
    scan: Scan, operands: list[torch.Tensor], state: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    padded = map(_with_a_row_of_padding, operands, scan.operands)
    outputs, final = scan.kernel(*padded, state=state, **scan.options)
    return outputs[:, :-1], final


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _made_up(like: Operand, random: torch.Generator) -> torch.Tensor:
    shape = 1, _FIRST_ROWS + _SECOND_ROWS, *like.rows.shape[2:]
    values = torch.rand(shape, generator=random, dtype=torch.float32, device="cpu")
    values = 2 * values - 1 if like.mild_gate is None else like.mild_gate * (values + 0.5)
    return upload(values.numpy(), like.rows.device).to(like.rows.dtype)


def _with_a_row_of_padding(rows: torch.Tensor, like: Operand) -> torch.Tensor:
    last = rows[:, -1:] if like.mild_gate is None else torch.zeros_like(rows[:, -1:])
    return torch.cat([rows, last], 1)
