"""PyTorch's kernels that take many sequences in one call, and the memory that each call takes.

`FlashKernel` serves 16-bit types on Ampere and later. `EfficientKernel` serves float32, wide heads
and older cards. Neither has a softcap. Of PyTorch's fused kernels only FlexAttention has one, and
it has no backward on the CPU with which to test it.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from trainer_rank.attention.backend import QKV, Attended, Scoring
from trainer_rank.attention.layout import FLOAT32_BYTES, AttentionCall, KernelName
from trainer_rank.attention.varlen_calls import KernelCall
from trainer_rank.requests import Ints
from trainer_rank.utils.device import upload

_WIDTH_ALIGNMENT = 8  # the kernels load 16 bytes at a time


class Kernel(ABC):
    """A kernel that is set up for one call. Its tensors hold that call's spans end to end."""

    NAME: ClassVar[KernelName]
    PADS_SEQUENCES: ClassVar[bool]

    def __init__(self, call: KernelCall, device: torch.device) -> None:
        self.call = call
        # The kernel draws from the device's generator. This has its state, by `Scoring.seed`.
        self.random_states: dict[int, list[Tensor]] = {}

    @staticmethod
    @abstractmethod
    def widths(width: int, value_width: int) -> tuple[int, int]:
        """What the queries and keys, and the values, must be padded to."""

    @abstractmethod
    def forward(self, qkv: QKV, scoring: Scoring) -> Attended: ...

    @abstractmethod
    def backward(self, grad: Tensor, qkv: QKV, merged: Attended, scoring: Scoring) -> QKV: ...

    @staticmethod
    @abstractmethod
    def peak_bytes(layer: AttentionCall, call: KernelCall) -> int:
        """The most that `forward` or `backward` has allocated at once, with its results."""


def _offsets(counts: Ints, device: torch.device) -> Tensor:
    """Where each sequence begins, and where the last ends: FlashAttention's `cu_seqlens`."""
    return upload(np.concatenate([[0], counts.cumsum()]).astype(np.int32), device)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


aten = torch.ops.aten

_SPARE_ROWS = 128  # backward's float32 sums have this many spare rows for each sequence
_SMALLEST_TILE, _LARGEST_TILE = 64, 192  # the rows in one of FlashAttention 3's

_Operators = tuple[Callable[..., Any], Callable[..., Any]]  # the forward and the backward


