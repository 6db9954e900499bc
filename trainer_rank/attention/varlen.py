"""The GPU's back end: attention through kernels that take many sequences in one call.

`varlen_calls.py` decides on the calls. This file gathers their rows, merges their outputs and adds
up their gradients. Keys are gathered again in backward, so nothing is saved beyond what plain
attention saves.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer_rank.attention.backend import (
    MERGE_SCALARS,
    QKV,
    Attended,
    AttentionPlan,
    Scoring,
    VisibleKeys,
    merge_into,
)
from trainer_rank.attention.kernels import Kernel
from trainer_rank.attention.layout import FLOAT32_BYTES, AttentionCall, KernelName, TreeMask
from trainer_rank.attention.varlen_calls import (
    KernelCall,
    Span,
    calls_of_carried,
    gathered_keys_limit,
    plan_calls,
    spans_of_rows,
    spans_of_tree,
)
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.utils.device import upload
from trainer_rank.utils.precision import sum_dtype
from trainer_rank.utils.rng import seeded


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

    def plan(self, mask: TreeMask) -> AttentionPlan:
        return _VarlenPlan(list(_calls_of_tree(mask, self.kernel)))

    def plan_carried(self, visible: VisibleKeys, device: torch.device) -> AttentionPlan:
        parts = []
        for call in calls_of_carried(visible, padded=self.kernel.PADS_SEQUENCES):
            if call.in_place:
                parts.append(_GatheredCall(self.kernel(call, device), None, None))
                continue
            step = -1 if call.causal else 1
            queries = [span.first_row + np.arange(span.queries)[::step] for span in call.spans]
            keys = [span.first_key + np.arange(span.keys)[::step] for span in call.spans]
            indices = (upload(np.concatenate(rows), device) for rows in (queries, keys))
            parts.append(_GatheredCall(self.kernel(call, device), *indices))
        return _VarlenPlan(parts)

    def carried_bytes(self, call: AttentionCall, queries: int, keys: int, whole: bool) -> int:
        memory = _CallMemory(call, self.kernel)
        if not whole:
            gathered = KernelCall([Span(0, queries, 0, gathered_keys_limit(queries))], causal=False)
            return memory.peak([gathered, gathered], queries)
        block = KernelCall([Span(0, queries, 0, keys)], causal=False, in_place=True)
        merging = 0 if call.backward else queries * memory.merging
        return max(self.kernel.peak_bytes(call, block), merging)

    def workspace_bytes(self, call: AttentionCall, tree: PrefixTree) -> int:
        spans = spans_of_tree(tree, call.window_size)
        calls = plan_calls(spans, call.window_size, padded=self.kernel.PADS_SEQUENCES)
        indices = sum(planned.keys for planned in calls if planned.gathers_keys)
        indices += sum(planned.queries for planned in calls if not planned.in_place)
        memory = _CallMemory(call, self.kernel)
        results = tree.rows * memory.result
        return memory.peak(calls, tree.rows) - results + indices * torch.int64.itemsize


class _GatheredCall(NamedTuple):
    """One call, with the rows that it gathers. None stands for all the rows, in order."""

    kernel: Kernel
    queries: Tensor | None
    keys: Tensor | None

    def operands(self, qkv: QKV) -> QKV:
        q, k, v = qkv
        return _take(q, self.queries), _take(k, self.keys), _take(v, self.keys)


def _calls_of_tree(mask: TreeMask, kernel: type[Kernel]) -> Iterator[_GatheredCall]:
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
        yield _GatheredCall(
            kernel(call, mask.device),
            None if call.in_place else upload(np.concatenate(queries), mask.device),
            upload(np.concatenate(keys), mask.device) if call.gathers_keys else None,
        )


class _VarlenPlan:
    def __init__(self, parts: Sequence[_GatheredCall]) -> None:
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


class _CallMemory:
    """Follows the memory of a `_VarlenPlan` call by call. Its fields are the bytes of one row."""

    def __init__(self, layer: AttentionCall, kernel: type[Kernel]) -> None:
        self._layer, self._kernel = layer, kernel
        widths = layer.width * layer.itemsize, layer.value_width * layer.itemsize
        self.query, self.out = (layer.heads * width for width in widths)
        self.key, self.value = (layer.key_heads * width for width in widths)
        self.log_sum = layer.heads * FLOAT32_BYTES
        self.merging = self.out + self._widened(self.out) + (1 + MERGE_SCALARS) * self.log_sum
        self.result = self.out + self.log_sum
        if layer.backward:
            self.result = self.query + self.key + self.value

    def peak(self, calls: Sequence[KernelCall], rows: int) -> int:
        """The peak of one forward or backward over these calls, with its results."""
        levels = self._backward_levels if self._layer.backward else self._forward_levels
        return max(levels(calls, rows))

    def _forward_levels(self, calls: Sequence[KernelCall], rows: int) -> Iterator[int]:
        merges = len(calls) > 1
        totals = rows * (self._as_sum(self.out) + self.log_sum) if merges else 0
        for call in calls:
            yield totals + self._while_running(call)
            if merges:
                taken = 0 if call.in_place else self._as_sum(self.out)
                yield totals + call.queries * (self.merging + taken)
        yield totals + (rows * self.out if self._layer.is_16_bit else 0)

    def _backward_levels(self, calls: Sequence[KernelCall], rows: int) -> Iterator[int]:
        sizes = self.query, self.key, self.value
        totals, rounded = [0, 0, 0], [0, 0, 0]  # of those three gradients
        for call in calls:
            yield sum(totals) + self._while_running(call)
            parts = [call.queries * self.query, call.keys * self.key, call.keys * self.value]
            gathered = not call.in_place, call.gathers_keys, call.gathers_keys
            for which, size in enumerate(sizes):
                if gathered[which]:
                    totals[which], rounded[which] = rows * self._as_sum(size), rows * size
                    yield sum(totals) + sum(parts[which:]) + self._widened(parts[which])
                elif not totals[which]:
                    totals[which] = parts[which]
        yield sum(totals) + (sum(rounded) if self._layer.is_16_bit else 0)

    def _while_running(self, call: KernelCall) -> int:
        """The kernel's own peak, and the rows that are gathered for it."""
        total = self._kernel.peak_bytes(self._layer, call)
        if call.gathers_keys:
            total += call.keys * (self.key + self.value)
        if not call.in_place:
            total += call.queries * self.query
            if self._layer.backward:
                total += call.queries * (2 * self.out + self.log_sum)
        return total

    def _as_sum(self, size: int) -> int:
        return size * self._layer.sum_itemsize // self._layer.itemsize

    def _widened(self, size: int) -> int:
        """The copy that widening makes, which is none for float32."""
        return self._as_sum(size) if self._layer.is_16_bit else 0
