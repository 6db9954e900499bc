"""Measures one chunk of a head that is somebody else's module."""

import itertools
from dataclasses import replace

import numpy as np
import torch

from trainer_rank.cost.scaling import peak_candidates_among
from trainer_rank.head.cost import Workspaces, variant
from trainer_rank.head.module import ModuleHead
from trainer_rank.head.protocol import HeadRequest
from trainer_rank.memory import ledgers

_ROWS = 7


def measure_chunk(head: ModuleHead, like: torch.Tensor) -> Workspaces:
    """Sizes that are a multiple of the rows' logits grow with the rows, and the rest are fixed."""
    head = replace(head, chunk_rows=_ROWS)
    rows, found = np.arange(_ROWS), {}
    for entropy, top_k in itertools.product((False, True), repeat=2):
        hidden = like.new_zeros(_ROWS, like.shape[1], requires_grad=torch.is_grad_enabled())
        with ledgers.meter(like.device, record=True) as forward:
            answer = head.project(hidden, HeadRequest(rows, 0 * rows, int(top_k), entropy))
        parts = [
            answer.target_logprobs,
            *[answer.entropy] * entropy,
            *[answer.top_logprobs] * top_k,
        ]
        with ledgers.meter(like.device, record=True) as backward:
            if hidden.requires_grad:
                torch.stack([part.sum() for part in parts]).sum().backward()
        for is_backward, meter in enumerate((forward, backward)):
            events = np.array(meter.events(), np.int64)
            wide = np.isin(np.abs(events), _ROWS * head.vocabulary * np.array([1, 2, 4, 8]))
            moments = np.stack([events * ~wide, events * wide / _ROWS], 1).cumsum(0)
            name = variant(bool(is_backward), entropy, top_k)
            found[name] = peak_candidates_among(moments).astype(int).tolist()
    return found
