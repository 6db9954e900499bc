"""A recurrent scan along a tree: the model's own kernel, once for each launch of `segments.py`.

It is all ordinary autograd. A state that several branches start from is indexed once for each, so
its gradient is the sum of theirs.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from trainer_rank.planning.segments import Segment, launches
from trainer_rank.recurrence.walk import Walk
from trainer_rank.requests import Ints
from trainer_rank.utils.transfer import upload

# Where a state is: a source, and an index in it. Source 0 has zeros and then the carried states,
# and source `i + 1` has the final states of launch `i`.
_Place = tuple[int, int]


class Operand(NamedTuple):
    """One of a scan's arguments that has a value for each row."""

    rows: torch.Tensor  # [1, rows, ...]
    # A gate says how much a row changes the state. At a row where all gates are 0, it stays as it
    # is. This is a value of the gate at which the state lasts for many rows.
    mild_gate: float | None = None


@dataclass(frozen=True, eq=False)
class Scan:
    """One call of a recurrence, in a form that is the same for all kinds."""

    # Takes the operands as [segments, length, ...], `state=` and the options. It returns the
    # outputs and the final states.
    kernel: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    operands: Sequence[Operand]
    options: dict[str, Any]
    state_shape: tuple[int, ...]  # of one segment's
    block_rows: int  # the kernel pads a segment to a multiple of this


class _Start(NamedTuple):
    """Where a launch's initial states are."""

    sources: list[int]
    indices: torch.Tensor  # into those sources, joined


class _Schedule(NamedTuple):
    """The launches' padded segments, end to end, are the *slots*."""

    shapes: list[tuple[int, int]]  # the segments and the length of each launch
    starts: list[_Start]
    rows: torch.Tensor  # for each slot. Padding repeats its segment's last
    is_padding: torch.Tensor
    slots: torch.Tensor  # for each row
    exits: list[_Place]


def scan_along(walk: Walk, key: Hashable, scan: Scan) -> torch.Tensor:
    """Equals the outputs of `scan` for each request alone, as `[1, rows, ...]`."""
    schedule = walk.tables(_schedule, scan.block_rows)
    by_launch = zip(*(_batches(walk, schedule, one) for one in scan.operands), strict=True)
    zeros = torch.zeros(1, *scan.state_shape, dtype=torch.float32, device=walk.device)
    states, outputs = [_joined([zeros, *walk.entering(key)])], []
    for operands, start in zip(by_launch, schedule.starts, strict=True):
        initial = _joined([states[one] for one in start.sources]).index_select(0, start.indices)
        output, final = scan.kernel(*operands, state=initial, **scan.options)
        outputs.append(output.flatten(0, 1))
        states.append(final)
    for row, (source, index) in zip(walk.exits, schedule.exits, strict=True):
        walk.leave(key, row, states[source][index : index + 1])
    return _joined(outputs).index_select(0, schedule.slots).unsqueeze(0)


def _batches(walk: Walk, schedule: _Schedule, operand: Operand) -> list[torch.Tensor]:
    """One gather serves all the launches, so that backward scatters only once too."""
    slots = walk.own_rows(operand.rows).index_select(0, schedule.rows)
    if operand.mild_gate is not None:
        slots.masked_fill_(schedule.is_padding.view(-1, *[1] * (slots.ndim - 1)), 0)
    parts = slots.split([segments * length for segments, length in schedule.shapes])
    return [part.unflatten(0, shape) for part, shape in zip(parts, schedule.shapes, strict=True)]


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _schedule(walk: Walk, block_rows: int) -> _Schedule:
    planned = launches(walk.forks, block_rows)
    entries = {position: index for index, position in enumerate(walk.entries, 1)}
    sizes = [1 + len(entries), *(len(launch.segments) for launch in planned)]
    states: dict[int, _Place] = {}  # each segment's latest, by its last row
    unscanned: dict[Segment, Ints] = {}

    def initial_state(segment: Segment) -> _Place:
        if segment.last_row in states:
            return states[segment.last_row]
        if segment.parent is not None:
            return states[segment.parent.last_row]
        return 0, entries.get(int(walk.positions[segment.runs[0].start]), 0)

    shapes = [(len(launch.segments), launch.blocks * block_rows) for launch in planned]
    rows = np.empty(sum(segments * length for segments, length in shapes), np.int64)
    is_padding, slots = np.ones(len(rows), bool), np.empty(walk.rows, np.int64)
    starts, first = [], 0
    for source, (launch, (_, length)) in enumerate(zip(planned, shapes, strict=True), 1):
        starts.append(_start(list(map(initial_state, launch.segments)), sizes, walk.device))
        for index, segment in enumerate(launch.segments):
            if segment not in unscanned:
                runs = [np.arange(run.start, run.stop) for run in segment.runs]
                unscanned[segment] = np.concatenate(runs)
            own, unscanned[segment] = unscanned[segment][:length], unscanned[segment][length:]
            rows[first : first + length] = segment.last_row
            filled = np.arange(first, first + len(own))
            rows[filled], is_padding[filled], slots[own] = own, False, filled
            states[segment.last_row] = source, index
            first += length
    return _Schedule(
        shapes=shapes,
        starts=starts,
        rows=upload(rows, walk.device),
        is_padding=upload(is_padding, walk.device),
        slots=upload(slots, walk.device),
        exits=[states[row] for row in walk.exits],
    )


def _start(places: list[_Place], sizes: list[int], device: torch.device) -> _Start:
    """`sizes` are the numbers of states in each source."""
    sources = sorted({source for source, _ in places})
    offsets = np.cumsum([0, *(sizes[source] for source in sources[:-1])])
    offset_of = dict(zip(sources, offsets, strict=True))
    indices = np.array([offset_of[source] + index for source, index in places])
    return _Start(sources, upload(indices, device))
