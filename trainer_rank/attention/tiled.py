"""The CPU's back end: attention in steps, each a slice of queries and a slice of keys.

A block that the mask rule leaves whole is one step of PyTorch's fused CPU kernel, or a few if it is
causal. One that a window crosses is cut into tiles of plain PyTorch, and tiles with no visible pair
are skipped. Without the fused kernel every block is cut into tiles, which serves any attention on
any device. The steps' results are merged by log-sum-exp. The end of the file counts the memory of
the largest step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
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
from trainer_rank.attention.layout import FLOAT32_BYTES, AttentionCall, Block, KernelName, TreeMask
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Ints
from trainer_rank.utils.device import upload
from trainer_rank.utils.precision import sum_dtype
from trainer_rank.utils.sizes import spans
from trainer_rank.utils.torch_internals import onednn_has_bfloat16

_TILE_QUERIES = 256
_TILE_KEYS = 512
# The fused kernel computes scores for 512 keys at a time and masks them afterwards, which doubles
# the work for a causal run of that length. So a run's keys are cut into bands, and each band is
# given only the queries from its first row on. Every band adds a merge, so there are few.
_MOST_BANDS = 8

aten = torch.ops.aten


@dataclass(frozen=True)
class TiledBackend:
    fused: bool  # whether to use the CPU's kernel, which has no softcap, dropout or unequal widths
    fewest_band_keys: int = 128

    @property
    def name(self) -> KernelName:
        return "cpu" if self.fused else "plain"

    def operands(self, qkv: QKV) -> QKV:
        """The fused kernel reads the last axis as contiguous without checking."""
        q, k, v = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in qkv)
        return q, k, v

    def plan(self, mask: TreeMask) -> AttentionPlan:
        ranges = _Ranges(mask.first_keys, mask.positions, mask.positions)
        return _TiledPlan(ranges, mask.layout.blocks, mask.device, self)

    def plan_carried(self, visible: VisibleKeys, device: torch.device) -> AttentionPlan:
        if self.fused and visible.is_whole:
            return _WholeBlock()
        keys, sees_none = int(visible.stop.max()), visible.stop <= visible.first
        first = np.where(sees_none, keys, visible.first)
        last = np.where(sees_none, 0, visible.stop) - 1
        block = Block(slice(0, len(first)), slice(0, keys))
        return _TiledPlan(_Ranges(first, last, np.arange(keys)), [block], device, self)

    def band_keys(self, rows: int) -> int:
        return min(rows, max(self.fewest_band_keys, -(-rows // _MOST_BANDS)))

    def carried_bytes(self, call: AttentionCall, queries: int, keys: int, whole: bool) -> int:
        if whole and self.fused:
            return _fused_step_bytes(call, queries, keys)
        if call.backward:
            totals = queries * call.heads * call.width
            totals += keys * call.key_heads * (call.width + call.value_width)
        else:
            totals = queries * call.heads * (call.value_width + 1)
        return totals * call.sum_itemsize + _plain_step_bytes(call, queries, keys)

    def workspace_bytes(self, call: AttentionCall, tree: PrefixTree) -> int:
        """The most that any one step takes, in a tree with the longest branch first."""
        longest = tree.longest
        visible = min(longest, call.window_size or longest)
        # The rows that branch off at each fork, and the keys before it that they see.
        blocks = [(rows, min(depth, visible)) for depth, rows in tree.branching.forks]
        most = 0
        if self.fused:
            first_band = visible, self.band_keys(visible)
            most = max(_fused_step_bytes(call, *block) for block in [first_band, *blocks])
        if not self.fused or visible < longest:
            # The first tile of a run of rows is square, and later ones look back.
            first = min(longest, _TILE_QUERIES)
            second = min(longest - first, _TILE_QUERIES)
            blocks += [(first, first), (second, second + min(_TILE_QUERIES, visible - 1))]
            most = max(most, *(_plain_step_bytes(call, *block) for block in blocks))
        return most


@dataclass(frozen=True)
class _AttentionStep:
    """One call of a kernel, for these rows of queries and these rows of keys."""

    queries: slice
    keys: slice
    fused: bool
    masked: bool = False  # whether some of its pairs are not visible. Then it is not fused
    causal: bool = False  # for a fused step whose first queries are its keys
    is_first: bool = False  # for all of its queries, so that there is nothing to merge with


class _Ranges(NamedTuple):
    """The first and the last position that each query sees, and the position of each key."""

    first: Ints
    last: Ints
    of_keys: Ints


class _WholeBlock:
    """Queries that all see all the keys, which is one call of the CPU's kernel."""

    def forward(self, qkv: QKV, scoring: Scoring) -> Attended:
        return _attended(*_fused_forward(*map(_heads_first, qkv), 0.0, False, scale=scoring.scale))

    def backward(self, grad: Tensor, qkv: QKV, merged: Attended, scoring: Scoring) -> QKV:
        operands = *map(_heads_first, (grad, *qkv, merged.out)), merged.log_sum[None]
        q, k, v = map(_rows_first, _fused_backward(*operands, 0.0, False, scale=scoring.scale))
        return q, k, v


