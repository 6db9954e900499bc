"""Lays a child's tokens out as the model's rows, and says which keys each row may see.

A packed layout is one long sequence of rows in which a shared prefix appears once. The requests
`a b c` and `a b d e` become::

    row        0 1 2 3 4
    token      a b c d e
    position   0 1 2 2 3

with three blocks of attention. Rows 0-2 and rows 3-4 each attend causally to themselves, and rows
3-4 also attend to all of rows 0-1. A model that cannot be packed gets ordinary padded rows.

A `TreeMask` then narrows those blocks by the model's own mask rule, such as a sliding window.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from trainer_rank.carry.carry import ChunkCarry, NotChunkableError
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Ints, Media
from trainer_rank.utils.device import has_values, upload

if TYPE_CHECKING:
    from trainer_rank.attention.backend import AttentionPlan, Backend
    from trainer_rank.attention.carried import CarriedPlan
    from trainer_rank.attention.two_way import TwoWayPlan

# Profiles store these names. "cpu" and "plain" are the tiled back end with and without PyTorch's
# CPU kernel, and the others are the varlen back end's kernels.
KernelName = Literal["cpu", "flash", "flash3", "efficient", "plain"]

FLOAT32_BYTES = torch.float32.itemsize


class AttentionCall(NamedTuple):
    """What the temporaries of one layer's attention depend on, apart from the tree. With it their
    memory can be counted without the tensors.

    Profiles store these by position, so a new field goes last and has a default.
    """

    kernel: KernelName
    heads: int
    key_heads: int
    width: int
    value_width: int
    itemsize: int
    backward: bool = False
    softcap: bool = False
    dropout: bool = False
    window_size: int | None = None  # of a sliding or chunked layer
    tree: bool = True  # False for a padded model's own call, whose results the probe counts

    @classmethod
    def of(
        cls, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kernel: KernelName
    ) -> "AttentionCall":
        """The tensors have their heads on axis 1, and their width on the last."""
        return cls(kernel, q.shape[1], k.shape[1], q.shape[-1], v.shape[-1], q.element_size())

    @property
    def is_16_bit(self) -> bool:
        return self.itemsize < FLOAT32_BYTES

    @property
    def sum_itemsize(self) -> int:
        """Scores and sums are in float32 at least."""
        return max(FLOAT32_BYTES, self.itemsize)


@dataclass(frozen=True)
class Block:
    """Query rows that attend to key rows. The keys have consecutive positions."""

    queries: slice
    keys: slice


@dataclass(frozen=True, eq=False)
class Layout:
    """The model's input for one child, and where each request's tokens are in it."""

    tokens: Ints  # [1, rows] when packed, and otherwise [requests, longest]
    rows: list[Ints]  # for each request, the flat row of each position
    positions: Ints | None = None  # [rows], when packed
    blocks: tuple[Block, ...] = ()  # the causal ones come first, and cover each row once
    carry: ChunkCarry | None = None  # if it is a chunk. `rows` are then those of its pieces
    starts: Ints | None = None  # for each row of a chunk, the position at which its piece starts
    flash: str | None = None  # a later FlashAttention that the model asks for, by PyTorch's name
    # Set by a probe. Each attention call runs inside the context that this returns.
    observer: Callable[[AttentionCall], AbstractContextManager[None]] | None = None


def lay_out(tree: PrefixTree, carry: ChunkCarry | None = None) -> Layout:
    """With a `carry`, `tree` has the pieces of that chunk."""
    sequences = [request.tokens for request in tree.requests]
    if not tree.packed:
        return pad(sequences)
    order, shared, _ = tree.branching
    layout = pack([sequences[index] for index in order], shared)
    layout = replace(layout, rows=[layout.rows[place] for place in np.argsort(order)])
    if carry is None:
        return layout
    assert layout.positions is not None
    starts = np.empty(tree.rows, np.int64)
    for rows, start in zip(layout.rows, carry.chunk.starts, strict=True):
        starts[rows] = start
    return replace(layout, positions=starts + layout.positions, carry=carry, starts=starts)


def pad(sequences: list[Ints]) -> Layout:
    """Pads on the right, where a causal model cannot see it, by repeating the last token."""
    longest = max(map(len, sequences))
    tokens, rows = [], []
    for index, sequence in enumerate(sequences):
        tokens.append(np.pad(sequence, (0, longest - len(sequence)), mode="edge"))
        rows.append(index * longest + np.arange(len(sequence)))
    return Layout(np.stack(tokens), rows)


def pack(sequences: list[Ints], shared: list[int]) -> Layout:
    """Packs sequences that are in depth-first order.

    Sequence `i` has `shared[i]` tokens in common with the one before it, and adds only the rest.
    """
    rows: list[Ints] = []
    path: list[slice] = []  # the current sequence's rows, as runs of consecutive ones
    diagonal: list[slice] = []  # the runs that attend causally to themselves
    descendants: dict[tuple[int, int], slice] = {}  # a run of keys, and the rows below it
    end = 0
    for sequence, common in zip(sequences, shared, strict=True):
        own = slice(end, end + len(sequence) - common)
        end = own.stop
        inherited = rows[-1][:common] if common else np.arange(0)
        rows.append(np.concatenate([inherited, np.arange(own.start, own.stop)]))
        path = _first_rows(path, common)
        if own.start == own.stop:
            continue
        if path and path[-1].stop == own.start:  # it continues the last run
            diagonal[-1] = path[-1] = slice(diagonal[-1].start, own.stop)
        else:
            diagonal.append(own)
            path.append(own)
        for run in path[:-1]:
            first = descendants.get((run.start, run.stop), own).start
            descendants[run.start, run.stop] = slice(first, own.stop)
    pairs = list(zip(sequences, shared, strict=True))
    return Layout(
        tokens=np.concatenate([sequence[common:] for sequence, common in pairs])[None],
        rows=rows,
        positions=np.concatenate([np.arange(common, len(sequence)) for sequence, common in pairs]),
        blocks=(
            *(Block(run, run) for run in diagonal),
            *(Block(queries, slice(*keys)) for keys, queries in descendants.items()),
        ),
    )


def _first_rows(runs: list[slice], count: int) -> list[slice]:
    """The runs that hold the first `count` rows of `runs`."""
    kept = []
    for run in runs:
        if count <= 0:
            break
        kept.append(slice(run.start, min(run.stop, run.start + count)))
        count -= run.stop - run.start
    return kept


# transformers' form: (batch, head, query position, key position) to whether the key is visible.
# A rule may look positions up in a table with one entry for each row of the model's input, so only
# the host asks it about a position beyond those. On CUDA, such an index would end the process.
MaskRule = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_WHOLE_AXIS = (slice(None), slice(0, None))
_HAS_A_TABLE = "its mask rule looks each row up in a table"
_CPU = torch.device("cpu")


class NotPackableError(TrainerRankRuntimeSupportError):
    """The model asked for attention that a packed tree cannot give.

    The self-check catches this, and the model then runs as padded rows. It reaches the user only if
    the model asks for such attention with some tokens and not with others.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.add_note("The model cannot run these tokens as a packed prefix tree.")


