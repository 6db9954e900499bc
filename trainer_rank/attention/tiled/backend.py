"""Cuts a tree's blocks into steps, and merges their results by log-sum-exp.

A block that the mask rule leaves whole is one step of PyTorch's fused CPU kernel. One that a window
crosses is cut into tiles of plain PyTorch, and tiles with no visible pair are skipped. Without the
fused kernel every block is cut into tiles, which serves any attention on any device.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer_rank.attention.backend import QKV, Attended, AttentionPlan, Scoring, Sight
from trainer_rank.attention.call import AttentionCall, KernelName
from trainer_rank.attention.layout import Block
from trainer_rank.attention.mask import TreeMask
from trainer_rank.attention.tiled.cost import block_bytes, step_bytes
from trainer_rank.attention.tiled.reference import TILE_KEYS, TILE_QUERIES, ReferenceAttention
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Ints
from trainer_rank.utils.spans import spans
from trainer_rank.utils.transfer import upload

aten = torch.ops.aten


@dataclass(frozen=True)
class TiledBackend:
    fused: bool  # whether to use the CPU's kernel, which has no softcap, dropout or unequal widths

    @property
    def name(self) -> KernelName:
        return "cpu" if self.fused else "plain"

    def operands(self, qkv: QKV) -> QKV:
        """The fused kernel reads the last axis as contiguous without checking."""
        q, k, v = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in qkv)
        return q, k, v

    def plan(self, mask: TreeMask) -> "TiledPlan":
        ranges = _Ranges(mask.first_keys, mask.positions, mask.positions)
        return TiledPlan(ranges, mask.layout.blocks, mask.device, self.fused)

    def plan_sight(self, sight: Sight, device: torch.device) -> AttentionPlan:
        if self.fused and sight.is_whole:
            return _WholeBlock()
        keys, blind = int(sight.stop.max()), sight.stop <= sight.first
        first, last = np.where(blind, keys, sight.first), np.where(blind, 0, sight.stop) - 1
        block = Block(slice(0, len(first)), slice(0, keys))
        return TiledPlan(_Ranges(first, last, np.arange(keys)), [block], device, self.fused)

    def sight_bytes(self, call: AttentionCall, queries: int, keys: int, whole: bool) -> int:
        return block_bytes(call, queries, keys, whole)

    def workspace_bytes(self, call: AttentionCall, tree: PrefixTree) -> int:
        return step_bytes(call, tree.longest, tree.branching.forks)


@dataclass(frozen=True)
class _Step:
    """One call of a kernel, for these rows of queries and these rows of keys."""

    queries: slice
    keys: slice
    fused: bool
    masked: bool = False  # whether some of its pairs are not visible. Then it is not fused
    causal: bool = False  # for a fused step whose queries are its keys


class _Ranges(NamedTuple):
    """The first and the last position that each query sees, and the position of each key."""

    first: Ints
    last: Ints
    of_keys: Ints


class _WholeBlock:
    """Queries that all see all the keys, which is one call of the CPU's kernel."""

    def forward(self, qkv: QKV, scoring: Scoring) -> Attended:
        out, log_sum = _fused_forward(*map(_heads_first, qkv), 0.0, False, scale=scoring.scale)
        return Attended(_rows_first(out), log_sum[0])

    def backward(self, grad: Tensor, qkv: QKV, merged: Attended, scoring: Scoring) -> QKV:
        operands = *map(_heads_first, (grad, *qkv, merged.out)), merged.log_sum[None]
        q, k, v = map(_rows_first, _fused_backward(*operands, 0.0, False, scale=scoring.scale))
        return q, k, v