class FlashKernel(Kernel):
    """PyTorch's operators run FlashAttention 2, or whichever release the user has activated for the
    whole process with `torch.nn.attention.activate_flash_attention_impl`. FlashAttention 4's memory
    is counted as if it were 2's."""

    NAME: ClassVar[KernelName] = "flash"
    PADS_SEQUENCES = False
    MAX_WIDTH = 256

    def __init__(self, call: KernelCall, device: torch.device) -> None:
        super().__init__(call, device)
        # With a longest sequence of 1 it would take a path for decoding, with another layout.
        longest = max(2, int(call.query_counts.max())), int(call.key_counts.max())
        starts = _offsets(call.query_counts, device), _offsets(call.key_counts, device)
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
        common = _round_up(max(width, value_width), _WIDTH_ALIGNMENT)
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
    def peak_bytes(layer: AttentionCall, call: KernelCall) -> int:
        """The forward does not split its keys, so it takes nothing but its results."""
        row = layer.width * layer.itemsize
        if not layer.backward:
            return call.queries * layer.heads * (row + FLOAT32_BYTES)
        gradients = (call.queries * layer.heads + 2 * call.keys * layer.key_heads) * row
        if layer.key_heads < layer.heads:  # the keys' and values' are first made for each head
            gradients += 2 * call.keys * layer.heads * row
        width = _round_up(layer.width, 32 if layer.width <= 128 else 64)
        sums = width * _query_gradient_copies(len(call.spans) * layer.heads) + 1
        rows = call.queries + _SPARE_ROWS * len(call.spans)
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
    def peak_bytes(layer: AttentionCall, call: KernelCall) -> int:
        if not layer.backward:
            splits = 1 if _unsplit() else _most_splits(layer, call)
            part = call.queries * layer.heads * (layer.width + 1) * FLOAT32_BYTES
            return FlashKernel.peak_bytes(layer, call) + (splits * part if splits > 1 else 0)
        width = max(64, _round_up(layer.width, 32 if layer.width <= 128 else 64))
        queries, keys = (
            _round_up(rows + _SPARE_ROWS * len(call.spans), _SPARE_ROWS)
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
    return {"num_splits": 1} if any(argument.name == "num_splits" for argument in arguments) else {}


def _most_splits(layer: AttentionCall, call: KernelCall) -> int:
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


_UNMASKED, _CAUSAL_FROM_BOTTOM_RIGHT = 0, 2
_LOG_SUM_ALIGNMENT = 32
_BLOCK_ROWS, _BLOCK_COLUMNS = 128, 64  # of backward's float32 sums, at most
_NARROW = 128  # 16-bit heads up to this width keep their sums in registers
_SPLIT_THREAD_BLOCKS = 200  # for wider ones, backward splits the keys until it has this many


class EfficientKernel(Kernel):
    """Adapts PyTorch's memory-efficient kernel to `Kernel` in three ways.

    - It has no grouped heads in older releases, so keys and values are repeated.
    - Its log-sum-exp is `[sequences, heads, longest]`, and not packed.
    - Its backward aligns a window to the first key, where its forward aligns it to the last. So
      under a window each sequence is made square, by empty queries in front of its own.

    Dropout is expected to fail its check here. In PyTorch's source, the forward and the backward
    draw different masks when a call has several sequences.
    """

    NAME, PADS_SEQUENCES = "efficient", True

    def __init__(self, call: KernelCall, device: torch.device) -> None:
        super().__init__(call, device)
        counts = _query_counts(call)
        starts = _offsets(counts, device), _offsets(call.key_counts, device)
        self._sequences = *starts, int(counts.max()), int(call.key_counts.max())
        self._log_sum_rows = _round_up(int(counts.max()), _LOG_SUM_ALIGNMENT)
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
        return _round_up(width, _WIDTH_ALIGNMENT), _round_up(value_width, _WIDTH_ALIGNMENT)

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
        grad_k, grad_v = _sum_groups(grad_k[0], key_heads), _sum_groups(grad_v[0], key_heads)
        return self._own(grad_q), grad_k, grad_v

    @staticmethod
    def peak_bytes(layer: AttentionCall, call: KernelCall) -> int:
        counts, heads = _query_counts(call), layer.heads
        rows, longest, thread_blocks = int(counts.sum()), int(counts.max()), len(counts) * heads
        query = heads * layer.width * layer.itemsize
        value = heads * layer.value_width * layer.itemsize
        squared = rows > call.queries
        log_sum = thread_blocks * _round_up(longest, _LOG_SUM_ALIGNMENT) * FLOAT32_BYTES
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


def _query_counts(call: KernelCall) -> Ints:
    return call.query_counts if call.window is None else call.key_counts


def _backward_workspace_bytes(layer: AttentionCall, thread_blocks: int, longest: int) -> int:
    """The gradients' float32 sums. There is a thread block for each head of each sequence."""
    sums = thread_blocks * _round_up(longest, _BLOCK_ROWS) * _round_up(layer.width, _BLOCK_COLUMNS)
    if layer.is_16_bit and max(layer.width, layer.value_width) > _NARROW:
        widths = _round_up(layer.width, _BLOCK_ROWS) + _round_up(layer.value_width, _BLOCK_ROWS)
        sums += max(thread_blocks, _SPLIT_THREAD_BLOCKS) * _BLOCK_COLUMNS * widths
    return sums * FLOAT32_BYTES


def _sum_groups(per_head: Tensor, key_heads: int) -> Tensor:
    if per_head.shape[1] == key_heads:
        return per_head
    return torch.unflatten(per_head, 1, (key_heads, -1)).sum(2)