class _TiledPlan:
    """Steps that cover each visible pair once. A row's own run comes before its ancestors'."""

    def __init__(
        self, ranges: _Ranges, blocks: Sequence[Block], device: torch.device, backend: TiledBackend
    ) -> None:
        self._ranges, self._device = ranges, device
        self._steps = [step for block in blocks for step in self._cut(block, backend)]

    def forward(self, qkv: QKV, scoring: Scoring) -> Attended:
        q, k, v = map(_heads_first, qkv)
        _, heads, row_count, _ = q.shape
        out = q.new_zeros(row_count, heads, v.shape[-1], dtype=sum_dtype(q.dtype))
        log_sum = out.new_full((heads, row_count), torch.finfo(out.dtype).min)
        plain = _PlainAttention(scoring, self._device)
        for step in self._steps:
            rows = step.queries
            operands = q[:, :, rows], k[:, :, step.keys], v[:, :, step.keys]
            if step.fused:
                part = _attended(*_fused_forward(*operands, 0.0, step.causal, scale=scoring.scale))
            else:
                part = _attended(*plain.forward(*operands, self._masked_pairs(step)))
            if step.is_first:
                out[rows], log_sum[:, rows] = part
            else:
                log_sum[:, rows] = merge_into(out[rows], log_sum[:, rows], part)
            del part
        return Attended(out, log_sum)

    def backward(self, grad: Tensor, qkv: QKV, merged: Attended, scoring: Scoring) -> QKV:
        q, k, v, grad, out = map(_heads_first, (*qkv, grad, merged.out))
        log_sum = merged.log_sum[None]
        grad_q, grad_k, grad_v = (torch.zeros_like(part, dtype=log_sum.dtype) for part in qkv)
        totals = [_heads_first(total) for total in (grad_q, grad_k, grad_v)]
        plain = _PlainAttention(scoring, self._device)
        for step in self._steps:
            rows, keys = step.queries, step.keys
            operands = (
                *(grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys]),
                *(out[:, :, rows], log_sum[:, :, rows]),
            )
            if step.fused:
                parts = _fused_backward(*operands, 0.0, step.causal, scale=scoring.scale)
            else:
                parts = plain.backward(*operands, self._masked_pairs(step))
            for index, span in enumerate((rows, keys, keys)):
                totals[index][:, :, span] += parts[index]
            del parts
        return grad_q, grad_k, grad_v

    @cached_property
    def _on_device(self) -> Sequence[Tensor]:
        together = upload(np.concatenate(self._ranges), self._device)
        parts: Sequence[Tensor] = together.split(list(map(len, self._ranges)))
        return parts

    def _masked_pairs(self, step: _AttentionStep) -> Tensor | None:
        """[queries, keys], true where the key may not be seen."""
        if not step.masked:
            return None
        first, last, of_keys = self._on_device
        keys = of_keys[step.keys]
        return torch.logical_or(keys < first[step.queries, None], keys > last[step.queries, None])

    def _cut(self, block: Block, backend: TiledBackend) -> Iterator[_AttentionStep]:
        firsts, lasts, of_keys = self._ranges
        fusable = backend.fused
        start, end = of_keys[[block.keys.start, block.keys.stop - 1]].tolist()
        causal = lasts is of_keys and block.queries == block.keys
        sees_the_end = causal or lasts[block.queries].min() >= end
        if fusable and sees_the_end and firsts[block.queries].max() <= start:
            if causal:
                yield from _bands(block.keys, backend)
            else:
                yield _AttentionStep(block.queries, block.keys, fused=True)
            return
        to_row = block.keys.start - start
        for part in spans(block.queries.stop - block.queries.start, _TILE_QUERIES):
            queries = _shifted(part, block.queries.start)
            first, last = firsts[queries] + to_row, lasts[queries] + to_row
            low = max(block.keys.start, int(first.min()))
            high = min(block.keys.stop, int(last.max()) + 1)
            for span in spans(high - low, _TILE_KEYS):
                keys = _shifted(span, low)
                masked = bool(first.max() > keys.start or last.min() < keys.stop - 1)
                yield _AttentionStep(queries, keys, fused=fusable and not masked, masked=masked)


