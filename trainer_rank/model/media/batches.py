"""Divides a processor's output for a batch into the media of each of its rows.

The images are in the order of the rows, but few processors say how many each row has. The
placeholders tell: every way of counting that processors are known to use is tried, until one
accounts for each row's exactly. A wrong count cannot pass, since the model later checks each row's.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import torch

from trainer_rank.media import is_per_token
from trainer_rank.model.discovery import without_peft
from trainer_rank.model.media.front_end import placeholder_ids as placeholder_ids_of
from trainer_rank.model.media.pieces import piece_starts
from trainer_rank.requests import Ints

_MEDIA_WORDS = ("pixel", "image", "video", "audio")
_OF_THE_HEAD = ("labels", "logits_to_keep", "return_dict")


@dataclass(frozen=True, eq=False)
class ByRow:
    """One entry of a batch's media, divided. It may stand for that entry in the batch."""

    shares: Sequence[Any]  # None for a row without any. Rows with equal media may have one object
    placeholders: Sequence[int]  # how many each row has for this kind of media

    def of_rows(self, rows: Iterable[int]) -> Self:
        rows = list(rows)
        return type(self)([self.shares[i] for i in rows], [self.placeholders[i] for i in rows])

    def joined(self) -> Any:
        """The entry as the model takes it, or None if no row has a share."""
        present = [share for share in self.shares if share is not None]
        if not present or not _is_sized(present[0]):
            return next(iter(present), None)
        return torch.cat(present) if torch.is_tensor(present[0]) else list(chain(*present))


def media_names(model: Any, names: Iterable[str]) -> list[str]:
    """Those of a batch's `names` that are media for this unwrapped model, and have no value for
    each token. They say so, or else its forward takes them and its language model's does not."""
    names = [name for name in names if not is_per_token(name) and name not in _OF_THE_HEAD]
    if not names or not placeholder_ids_of(model.config):
        return []
    top: Any = without_peft(model)
    outer, inner = (inspect.signature(type(m).forward).parameters for m in (top, top.get_decoder()))
    own = {name for name in outer.keys() - inner.keys() if not name.startswith("output_")}
    return [name for name in names if name in own or any(word in name for word in _MEDIA_WORDS)]


def modality_of(name: str) -> str:
    """Which kind of placeholder a processor's entry belongs to."""
    if "video" in name or name == "second_per_grid_ts":
        return "video"
    is_audio = any(word in name for word in ("audio", "feature", "input_values"))
    return "audio" if is_audio and "image" not in name else "image"


def split_by_rows(
    entries: Mapping[str, Any], rows: Sequence[Ints], placeholder_ids: Mapping[str, int]
) -> list[dict[str, Any]]:
    """Each row's share of the `entries`, which are as for `divide`."""
    divided = divide(entries, rows, placeholder_ids).items()
    return [
        {name: entry.shares[row] for name, entry in divided if entry.shares[row] is not None}
        for row in range(len(rows))
    ]


def divide(
    entries: Mapping[str, Any], rows: Sequence[Ints], placeholder_ids: Mapping[str, int]
) -> dict[str, ByRow]:
    """Divides the `entries`, none of which has a value for each token. `rows` are the token ids.
    It raises `ValueError` if the entries do not suit their placeholders."""
    divided = {name: value for name, value in entries.items() if isinstance(value, ByRow)}
    for modality in sorted(set(map(modality_of, entries.keys() - divided))):
        own = {name: value for name, value in entries.items() if modality_of(name) == modality}
        token = placeholder_ids.get(modality, placeholder_ids.get("image", -1))
        divided |= _divide(own, [row == token for row in rows])
    return divided


def _divide(entries: dict[str, Any], marks: Sequence[Any]) -> dict[str, ByRow]:
    counts = np.array([marked.sum() for marked in marks])
    having = np.flatnonzero(counts).tolist()
    if len(having) == 1 and not _is_padded(entries, counts):
        return {
            name: ByRow([value if count else None for count in counts], counts.tolist())
            for name, value in entries.items()
        }
    sized = {name: value for name, value in entries.items() if _is_sized(value)}
    # Beside the entries for each image, some may be for each row, or for each that has an image.
    rows_by_length = {len(having): having, len(counts): list(range(len(counts)))}
    starts = piece_starts(list(sized.values())) or piece_starts(
        [value for value in sized.values() if len(value) not in rows_by_length]
    )
    cuts = None
    if starts is not None and having:
        cuts = next(_possible_cuts(sized, min(starts), counts, marks), None)
    if starts is None or cuts is None:
        raise ValueError(
            f"{', '.join(entries)} cannot be divided among the {len(counts)} rows of input_ids, "
            f"which have {counts.sum():,} placeholders for them. Both must come from one call of "
            "the processor, and no max_length may cut a placeholder off"
        )

    def share(value: Any, row: int, first: int, stop: int) -> Any:
        if not counts[row] or not _is_sized(value):
            return value if counts[row] else None
        if (own := starts.get(len(value))) is not None:
            return value[own[first] : own[stop]]
        index = rows_by_length[len(value)].index(row)
        return value[index : index + 1]

    spans = list(enumerate(pairwise(cuts)))
    return {
        name: ByRow([share(value, row, *span) for row, span in spans], counts.tolist())
        for name, value in entries.items()
    }


def _possible_cuts(
    entries: Mapping[str, Any], pieces: int, counts: Ints, marks: Sequence[Any]
) -> Iterator[Sequence[int]]:
    """The number of pieces before each row, and then that of all. The surest ways come first."""
    if _is_padded(entries, counts) and pieces == len(counts):
        yield range(pieces + 1)
    for told in filter(_is_a_list_of_counts, entries.values()):  # such as `batch_num_images`
        of_each = np.array(list(map(int, told)))
        if of_each.sum() == pieces and np.count_nonzero(of_each) == np.count_nonzero(counts):
            of_rows = np.zeros_like(counts)
            of_rows[counts > 0] = of_each[of_each > 0]
            yield np.cumsum([0, *of_rows]).tolist()
    runs = [np.count_nonzero(np.diff(marked, prepend=0) == 1) for marked in marks]
    for guess in (counts > 0).tolist(), runs:
        if sum(guess) == pieces:
            yield np.cumsum([0, *guess]).tolist()
    ends = np.cumsum([0, *counts])
    for weights in _weights(entries, pieces):
        sums = np.cumsum([0, *weights])
        cuts = np.searchsorted(sums * ends[-1], ends * sums[-1])
        if sums[-1] and (sums[cuts] * ends[-1] == ends * sums[-1]).all():
            yield cuts.tolist()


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
    """Whether each row has a stack of images, which is all zeros if it has no placeholder."""
    signals = [v for v in entries.values() if torch.is_tensor(v) and v.is_floating_point()]
    without = np.flatnonzero(counts == 0).tolist()
    return bool(signals and without) and all(
        signal.ndim > 4
        and len(signal) == len(counts)
        and not any(signal[row].count_nonzero() for row in without)  # which copies no pixels
        for signal in signals
    )


def _is_a_list_of_counts(value: Any) -> bool:
    if torch.is_tensor(value):
        return value.ndim == 1 and not value.is_floating_point()
    return all(isinstance(count, int) for count in value)


def _is_sized(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
