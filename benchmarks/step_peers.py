"""The training loops that people tune by hand. Each projects only the rows that have targets."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from head_peers import Method, eager
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from trainer_rank import ForwardInput, count_targets

Batches = list[list[ForwardInput]]


def by_token_budget(requests: list[ForwardInput], budget: int) -> Batches:
    """Sorted by length, with at most `budget` tokens in a batch, padding included."""
    batches: Batches = []
    for request in sorted(requests, key=lambda request: len(request.input_tokens)):
        if not batches or (len(batches[-1]) + 1) * len(request.input_tokens) > budget:
            batches.append([])
        batches[-1].append(request)
    return batches


def by_packing(requests: list[ForwardInput], budget: int) -> Batches:
    """Longest first, each into the first batch that has room for it."""
    batches: Batches = []
    room: list[int] = []
    for request in sorted(requests, key=lambda request: -len(request.input_tokens)):
        length = len(request.input_tokens)
        index = next((i for i, left in enumerate(room) if left >= length), len(batches))
        if index == len(batches):
            batches.append([])
            room.append(budget)
        batches[index].append(request)
        room[index] -= length
    return batches


def padded(model: Any, batches: Batches, head: Method = eager) -> None:
    base, total = model.get_base_model(), count_targets(batches)
    for batch in batches:
        ids = pad_sequence([request.input_tokens for request in batch], batch_first=True)
        targets = pad_sequence([request.target_tokens for request in batch], True, -100).flatten()
        _train(base, ids, targets, total, head)  # right padding needs no mask


def padding_free(model: Any, batches: Batches, head: Method = eager) -> None:
    """Each batch is one row, as `DataCollatorWithFlattening` makes it.

    On a GPU it runs PyTorch's own FlashAttention on sequences of varying length. On the CPU, which
    has no such kernel, transformers makes a mask from the positions.
    """
    base, total = model.get_base_model(), count_targets(batches)
    with _varlen_attention(base):
        for batch in batches:
            lengths = [len(request.input_tokens) for request in batch]
            ids = torch.cat([request.input_tokens for request in batch])[None]
            targets = torch.cat([request.target_tokens for request in batch])
            positions = torch.cat([torch.arange(length) for length in lengths])[None]
            starts = pad(torch.tensor(lengths).cumsum(0), (1, 0)).int()
            layout = {
                "position_ids": _upload(positions, base.device),
                "cu_seq_lens_q": _upload(starts, base.device),
                "max_length_q": max(lengths),
            }
            _train(base, ids, targets, total, head, **layout)


def _train(
    base: Any, ids: Tensor, targets: Tensor, total: int, head: Method, **layout: Any
) -> None:
    scored = (targets != -100).nonzero()[:, 0]
    ids, targets, scored = (
        _upload(tensor, base.device) for tensor in (ids, targets[scored], scored)
    )
    hidden = base.model(ids, use_cache=False, **layout).last_hidden_state
    (-head(hidden.flatten(0, 1)[scored], base.lm_head.weight, targets).sum() / total).backward()


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """As a data loader with pinned memory does, so that the host can run ahead."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


@contextmanager
def _varlen_attention(base: Any) -> Iterator[None]:
    from transformers import AttentionInterface

    AttentionInterface.register("padding_free", _attend)
    before = base.config._attn_implementation
    if base.device.type == "cuda":
        base.config._attn_implementation = "padding_free"
    try:
        yield
    finally:
        base.config._attn_implementation = before


def _attend(
    _module: object, q: Tensor, k: Tensor, v: Tensor, _mask: None, *, scaling: float, **layout: Any
) -> tuple[Tensor, None]:
    """Calls the operator behind `varlen_attn`, whose own signature changes between releases."""
    qkv = [tensor.squeeze(0).transpose(0, 1) for tensor in (q, k, v)]
    starts, longest = layout["cu_seq_lens_q"], layout["max_length_q"]
    out, *_ = torch.ops.aten._flash_attention_forward(
        *qkv,
        starts,
        starts,
        longest,
        longest,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scaling,
    )
    return out[None], None
