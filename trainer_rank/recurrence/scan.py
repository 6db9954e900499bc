"""A recurrent scan along a tree: the model's own kernel, once for each launch of `segments.py`.

It is all ordinary autograd. A state that several branches start from is indexed once for each, so
its gradient is the sum of theirs.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from trainer_rank.planning.segments import Segment, launches, levels
from trainer_rank.recurrence.walk import Walk
from trainer_rank.requests import Ints
from trainer_rank.utils.spans import spans
from trainer_rank.utils.transfer import upload

# Where a state is: a source, and an index in it. Source 0 has zeros and then the carried states,
# and source `i + 1` has the final states of launch `i`.
_Place = tuple[int, int]
# CUDA's limit on a grid's second axis, along which a kernel may lay its segments and their heads.
_MAX_GRID = 65_535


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
    block_rows: int  # the kernel works on this many rows of a segment at once
    # Whether the kernel takes segments of any lengths as [1, rows, ...], with their `boundaries`.
    # flash-linear-attention then compiles once, and not once for each number of segments.
    varlen: bool = False


class _Start(NamedTuple):
    """Where a launch's initial states are."""

    sources: list[int]
    indices: torch.Tensor  # into those sources, joined


class _Call(NamedTuple):
    """One launch, as the kernel gets it."""

    shape: tuple[int, int]  # the first two axes of its operands
    start: _Start
    boundaries: dict[str, torch.Tensor]


class _Schedule(NamedTuple):
    """The launches' segments, end to end and with any padding, are the *slots*."""

    calls: list[_Call]
    exits: list[_Place]
    # These are None if the slots are the rows themselves, as when nothing forks.
    rows: torch.Tensor | None  # for each slot. Padding repeats its segment's last
    slots: torch.Tensor | None  # for each row
    is_padding: torch.Tensor | None  # None for a varlen kernel


