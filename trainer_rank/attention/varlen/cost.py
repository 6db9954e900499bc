"""Counts the temporaries of `backend.py`, by following its forward and backward call by call."""

from collections.abc import Iterator, Sequence

import torch

from trainer_rank.attention.call import FLOAT32_BYTES, AttentionCall
from trainer_rank.attention.varlen.calls import Call, Span, gathered_keys_limit
from trainer_rank.attention.varlen.kernel import Kernel

# Merging a call into the result takes its rows' log-sum-exp so far, a merged one and a weight.
_MERGE_SCALARS = 3


def workspace_bytes(
    layer: AttentionCall, calls: Sequence[Call], rows: int, kernel: type[Kernel]
) -> int:
    """The peak of one forward or backward beyond its results, and the plan's indices."""
    row = _Row(layer)
    if layer.backward:
        peak = max(_backward_levels(row, calls, rows, kernel))
        results = rows * (row.query + row.key + row.value)
    else:
        peak = max(_forward_levels(row, calls, rows, kernel))
        results = rows * (row.out + row.log_sum)
    indices = sum(call.keys for call in calls if call.gathers_keys)
    indices += sum(call.queries for call in calls if not call.in_place)
    return peak - results + indices * torch.int64.itemsize


def block_bytes(
    layer: AttentionCall, queries: int, keys: int, whole: bool, kernel: type[Kernel]
) -> int:
    """The most that attention to one block of carried keys takes, with its results."""
    row, block = _Row(layer), Call([Span(0, queries, 0, keys)], False, None, in_place=True)
    if whole:
        merging = row.out + row.converted(row.out) + (1 + _MERGE_SCALARS) * row.log_sum
        return max(kernel.peak_bytes(layer, block), 0 if layer.backward else queries * merging)
    gathered = Call([Span(0, queries, 0, gathered_keys_limit(queries))], False, None, False)
    levels = _backward_levels if layer.backward else _forward_levels
    return max(levels(row, [gathered, gathered], queries, kernel))


class _Row:
    """The bytes of one row of each of a layer's tensors."""

    def __init__(self, layer: AttentionCall) -> None:
        self.layer = layer
        widths = layer.width * layer.itemsize, layer.value_width * layer.itemsize
        self.query, self.out = (layer.heads * width for width in widths)
        self.key, self.value = (layer.key_heads * width for width in widths)
        self.log_sum = layer.heads * FLOAT32_BYTES

    def as_sum(self, size: int) -> int:
        return size * self.layer.sum_itemsize // self.layer.itemsize

    def converted(self, size: int) -> int:
        """The copy that widening makes, which is none for float32."""
        return self.as_sum(size) if self.layer.is_16_bit else 0

    def gathered(self, call: Call) -> int:
        per_query = self.query + (2 * self.out + self.log_sum if self.layer.backward else 0)
        keys = call.keys * (self.key + self.value) if call.gathers_keys else 0
        return keys + (0 if call.in_place else call.queries * per_query)


def _forward_levels(
    row: _Row, calls: Sequence[Call], rows: int, kernel: type[Kernel]
) -> Iterator[int]:
    merges = len(calls) > 1
    totals = rows * (row.as_sum(row.out) + row.log_sum) if merges else 0
    for call in calls:
        yield totals + row.gathered(call) + kernel.peak_bytes(row.layer, call)
        if merges:
            merging = row.out + row.converted(row.out) + (1 + _MERGE_SCALARS) * row.log_sum
            yield totals + call.queries * (merging + (0 if call.in_place else row.as_sum(row.out)))
    yield totals + (rows * row.out if row.layer.is_16_bit else 0)


def _backward_levels(
    row: _Row, calls: Sequence[Call], rows: int, kernel: type[Kernel]
) -> Iterator[int]:
    sizes = row.query, row.key, row.value
    totals, widened = [0, 0, 0], [False, False, False]
    for call in calls:
        yield sum(totals) + row.gathered(call) + kernel.peak_bytes(row.layer, call)
        parts = [call.queries * row.query, call.keys * row.key, call.keys * row.value]
        for which, scattered in enumerate(
            (not call.in_place, call.gathers_keys, call.gathers_keys)
        ):
            if scattered:
                totals[which], widened[which] = rows * row.as_sum(sizes[which]), True
                yield sum(totals) + sum(parts[which:]) + row.converted(parts[which])
            else:
                totals[which] = totals[which] or parts[which]
    narrowed = sum(size for size, wide in zip(sizes, widened, strict=True) if wide)
    yield sum(totals) + (rows * narrowed if row.layer.is_16_bit else 0)
