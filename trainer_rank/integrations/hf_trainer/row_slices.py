"""Runs the model's own forward on as many rows of a padded batch at a time as fit.

A metric may read the logits of padding, and a label may be predicted from padding. Children compute
no padding, so only the model's own forward on the padded rows gives those values.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.integrations.hf_trainer.batch import BOUNDARY_KEYS, ROW_KEYS
from trainer_rank.integrations.hf_trainer.layout_check import StockLayout
from trainer_rank.memory.tracker import PeakTracker
from trainer_rank.planning.plan import MARGIN_PERCENT
from trainer_rank.rank import TrainerRank

Rows = dict[str, Any]  # the model's arguments, without labels


def rows_of(inputs: Mapping[str, Any]) -> Rows:
    """Raises unless it is known how each of the inputs belongs to the rows."""
    ids = inputs.get("input_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        raise ValueError("The batch has no input_ids with rows and columns.")
    for key, value in inputs.items():
        has_rows = key in ROW_KEYS and isinstance(value, Tensor) and len(value) in (1, len(ids))
        if not has_rows and key not in BOUNDARY_KEYS:
            raise TrainerRankRuntimeSupportError(f"The batch's {key} cannot be cut into rows.")
    return {key: value for key, value in inputs.items() if key not in ("labels", "shift_labels")}


def select(rows: Rows, span: slice) -> Rows:
    """The inputs of some of the rows. A tensor with one row serves all of them."""
    count, width = rows["input_ids"].shape
    if span.stop - span.start == count:
        return rows
    selected = dict(rows)
    for key, value in rows.items():
        if key in ROW_KEYS and len(value) > 1:
            selected[key] = value[span]
        elif key.startswith("cu_seq_lens"):  # these count through all the rows
            start, stop = span.start * width, span.stop * width
            selected[key] = (value.clamp(start, stop) - start).unique()
    return selected


def _fewest_rows(rows: Rows, layout: StockLayout) -> int:
    """How many rows a slice needs, for each to get the logits that it gets in the whole batch."""
    count, width = len(rows["input_ids"]), rows["input_ids"].shape[1]
    for key in (key for key in rows if key.startswith("cu_seq_lens")):
        if not set(range(0, count * width, width)) <= set(rows[key].tolist()):
            return count  # a sequence runs on into the next row
    if layout.rope_length_limit is not None and "position_ids" in rows:
        lengths = (rows["position_ids"].amax(-1) + 1).clamp(min=layout.rope_length_limit)
        if lengths.min() != lengths.max():  # the longest row sets RoPE's frequencies for all
            return count
    return 2 if layout.treats_one_row_otherwise else 1


class RowSlices:
    """Cuts the batches of one evaluation, and keeps what a row's forward was measured to take.

    All the rows of a batch have one width, so memory is in proportion to their number. One row is
    measured whenever a batch is wider than those before it. Under FSDP2, all ranks must run the
    same number of forwards, so they agree on measuring and on the number of slices.
    """

    def __init__(self) -> None:
        self._width = self._row_bytes = 0

    def cut(
        self,
        rank: TrainerRank,
        rows: Rows,
        forward: Callable[[Rows], object],
        layout: StockLayout,
        *,
        limit_bytes: Callable[[], int],
        later_row_bytes: int,
    ) -> list[slice]:
        """`later_row_bytes` is what a row takes once its forward is over, its logits included."""
        count, width = rows["input_ids"].shape
        # The most slices are those that every rank can make, so the lowest of the ranks' counts.
        own_slices = count // _fewest_rows(rows, layout)
        negated, unmeasured = _highest(rank, -own_slices, width > self._width)
        most_slices = max(1, -negated)
        if most_slices == 1:
            return [slice(0, count)]
        if unmeasured:
            self._measure(rows, forward)
        row_bytes = max(self._row_bytes, later_row_bytes) * (100 + MARGIN_PERCENT) // 100
        [slices] = _highest(rank, math.ceil(count / max(1, limit_bytes() // row_bytes)))
        slices = min(slices, most_slices)
        return [slice(count * i // slices, count * (i + 1) // slices) for i in range(slices)]

    def _measure(self, rows: Rows, forward: Callable[[Rows], object]) -> None:
        row = {
            key: value.clone() if key in ROW_KEYS else value
            for key, value in select(rows, slice(0, 1)).items()
        }
        if "attention_mask" in row and row["attention_mask"].ndim == 2:
            row["attention_mask"][:, -1] = 0  # transformers builds no mask for rows without padding
        elif "position_ids" in row and row.keys().isdisjoint(BOUNDARY_KEYS):
            row["position_ids"][:, -1] = 0  # nor for rows that hold one sequence
        with PeakTracker(row["input_ids"].device) as tracker:
            forward(row)
        self._width = max(self._width, row["input_ids"].shape[1])
        self._row_bytes = max(self._row_bytes, tracker.peak_bytes)


def _highest(rank: TrainerRank, *values: int) -> list[int]:
    return rank.reduce(torch.tensor(values, dtype=torch.int64), ReduceOp.MAX).tolist()
