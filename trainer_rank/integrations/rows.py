"""Cuts a padded batch between its rows, for a model's own forward to fit in a budget.

This is for forwards without gradients that a `TrainerRank` cannot run.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.integrations.batch import BOUNDARY_KEYS, ROW_KEYS
from trainer_rank.loop.budget import Budget, shared_room_bytes
from trainer_rank.memory.tracker import PeakTracker
from trainer_rank.model.media.batches import ByRow
from trainer_rank.planning.plan import with_margin
from trainer_rank.rank import TrainerRank
from trainer_rank.requests import Ints

Rows = dict[str, Any]  # the model's arguments, without labels. Each of its media is a `ByRow`


class RowSlicer:
    """Finds how many rows of a batch fit in one forward of one model.

    All the rows of a batch have one width, so memory is in proportion to their number. The row with
    the most placeholders is measured whenever a batch is wider, or has more, than those before it.
    """

    def __init__(self) -> None:
        self.row_bytes = 0  # the highest peak of any row that was measured
        self._measured_width = self._measured_placeholders = 0

    def slices(
        self,
        forward: Callable[[Rows], object],
        rows: Rows,
        budget: Budget,
        peers: TrainerRank | None,
        fewest_rows: int = 1,
        later_row_bytes: int = 0,
    ) -> list[slice]:
        """Cuts the rows to fit. `later_row_bytes` is what one takes once its forward is over.

        Under FSDP2, all ranks must run the same number of forwards. So the ranks of `peers` agree
        on measuring and on the number of slices.
        """
        count, width = rows["input_ids"].shape
        is_larger = (
            width > self._measured_width or _placeholders(rows).max() > self._measured_placeholders
        )
        # The most slices are those that every rank can make, so the lowest of the ranks' counts.
        negated, unmeasured = _highest(peers, -(count // fewest_rows), bool(is_larger))
        most_slices = max(1, -negated)
        if most_slices == 1:
            return [slice(0, count)]
        if unmeasured:
            self._measure_row(rows, forward)
        limit_bytes = budget.limit_bytes()
        room_bytes = min(limit_bytes, shared_room_bytes(budget) or limit_bytes)
        rows_that_fit = max(1, room_bytes // with_margin(max(1, self.row_bytes, later_row_bytes)))
        [slices] = _highest(peers, math.ceil(count / rows_that_fit))
        slices = min(slices, most_slices)
        return [slice(count * i // slices, count * (i + 1) // slices) for i in range(slices)]

    def _measure_row(self, rows: Rows, forward: Callable[[Rows], object]) -> None:
        placeholders = _placeholders(rows)
        index = int(placeholders.argmax())
        row = {
            key: value.clone() if key in ROW_KEYS else value
            for key, value in select(rows, slice(index, index + 1)).items()
        }
        media = (value for key, value in row.items() if isinstance(rows[key], ByRow))
        copied_bytes = sum(value.nbytes for value in media if isinstance(value, Tensor))
        if "attention_mask" in row and row["attention_mask"].ndim == 2:
            row["attention_mask"][:, -1] = 0  # transformers builds no mask for rows without padding
        elif "position_ids" in row and row.keys().isdisjoint(BOUNDARY_KEYS):
            row["position_ids"][:, -1] = 0  # nor for rows that hold one sequence
        with PeakTracker(row["input_ids"].device) as tracker:
            forward(row)
        self._measured_width = max(self._measured_width, row["input_ids"].shape[1])
        self._measured_placeholders = max(self._measured_placeholders, placeholders[index])
        self.row_bytes = max(self.row_bytes, copied_bytes + tracker.peak_bytes)


def rows_of(inputs: Mapping[str, Any]) -> Rows:
    """Returns the inputs without labels. It raises unless each of them can be cut into rows."""
    ids = inputs.get("input_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        raise ValueError("The batch has no input_ids with rows and columns.")
    for key, value in inputs.items():
        has_rows = key in ROW_KEYS and isinstance(value, Tensor) and len(value) in (1, len(ids))
        if has_rows and key == "position_ids":  # Qwen's may have three axes before their rows
            has_rows = value.ndim == 2
        if not has_rows and key not in BOUNDARY_KEYS and not isinstance(value, ByRow):
            raise TrainerRankRuntimeSupportError(f"The batch's {key} cannot be cut into rows.")
    return {key: value for key, value in inputs.items() if key not in ("labels", "shift_labels")}


def select(rows: Rows, span: slice) -> dict[str, Any]:
    """The model's arguments for some of the rows. A tensor with one row serves all of them."""
    count, width = rows["input_ids"].shape
    selected = dict(rows)
    for key, value in rows.items():
        if isinstance(value, ByRow):
            selected[key] = value.of_rows(range(count)[span]).joined()
        elif span.stop - span.start == count:
            continue
        elif key in ROW_KEYS and len(value) > 1:
            selected[key] = value[span]
        elif key.startswith("cu_seq_lens"):  # these count through all the rows
            start, stop = span.start * width, span.stop * width
            selected[key] = (value.clamp(start, stop) - start).unique()
    return selected


def has_rows_without_media(rows: Rows) -> bool:
    """Whether some row lacks a kind of media that another has."""
    return any(0 in value.placeholders for value in rows.values() if isinstance(value, ByRow))


def _placeholders(rows: Rows) -> Ints:
    """For each row, its most placeholders of any one kind."""
    counts = [value.placeholders for value in rows.values() if isinstance(value, ByRow)]
    most: Ints = np.max([[0] * len(rows["input_ids"]), *counts], axis=0)
    return most


def _highest(peers: TrainerRank | None, *values: int) -> list[int]:
    if peers is None:
        return list(values)
    return peers.reduce(torch.tensor(values, dtype=torch.int64), ReduceOp.MAX).tolist()