def scan_along(walk: Walk, key: Hashable, scan: Scan) -> torch.Tensor:
    """Equals the outputs of `scan` for each request alone, as `[1, rows, ...]`."""
    if scan.varlen:
        schedule = walk.tables(_by_level, scan.block_rows, _MAX_GRID // scan.state_shape[0])
    else:
        schedule = walk.tables(_in_batches, scan.block_rows)
    by_launch = zip(*(_parts(walk, schedule, one) for one in scan.operands), strict=True)
    zeros = torch.zeros(1, *scan.state_shape, dtype=torch.float32, device=walk.device)
    states, outputs = [_joined([zeros, *walk.entering(key)])], []
    for operands, (_, start, bounds) in zip(by_launch, schedule.calls, strict=True):
        initial = _joined([states[one] for one in start.sources]).index_select(0, start.indices)
        output, final = scan.kernel(*operands, state=initial, **scan.options | bounds)
        outputs.append(output.flatten(0, 1))
        states.append(final)
    for row, (source, index) in zip(walk.exits, schedule.exits, strict=True):
        walk.leave(key, row, states[source][index : index + 1])
    if schedule.slots is None:
        return _joined(outputs).unsqueeze(0)
    return _joined(outputs).index_select(0, schedule.slots).unsqueeze(0)


def boundaries(
    lengths: Sequence[int], block_rows: int, device: torch.device
) -> dict[str, torch.Tensor]:
    """The keywords that tell a varlen kernel where its segments are. Without the last two, it would
    wait for the device in order to list each segment's blocks."""
    offsets = np.cumsum([0, *lengths])
    counts = -(-np.array(lengths) // block_rows)
    segments = np.repeat(np.arange(len(lengths)), counts)
    blocks = np.arange(len(segments)) - (counts.cumsum() - counts)[segments]
    return {
        "cu_seqlens": upload(offsets, device),
        "cu_seqlens_cpu": torch.from_numpy(offsets),
        "chunk_indices": upload(np.stack([segments, blocks], 1), device),
    }


def _parts(walk: Walk, schedule: _Schedule, operand: Operand) -> list[torch.Tensor]:
    """One gather serves all the launches, so that backward scatters only once too."""
    rows = walk.own_rows(operand.rows)
    if schedule.rows is None:
        # The kernel would copy most operands anyway. A probe must see a copy, as it never forks.
        slots = rows.clone(memory_format=torch.contiguous_format)
    else:
        slots = rows.index_select(0, schedule.rows)
    if operand.mild_gate is not None and schedule.is_padding is not None:
        slots.masked_fill_(schedule.is_padding.view(-1, *[1] * (slots.ndim - 1)), 0)
    shapes = [call.shape for call in schedule.calls]
    parts = slots.split([segments * length for segments, length in shapes])
    return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _by_level(walk: Walk, block_rows: int, most_segments: int) -> _Schedule:
    planned = [
        {segment: segment.length for segment in level[some]}
        for level in levels(walk.forks)
        for some in spans(len(level), most_segments)
    ]
    return _schedule(walk, planned, block_rows, varlen=True)


def _in_batches(walk: Walk, block_rows: int) -> _Schedule:
    batches = launches(walk.forks, block_rows)
    planned = [dict.fromkeys(segments, blocks * block_rows) for segments, blocks in batches]
    return _schedule(walk, planned, block_rows, varlen=False)


def _schedule(
    walk: Walk, planned: list[dict[Segment, int]], block_rows: int, *, varlen: bool
) -> _Schedule:
    """`planned` has, for each launch, the slots that it gives each of its segments."""
    entries = {position: index for index, position in enumerate(walk.entries, 1)}
    sizes = [1 + len(entries), *map(len, planned)]
    states: dict[int, _Place] = {}  # each segment's latest, by its last row
    unscanned: dict[Segment, Ints] = {}

    def initial_state(segment: Segment) -> _Place:
        if segment.last_row in states:
            return states[segment.last_row]
        if segment.parent is not None:
            return states[segment.parent.last_row]
        return 0, entries.get(int(walk.positions[segment.runs[0].start]), 0)

    rows = np.empty(sum(sum(launch.values()) for launch in planned), np.int64)
    is_padding, slots = np.ones(len(rows), bool), np.empty(walk.rows, np.int64)
    calls, first = [], 0
    for source, launch in enumerate(planned, 1):
        start = _start(list(map(initial_state, launch)), sizes, walk.device)
        lengths = list(launch.values())
        if varlen:
            bounds = boundaries(lengths, block_rows, walk.device)
            calls.append(_Call((1, sum(lengths)), start, bounds))
        else:
            calls.append(_Call((len(lengths), lengths[0]), start, {}))
        for index, (segment, length) in enumerate(launch.items()):
            if segment not in unscanned:
                runs = [np.arange(run.start, run.stop) for run in segment.runs]
                unscanned[segment] = np.concatenate(runs)
            own, unscanned[segment] = unscanned[segment][:length], unscanned[segment][length:]
            rows[first : first + length] = segment.last_row
            filled = np.arange(first, first + len(own))
            rows[filled], is_padding[filled], slots[own] = own, False, filled
            states[segment.last_row] = source, index
            first += length
    in_order = varlen and np.array_equal(rows, np.arange(walk.rows))
    return _Schedule(
        calls=calls,
        exits=[states[row] for row in walk.exits],
        rows=None if in_order else upload(rows, walk.device),
        slots=None if in_order else upload(slots, walk.device),
        is_padding=None if varlen else upload(is_padding, walk.device),
    )


def _start(places: list[_Place], sizes: list[int], device: torch.device) -> _Start:
    """`sizes` are the numbers of states in each source."""
    sources = sorted({source for source, _ in places})
    offsets = np.cumsum([0, *(sizes[source] for source in sources[:-1])])
    offset_of = dict(zip(sources, offsets, strict=True))
    indices = np.array([offset_of[source] + index for source, index in places])
    return _Start(sources, upload(indices, device))
