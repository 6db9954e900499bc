"""A linear head whose vocabulary is cut across ranks, which all have the same rows.

Each rank scans its own columns. Merged, the scans are those of the whole head, so backward is the
plain head's on each rank's columns, and one sum of the rows' gradient.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer_rank.head import backward as gradients
from trainer_rank.head.forward import Picks, Projection, Scan, scan
from trainer_rank.head.linear import LinearHead
from trainer_rank.head.protocol import HeadRequest, HeadResult
from trainer_rank.head.vocab_parallel_comm import VocabShards
from trainer_rank.utils.precision import backward_without_autocast, no_autocast
from trainer_rank.utils.spans import spans

# What one chunk of rows may gather.
_GATHERED_VALUES = {"cpu": 2**21, "cuda": 2**26}


@dataclass(frozen=True, eq=False)
class VocabParallelHead:
    local: LinearHead  # this rank's columns
    shards: VocabShards

    def project(self, hidden: Tensor, query: HeadRequest) -> HeadResult:
        local, shards = self.local, self.shards
        gathered = shards.count * (3 + 3 * query.top_k + query.logits * shards.widest)
        rows = max(1, _GATHERED_VALUES[hidden.device.type] // gathered)
        # A token of another shard then lies outside every tile.
        query = replace(query, pick_tokens=query.pick_tokens - shards.columns.start)
        settings = local.projection(hidden, query), shards, rows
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
        query, count = projection.query, len(hidden)
        state = hidden.new_empty(count, 3, dtype=projection.tiling.sum_dtype)
        kept = Scan(
            state=state,
            picked=state.new_empty(len(query.pick_rows)),
            top=state.new_empty(count, query.top_k),
            top_tokens=state.new_empty(count, query.top_k, dtype=torch.int64),
            mean=state.new_empty(hidden.shape) if projection.averages else None,
        )
        shape = (count, shards.vocabulary) if query.logits else (0,)
        logits = state.new_empty(shape, dtype=projection.logits_dtype)
        for rows in spans(count, chunk_rows):
            _fill(kept, logits, rows, (hidden[rows], weight, bias), projection, shards)
        shards.sum_(kept.picked)  # each is zero on the ranks that do not have its token

        ctx.save_for_backward(hidden, weight, bias, *kept)
        ctx.projection, ctx.shards, ctx.device = projection, shards, hidden.device
        ctx.mark_non_differentiable(kept.top_tokens)
        ctx.set_materialize_grads(False)
        return *kept.outputs(Picks(query, count, hidden.device), query), logits

    @staticmethod
    @backward_without_autocast
    def backward(
        ctx: Any,
        picked: Tensor | None,
        top: Tensor | None,
        _: None,
        entropy: Tensor | None,
        logits: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, *saved = ctx.saved_tensors
        projection, columns = ctx.projection, ctx.shards.columns
        query, tiling = projection.query, projection.tiling
        kept = Scan(*saved)
        kept = kept._replace(top_tokens=kept.top_tokens - columns.start)
        own_logits = logits[:, columns] if query.logits and logits is not None else None
        upstream = gradients.Upstream(picked, top, entropy if query.entropy else None, own_logits)
        others: list[Tensor | None] = [None, None]
        if kept.mean is not None and upstream.entropy is None:
            gradient = gradients.softmax_gradient(kept, upstream, projection, tiling.product_dtype)
            gradient.picks.tokens = _own(gradient.picks.tokens, gradient.pick_values, len(weight))
            top_tokens = _own(gradient.top_tokens, gradient.top_values, len(weight))
            gradient = gradient._replace(top_tokens=top_tokens)
            part: Tensor | None = gradients.from_mean(kept.mean, weight, gradient, tiling)
        else:
            gradient = gradients.softmax_gradient(kept, upstream, projection, tiling.sum_dtype)
            operands = hidden, weight, bias, ctx.needs_input_grad[:3]
            part, *others = gradients.from_tiles(*operands, gradient, upstream, projection)
        return None if part is None else ctx.shards.sum_(part), *others, None, None, None


def _fill(
    kept: Scan,
    logits: Tensor,
    rows: slice,
    operands: tuple[Tensor, Tensor, Tensor | None],
    projection: Projection,
    shards: VocabShards,
) -> None:
    """One chunk of rows. All that it gathers is gone when it returns."""
    query, (hidden, weight, _) = projection.query, operands
    picks = slice(*np.searchsorted(query.pick_rows, [rows.start, rows.stop]))
    chunk = replace(
        query,
        pick_rows=query.pick_rows[picks] - rows.start,
        pick_tokens=query.pick_tokens[picks],
        top_k=min(query.top_k, len(weight)),
        child_rows=0,
    )
    located = Picks(chunk, len(hidden), hidden.device)
    own, own_logits = scan(*operands, located, projection._replace(query=chunk))
    kept.picked[picks] = own.picked

    maxima, totals, weighted = shards.gather(own.state).unbind(2)
    row_max = maxima.amax(0)
    shifts = ((maxima - row_max) / query.temperature).clamp_(min=-800)  # or 0 * -inf
    total = (totals * shifts.exp()).sum(0)
    weighted = ((weighted + shifts * totals) * shifts.exp()).sum(0)
    kept.state[rows] = torch.stack([row_max, total, weighted], 1)
    if kept.mean is not None and own.mean is not None:
        share = ((own.state[:, 0] - row_max) / query.temperature).exp() * own.state[:, 1] / total
        # A shard with no finite logit has no mean.
        kept.mean[rows] = own.mean.mul_(share[:, None]).masked_fill_(share[:, None] == 0, 0)

    if query.top_k:
        widths = [min(query.top_k, one.stop - one.start) for one in shards.all_columns]
        candidates = torch.cat(_gather_ragged(own.top, widths, shards), 1)
        tokens = torch.cat(_gather_ragged(own.top_tokens + shards.columns.start, widths, shards), 1)
        kept.top[rows], chosen = candidates.topk(query.top_k)
        kept.top_tokens[rows] = tokens.gather(1, chosen)
    if query.logits:
        widths = [one.stop - one.start for one in shards.all_columns]
        torch.cat(_gather_ragged(own_logits, widths, shards), 1, out=logits[rows])


def _gather_ragged(part: Tensor, widths: list[int], shards: VocabShards) -> list[Tensor]:
    missing = max(widths) - part.shape[1]
    parts = shards.gather(F.pad(part, (0, missing)) if missing else part)
    return [one[:, :width] for one, width in zip(parts, widths, strict=True)]


def _own(tokens: Tensor, values: Tensor | None, width: int) -> Tensor:
    """Entries of other shards become zeros on one of this shard's tokens."""
    if values is not None:
        values.masked_fill_((tokens < 0) | (tokens >= width), 0)
    return tokens.clamp(0, width - 1)
