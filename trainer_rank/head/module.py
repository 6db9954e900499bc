"""A head that is more than a weight, such as one with LoRA, quantisation or hooks."""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer_rank.head.cost import FLOAT_BYTES, HeadCost, ModuleHeadCost, Workspaces, index_bytes
from trainer_rank.head.linear import LinearHead, linear
from trainer_rank.head.protocol import HeadRequest, HeadResult, Statistics, Transform
from trainer_rank.utils.device import upload
from trainer_rank.utils.precision import matmul_dtype, split
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.sizes import spans
from trainer_rank.utils.torch_internals import has_hooks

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


# MERGED Chooses how a model's head runs: fused from its weight, or as a module on chunks of rows.


_MOST_CHUNK_ROWS = 1024
# A chunk may always have this many logits. On the CPU it never has more, to stay near the cache.
_CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**24}
# A GPU's chunk grows from there, in steps of rows, until it takes about this part of the limit.
_CHUNKS_IN_THE_LIMIT = 16
_CHUNK_STEP_ROWS = 64
_USUAL_LOGIT_BYTES = 32  # in a chunk's backward. Admission goes by what a probe has measured


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether the layer's weight and bias say all that calling it does."""
    own_forward = type(layer).forward is nn.Linear.forward and "forward" not in vars(layer)
    return (
        (own_forward or _is_float32(layer))
        and not has_hooks(layer)
        and type(layer.weight) is nn.Parameter
    )


def linear_head(layer: nn.Linear, transform: Transform) -> LinearHead:
    dtype = torch.float32 if _is_float32(layer) else None
    return LinearHead(layer.weight, layer.bias, transform, dtype=dtype)


def module_head(
    layer: nn.Module,
    call: Callable[[Tensor], Tensor],
    transform: Transform,
    vocabulary: int,
    device: torch.device,
    limit_bytes: int,
) -> ModuleHead:
    """`call` runs the `layer`, and `limit_bytes` is what the whole micro-batch may allocate."""
    gradient_bytes = sum(one.nbytes for one in layer.parameters() if one.requires_grad)
    rows = chunk_rows(vocabulary, device, limit_bytes)
    kept = vocabulary if transform.cut is None else transform.cut.kept
    return ModuleHead(call, transform, kept, gradient_bytes, rows)


def chunk_rows(vocabulary: int, device: torch.device, limit_bytes: int) -> int:
    """A GPU needs some hundreds of rows, or it waits for the weight and for the launches."""
    rows = max(1, _CHUNK_LOGITS[device.type] // vocabulary)
    if device.type == "cuda":
        affordable = limit_bytes // (_CHUNKS_IN_THE_LIMIT * _USUAL_LOGIT_BYTES * vocabulary)
        rows = max(rows, affordable - affordable % _CHUNK_STEP_ROWS)
    return min(rows, _MOST_CHUNK_ROWS)


def project_in_float32(layer: nn.Module) -> None:
    """Makes a linear head multiply in float32, even under autocast. It stays a fused head."""
    if type(layer).forward is not nn.Linear.forward:
        raise TypeError(f"a float32 head must be a plain nn.Linear; found {type(layer).__name__}")
    vars(layer)["forward"] = types.MethodType(_float32_forward, layer)


def _float32_forward(layer: nn.Linear, rows: Tensor) -> Tensor:
    return linear(rows, layer.weight, layer.bias, torch.float32)


def _is_float32(layer: nn.Module) -> bool:
    return getattr(layer.forward, "__func__", None) is _float32_forward
