"""A linear head whose vocabulary is cut across ranks, which all have the same rows.

Each rank summarises its own columns, and the ranks merge those into the whole head's summary.
Backward is then the plain head's on each rank's columns, followed by a sum of the rows' gradient.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.head.cost import FLOAT_BYTES, TOP_ENTRY_BYTES
from trainer_rank.head.linear import (
    LinearHead,
    Projection,
    RowSummary,
    Targets,
    Upstream,
    from_mean,
    from_tiles,
    softmax_gradient,
    summarise,
)
from trainer_rank.head.protocol import HeadRequest, HeadResult
from trainer_rank.head.reference import LOWEST_EXPONENT, STATE_COLUMNS
from trainer_rank.utils.checking import Tolerances
from trainer_rank.utils.precision import backward_without_autocast, no_autocast
from trainer_rank.utils.sizes import spans

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    """Tells without importing DTensor, because that import is slow."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


class VocabShards:
    """How a DTensor weight's vocabulary is divided, and the collectives among its ranks.

    Bad input raises on every rank, so that none is left waiting in a collective.
    """

    def __init__(self, weight: "DTensor") -> None:
        from torch.distributed.tensor import Replicate, Shard

        self._mesh, self._placements = weight.device_mesh, weight.placements
        cut = [axis for axis, how in enumerate(self._placements) if how != Replicate()]
        placement = self._placements[cut[0]] if len(cut) == 1 else None
        if type(placement) is not Shard or placement.dim != 0:
            raise TrainerRankRuntimeSupportError(
                "A DTensor weight must be sharded by vocabulary, as Shard(0) on one mesh "
                f"dimension; found {list(self._placements)}."
            )
        self._device, self._group = weight.device, self._mesh.get_group(cut[0])
        self.count, self.vocabulary = self._group.size(), len(weight)
        self.widest = max(1, -(-self.vocabulary // self.count))
        all_columns = list(spans(self.vocabulary, self.widest))
        if len(all_columns) < self.count:
            raise ValueError(
                f"weight has {self.vocabulary} rows, which leaves some of {self.count} ranks none"
            )
        self.columns = all_columns[self._mesh.get_local_rank(cut[0])]
        self.widths = [columns.stop - columns.start for columns in all_columns]

    def local(self, parameter: Tensor) -> Tensor:
        """This rank's rows of the weight or the bias, differentiably. A bias may be unsharded."""
        from torch.distributed.tensor import DTensor

        whole = parameter if is_dtensor(parameter) else DTensor.from_local(parameter, self._mesh)
        return whole.redistribute(self._mesh, self._placements).to_local()

    def gather(self, part: Tensor) -> Tensor:
        """Stacks every rank's `part` along a new first dimension."""
        return _gather(part, self._group)

    def sum_(self, part: Tensor) -> Tensor:
        dist.all_reduce(part, group=self._group)
        return part

    def refuse(self) -> None:
        """Called in place of `agree` by a rank that is about to raise, so that the others do."""
        self._over_the_mesh(torch.zeros(1, dtype=torch.int64, device=self._device))

    def agree(self, arguments: bytes, hidden: Tensor) -> None:
        """Raises on every rank unless they all passed the same arguments and hidden states."""
        digest = int.from_bytes(hashlib.sha256(arguments).digest()[:7]) + 1
        digests = self._over_the_mesh(torch.tensor([digest], device=self._device)).flatten()
        refusing = digests.eq(0).nonzero().flatten().tolist()
        if refusing:
            raise ValueError(f"project_head refused its arguments on mesh ranks {refusing}")
        rows = hidden.detach()
        # Each half of a row is summed apart, because a layer norm gives all rows the same sum.
        halves = [half.sum(1, dtype=torch.float32) for half in rows.tensor_split(2, 1)]
        marks = torch.stack([*halves, rows.norm(dim=1).float()])
        if digests.eq(digest).all():
            sums, norms = self._over_the_mesh(marks).split([2, 1], 1)
            # Kernels that are not deterministic may leave replicas a few roundings apart.
            tolerance = Tolerances.REPEATED_ROWS.of(hidden.dtype)
            if not ((sums - sums[0]).abs() > tolerance * norms[0]).any():
                return
        raise ValueError(
            "With a weight that is sharded by vocabulary, every rank must pass the same hidden "
            "states, targets and options; the ranks passed different ones. For each rank's own "
            "rows, as under FSDP2, use TrainerRank."
        )

    def _over_the_mesh(self, part: Tensor) -> Tensor:
        shape = part.shape
        for axis in reversed(range(self._mesh.ndim)):
            part = _gather(part, self._mesh.get_group(axis))
        return part.view(self._mesh.size(), *shape)


def _gather(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    whole = part.new_empty(group.size(), *part.shape)
    dist.all_gather(list(whole.unbind()), part.contiguous(), group=group)
    return whole


# The most values that are gathered from all the ranks at a time.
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
            return HeadResult(*_ShardedProject.apply(hidden, local.weight, local.bias, *settings))


class _ShardedProject(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        projection: Projection,
        shards: VocabShards,
        rows_at_a_time: int,
    ) -> tuple[Tensor, ...]:
        request, count = projection.request, len(hidden)
        state = hidden.new_empty(count, STATE_COLUMNS, dtype=projection.tiling.sum_dtype)
        summary = RowSummary(
            state=state,
            target_logits=state.new_empty(len(request.target_rows)),
            top_logits=state.new_empty(count, request.top_k),
            top_tokens=state.new_empty(count, request.top_k, dtype=torch.int64),
            mean=state.new_empty(hidden.shape) if projection.saves_mean else None,
        )
        shape = (count, shards.vocabulary) if request.logits else (0,)
        logits = state.new_empty(shape, dtype=projection.logits_dtype)
        for rows in spans(count, rows_at_a_time):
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
        summary = RowSummary(*saved)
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
    summary: RowSummary,
    logits: Tensor,
    rows: slice,
    operands: tuple[Tensor, Tensor, Tensor | None],
    projection: Projection,
    shards: VocabShards,
) -> None:
    """Fills in `summary` and `logits` for these `rows`. What it gathers is freed on return."""
    request, (hidden, weight, _) = projection.request, operands
    targets = slice(*np.searchsorted(request.target_rows, [rows.start, rows.stop]))
    own_request = replace(
        request,
        target_rows=request.target_rows[targets] - rows.start,
        target_tokens=request.target_tokens[targets],
        top_k=min(request.top_k, len(weight)),
        child_rows=0,
    )
    located = Targets(own_request, len(hidden), hidden.device)
    own, own_logits, _ = summarise(*operands, located, projection._replace(request=own_request))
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
        widths = [min(request.top_k, width) for width in shards.widths]
        candidates = torch.cat(_gather_ragged(own.top_logits, widths, shards), 1)
        tokens = torch.cat(_gather_ragged(own.top_tokens + shards.columns.start, widths, shards), 1)
        summary.top_logits[rows], chosen = candidates.topk(request.top_k)
        summary.top_tokens[rows] = tokens.gather(1, chosen)
    if request.logits:
        torch.cat(_gather_ragged(own_logits, shards.widths, shards), 1, out=logits[rows])


def _gather_ragged(part: Tensor, widths: list[int], shards: VocabShards) -> list[Tensor]:
    """Gathers every rank's `part`, whose `widths` differ."""
    missing = max(widths) - part.shape[1]
    parts = shards.gather(F.pad(part, (0, missing)) if missing else part)
    return [padded[:, :width] for padded, width in zip(parts, widths, strict=True)]


def _restrict_to_shard(tokens: Tensor, values: Tensor | None, width: int) -> Tensor:
    """Zeroes the values of other shards' tokens, and returns the tokens clamped to this shard."""
    if values is not None:
        values.masked_fill_((tokens < 0) | (tokens >= width), 0)
    return tokens.clamp(0, width - 1)