class TreeMask:
    """Takes the place of the attention mask, for one kind of layer in one child.

    A row sees an unbroken run of positions on its own branch, which ends at the row itself. So the
    mask needs only two numbers for each row: the first position that it sees, and its own. It also
    keeps the plan that a back end makes from those, for all the layers that are given this mask.

    In a chunk, `positions` and `first_keys` count from the start of each piece, so that a back end
    sees an ordinary tree. `carried.py` adds the attention to what lies before those starts.
    """

    ndim = 4  # it passes for [batch, head, query, key], which transformers takes as finished

    def __init__(
        self, layout: Layout, rule: MaskRule, device: torch.device, window_size: int | None = None
    ) -> None:
        assert layout.positions is not None
        self.layout, self.device = layout, device
        self._starts = np.zeros_like(layout.positions) if layout.starts is None else layout.starts
        self.positions: Ints = layout.positions - self._starts
        self.window_size = window_size  # the most keys that a row sees. The rule decides which
        self._rule = rule
        self._plans: dict[Backend, AttentionPlan] = {}
        self.carried_plans: dict[Backend, CarriedPlan] = {}
        self.two_way: list[range] = []  # the rows of each image that attends both ways
        self.two_way_plans: dict[Backend, TwoWayPlan] = {}

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return 1, 1, len(self.positions), len(self.positions)

    def __getitem__(self, index: tuple[object, ...]) -> "TreeMask":
        """Some models cut the mask down to the rows that they keep, and here they keep all."""
        if not all(isinstance(part, slice) and part in _WHOLE_AXIS for part in index):
            raise NotPackableError("it cuts up its attention mask")
        return self

    @cached_property
    def first_keys(self) -> Ints:
        """The first position that each row sees. It is lazy, as models also make unused masks."""
        first: Ints = np.maximum(0, self.first_positions - self._starts)
        return first

    @cached_property
    def first_positions(self) -> Ints:
        """The same, counted from the start of the request even in a chunk."""
        rows, is_chunk = np.arange(len(self.positions)), self.layout.carry is not None
        try:
            first = _first_keys(self._rule, rows, _CPU)
        except NotPackableError:
            raise
        except RuntimeError:  # the rule has a table on the device, so the host has to wait for it
            if is_chunk:
                raise NotChunkableError(_HAS_A_TABLE) from None
            if not has_values(self.device):
                return np.maximum(0, self.positions + 1 - (self.window_size or len(rows)))
            first = _first_keys(self._rule, rows, self.device)
        if is_chunk:
            positions, of_row = np.unique(self.positions + self._starts, return_inverse=True)
            try:
                return _first_keys(self._rule, positions, _CPU)[of_row]
            except IndexError:
                raise NotChunkableError(_HAS_A_TABLE) from None
        return first[self.positions]

    @cached_property
    def has_window(self) -> bool:
        """Whether layers of this kind hide early keys, in this child or in a longer one."""
        return self.window_size is not None or bool(self.first_positions.any())

    def plan(self, backend: "Backend") -> "AttentionPlan":
        if backend not in self._plans:
            self._plans[backend] = backend.plan(self)
        return self._plans[backend]


