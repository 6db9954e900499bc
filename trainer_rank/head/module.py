"""A head that is more than a weight, such as one with LoRA, quantisation or hooks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from trainer_rank.head.cost import HeadCost, Workspaces
from trainer_rank.head.cost.module import ModuleHeadCost
from trainer_rank.head.cost.sizes import FLOAT_BYTES, index_bytes
from trainer_rank.head.protocol import HeadRequest, HeadResult, Transform
from trainer_rank.head.statistics import Statistics
from trainer_rank.utils.precision import matmul_dtype, split
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.spans import spans
from trainer_rank.utils.transfer import upload

_LOWEST_LOGPROB = -1e30  # keeps 0 * -inf out of an entropy

Tensors = tuple[torch.Tensor, ...]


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
        fields: list[Any] = []
        statistics = Statistics.zeros(request.statistics, count, hidden.device, torch.float32)
        chunks = list(spans(count, self.chunk_rows)) or [slice(0, 0)]
        parts = split(hidden, [rows.stop - rows.start for rows in chunks])
        for rows, part in zip(chunks, parts, strict=True):
            targets = slice(*np.searchsorted(request.target_rows, [rows.start, rows.stop]))
            run = functools.partial(self._chunk, rows, targets, request)
            chunk = _checkpointed(run, part, statistics.of(rows))
            fields = fields or [
                values.new_empty(length, *values.shape[1:])
                for length, values in zip(lengths, chunk, strict=True)
            ]
            fields = list(map(write_rows, fields, (targets, rows, rows, rows, rows), chunk))
            del chunk
        return HeadResult(*fields)._replace(statistics=statistics)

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
        self,
        rows: slice,
        targets: slice,
        request: HeadRequest,
        hidden: torch.Tensor,
        statistics: Statistics,
    ) -> Tensors:
        """Returns the tensors of a `HeadResult`, and fills in the chunk's `statistics`."""
        raw = self.layer(hidden)
        logits = self.transform.apply(raw.float())
        logprobs = (logits / request.temperature).log_softmax(1)
        statistics.fill(logits, logprobs, request.temperature)
        row_starts = (request.target_rows[targets] - rows.start) * self.vocabulary
        offsets = row_starts + request.target_tokens[targets]
        target_logprobs = logprobs.flatten().index_select(0, upload(offsets, hidden.device))
        top_logprobs, top_tokens = logprobs.topk(request.top_k)
        entropy = logprobs.new_empty(0)
        if request.entropy:
            entropy = -(logprobs.exp() * logprobs.clamp(min=_LOWEST_LOGPROB)).sum(1)
        returned = logits.to(raw.dtype) if request.logits else raw.new_empty(0)
        return target_logprobs, top_logprobs, top_tokens, entropy, returned


def _checkpointed(
    chunk: Callable[[torch.Tensor, Statistics], Tensors],
    hidden: torch.Tensor,
    statistics: Statistics,
) -> Tensors:
    """Runs `chunk` again in backward, with the same random numbers and without the statistics.

    `checkpoint` could restore the numbers itself, but it would keep every chunk's state as a
    tensor.
    """
    if not torch.is_grad_enabled():
        return chunk(hidden, statistics)
    random, unfilled = RandomState(hidden.device), [statistics]

    def repeatable(hidden: torch.Tensor) -> Tensors:
        if unfilled:
            return chunk(hidden, unfilled.pop())
        with random.restored():
            return chunk(hidden, Statistics())

    tensors = checkpoint(repeatable, hidden, use_reentrant=False, preserve_rng_state=False)
    together: Tensors = _Together.apply(*tensors)
    return together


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
