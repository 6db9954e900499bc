"""Measures one chunk of a head that is more than a linear layer, such as one with an adapter."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from trainer_rank.cost.scaling import peak_candidates_among
from trainer_rank.head.cost import Workspaces, variant
from trainer_rank.head.module import ModuleHead
from trainer_rank.head.protocol import HeadRequest
from trainer_rank.memory import ledgers
from trainer_rank.model.own_backward import OwnBackward
from trainer_rank.profiling.allocation_trace import related_events

_ROWS = 7  # a prime, so that a size which grows with the rows can be recognised
_ITEMSIZES = np.array([1, 2, 4, 8])


def measure_chunk(
    head: ModuleHead, like: torch.Tensor, own: OwnBackward | None = None
) -> Workspaces:
    """The peak candidates of one chunk, forward and backward, for each mix of outputs.

    A candidate is a pair: fixed bytes, and bytes for each row. `like` has the width, type and
    device of the head's input. `own` keeps the backward from the tensors of a user's model.
    """
    head = replace(head, chunk_rows=_ROWS)
    run_backward = torch.Tensor.backward if own is None else own.run
    rows, found = np.arange(_ROWS), {}
    widths = head.transform.cut or [head.vocabulary]
    for entropy, top_k in itertools.product((False, True), repeat=2):
        hidden = like.new_zeros(_ROWS, like.shape[1], requires_grad=torch.is_grad_enabled())
        request = HeadRequest(rows, np.zeros_like(rows), 1 if top_k else 0, entropy)
        with ledgers.meter(like.device, record=True) as forward:
            result = head.project(hidden, request)
        outputs = [result.target_logprobs]
        if entropy:
            outputs.append(result.entropy)
        if top_k:
            outputs.append(result.top_logprobs)
        with ledgers.meter(like.device, record=True) as backward:
            if hidden.requires_grad:
                run_backward(torch.stack([output.sum() for output in outputs]).sum())
        found[variant(False, entropy, top_k)] = _peak_candidates(forward, widths)
        found[variant(True, entropy, top_k)] = _peak_candidates(backward, widths)
    return found


def _peak_candidates(meter: ledgers.Meter, widths: Sequence[int]) -> list[list[int]]:
    """A block that has one element for each logit grows with the rows, and the rest are fixed."""
    sizes = related_events(meter)
    grows = np.isin(np.abs(sizes), _ROWS * np.outer(widths, _ITEMSIZES))
    fixed, per_row = np.where(grows, 0, sizes), np.where(grows, sizes / _ROWS, 0)
    moments = np.stack([fixed, per_row], 1).cumsum(0)
    candidates: list[list[int]] = peak_candidates_among(moments).astype(int).tolist()
    return candidates
