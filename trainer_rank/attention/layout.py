"""Lays a child's tokens out as the rows that the model is given.

A packed layout is one long sequence of rows in which a shared prefix appears once. The requests
`a b c` and `a b d e` become::

    row        0 1 2 3 4
    token      a b c d e
    position   0 1 2 2 3

with three blocks of attention. Rows 0-2 and rows 3-4 each attend causally to themselves, and rows
3-4 also attend to all of rows 0-1. A model that cannot be packed gets ordinary padded rows.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from trainer_rank.attention.call import AttentionCall
from trainer_rank.carry.carry import Carry
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Ints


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
    carry: Carry | None = None  # if it is a chunk. `rows` are then those of its pieces
    starts: Ints | None = None  # for each row of a chunk, the position at which its piece starts
    flash: str | None = None  # a later FlashAttention that the model asks for, by PyTorch's name
    # Set by a probe. Each attention call runs inside the context that this returns.
    observer: Callable[[AttentionCall], AbstractContextManager[None]] | None = None


def lay_out(tree: PrefixTree, carry: Carry | None = None) -> Layout:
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
    tokens = np.stack([np.pad(one, (0, longest - len(one)), mode="edge") for one in sequences])
    return Layout(tokens, [i * longest + np.arange(len(one)) for i, one in enumerate(sequences)])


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
