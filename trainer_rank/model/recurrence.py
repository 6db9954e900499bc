"""Convolutions and scans along a packed prefix tree, with their state forked at each branch.

A hybrid's recurrent layers mix neighbouring rows, so they must follow the tree. `mixers.py` diverts
their two operations here, and both still call the model's own kernel:

- `convolve` runs a short causal convolution, in one launch.
- `scan_along` runs a recurrence, once for each launch that `planning/segments.py` plans.

It is all ordinary autograd. A state that several branches start from is indexed once for each, so
its gradient is the sum of theirs.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from trainer_rank.attention.layout import Layout, NotPackableError
from trainer_rank.planning.segments import NO_PARENT, Forks, Segment, launches, levels
from trainer_rank.requests import Ints
from trainer_rank.utils.device import upload
from trainer_rank.utils.sizes import spans

T = TypeVar("T")
# Where a state is: a source, and an index in it. Source 0 has zeros and then the carried states,
# and source `i + 1` has the final states of launch `i`.
_Place = tuple[int, int]
# CUDA's limit on a grid's second axis, along which a kernel may lay its segments and their heads.
_MAX_GRID = 65_535


class Walk:
    """One child's tree, as all the recurrent layers of its forward go through it.

    If the child is a chunk, it starts from carried state at its `entries`, and hands state on after
    its `exits`. A `key` says whose state that is.
    """

    def __init__(self, layout: Layout, device: torch.device) -> None:
        assert layout.positions is not None
        self.positions, self.rows, self.device = layout.positions, len(layout.positions), device
        self.entries: list[int] = []  # positions
        self.exits: list[int] = []  # rows
        self._paths, self._carry = layout.rows, layout.carry
        self._tables: dict[Hashable, Any] = {}
        if layout.carry is not None:
            chunk = layout.carry.chunk
            path, start = layout.rows[chunk.handed_on], chunk.starts[chunk.handed_on]
            self.entries = sorted(set(chunk.starts.tolist()) - {0})
            self.exits = [int(path[position - 1 - start]) for position in chunk.exits]

    @cached_property
    def parents(self) -> Ints:
        """The row before each row in its requests."""
        parents = np.full(self.rows, NO_PARENT)
        for path in self._paths:
            parents[path[1:]] = path[:-1]
        return parents

    @cached_property
    def forks(self) -> Forks:
        follows = (self.parents == np.arange(self.rows) - 1) & (self.parents != NO_PARENT)
        firsts = np.flatnonzero(~follows)
        parents = dict(zip(firsts.tolist(), self.parents[firsts].tolist(), strict=True))
        return Forks(self.rows, parents, frozenset(self.exits))

    def tables(self, make: Callable[..., T], *sizes: int) -> T:
        """`make(self, *sizes)`, which is computed and uploaded once for all the layers."""
        if (make, sizes) not in self._tables:
            self._tables[make, sizes] = make(self, *sizes)
        tables: T = self._tables[make, sizes]
        return tables

    def entering(self, key: Hashable) -> list[torch.Tensor]:
        """A layer's state at each of `entries`."""
        carry = self._carry
        return [carry.state_at(key, position)[0] for position in self.entries] if carry else []

    def leave(self, key: Hashable, row: int, state: torch.Tensor) -> None:
        """Hands on a layer's state after one of `exits`."""
        assert self._carry is not None
        self._carry.hand_on(key, int(self.positions[row]) + 1, [state])

    def own_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """A `[1, rows, ...]` operand without its first axis."""
        if tensor.shape[:2] != (1, self.rows):
            raise NotPackableError("a recurrent layer runs over something other than its tokens")
        return tensor.squeeze(0)


class _Stream(NamedTuple):
    sources: torch.Tensor  # for each place, a row of the child's, or of the state after those
    is_zero: torch.Tensor  # [places, 1], for those before a request's first token
    places: torch.Tensor  # of each row
    exit_places: list[int]


