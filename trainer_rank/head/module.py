"""A head that is more than a weight, such as one with LoRA, quantisation or hooks."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from trainer_rank.head.cost import HeadCost, Workspaces
from trainer_rank.head.cost.module import ModuleHeadCost
from trainer_rank.head.cost.sizes import FLOAT_BYTES, index_bytes
from trainer_rank.head.protocol import HeadRequest, HeadResult, Transform
from trainer_rank.utils.precision import matmul_dtype
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.spans import spans

_LOWEST_LOGPROB = -1e30  # keeps 0 * -inf out of an entropy


@dataclass(frozen=True, eq=False)
class ModuleHead:
    """Calls the head's own forward on one chunk of rows at a time.

    Each chunk is checkpointed, so backward calls `layer` again. By then the caller may have changed
    the adapter or the train mode, so `layer` must itself put back whatever it depends on.
    """

    layer: Callable[[torch.Tensor], torch.Tensor]
    transform: Transform
    vocabulary: int
    gradient_bytes: int
    chunk_rows: int

    def project(self, hidden: torch.Tensor, request: HeadRequest) -> HeadResult:
        count = len(hidden)
        entropies, logits_rows = count if request.entropy else 0, count if request.logits else 0
        lengths = len(request.target_rows), count, count, entropies, logits_rows
        fields: list[torch.Tensor] = []
        chunks = list(spans(count, self.chunk_rows)) or [slice(0, 0)]
        for rows, part in zip(chunks, hidden.split(self.chunk_rows), strict=True):
            targets = slice(*np.searchsorted(request.target_rows, [rows.start, rows.stop]))
            chunk = _checkpointed(self._chunk, part, rows, targets, request)
            fields = fields or [
                values.new_empty(length, *values.shape[1:])
                for length, values in zip(lengths, chunk, strict=True)
            ]
            fields = list(map(write_rows, fields, (targets, rows, rows, rows, rows), chunk))
            del chunk
        return HeadResult(*fields)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.transform.apply_rounded(self.layer(hidden))

    def cost(self, hidden: torch.Tensor, measured: Workspaces) -> HeadCost:
        logits_dtype = matmul_dtype(hidden)
        widened = 0 if logits_dtype == torch.float32 else self.vocabulary * FLOAT_BYTES
        return ModuleHeadCost(
            hidden_row_bytes=hidden.shape[1] * hidden.element_size(),
            logits_row_bytes=self.vocabulary * logits_dtype.itemsize,
            gradient_bytes=self.gradient_bytes,
            index_bytes=index_bytes(hidden.device),
            chunk_rows=self.chunk_rows,
            workspaces=measured,
            widened_logits_row_bytes=widened,
        )

    def _chunk(
        self, hidden: torch.Tensor, rows: slice, targets: slice, request: HeadRequest
    ) -> HeadResult:
        raw = self.layer(hidden)
        logits = self.transform.apply(raw.float())
        logprobs = (logits / request.temperature).log_softmax(1)
        row_starts = (request.target_rows[targets] - rows.start) * self.vocabulary
        offsets = row_starts + request.target_tokens[targets]
        target_logprobs = logprobs.flatten().index_select(
            0, torch.from_numpy(offsets).to(hidden.device)
        )
        top_logprobs, top_tokens = logprobs.topk(request.top_k)
        entropy = logprobs.new_empty(0)
        if request.entropy:
            entropy = -(logprobs.exp() * logprobs.clamp(min=_LOWEST_LOGPROB)).sum(1)
        returned = logits.to(raw.dtype) if request.logits else raw.new_empty(0)
        return HeadResult(target_logprobs, top_logprobs, top_tokens, entropy, returned)


def _checkpointed(
    function: Callable[..., HeadResult], hidden: torch.Tensor, *args: object
) -> HeadResult:
    """Runs `function` again in backward, with the same random numbers.

    `checkpoint` could restore them itself, but it would keep every chunk's state as a tensor.
    """
    if not torch.is_grad_enabled():
        return function(hidden, *args)
    random, calls = RandomState(hidden.device), itertools.count()

    def repeatable(hidden: torch.Tensor) -> HeadResult:
        with random.restored() if next(calls) else nullcontext():
            return function(hidden, *args)

    result: HeadResult = checkpoint(
        repeatable, hidden, use_reentrant=False, preserve_rng_state=False
    )
    return HeadResult(*_Together.apply(*result))


class _Together(torch.autograd.Function):
    """Makes backward visit the nodes of all these tensors, if it visits any.

    `checkpoint` recomputes all that a chunk saved, and lets go of each tensor when its node runs.
    An output that the loss ignores, such as an entropy that is only logged, would keep tensors of
    the vocabulary's width for every chunk. Its nodes get no gradient, so they compute nothing.
    """

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return grads


def write_rows(whole: torch.Tensor, span: slice, part: torch.Tensor) -> torch.Tensor:
    """`whole[span] = part`, for spans that never overlap. Backward then copies no gradient."""
    written: torch.Tensor = _Write.apply(whole, span, part)
    return written


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, span: slice, part: torch.Tensor) -> torch.Tensor:
        whole[span] = part
        ctx.mark_dirty(whole)
        ctx.span = span
        return whole

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, torch.Tensor]:
        return grad, None, grad[ctx.span]
