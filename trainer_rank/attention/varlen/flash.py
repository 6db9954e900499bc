"""FlashAttention, for 16-bit types on Ampere and later.

PyTorch's operators run FlashAttention 2, or whichever release the user has activated for the whole
process with `torch.nn.attention.activate_flash_attention_impl`.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from trainer_rank.attention.backend import QKV, Attended, Scoring
from trainer_rank.attention.call import FLOAT32_BYTES, AttentionCall, KernelName
from trainer_rank.attention.varlen.calls import Call
from trainer_rank.attention.varlen.kernel import WIDTH_ALIGNMENT, Kernel, offsets, round_up

aten = torch.ops.aten

_BLOCK_ROWS = 128  # backward's float32 sums have this many spare rows for each sequence
_SMALLEST_TILE, _LARGEST_TILE = 64, 192  # the rows in one of FlashAttention 3's

_Operators = tuple[Callable[..., Any], Callable[..., Any]]  # the forward and the backward


class FlashKernel(Kernel):
    NAME: ClassVar[KernelName] = "flash"
    PADS_SEQUENCES = False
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
    def operators() -> _Operators:
        forward: Callable[..., Any] = aten._flash_attention_forward
        if current_flash_attention_impl() is not None:
            forward = functools.partial(forward, **_unsplit())
        return forward, aten._flash_attention_backward

    @staticmethod
    def widths(width: int, value_width: int) -> tuple[int, int]:
        common = round_up(max(width, value_width), WIDTH_ALIGNMENT)
        return common, common

    def forward(self, qkv: QKV, scoring: Scoring) -> Attended:
        forward, _ = self.operators()
        arguments = *qkv, *self._sequences, scoring.dropout, self.call.causal
        out, log_sum, *random_state, _ = forward(
            *arguments, return_debug_mask=False, scale=scoring.scale, **self._window
        )
        self.random_states[scoring.seed] = random_state
        return Attended(out, log_sum)

    def backward(self, grad: Tensor, qkv: QKV, merged: Attended, scoring: Scoring) -> QKV:
        _, backward = self.operators()
        tensors = grad, *qkv, merged.out, merged.log_sum.contiguous()
        arguments = *tensors, *self._sequences, scoring.dropout, self.call.causal
        gradients: QKV = backward(
            *arguments, *self.random_states[scoring.seed], scale=scoring.scale, **self._window
        )
        return gradients

    @staticmethod
    def peak_bytes(layer: AttentionCall, call: Call) -> int:
        """The forward does not split its keys, so it takes nothing but its results."""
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


class Flash3Kernel(FlashKernel):
    """FlashAttention 3, for Hopper. Its bytes follow that library's source."""

    NAME = "flash3"

    @staticmethod
    def operators() -> _Operators:
        """Activating it would change every thread's attention. So unless the user has, this calls
        the functions that PyTorch would register as the operators."""
        if current_flash_attention_impl() == "FA3":
            return FlashKernel.operators()
        forward, backward = _unregistered_flash_3()
        return functools.partial(forward, **_unsplit()), backward

    @staticmethod
    def peak_bytes(layer: AttentionCall, call: Call) -> int:
        if not layer.backward:
            splits = 1 if _unsplit() else _most_splits(layer, call)
            part = call.queries * layer.heads * (layer.width + 1) * FLOAT32_BYTES
            return FlashKernel.peak_bytes(layer, call) + (splits * part if splits > 1 else 0)
        width = max(64, round_up(layer.width, 32 if layer.width <= 128 else 64))
        queries, keys = (
            round_up(rows + _BLOCK_ROWS * len(call.spans), _BLOCK_ROWS)
            for rows in (call.queries, call.keys)
        )
        sums = queries * layer.heads * (width + 2)
        if layer.key_heads < layer.heads:  # a group's heads add to its keys' and values' gradients
            sums += 2 * keys * layer.key_heads * width
        gradients = (call.queries * layer.heads + 2 * call.keys * layer.key_heads) * layer.width
        return gradients * layer.itemsize + sums * FLOAT32_BYTES


@functools.cache
def _unregistered_flash_3() -> _Operators:
    try:
        from torch.nn.attention import _fa3

        _fa3._fa3_import_module("flash_attn_interface")
        forward = _fa3._fa3_flash_attention_forward_impl_default
        return forward, _fa3._fa3_flash_attention_backward_impl
    except (ImportError, AttributeError) as error:
        raise RuntimeError(str(error)) from error


@functools.cache
def _unsplit() -> dict[str, int]:
    """Later releases may split a call's keys, with a float32 copy of the outputs for each part.
    These keywords tell them not to. There are none in torch 2.11."""
    arguments = aten._flash_attention_forward.default._schema.arguments
    return {"num_splits": 1} if any(one.name == "num_splits" for one in arguments) else {}


def _most_splits(layer: AttentionCall, call: Call) -> int:
    """FlashAttention 3 splits the keys if the longest sequence's queries would leave a fifth of the
    processors idle. It takes the fewest parts that use 85% of them, which is at most 7 more than
    would fill them once."""
    groups, processors = layer.heads // layer.key_heads, _processors()
    thread_blocks = layer.key_heads * -(-int(call.query_counts.max()) * groups // _LARGEST_TILE)
    if thread_blocks >= 0.8 * processors:
        return 1
    key_tiles = -(-int(call.key_counts.max()) // _SMALLEST_TILE)
    return min(key_tiles, processors // thread_blocks + 7)


def _query_gradient_copies(thread_blocks: int) -> int:
    """In deterministic mode, each split of the keys sums into a buffer of its own."""
    strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    if not (torch.are_deterministic_algorithms_enabled() and strict):
        return 1
    return -(-_processors() // thread_blocks)


def _processors() -> int:
    count: int = torch.cuda.get_device_properties().multi_processor_count
    return count
