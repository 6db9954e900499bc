"""FlashAttention, for 16-bit types on Ampere and later."""

from typing import Any

import torch
from torch import Tensor

from trainer_rank.attention.backend import QKV, Attended, Scoring
from trainer_rank.attention.call import FLOAT32_BYTES, AttentionCall
from trainer_rank.attention.varlen.calls import Call
from trainer_rank.attention.varlen.kernel import WIDTH_ALIGNMENT, Kernel, offsets, round_up

aten = torch.ops.aten

_BLOCK_ROWS = 128  # backward's float32 sums have this many spare rows for each sequence


class FlashKernel(Kernel):
    NAME, PADS_SEQUENCES = "flash", False
    MAX_WIDTH = 256

    def __init__(self, call: Call, device: torch.device) -> None:
        super().__init__(call, device)
        # With a longest sequence of 1 it would take a path for decoding, with another layout.
        longest = max(2, int(call.query_counts.max())), int(call.key_counts.max())
        starts = offsets(call.query_counts, device), offsets(call.key_counts, device)
        self._sequences = *starts, *longest
        self._window: dict[str, Any] = {}
        if call.window is not None:
            self._window = {"window_size_left": call.window - 1, "window_size_right": 0}

    @staticmethod
    def widths(width: int, value_width: int) -> tuple[int, int]:
        common = round_up(max(width, value_width), WIDTH_ALIGNMENT)
        return common, common

    def forward(self, qkv: QKV, scoring: Scoring) -> Attended:
        arguments = *qkv, *self._sequences, scoring.dropout, self.call.causal
        out, log_sum, *random_state, _ = aten._flash_attention_forward(
            *arguments, return_debug_mask=False, scale=scoring.scale, **self._window
        )
        self.random_states[scoring.seed] = random_state
        return Attended(out, log_sum)

    def backward(self, grad: Tensor, qkv: QKV, merged: Attended, scoring: Scoring) -> QKV:
        tensors = grad, *qkv, merged.out, merged.log_sum.contiguous()
        arguments = *tensors, *self._sequences, scoring.dropout, self.call.causal
        gradients: QKV = aten._flash_attention_backward(
            *arguments, *self.random_states[scoring.seed], scale=scoring.scale, **self._window
        )
        return gradients

    @staticmethod
    def peak_bytes(layer: AttentionCall, call: Call) -> int:
        """The forward never splits its keys, so it takes nothing but its results."""
        row = layer.width * layer.itemsize
        if not layer.backward:
            return call.queries * layer.heads * (row + FLOAT32_BYTES)
        gradients = (call.queries * layer.heads + 2 * call.keys * layer.key_heads) * row
        if layer.key_heads < layer.heads:  # the keys' and values' are first made for each head
            gradients += 2 * call.keys * layer.heads * row
        width = round_up(layer.width, 32 if layer.width <= 128 else 64)
        sums = width * _query_gradient_copies(len(call.spans) * layer.heads) + 1
        rows = call.queries + _BLOCK_ROWS * len(call.spans)
        return gradients + rows * layer.heads * sums * FLOAT32_BYTES


def _query_gradient_copies(thread_blocks: int) -> int:
    """In deterministic mode, each split of the keys sums into a buffer of its own."""
    strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    if not (torch.are_deterministic_algorithms_enabled() and strict):
        return 1
    processors: int = torch.cuda.get_device_properties().multi_processor_count
    return -(-processors // thread_blocks)