def _bands(run: slice, backend: TiledBackend) -> Iterator[_AttentionStep]:
    """The fused steps for a run of rows that attends causally to itself."""
    rows = run.stop - run.start
    for band in spans(rows, backend.band_keys(rows)):
        keys = _shifted(band, run.start)
        queries = slice(keys.start, run.stop)
        yield _AttentionStep(queries, keys, fused=True, causal=True, is_first=band.start == 0)


def _shifted(span: slice, offset: int) -> slice:
    return slice(span.start + offset, span.stop + offset)


def _heads_first(tensor: Tensor) -> Tensor:
    """[1, heads, rows, width], which is how the kernels take their tensors."""
    return tensor.transpose(0, 1)[None]


def _rows_first(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)


def _attended(out: Tensor, log_sum: Tensor) -> Attended:
    return Attended(_rows_first(out), log_sum[0])


def _fused_forward(*arguments: Any, scale: float) -> Any:
    """Each operator is looked up at its call, so that one that has gone fails only its check."""
    return aten._scaled_dot_product_flash_attention_for_cpu(*arguments, scale=scale)


def _fused_backward(*arguments: Any, scale: float) -> Any:
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(*arguments, scale=scale)


class _PlainAttention:
    """Computes one small tile in plain PyTorch: for masks, softcaps, dropout and odd widths. The
    fused kernels are checked against it.

    Tensors are [1, heads, rows, width]. To draw the same dropout, backward must take the tiles in
    the forward's order.
    """

    def __init__(self, scoring: Scoring, device: torch.device) -> None:
        self.scale, self.softcap, self.dropout, seed = scoring
        self.generator = torch.Generator(device).manual_seed(seed) if self.dropout else None

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The output and log-sum-exp over these keys alone. `mask` is true for pairs to skip."""
        scores = _masked(self._scores(_grouped(q, k), _wide(k)), mask)
        log_sum = scores.logsumexp(-1)
        weights = scores.sub_(log_sum[..., None]).exp_()
        if self.dropout:
            weights *= self._dropout_factors(weights)
        return (weights @ _wide(v)).view(*q.shape[:3], -1), log_sum.view(q.shape[:3])

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        log_sum: Tensor,
        mask: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """This tile's part of the gradients, given the output and log-sum-exp over all keys."""
        queries, keys, grad = _grouped(q, k), _wide(k), _grouped(grad, k)
        scores = self._scores(queries, keys)
        derivative = None if self.softcap is None else 1 - (scores / self.softcap).square_()
        weights = _masked(scores, mask).sub_(_grouped(log_sum[..., None], k)).exp_()
        grad_scores = grad @ _wide(v).mT
        used = weights
        if self.dropout:
            factors = self._dropout_factors(weights)
            grad_scores *= factors
            used = factors.mul_(weights)
        grad_scores.sub_((grad * _grouped(out, k)).sum(-1, keepdim=True)).mul_(weights)
        grad_scores *= self.scale if derivative is None else derivative.mul_(self.scale)
        return (grad_scores @ keys).view(q.shape), grad_scores.mT @ queries, used.mT @ grad

    def _scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        scores = (queries @ keys.mT).mul_(self.scale)
        if self.softcap is not None:
            scores.div_(self.softcap).tanh_().mul_(self.softcap)
        return scores

    def _dropout_factors(self, weights: Tensor) -> Tensor:
        kept = torch.empty_like(weights).bernoulli_(1 - self.dropout, generator=self.generator)
        return kept.div_(1 - self.dropout) if self.dropout < 1 else kept


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(sum_dtype(tensor.dtype))


def _grouped(per_query: Tensor, k: Tensor) -> Tensor:
    """Stacks the query heads that share a key head, so that keys need not be repeated."""
    return _wide(per_query).reshape(1, k.shape[1], -1, per_query.shape[-1])


def _masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    # Not -inf: a row with no visible key in this tile must merge with weight 0, and not as NaN.
    if mask is not None:
        scores.view(-1, *mask.shape).masked_fill_(mask, torch.finfo(scores.dtype).min)
    return scores


