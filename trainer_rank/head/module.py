"""A head that is more than a weight (LoRA, quantised, hooked): its own forward, on row chunks."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from trainer_rank.head.cost import HeadCost, Workspaces
from trainer_rank.head.module_cost import ModuleHeadCost
from trainer_rank.head.protocol import HeadRequest, HeadResult, Transform
from trainer_rank.utils.precision import matmul_dtype
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.spans import spans


@dataclass(frozen=True, eq=False)
class ModuleHead:
    """Backward calls `layer` again for each chunk, so it must put back any state that it needs."""

    layer: Callable[[torch.Tensor], torch.Tensor]
    transform: Transform
    vocabulary: int
    gradient_bytes: int
    chunk_rows: int

    def project(self, hidden: torch.Tensor, query: HeadRequest) -> HeadResult:
        count = len(hidden)
        lengths = len(query.pick_rows), count, count, count * query.entropy, count * query.logits
        fields: list[torch.Tensor] = []
        chunks = list(spans(count, self.chunk_rows)) or [slice(0, 0)]
        for rows, part in zip(chunks, hidden.split(self.chunk_rows), strict=True):
            picks = slice(*np.searchsorted(query.pick_rows, [rows.start, rows.stop]))
            chunk = _checkpointed(self._chunk, part, rows, picks, query)
            fields = fields or [
                values.new_empty(length, *values.shape[1:])
                for length, values in zip(lengths, chunk, strict=True)
            ]
            fields = list(map(_Write.apply, fields, (picks, *[rows] * 4), chunk))
            del chunk
        return HeadResult(*fields)

    def cost(self, hidden: torch.Tensor, measured: Workspaces) -> HeadCost:
        row_bytes = hidden.shape[1] * hidden.element_size()
        return ModuleHeadCost(
            hidden_row_bytes=row_bytes,
            logits_row_bytes=self.vocabulary * matmul_dtype(hidden).itemsize,
            sum_row_bytes=2 * row_bytes,
            gradient_bytes=self.gradient_bytes,
            index_bytes=0 if hidden.is_cpu else 8,
            chunk_rows=self.chunk_rows,
            tile_row_bytes=0,
            workspaces=measured,
            logits_chunk_row_bytes=(matmul_dtype(hidden) != torch.float32) * 4 * self.vocabulary,
        )

    def _chunk(
        self, hidden: torch.Tensor, rows: slice, picks: slice, query: HeadRequest
    ) -> HeadResult:
        products = self.layer(hidden)
        logits = self.transform.apply(products.float())
        logprobs = (logits / query.temperature).log_softmax(1)
        offsets = (query.pick_rows[picks] - rows.start) * self.vocabulary + query.pick_tokens[picks]
        picked = logprobs.flatten().index_select(0, torch.from_numpy(offsets).to(hidden.device))
        top_logprobs, top_tokens = logprobs.topk(query.top_k)
        entropy = logprobs.new_empty(0)
        if query.entropy:
            entropy = -(logprobs.exp() * logprobs.clamp(min=-1e30)).sum(1)
        returned = logits.to(products.dtype) if query.logits else products.new_empty(0)
        return HeadResult(picked, top_logprobs, top_tokens, entropy, returned)


def _checkpointed(
    function: Callable[..., HeadResult], hidden: torch.Tensor, *args: object
) -> HeadResult:
    """`checkpoint` would keep the random state of every chunk as a tensor."""
    if not torch.is_grad_enabled():
        return function(hidden, *args)
    random, calls = RandomState(hidden.device), itertools.count()

    def repeatable(hidden: torch.Tensor) -> HeadResult:
        with random.restored() if next(calls) else nullcontext():
            return function(hidden, *args)

    answer: HeadResult = checkpoint(
        repeatable, hidden, use_reentrant=False, preserve_rng_state=False
    )
    return answer


class _Write(torch.autograd.Function):
    """`whole[span] = part`, for spans that never overlap: backward then copies nothing."""

    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, span: slice, part: torch.Tensor) -> torch.Tensor:
        whole[span] = part
        ctx.mark_dirty(whole)
        ctx.span = span
        return whole

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, torch.Tensor]:
        return grad, None, grad[ctx.span]
