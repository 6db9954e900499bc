"""PyTorch's memory-efficient kernel, for float32, wide heads and cards before Ampere."""

import numpy as np
import torch
from torch import Tensor

from trainer_rank.attention.backend import QKV, Attended, Scoring
from trainer_rank.attention.call import FLOAT32_BYTES, AttentionCall
from trainer_rank.attention.varlen.calls import Call
from trainer_rank.attention.varlen.kernel import WIDTH_ALIGNMENT, Kernel, offsets, round_up
from trainer_rank.requests import Ints
from trainer_rank.utils.transfer import upload

aten = torch.ops.aten

_UNMASKED, _CAUSAL_FROM_BOTTOM_RIGHT = 0, 2
_LOG_SUM_ALIGNMENT = 32
_BLOCK_ROWS, _BLOCK_COLUMNS = 128, 64  # of backward's float32 sums, at most
_NARROW = 128  # 16-bit heads up to this width keep their sums in registers
_SPLIT_THREAD_BLOCKS = 200  # for wider ones, backward splits the keys until it has this many


class EfficientKernel(Kernel):
    """Adapts the kernel to `Kernel` in three ways.

    - It has no grouped heads in older releases, so keys and values are repeated.
    - Its log-sum-exp is `[sequences, heads, longest]`, and not packed.
    - Its backward aligns a window to the first key, where its forward aligns it to the last. So
      under a window each sequence is made square, by empty queries in front of its own.
    """

    NAME, PADS_SEQUENCES = "efficient", True

    def __init__(self, call: Call, device: torch.device) -> None:
        super().__init__(call, device)
        counts = _query_counts(call)
        starts = offsets(counts, device), offsets(call.key_counts, device)
        self._sequences = *starts, int(counts.max()), int(call.key_counts.max())
        self._log_sum_rows = round_up(int(counts.max()), _LOG_SUM_ALIGNMENT)
        self._mask_type = _CAUSAL_FROM_BOTTOM_RIGHT if call.causal else _UNMASKED

        sequence = np.repeat(np.arange(len(counts)), call.query_counts)
        from_end = np.arange(call.queries) - call.query_counts.cumsum()[sequence]
        self._sequence, self._place = upload(
            np.stack([sequence, counts[sequence] + from_end]), device
        )
        self._own_rows = None  # among the queries, if there are empty ones too
        if counts.sum() > call.queries:
            self._own_rows = upload(counts.cumsum()[sequence] + from_end, device)

    @staticmethod
    def widths(width: int, value_width: int) -> tuple[int, int]:
        return round_up(width, WIDTH_ALIGNMENT), round_up(value_width, WIDTH_ALIGNMENT)

    def forward(self, qkv: QKV, scoring: Scoring) -> Attended:
        arguments = *self._operands(qkv), None, *self._sequences, scoring.dropout, self._mask_type
        out, log_sum, *random_state, _, _ = aten._efficient_attention_forward(
            *arguments, compute_log_sumexp=True, scale=scoring.scale, window_size=self.call.window
        )
        del arguments
        self.random_states[scoring.seed] = random_state
        return Attended(self._own(out), log_sum[self._sequence, :, self._place].mT)

    def backward(self, grad: Tensor, qkv: QKV, merged: Attended, scoring: Scoring) -> QKV:
        heads, key_heads = qkv[0].shape[1], qkv[1].shape[1]
        # Infinity gives a row no weights, which is right for padding and for the empty queries.
        shape = len(self.call.spans), heads, self._log_sum_rows
        log_sum = merged.log_sum.new_full(shape, torch.inf)
        log_sum[self._sequence, :, self._place] = merged.log_sum.mT
        tensors = self._squared(grad), *self._operands(qkv), None, self._squared(merged.out)
        dropout = scoring.dropout, *self.random_states[scoring.seed]
        grad_q, grad_k, grad_v, _ = aten._efficient_attention_backward(
            *tensors,
            *self._sequences,
            log_sum,
            *dropout,
            self._mask_type,
            bias_requires_grad=False,
            scale=scoring.scale,
            window_size=self.call.window,
        )
        del tensors
        grad_k, grad_v = (_sum_groups(one[0], key_heads) for one in (grad_k, grad_v))
        return self._own(grad_q), grad_k, grad_v

    @staticmethod
    def peak_bytes(layer: AttentionCall, call: Call) -> int:
        counts, heads = _query_counts(call), layer.heads
        rows, longest, thread_blocks = int(counts.sum()), int(counts.max()), len(counts) * heads
        query = heads * layer.width * layer.itemsize
        value = heads * layer.value_width * layer.itemsize
        squared = rows > call.queries
        log_sum = thread_blocks * round_up(longest, _LOG_SUM_ALIGNMENT) * FLOAT32_BYTES
        operands = call.keys * (query + value) if layer.key_heads < heads else 0
        if not layer.backward:
            operands += rows * query if squared else 0
            sums = 2 * rows * value if layer.is_16_bit and layer.value_width > _NARROW else 0
            packed_results = call.queries * (heads * FLOAT32_BYTES + (value if squared else 0))
            return log_sum + rows * value + max(operands + sums, packed_results)

        operands += rows * (query + 2 * value) if squared else 0
        gradients = rows * query + call.keys * (query + value)
        # Backward begins with each row's sum of its output times its gradient.
        products, row_sums = 0 if layer.is_16_bit else rows * value, rows * heads * FLOAT32_BYTES
        workspace = _backward_workspace_bytes(layer, thread_blocks, longest)
        return log_sum + operands + gradients + row_sums + max(products, workspace)

    def _operands(self, qkv: QKV) -> QKV:
        q, k, v = qkv
        if (groups := q.shape[1] // k.shape[1]) > 1:
            k, v = k.repeat_interleave(groups, dim=1), v.repeat_interleave(groups, dim=1)
        return self._squared(q), k[None], v[None]

    def _squared(self, per_query: Tensor) -> Tensor:
        if self._own_rows is None:
            return per_query[None]
        empty = per_query.new_zeros(1, self.call.keys, *per_query.shape[1:])
        return empty.index_copy_(1, self._own_rows, per_query[None])

    def _own(self, result: Tensor) -> Tensor:
        return result[0] if self._own_rows is None else result[0].index_select(0, self._own_rows)


def _query_counts(call: Call) -> Ints:
    return call.query_counts if call.window is None else call.key_counts


def _backward_workspace_bytes(layer: AttentionCall, thread_blocks: int, longest: int) -> int:
    """The gradients' float32 sums. There is a thread block for each head of each sequence."""
    sums = thread_blocks * round_up(longest, _BLOCK_ROWS) * round_up(layer.width, _BLOCK_COLUMNS)
    if layer.is_16_bit and max(layer.width, layer.value_width) > _NARROW:
        widths = round_up(layer.width, _BLOCK_ROWS) + round_up(layer.value_width, _BLOCK_ROWS)
        sums += max(thread_blocks, _SPLIT_THREAD_BLOCKS) * _BLOCK_COLUMNS * widths
    return sums * FLOAT32_BYTES


def _sum_groups(per_head: Tensor, key_heads: int) -> Tensor:
    if per_head.shape[1] == key_heads:
        return per_head
    return torch.unflatten(per_head, 1, (key_heads, -1)).sum(2)