_MASK_BYTES = torch.bool.itemsize
# The CPU kernel's block of scores: its rows, by the fewest queries that get them, and its columns.
_CPU_BLOCK_ROWS = {768: 256, 192: 64, 0: 32}
_CPU_BLOCK_COLUMNS = 512
# Beside each row of that block, the CPU kernel's forward keeps a running maximum and a sum.
_CPU_RUNNING_SCALARS = 2
# oneDNN's scratch space for one 16-bit matmul, fitted on AVX-512 at head widths up to 64.
_ONEDNN_BYTES_PER_COLUMN, _ONEDNN_BYTES_PER_ROW, _ONEDNN_BYTES_PER_SCORE = 150, 250, 0.75
_ONEDNN_FULL_WIDTH, _ONEDNN_WIDTH_OFFSET = 64, 128


def _plain_step_bytes(call: AttentionCall, queries: int, keys: int) -> int:
    """The temporaries of the largest tile that a block of this size is cut into."""
    queries, keys = min(queries, _TILE_QUERIES), min(keys, _TILE_KEYS)
    wide_row = max(call.width, call.value_width) * call.sum_itemsize
    score_copies = 2  # the scores, and the copy in `logsumexp` or their gradient
    per_key = wide_row if call.is_16_bit else 0  # the keys or the values, widened
    if call.backward:
        if call.softcap:
            score_copies += 1  # its derivative
        if call.dropout:
            score_copies += 1  # its factors
        per_query = 3 * wide_row  # the grouped queries, the incoming gradient and the outgoing one
        per_key += 2 * wide_row  # the gradients of the keys and the values
    else:
        per_query = MERGE_SCALARS * call.sum_itemsize
    per_pair = score_copies * call.heads * call.sum_itemsize + _MASK_BYTES
    pairs = queries * keys * per_pair
    return pairs + queries * call.heads * per_query + keys * call.key_heads * per_key


def _fused_step_bytes(call: AttentionCall, queries: int, keys: int) -> int:
    row = call.width * call.itemsize
    query_heads = queries * call.heads
    workspace = cpu_workspace_bytes(call, queries, keys)
    if call.backward:
        key_heads = keys * call.key_heads
        widened = 0
        if call.is_16_bit:  # each gradient in turn, when it is added to its total
            widened = max(query_heads, key_heads) * call.width * FLOAT32_BYTES
        return (query_heads + 2 * key_heads) * row + max(workspace, widened)

    results = query_heads * (row + FLOAT32_BYTES)  # the output and its log-sum-exp
    merging = query_heads * MERGE_SCALARS * FLOAT32_BYTES
    if call.is_16_bit:
        merging += query_heads * call.width * FLOAT32_BYTES  # the output, widened
    return results + max(workspace, merging)


def cpu_workspace_bytes(call: AttentionCall, queries: int, keys: int) -> int:
    """PyTorch's CPU kernel gives each thread one block of scores."""
    block_rows = next(rows for fewest, rows in _CPU_BLOCK_ROWS.items() if queries >= fewest)
    rows, columns = min(queries, block_rows), min(keys, _CPU_BLOCK_COLUMNS)
    scores = rows * columns * call.sum_itemsize
    if call.is_16_bit:
        scores += rows * columns * call.itemsize  # rounded again, for the next matmul
    if not call.backward:
        running = rows * (_CPU_RUNNING_SCALARS + call.width) * call.sum_itemsize
        return torch.get_num_threads() * (scores + running)
    scores_and_gradients = torch.get_num_threads() * 2 * scores
    if call.is_16_bit:
        return scores_and_gradients + _onednn_scratch_bytes(call, rows, columns)
    return scores_and_gradients


def _onednn_scratch_bytes(call: AttentionCall, rows: int, columns: int) -> int:
    """For backward's 16-bit matmuls. Each busy thread takes scratch space for all the threads."""
    if not onednn_has_bfloat16():
        return 0
    threads = torch.get_num_threads()
    busy = min(threads, call.key_heads) if call.tree else threads
    at_full_width = _ONEDNN_BYTES_PER_COLUMN * columns + _ONEDNN_BYTES_PER_ROW * rows
    at_full_width += int(_ONEDNN_BYTES_PER_SCORE * rows * columns)
    width = _ONEDNN_WIDTH_OFFSET + min(call.width, _ONEDNN_FULL_WIDTH)
    return busy * threads * at_full_width * width // (_ONEDNN_WIDTH_OFFSET + _ONEDNN_FULL_WIDTH)
