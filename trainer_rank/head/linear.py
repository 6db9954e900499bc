"""A plain linear head, computed in tiles of rows and vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer_rank.head.backward import Upstream, from_mean, from_tiles, softmax_gradient
from trainer_rank.head.cost import HeadCost, Workspaces
from trainer_rank.head.cost.linear import LinearHeadCost
from trainer_rank.head.forward import Projection, Summary, Targets, scan
from trainer_rank.head.protocol import HeadRequest, HeadResult, Transform
from trainer_rank.head.statistics import Statistics
from trainer_rank.head.tiles import Tiling
from trainer_rank.utils.precision import backward_without_autocast, matmul_dtype, no_autocast


@dataclass(frozen=True, eq=False)
class LinearHead:
    """Equals `log_softmax(transform.apply(F.linear(hidden, weight, bias)) / temperature)`.

    The forward computes the logits one tile at a time, and folds each tile into a few numbers for
    each row. Backward computes each tile again, and turns it into its gradient in place.

    A frozen head needs no tile in backward. A row's gradient is then made of the weight's rows for
    its targets, and of the mean of all the weight's rows under its softmax. The forward adds up
    that mean while it has the tiles, and saves it in place of the hidden row.
    """

    weight: Tensor
    bias: Tensor | None
    transform: Transform
    tiling: Tiling | None = None  # by default, the one for the rows' device
    dtype: torch.dtype | None = None  # of the logits; by default that of `F.linear`, under autocast

    def __post_init__(self) -> None:
        # A GPU's first-use checks allocate, so they must run before a projection is measured.
        if self.weight.is_cuda:
            self._tiling(self.weight)

    def project(self, hidden: Tensor, request: HeadRequest) -> HeadResult:
        projection = self.projection(hidden, request)
        with no_autocast(hidden.device):
            return HeadResult(*_Project.apply(hidden, self.weight, self.bias, projection))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.transform.apply_rounded(linear(hidden, self.weight, self.bias, self.dtype))

    def projection(self, hidden: Tensor, request: HeadRequest) -> Projection:
        tiling, dtype = self._tiling(hidden), self._logits_dtype(hidden)
        saves_mean = torch.is_grad_enabled() and hidden.requires_grad and not request.logits
        saves_mean = saves_mean and self._can_save_mean(tiling, dtype)
        return Projection(request, self.transform, tiling, dtype, saves_mean)

    def cost(self, hidden: Tensor, measured: Workspaces) -> HeadCost:
        tiling, dtype = self._tiling(hidden), self._logits_dtype(hidden)
        return LinearHeadCost.for_operands(
            hidden,
            self.weight,
            self.bias,
            tiling,
            logits_dtype=dtype,
            can_save_mean=self._can_save_mean(tiling, dtype),
            has_softcap=self.transform.softcap is not None,
        )

    def _can_save_mean(self, tiling: Tiling, logits_dtype: torch.dtype) -> bool:
        """The head must be frozen, and a row's mean no larger than its logits. If it were larger,
        asking for the logits would lower the memory, which the planner takes to be impossible."""
        vocabulary, width = self.weight.shape
        small = width * tiling.sum_dtype.itemsize <= vocabulary * logits_dtype.itemsize
        trained = self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad)
        return small and not trained

    def _tiling(self, hidden: Tensor) -> Tiling:
        return self.tiling or Tiling.for_device(hidden.device, self._logits_dtype(hidden))

    def _logits_dtype(self, hidden: Tensor) -> torch.dtype:
        return self.dtype or matmul_dtype(hidden)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    """`F.linear`. With a `dtype` it computes in that, whatever the operands and autocast are."""
    if dtype is None:
        return F.linear(rows, weight, bias)
    with no_autocast(rows.device):
        return F.linear(rows.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


class _Project(torch.autograd.Function):
    """Returns the fields of a `HeadResult`."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, projection: Projection
    ) -> tuple[Tensor | Statistics, ...]:
        request = projection.request
        targets = Targets(request, len(hidden), hidden.device)
        kept = projection.transform.kept_rows(weight, bias)
        summary, logits, statistics = scan(hidden, *kept, targets, projection)
        top, order = summary.top_logits.sort(descending=True)
        summary = summary._replace(top_logits=top)
        summary = summary._replace(top_tokens=summary.top_tokens.gather(1, order))
        # An entropy is usually only logged, but its gradient would need the tiles after all.
        needs_rows = request.entropy or not projection.saves_mean
        ctx.save_for_backward(hidden if needs_rows else None, weight, bias, *summary)
        ctx.projection, ctx.device = projection, hidden.device
        ctx.mark_non_differentiable(summary.top_tokens)
        ctx.set_materialize_grads(False)
        return *summary.outputs(targets, request), logits, statistics

    @staticmethod
    @backward_without_autocast
    def backward(
        ctx: Any,
        target_logprobs: Tensor | None,
        top: Tensor | None,
        _top_tokens: None,
        entropy: Tensor | None,
        logits: Tensor | None,
        _statistics: None,
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, *saved = ctx.saved_tensors
        projection, summary = ctx.projection, Summary(*saved)
        request, tiling = projection.request, projection.tiling
        upstream = Upstream(
            target_logprobs,
            top,
            entropy if request.entropy else None,
            logits if request.logits else None,
        )
        if summary.mean is not None and upstream.entropy is None:
            gradient = softmax_gradient(summary, upstream, projection, tiling.operand_dtype)
            return from_mean(summary.mean, weight, gradient, tiling), None, None, None
        gradient = softmax_gradient(summary, upstream, projection, tiling.sum_dtype)
        operands = hidden, weight, bias, ctx.needs_input_grad[:3]
        return *from_tiles(*operands, gradient, upstream, projection), None
