"""Runs the calls of `calls.py`: gathers their rows, merges their outputs, and adds up gradients.

Keys are gathered again in backward, so nothing is saved beyond what plain attention saves.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer_rank.attention.backend import MERGE_SCALARS, QKV, Attended, Scoring, Sight, merge_into
from trainer_rank.attention.kernels import Kernel
from trainer_rank.attention.layout import FLOAT32_BYTES, AttentionCall, KernelName, TreeMask
from trainer_rank.attention.varlen_calls import (
    Call,
    Span,
    calls_of_sight,
    gathered_keys_limit,
    plan_calls,
    spans_of_rows,
    spans_of_tree,
)
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.utils.device import upload
from trainer_rank.utils.precision import sum_dtype
from trainer_rank.utils.rng import seeded

# MERGED Attention through kernels that take many sequences in one call. It is the GPU's back end.


# MERGED Counts the temporaries of `backend.py`, by following its forward and backward call by call.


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
        merging = row.out + row.converted(row.out) + (1 + MERGE_SCALARS) * row.log_sum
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
            merging = row.out + row.converted(row.out) + (1 + MERGE_SCALARS) * row.log_sum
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


@dataclass(frozen=True)
class VarlenBackend:
    kernel: type[Kernel]

    @property
    def name(self) -> KernelName:
        return self.kernel.NAME

    def operands(self, qkv: QKV) -> QKV:
        q, k, v = qkv
        width, value_width = self.kernel.widths(q.shape[2], v.shape[2])
        return _padded(q, width), _padded(k, width), _padded(v, value_width)

    def plan(self, mask: TreeMask) -> "VarlenPlan":
        return VarlenPlan(list(_parts_of_tree(mask, self.kernel)))

    def plan_sight(self, sight: Sight, device: torch.device) -> "VarlenPlan":
        parts = []
        for call in calls_of_sight(sight, padded=self.kernel.PADS_SEQUENCES):
            if call.in_place:
                parts.append(_Part(self.kernel(call, device), None, None))
                continue
            step = -1 if call.causal else 1
            queries = [span.first_row + np.arange(span.queries)[::step] for span in call.spans]
            keys = [span.first_key + np.arange(span.keys)[::step] for span in call.spans]
            indices = (upload(np.concatenate(rows), device) for rows in (queries, keys))
            parts.append(_Part(self.kernel(call, device), *indices))
        return VarlenPlan(parts)

    def sight_bytes(self, call: AttentionCall, queries: int, keys: int, whole: bool) -> int:
        return block_bytes(call, queries, keys, whole, self.kernel)

    def workspace_bytes(self, call: AttentionCall, tree: PrefixTree) -> int:
        spans = spans_of_tree(tree, call.window_size)
        calls = plan_calls(spans, call.window_size, padded=self.kernel.PADS_SEQUENCES)
        return workspace_bytes(call, calls, tree.rows, self.kernel)


class _Part(NamedTuple):
    """One call, with the rows that it gathers. None stands for all the rows, in order."""

    kernel: Kernel
    queries: Tensor | None
    keys: Tensor | None

    def operands(self, qkv: QKV) -> QKV:
        q, k, v = qkv
        return _take(q, self.queries), _take(k, self.keys), _take(v, self.keys)


def _parts_of_tree(mask: TreeMask, kernel: type[Kernel]) -> Iterator[_Part]:
    branches = mask.layout.rows
    branch_of_row = np.empty(len(mask.positions), np.int64)
    for index, rows in enumerate(branches):
        branch_of_row[rows] = index

    spans, window = spans_of_rows(mask.positions, mask.first_keys)
    for call in plan_calls(spans, window, padded=kernel.PADS_SEQUENCES):
        queries, keys = [], []
        for first_row, query_count, first_key, key_count in call.spans:
            queries.append(np.arange(first_row, first_row + query_count))
            branch = branches[branch_of_row[queries[-1][-1]]]
            keys.append(branch[first_key : first_key + key_count])
        yield _Part(
            kernel(call, mask.device),
            None if call.in_place else upload(np.concatenate(queries), mask.device),
            upload(np.concatenate(keys), mask.device) if call.gathers_keys else None,
        )


class VarlenPlan:
    def __init__(self, parts: Sequence[_Part]) -> None:
        self._parts = parts

    def forward(self, qkv: QKV, scoring: Scoring) -> Attended:
        # The kernels draw from the default generator. A compiled layer may run this again in its
        # backward, without restoring that, and must then drop the same weights.
        with seeded(qkv[0].device, scoring.seed) if scoring.dropout else nullcontext():
            return self._merged_calls(qkv, scoring)

    def _merged_calls(self, qkv: QKV, scoring: Scoring) -> Attended:
        first = self._parts[0]
        if len(self._parts) == 1 and first.queries is None:
            return first.kernel.forward(first.operands(qkv), scoring)

        q, _, v = qkv
        rows, heads, _ = q.shape
        out = q.new_zeros(rows, heads, v.shape[2], dtype=sum_dtype(q.dtype))
        log_sum = out.new_full((heads, rows), torch.finfo(out.dtype).min)
        for part in self._parts:
            _merge(out, log_sum, part.queries, part.kernel.forward(part.operands(qkv), scoring))
        return Attended(out.to(q.dtype), log_sum)

    def backward(self, grad: Tensor, qkv: QKV, merged: Attended, scoring: Scoring) -> QKV:
        totals: list[Tensor | None] = [None, None, None]
        for part in self._parts:
            rows = part.queries
            result = Attended(_take(merged.out, rows), _take(merged.log_sum, rows, 1))
            found = list(
                part.kernel.backward(_take(grad, rows), part.operands(qkv), result, scoring)
            )
            del result
            for which, index in enumerate((rows, part.keys, part.keys)):
                totals[which] = _added(totals[which], found.pop(0), index, like=qkv[which])
        grad_q, grad_k, grad_v = (total.to(grad.dtype) for total in totals if total is not None)
        return grad_q, grad_k, grad_v


def _merge(out: Tensor, log_sum: Tensor, rows: Tensor | None, found: Attended) -> None:
    """Updates `out` and `log_sum` with attention over more keys, for these rows."""
    mixed = _take(out, rows)
    merged = merge_into(mixed, _take(log_sum, rows, 1), found)
    if rows is None:
        log_sum.copy_(merged)
    else:
        out.index_copy_(0, rows, mixed)
        log_sum.index_copy_(1, rows, merged)


def _added(total: Tensor | None, part: Tensor, rows: Tensor | None, *, like: Tensor) -> Tensor:
    """`total` with `part` added to these rows. A call that has all the rows in place comes last."""
    if rows is None:
        return part if total is None else total.add_(part)
    if total is None:
        total = torch.zeros_like(like, dtype=sum_dtype(like.dtype))
    return total.index_add_(0, rows, part.to(total.dtype))


def _take(tensor: Tensor, rows: Tensor | None, axis: int = 0) -> Tensor:
    return tensor if rows is None else tensor.index_select(axis, rows)


def _padded(tensor: Tensor, width: int) -> Tensor:
    """Contiguous too: a slice of a fused projection may not be aligned as the kernels need."""
    missing = width - tensor.shape[2]
    return (F.pad(tensor, (0, missing)) if missing else tensor).contiguous()
