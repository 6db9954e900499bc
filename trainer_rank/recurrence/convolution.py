"""A short causal convolution along a tree, in one launch.

Each branch is preceded by the few rows before it in its own requests, and the model's kernel runs
over all of that as one *stream*. With a kernel of width 3, `a b c` and `a b d` become::

    rows       a b c d
    stream     0 0 a b c a b d
    results        a b c     d
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch

from trainer_rank.planning.segments import NO_PARENT
from trainer_rank.recurrence.walk import Walk
from trainer_rank.utils.transfer import upload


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
    depends on its own row and the `reach` rows before it."""
    stream = walk.tables(_stream, reach)
    rows = walk.own_rows(inputs.mT)
    if carried := walk.entering(key):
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