class TiledPlan:
    """Steps that cover each visible pair once. A row's own run comes before its ancestors'."""

    def __init__(
        self, ranges: _Ranges, blocks: Sequence[Block], device: torch.device, fusable: bool
    ) -> None:
        self._ranges, self._device = ranges, device
        self._steps = [step for block in blocks for step in self._cut(block, fusable)]

    def forward(self, qkv: QKV, scoring: Scoring) -> Attended:
        q, k, v = map(_heads_first, qkv)
        _, heads, rows, _ = q.shape
        sum_dtype = torch.promote_types(q.dtype, torch.float32)
        result = q.new_zeros(rows, heads, v.shape[-1], dtype=sum_dtype)
        out = _heads_first(result)
        log_sum = q.new_full((1, heads, rows), torch.finfo(sum_dtype).min, dtype=sum_dtype)
        reference = self._reference(scoring)
        for step in self._steps:
            operands = q[:, :, step.queries], k[:, :, step.keys], v[:, :, step.keys]
            if step.fused:
                part, part_sum = _fused_forward(*operands, 0.0, step.causal, scale=scoring.scale)
            else:
                part, part_sum = reference.forward(*operands, self._masked_pairs(step))
            if step.causal:  # the first step for these rows
                out[:, :, step.queries], log_sum[:, :, step.queries] = part, part_sum
            else:
                merged = torch.logaddexp(log_sum[:, :, step.queries], part_sum)
                out[:, :, step.queries].lerp_(
                    part.to(sum_dtype), (part_sum - merged).exp_()[..., None]
                )
                log_sum[:, :, step.queries] = merged
                del merged
            del part, part_sum
        return Attended(result, log_sum[0])

    def backward(self, grad: Tensor, qkv: QKV, merged: Attended, scoring: Scoring) -> QKV:
        q, k, v, grad, out = map(_heads_first, (*qkv, grad, merged.out))
        log_sum = merged.log_sum[None]
        grad_q, grad_k, grad_v = (torch.zeros_like(one, dtype=log_sum.dtype) for one in qkv)
        totals = [_heads_first(total) for total in (grad_q, grad_k, grad_v)]
        reference = self._reference(scoring)
        for step in self._steps:
            rows, keys = step.queries, step.keys
            operands = (
                *(grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys]),
                *(out[:, :, rows], log_sum[:, :, rows]),
            )
            if step.fused:
                parts = _fused_backward(*operands, 0.0, step.causal, scale=scoring.scale)
            else:
                parts = reference.backward(*operands, self._masked_pairs(step))
            for index, span in enumerate((rows, keys, keys)):
                totals[index][:, :, span] += parts[index]
            del parts
        return grad_q, grad_k, grad_v

    def _reference(self, scoring: Scoring) -> ReferenceAttention:
        scale, softcap, dropout, seed = scoring
        generator = torch.Generator(self._device).manual_seed(seed) if dropout else None
        return ReferenceAttention(scale, softcap, dropout, generator)

    @cached_property
    def _on_device(self) -> Sequence[Tensor]:
        together = upload(np.concatenate(self._ranges), self._device)
        parts: Sequence[Tensor] = together.split(list(map(len, self._ranges)))
        return parts

    def _masked_pairs(self, step: _Step) -> Tensor | None:
        """[queries, keys], true where the key may not be seen."""
        if not step.masked:
            return None
        first, last, of_keys = self._on_device
        keys = of_keys[step.keys]
        return torch.logical_or(keys < first[step.queries, None], keys > last[step.queries, None])

    def _cut(self, block: Block, fusable: bool) -> Iterator[_Step]:
        firsts, lasts, of_keys = self._ranges
        start, end = of_keys[[block.keys.start, block.keys.stop - 1]].tolist()
        causal = lasts is of_keys and block.queries == block.keys
        sees_the_end = causal or lasts[block.queries].min() >= end
        if fusable and sees_the_end and firsts[block.queries].max() <= start:
            yield _Step(block.queries, block.keys, fused=True, causal=causal)
            return
        to_row = block.keys.start - start
        for part in spans(block.queries.stop - block.queries.start, TILE_QUERIES):
            queries = _shifted(part, block.queries.start)
            first, last = firsts[queries] + to_row, lasts[queries] + to_row
            low = max(block.keys.start, int(first.min()))
            high = min(block.keys.stop, int(last.max()) + 1)
            for span in spans(high - low, TILE_KEYS):
                keys = _shifted(span, low)
                masked = bool(first.max() > keys.start or last.min() < keys.stop - 1)
                yield _Step(queries, keys, fused=fusable and not masked, masked=masked)


def _shifted(span: slice, offset: int) -> slice:
    return slice(span.start + offset, span.stop + offset)


def _heads_first(tensor: Tensor) -> Tensor:
    """[1, heads, rows, width], which is how the kernels take their tensors."""
    return tensor.transpose(0, 1)[None]


def _rows_first(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)


def _fused_forward(*arguments: Any, scale: float) -> Any:
    """Each operator is looked up at its call, so that one that has gone fails only its check."""
    return aten._scaled_dot_product_flash_attention_for_cpu(*arguments, scale=scale)


def _fused_backward(*arguments: Any, scale: float) -> Any:
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(*arguments, scale=scale)