def convolve(
    walk: Walk,
    key: Hashable,
    kernel: Callable[[torch.Tensor], torch.Tensor],
    inputs: torch.Tensor,
    reach: int,
) -> torch.Tensor:
    """Equals `kernel(inputs)` for each request alone. Both are `[1, channels, rows]`, and a result
    depends on its own row and the `reach` rows before it.

    Each branch is preceded by the few rows before it in its own requests, and the kernel runs over
    all of that as one *stream*. With a reach of 2, `a b c` and `a b d` become::

        rows       a b c d
        stream     0 0 a b c a b d
        results        a b c     d
    """
    stream = walk.tables(_stream, reach)
    rows = walk.own_rows(inputs.mT)
    carried = walk.entering(key)
    if carried:
        rows = torch.cat([rows, *carried])
    streamed = rows.index_select(0, stream.sources).masked_fill_(stream.is_zero, 0)
    for row, place in zip(walk.exits, stream.exit_places, strict=True):
        walk.leave(key, row, streamed[place + 1 - reach : place + 1])
    results = kernel(streamed.unsqueeze(0).mT).mT.squeeze(0)
    return results.index_select(0, stream.places).unsqueeze(0).mT


def _stream(walk: Walk, reach: int) -> _Stream:
    # The carried rows come after the child's own: `reach` of them for each entry, oldest first.
    carried = walk.rows + np.arange(reach * len(walk.entries)).reshape(len(walk.entries), reach)
    parents = np.concatenate([walk.parents, carried.ravel() - 1, [NO_PARENT]])
    for position, context in zip(walk.entries, carried, strict=True):
        roots = (walk.parents == NO_PARENT) & (walk.positions == position)
        parents[np.flatnonzero(roots)] = context[-1]

    firsts, rows = np.array(list(walk.forks.parents)), np.arange(walk.rows)
    places = rows + reach * np.searchsorted(firsts, rows, side="right")
    sources = np.empty(places[-1] + 1, np.int64)
    sources[places] = rows
    ancestors = firsts
    for distance in range(1, reach + 1):
        ancestors = parents[ancestors]  # `NO_PARENT` is the last index, and stays as it is
        sources[places[firsts] - distance] = ancestors
    return _Stream(
        sources=upload(np.maximum(sources, 0), walk.device),
        is_zero=upload(sources[:, None] == NO_PARENT, walk.device),
        places=upload(places, walk.device),
        exit_places=places[list(walk.exits)].tolist(),
    )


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


class _InitialStates(NamedTuple):
    """Where a launch's initial states are."""

    sources: list[int]
    indices: torch.Tensor  # into those sources, joined


class _Launch(NamedTuple):
    """One launch, as the kernel gets it."""

    shape: tuple[int, int]  # the first two axes of its operands
    start: _InitialStates
    boundaries: dict[str, torch.Tensor]


class _Schedule(NamedTuple):
    """The launches' segments, end to end and with any padding, are the *slots*."""

    launches: list[_Launch]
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
    by_launch = zip(*(_parts(walk, schedule, operand) for operand in scan.operands), strict=True)
    zeros = torch.zeros(1, *scan.state_shape, dtype=torch.float32, device=walk.device)
    states, outputs = [_joined([zeros, *walk.entering(key)])], []
    for operands, (_, start, bounds) in zip(by_launch, schedule.launches, strict=True):
        initial = _joined([states[i] for i in start.sources]).index_select(0, start.indices)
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
    shapes = [launch.shape for launch in schedule.launches]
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
        start = _initial_states(list(map(initial_state, launch)), sizes, walk.device)
        lengths = list(launch.values())
        if varlen:
            bounds = boundaries(lengths, block_rows, walk.device)
            calls.append(_Launch((1, sum(lengths)), start, bounds))
        else:
            calls.append(_Launch((len(lengths), lengths[0]), start, {}))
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
        launches=calls,
        exits=[states[row] for row in walk.exits],
        rows=None if in_order else upload(rows, walk.device),
        slots=None if in_order else upload(slots, walk.device),
        is_padding=None if varlen else upload(is_padding, walk.device),
    )


def _initial_states(places: list[_Place], sizes: list[int], device: torch.device) -> _InitialStates:
    """`sizes` are the numbers of states in each source."""
    sources = sorted({source for source, _ in places})
    offsets = np.cumsum([0, *(sizes[source] for source in sources[:-1])])
    offset_of = dict(zip(sources, offsets, strict=True))
    indices = np.array([offset_of[source] + index for source, index in places])
    return _InitialStates(sources, upload(indices, device))
