"""Chooses how a model's head runs, and runs one that is more than a weight.

A plain linear layer becomes a `LinearHead`. Any other head, such as one with LoRA, quantisation or
hooks, becomes a `ModuleHead`. Its tiles are a few rows tall, and as wide as the vocabulary.
"""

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

Tensors = tuple[Tensor, ...]


_MOST_TILE_ROWS = 1024
# A tile may always have this many logits. On the CPU it never has more, to stay near the cache.
_TILE_LOGITS = {"cpu": 2**21, "cuda": 2**24}
# A GPU's tile grows from there, in steps of rows, until it takes about this part of the limit.
_TILES_IN_THE_LIMIT = 16
_TILE_STEP_ROWS = 64
_USUAL_LOGIT_BYTES = 32  # in a tile's backward. Admission goes by what a probe has measured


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
) -> "ModuleHead":
    """`call` runs the `layer`, and `limit_bytes` is what the whole micro-batch may allocate."""
    gradient_bytes = sum(weight.nbytes for weight in layer.parameters() if weight.requires_grad)
    rows = tile_rows(vocabulary, device, limit_bytes)
    kept = vocabulary if transform.cut is None else transform.cut.kept
    return ModuleHead(call, transform, kept, gradient_bytes, rows)


def tile_rows(vocabulary: int, device: torch.device, limit_bytes: int) -> int:
    """A GPU needs some hundreds of rows, or it waits for the weight and for the launches."""
    rows = max(1, _TILE_LOGITS[device.type] // vocabulary)
    if device.type == "cuda":
        affordable = limit_bytes // (_TILES_IN_THE_LIMIT * _USUAL_LOGIT_BYTES * vocabulary)
        rows = max(rows, affordable - affordable % _TILE_STEP_ROWS)
    return min(rows, _MOST_TILE_ROWS)


def project_in_float32(layer: nn.Module) -> None:
    """Makes a linear head multiply in float32, even under autocast. It stays a fused head."""
    if type(layer).forward is not nn.Linear.forward:
        raise TypeError(f"a float32 head must be a plain nn.Linear; found {type(layer).__name__}")
    vars(layer)["forward"] = types.MethodType(_float32_forward, layer)


def _float32_forward(layer: nn.Linear, rows: Tensor) -> Tensor:
    return linear(rows, layer.weight, layer.bias, torch.float32)


def _is_float32(layer: nn.Module) -> bool:
    return getattr(layer.forward, "__func__", None) is _float32_forward


@dataclass(frozen=True, eq=False)
class ModuleHead:
    """Calls the head's own forward on one tile of rows at a time.

    Each tile is checkpointed, so backward calls `layer` again. By then the caller may have changed
    the adapter or the train mode, so `layer` must itself put back whatever it depends on.
    """

    layer: Callable[[Tensor], Tensor]
    transform: Transform
    vocabulary: int
    gradient_bytes: int
    tile_rows: int

    def project(self, hidden: Tensor, request: HeadRequest) -> HeadResult:
        count = len(hidden)
        entropies, logits_rows = count if request.entropy else 0, count if request.logits else 0
        lengths = len(request.target_rows), count, count, entropies, logits_rows
        fields: list[Any] = []
        statistics = Statistics.zeros(request.statistics, count, hidden.device, torch.float32)
        tiles = list(spans(count, self.tile_rows)) or [slice(0, 0)]
        parts = split(hidden, [rows.stop - rows.start for rows in tiles])
        for rows, part in zip(tiles, parts, strict=True):
            targets = slice(*np.searchsorted(request.target_rows, [rows.start, rows.stop]))
            run = functools.partial(self._tile, rows, targets, request)
            tile = _checkpointed(run, part, statistics.of(rows))
            if not fields:  # the first tile shows their types
                fields = [
                    values.new_empty(length, *values.shape[1:])
                    for length, values in zip(lengths, tile, strict=True)
                ]
            fields = list(map(write_rows, fields, (targets, rows, rows, rows, rows), tile))
            del tile
        return HeadResult(*fields)._replace(statistics=statistics)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.transform.apply_rounded(self.layer(hidden))

    def cost(self, hidden: Tensor, measured: Workspaces) -> HeadCost:
        logits_dtype = matmul_dtype(hidden)
        widened = 0 if logits_dtype == torch.float32 else self.vocabulary * FLOAT_BYTES
        return ModuleHeadCost(
            hidden_row_bytes=hidden.shape[1] * hidden.element_size(),
            logits_row_bytes=self.vocabulary * logits_dtype.itemsize,
            gradient_bytes=self.gradient_bytes,
            index_bytes=index_bytes(hidden.device),
            most_tile_rows=self.tile_rows,
            workspaces=measured,
            widened_logits_row_bytes=widened,
        )

    def _tile(
        self,
        rows: slice,
        targets: slice,
        request: HeadRequest,
        hidden: Tensor,
        statistics: Statistics,
    ) -> Tensors:
        """Returns the tensors of a `HeadResult`, and fills in the tile's `statistics`."""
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
    tile: Callable[[Tensor, Statistics], Tensors],
    hidden: Tensor,
    statistics: Statistics,
) -> Tensors:
    """Runs `tile` again in backward, with the same random numbers and without the statistics.

    `checkpoint` could restore the numbers itself, but it would keep every tile's state as a
    tensor.
    """
    if not torch.is_grad_enabled():
        return tile(hidden, statistics)
    random, unfilled = RandomState(hidden.device), [statistics]

    def repeatable(hidden: Tensor) -> Tensors:
        if unfilled:
            return tile(hidden, unfilled.pop())
        with random.restored():
            return tile(hidden, Statistics())

    tensors = checkpoint(repeatable, hidden, use_reentrant=False, preserve_rng_state=False)
    outputs: Tensors = _VisitAll.apply(*tensors)
    return outputs


class _VisitAll(torch.autograd.Function):
    """Makes backward visit the nodes of all these tensors, if it visits any.

    `checkpoint` recomputes all that a tile saved, and lets go of each tensor when its node runs.
    An output that the loss ignores, such as an entropy that is only logged, would keep tensors of
    the vocabulary's width for every tile. Its nodes get no gradient, so they compute nothing.
    """

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return grads


def write_rows(whole: Tensor, span: slice, part: Tensor) -> Tensor:
    """`whole[span] = part`, for spans that never overlap. Backward then copies no gradient."""
    written: Tensor = _Write.apply(whole, span, part)
    return written


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, span: slice, part: Tensor) -> Tensor:
        whole[span] = part
        ctx.mark_dirty(whole)
        ctx.span = span
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        return grad, None, grad[ctx.span]
