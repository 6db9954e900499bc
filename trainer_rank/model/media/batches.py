"""Divides a processor's output for a batch into the media of each of its rows.

The images are in the order of the rows, but nothing says how many each row has. The placeholders
tell: every way of counting that processors are known to use is tried, until one accounts for each
row's exactly. A wrong count cannot pass, since the model later checks each row's placeholders.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from trainer_rank.model.media.pieces import piece_starts
from trainer_rank.requests import Ints


def modality_of(name: str) -> str:
    """Which kind of placeholder a processor's entry belongs to."""
    if "video" in name or name == "second_per_grid_ts":
        return "video"
    return (
        "audio" if any(word in name for word in ("audio", "feature", "input_values")) else "image"
    )


def split_by_rows(
    entries: Mapping[str, Any], rows: Sequence[Ints], placeholder_ids: Mapping[str, int]
) -> list[dict[str, Any]]:
    """Each row's share of the `entries`, none of which has a value for each token. `rows` are the
    token ids. It raises `ValueError` if the entries cannot be divided."""
    shares: list[dict[str, Any]] = [{} for _ in rows]
    for modality in sorted(set(map(modality_of, entries))):
        own = {name: value for name, value in entries.items() if modality_of(name) == modality}
        token = placeholder_ids.get(modality, placeholder_ids.get("image", -1))
        marks = [row == token for row in rows]
        for share, found in zip(shares, _split(own, marks), strict=True):
            share.update(found)
    return shares


def _split(entries: dict[str, Any], marks: Sequence[Any]) -> list[dict[str, Any]]:
    counts = np.array([marked.sum() for marked in marks])
    if np.count_nonzero(counts) == 1 and (len(counts) == 1 or not _is_padded(entries, counts)):
        return [entries if count else {} for count in counts]
    sized = {name: value for name, value in entries.items() if hasattr(value, "__len__")}
    starts = piece_starts(list(sized.values()))
    if starts is None:  # beside those for each image, some may be for each row
        starts = piece_starts([value for value in sized.values() if len(value) != len(counts)])
    cuts = None
    if starts is not None and counts.any():
        cuts = next(_possible_cuts(sized, min(starts), counts, marks), None)
    if starts is None or cuts is None:
        raise ValueError(
            f"{', '.join(entries)} cannot be divided among the {len(counts)} rows of input_ids, "
            f"which have {counts.sum():,} placeholders for them"
        )

    def share(value: Any, row: int, first: int, stop: int) -> Any:
        if not hasattr(value, "__len__"):
            return value
        own = starts.get(len(value))
        return value[row : row + 1] if own is None else value[own[first] : own[stop]]

    return [
        {name: share(value, row, *span) for name, value in entries.items()} if counts[row] else {}
        for row, span in enumerate(pairwise(cuts))
    ]


def _possible_cuts(
    entries: Mapping[str, Any], pieces: int, counts: Ints, marks: Sequence[Any]
) -> Iterator[Sequence[int]]:
    """The number of pieces before each row, and then that of all."""
    if pieces == len(counts) and (counts.all() or _is_padded(entries, counts)):
        yield range(pieces + 1)
    ends = np.cumsum([0, *counts])
    for weights in _weights(entries, pieces):
        sums = np.cumsum([0, *weights])
        cuts = np.searchsorted(sums * ends[-1], ends * sums[-1])
        if sums[-1] and (sums[cuts] * ends[-1] == ends * sums[-1]).all():
            yield cuts.tolist()
    runs = [np.count_nonzero(np.diff(marked, prepend=0) == 1) for marked in marks]
    if sum(runs) == pieces:
        yield np.cumsum([0, *runs]).tolist()
    if pieces == np.count_nonzero(counts):
        yield np.cumsum([0, *(counts > 0)]).tolist()


def _weights(entries: Mapping[str, Any], pieces: int) -> Iterator[Sequence[int]]:
    """Numbers to which the pieces' placeholders may be proportional: a grid's product, a mask's
    sum, or the same for each."""
    for value in entries.values():
        is_table = torch.is_tensor(value) and value.ndim > 1 and not value.is_floating_point()
        if is_table and len(value) == pieces:
            table = value.flatten(1).cpu().long()
            yield (table.prod(1) if table.shape[1] <= 3 else table.gt(0).sum(1)).tolist()
    yield [1] * pieces


def _is_padded(entries: Mapping[str, Any], counts: Ints) -> bool:
    """Whether there is an entry for each row, with zeros for the rows that have no placeholder."""
    signals = [v for v in entries.values() if torch.is_tensor(v) and v.is_floating_point()]
    without = np.flatnonzero(counts == 0).tolist()
    return all(len(signal) == len(counts) and not signal[without].any() for signal in signals)
