"""A linear head whose vocabulary is cut across ranks, which all have the same rows.

Each rank scans its own columns, and the ranks merge their summaries into that of the whole head.
Backward is then the plain head's on each rank's columns, followed by a sum of the rows' gradient.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.head.backward import Upstream, from_mean, from_tiles, softmax_gradient
from trainer_rank.head.cost.sizes import FLOAT_BYTES, TOP_ENTRY_BYTES
from trainer_rank.head.forward import Projection, Summary, Targets, scan
from trainer_rank.head.kernels.reference import LOWEST_EXPONENT, STATE_COLUMNS
from trainer_rank.head.linear import LinearHead
from trainer_rank.head.protocol import HeadRequest, HeadResult
from trainer_rank.head.vocab_parallel_comm import VocabShards
from trainer_rank.utils.precision import backward_without_autocast, no_autocast
from trainer_rank.utils.spans import spans

# The most values that one chunk of rows may gather from all the ranks.
_GATHERED_VALUES = {"cpu": 2**21, "cuda": 2**26}


@dataclass(frozen=True, eq=False)
class VocabParallelHead:
    """Equals a `LinearHead` with the whole weight, of which this rank has only some columns."""

    local: LinearHead  # this rank's columns
    shards: VocabShards

    def project(self, hidden: Tensor, request: HeadRequest) -> HeadResult:
        if request.statistics:
            raise TrainerRankRuntimeSupportError(
                f"A head that is sharded by vocabulary gives no {' or '.join(request.statistics)}."
            )
        local, shards = self.local, self.shards
        row_values = STATE_COLUMNS + request.top_k * TOP_ENTRY_BYTES // FLOAT_BYTES
        if request.logits:
            row_values += shards.widest
        rows = max(1, _GATHERED_VALUES[hidden.device.type] // (shards.count * row_values))
        # A token of another shard then lies outside every tile.
        request = replace(request, target_tokens=request.target_tokens - shards.columns.start)
        settings = local.projection(hidden, request), shards, rows
        with no_autocast(hidden.device):
            return HeadResult(*_Project.apply(hidden, local.weight, local.bias, *settings))


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        projection: Projection,
        shards: VocabShards,
        chunk_rows: int,
    ) -> tuple[Tensor, ...]:
        request, count = projection.request, len(hidden)
        state = hidden.new_empty(count, STATE_COLUMNS, dtype=projection.tiling.sum_dtype)
        summary = Summary(
            state=state,
            target_logits=state.new_empty(len(request.target_rows)),
            top_logits=state.new_empty(count, request.top_k),
            top_tokens=state.new_empty(count, request.top_k, dtype=torch.int64),
            mean=state.new_empty(hidden.shape) if projection.saves_mean else None,
        )
        shape = (count, shards.vocabulary) if request.logits else (0,)
        logits = state.new_empty(shape, dtype=projection.logits_dtype)
        for rows in spans(count, chunk_rows):
            _fill(summary, logits, rows, (hidden[rows], weight, bias), projection, shards)
        shards.sum_(summary.target_logits)  # each is zero on the ranks that do not have its token

        ctx.save_for_backward(hidden, weight, bias, *summary)
        ctx.projection, ctx.shards, ctx.device = projection, shards, hidden.device
        ctx.mark_non_differentiable(summary.top_tokens)
        ctx.set_materialize_grads(False)
        return *summary.outputs(Targets(request, count, hidden.device), request), logits

    @staticmethod
    @backward_without_autocast
    def backward(
        ctx: Any,
        target_logprobs: Tensor | None,
        top: Tensor | None,
        _: None,
        entropy: Tensor | None,
        logits: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, *saved = ctx.saved_tensors
        projection, columns = ctx.projection, ctx.shards.columns
        request, tiling = projection.request, projection.tiling
        summary = Summary(*saved)
        summary = summary._replace(top_tokens=summary.top_tokens - columns.start)
        own_logits = logits[:, columns] if request.logits and logits is not None else None
        upstream = Upstream(target_logprobs, top, entropy if request.entropy else None, own_logits)
        others: list[Tensor | None] = [None, None]
        if summary.mean is not None and upstream.entropy is None:
            gradient = softmax_gradient(summary, upstream, projection, tiling.operand_dtype)
            gradient.targets.tokens = _restrict_to_shard(
                gradient.targets.tokens, gradient.target_values, len(weight)
            )
            top_tokens = _restrict_to_shard(gradient.top_tokens, gradient.top_values, len(weight))
            gradient = gradient._replace(top_tokens=top_tokens)
            part: Tensor | None = from_mean(summary.mean, weight, gradient, tiling)
        else:
            gradient = softmax_gradient(summary, upstream, projection, tiling.sum_dtype)
            operands = hidden, weight, bias, ctx.needs_input_grad[:3]
            part, *others = from_tiles(*operands, gradient, upstream, projection)
        return None if part is None else ctx.shards.sum_(part), *others, None, None, None


def _fill(
    summary: Summary,
    logits: Tensor,
    rows: slice,
    operands: tuple[Tensor, Tensor, Tensor | None],
    projection: Projection,
    shards: VocabShards,
) -> None:
    """Fills in `summary` and `logits` for one chunk of rows. What it gathers is freed on return."""
    request, (hidden, weight, _) = projection.request, operands
    targets = slice(*np.searchsorted(request.target_rows, [rows.start, rows.stop]))
    chunk = replace(
        request,
        target_rows=request.target_rows[targets] - rows.start,
        target_tokens=request.target_tokens[targets],
        top_k=min(request.top_k, len(weight)),
        child_rows=0,
    )
    located = Targets(chunk, len(hidden), hidden.device)
    own, own_logits, _ = scan(*operands, located, projection._replace(request=chunk))
    summary.target_logits[targets] = own.target_logits

    maxima, totals, weighted = shards.gather(own.state).unbind(2)
    row_max = maxima.amax(0)
    shifts = ((maxima - row_max) / request.temperature).clamp_(min=LOWEST_EXPONENT)
    total = (totals * shifts.exp()).sum(0)
    weighted = ((weighted + shifts * totals) * shifts.exp()).sum(0)
    summary.state[rows] = torch.stack([row_max, total, weighted], 1)
    if summary.mean is not None and own.mean is not None:
        mass = ((own.state[:, 0] - row_max) / request.temperature).exp() * own.state[:, 1] / total
        # A shard with no finite logit has no mean.
        summary.mean[rows] = own.mean.mul_(mass[:, None]).masked_fill_(mass[:, None] == 0, 0)

    if request.top_k:
        widths = [min(request.top_k, one.stop - one.start) for one in shards.all_columns]
        candidates = torch.cat(_gather_ragged(own.top_logits, widths, shards), 1)
        tokens = torch.cat(_gather_ragged(own.top_tokens + shards.columns.start, widths, shards), 1)
        summary.top_logits[rows], chosen = candidates.topk(request.top_k)
        summary.top_tokens[rows] = tokens.gather(1, chosen)
    if request.logits:
        widths = [one.stop - one.start for one in shards.all_columns]
        torch.cat(_gather_ragged(own_logits, widths, shards), 1, out=logits[rows])


def _gather_ragged(part: Tensor, widths: list[int], shards: VocabShards) -> list[Tensor]:
    """Gathers every rank's `part`, whose `widths` differ."""
    missing = max(widths) - part.shape[1]
    parts = shards.gather(F.pad(part, (0, missing)) if missing else part)
    return [one[:, :width] for one, width in zip(parts, widths, strict=True)]


def _restrict_to_shard(tokens: Tensor, values: Tensor | None, width: int) -> Tensor:
    """Zeroes the values of other shards' tokens, and returns the tokens clamped to this shard."""
    if values is not None:
        values.masked_fill_((tokens < 0) | (tokens >= width), 0)
    return tokens.clamp(0, width - 1)