@dataclass(frozen=True)
class RequestMask:
    """Takes the place of the mask that a multimodal model makes for one whole request."""

    rule: MaskRule
    device: torch.device
    ndim = 4

    def sees_next(self, positions: Ints, media: Media) -> NDArray[np.bool_]:
        """Whether each of these positions of a request with these media sees the one after it."""
        return self._sees(positions, positions + 1, media)

    def blocks(self, positions: Ints, first_positions: Ints, media: Media) -> list[range]:
        """The runs among these consecutive positions that attend both ways, as indices of them.
        Apart from that, each must see what it would as text: all from its first position on."""
        edges = np.flatnonzero(np.diff(self.sees_next(positions, media), prepend=0, append=0))
        blocks = [range(start, stop + 1) for start, stop in edges.reshape(-1, 2).tolist()]
        last_positions = positions.copy()
        for block in blocks:
            last_positions[block.start : block.stop] = positions[0] + block.stop - 1
            in_request = positions[0] + np.array(block)
            if block.stop > len(positions) or not np.isin(in_request, media.placeholders).all():
                raise NotPackableError("its text attends to later tokens")
        ends = np.concatenate([first_positions, last_positions])
        keys = np.concatenate([ends, first_positions - 1, last_positions + 1])
        is_seen = self._sees(np.tile(positions, 4), keys, media)
        if has_values(self.device) and (is_seen != (np.arange(len(keys)) < len(ends))).any():
            raise NotPackableError("its mask rule for media differs from that for text")
        return blocks

    def _sees(self, queries: Ints, keys: Ints, media: Media) -> NDArray[np.bool_]:
        """The rule has its table on the device, so the host has to wait for it."""
        inside = keys.clip(0, len(media.tokens) - 1)
        pairs = upload(np.stack([queries, inside]), self.device)
        zero = pairs.new_zeros(1)
        is_seen: NDArray[np.bool_] = self.rule(zero, zero, *pairs).cpu().numpy() & (keys == inside)
        return is_seen


def _first_keys(rule: MaskRule, positions: Ints, device: torch.device) -> Ints:
    """The first position that each of these ascending positions sees.

    Causal, sliding and chunked rules all show one unbroken run that ends at the query, so a binary
    search finds it without a square mask. Every row is checked for causality, and not only those of
    the longest branch: a rule's table may let any of them look ahead, as an image's tokens do.
    """
    queries = torch.from_numpy(positions).to(device)
    zero = queries.new_zeros(1)

    def visible(keys: torch.Tensor) -> torch.Tensor:
        return rule(zero, zero, queries, keys)

    if not visible(queries).all() or rule(zero, zero, queries[:-1], queries[1:]).any():
        raise NotPackableError("its mask rule is not causal")
    low, high = torch.zeros_like(queries), queries
    if not visible(low).all():
        for _ in range((int(positions[-1]) + 1).bit_length()):
            middle = (low + high) // 2
            seen = visible(middle)
            low, high = torch.where(seen, low, middle + 1), torch.where(seen, middle, high)
    return low.cpu().numpy()
