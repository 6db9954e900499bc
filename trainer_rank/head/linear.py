"""A plain linear head, computed in tiles of rows and vocabulary.

The forward (`summarise`) computes the logits one tile at a time, and folds each tile into a few
numbers for each row. Backward (`from_tiles`) computes each tile again, and turns it into its
gradient in place. A trained head thus takes four matmuls, one more than if it kept its logits: the
weight's gradient needs each row's upstream gradient, which is not known until backward.

A frozen head takes two, both in the forward. A row's gradient is then made of the weight's rows for
its targets, and of the mean of all the weight's rows under its softmax (`from_mean`). The forward
adds up that mean while it has the tiles, and saves it in place of the hidden row. It needs the
tiles again only if the logits are returned, or if the entropy gets a gradient.

Gradients are summed over all the tiles in float32 and rounded once, so their error does not grow
with the number of tiles. Nothing here waits for the device.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer_rank import native
from trainer_rank.head.cost import HeadCost, LinearHeadCost, Workspaces
from trainer_rank.head.matmul import add_matmul, add_over_vocabulary
from trainer_rank.head.protocol import HeadRequest, HeadResult, Statistics, Transform
from trainer_rank.head.reference import FLOAT16_GAIN, initial_state
from trainer_rank.head.tiles import Tiles, Tiling
from trainer_rank.utils.device import upload
from trainer_rank.utils.precision import backward_without_autocast, matmul_dtype, no_autocast
from trainer_rank.utils.sizes import spans


class Projection(NamedTuple):
    """Everything about one projection except its tensors. Backward is given the same."""

    request: HeadRequest
    transform: Transform
    tiling: Tiling
    logits_dtype: torch.dtype
    saves_mean: bool  # as a frozen head does

    @property
    def settings(self) -> tuple[float, float, float | None]:
        """The temperature, scale and softcap, in the order that the kernels take them."""
        return self.request.temperature, self.transform.scale, self.transform.softcap


@dataclass(frozen=True, eq=False)
class LinearHead:
    """Equals `log_softmax(transform.apply(F.linear(hidden, weight, bias)) / temperature)`."""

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
        has_backward = torch.is_grad_enabled() and hidden.requires_grad
        saves_mean = has_backward and not request.logits and self._can_save_mean(tiling, dtype)
        return Projection(request, self.transform, tiling, dtype, saves_mean)

    def cost(self, hidden: Tensor, measured: Workspaces) -> HeadCost:
        tiling, dtype = self._tiling(hidden), self._logits_dtype(hidden)
        return LinearHeadCost(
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
        summary, logits, statistics = summarise(hidden, *kept, targets, projection)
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
        projection, summary = ctx.projection, RowSummary(*saved)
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


class RowSummary(NamedTuple):
    """All that the forward keeps of the tiles. The outputs and backward are made from it."""

    state: Tensor  # each row's running softmax: see `reference.accumulate`
    target_logits: Tensor
    top_logits: Tensor
    top_tokens: Tensor
    mean: Tensor | None  # the gradient of each row's log-sum-exp, times the temperature

    def softmax(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's maximum, the log of its sum, and its entropy."""
        row_max, total, weighted = self.state.unbind(1)
        log_sum = total.log()
        return row_max, log_sum, log_sum - weighted / total

    def outputs(
        self, targets: "Targets", request: HeadRequest
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The fields of a `HeadResult`, except its logits and statistics.

        The maximum is subtracted first, which keeps a logprob precise and never above zero.
        """
        row_max, log_sum, entropy = self.softmax()
        rows, temperature = targets.rows, request.temperature
        logprobs = (self.target_logits - row_max[rows]) / temperature - log_sum[rows]
        top_logprobs = (self.top_logits - row_max[:, None]) / temperature - log_sum[:, None]
        entropy = entropy if request.entropy else entropy.new_empty(0)
        return logprobs.float(), top_logprobs.float(), self.top_tokens, entropy.float()


class Targets:
    """A projection's targets, on the device.

    The host keeps where each row's targets start, so it can cut out a tile's without waiting.
    """

    def __init__(self, request: HeadRequest, row_count: int, device: torch.device) -> None:
        self._host_starts = np.searchsorted(request.target_rows, np.arange(row_count + 1))
        self._starts = upload(self._host_starts, device)
        self.rows = upload(request.target_rows, device)
        self.tokens = upload(request.target_tokens, device)

    def of(self, rows: slice, values: Tensor | None) -> tuple[Tensor | None, ...]:
        """The starts, tokens and `values` of the targets in `rows`, as the kernels take them."""
        span = slice(*self._host_starts[[rows.start, rows.stop]].tolist())
        if values is None or span.start == span.stop:
            return None, None, None
        return self._starts[rows.start : rows.stop + 1], self.tokens[span], values[span]


def _top_of(rows: slice, tokens: Tensor, values: Tensor | None) -> tuple[Tensor | None, ...]:
    """The top-k tokens and `values` of `rows`, as the kernels take them."""
    if values is None or not values.shape[1]:
        return None, None
    return tokens[rows], values[rows]


def summarise(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, projection: Projection
) -> tuple[RowSummary, Tensor, Statistics]:
    """Walks the tiles once. Returns their summary, whose top-k is not yet sorted, the logits, which
    are empty unless they were asked for, and the statistics."""
    request, transform, tiling, logits_dtype, saves_mean = projection
    count, kernels = len(hidden), tiling.kernels_on(hidden.device)
    state = initial_state(count, hidden.device, tiling.sum_dtype)
    target_logits = state.new_zeros(len(targets.rows))
    top = state.new_empty(count, request.top_k)
    top_tokens = state.new_empty(count, request.top_k, dtype=torch.int64)
    logits = state.new_empty((count, len(weight)) if request.logits else 0, dtype=logits_dtype)
    mean = state.new_empty(hidden.shape) if saves_mean else None
    statistics = Statistics.zeros(request.statistics, count, state.device, state.dtype)
    gain = FLOAT16_GAIN if tiling.operand_dtype == torch.float16 else 1.0

    tiles = Tiles(tiling, hidden, weight, bias, request.child_rows)
    for columns, weight_part, bias_part in tiles.weight_parts():
        for rows, hidden_part in tiles.hidden_parts():
            tile = tiles.raw_logits(hidden_part, weight_part)
            mean_part = None if mean is None else mean[rows]
            noted = *targets.of(rows, target_logits), *_top_of(rows, top_tokens, top), mean_part
            settings = *projection.settings, bias_part, columns.start
            kernels.accumulate(tile, state[rows], *settings, *noted, gain, *statistics.of(rows))
            if mean_part is not None:
                add_over_vocabulary(mean_part, tile, weight_part, first=columns.start == 0)
            if request.logits:
                logits[rows, columns] = tile
    if mean is not None:
        mean.mul_((transform.scale / gain) / state[:, 1:2])
    statistics.finish_sums(state[:, 1], request.temperature, len(weight))
    return RowSummary(state, target_logits, top, top_tokens, mean), logits, statistics


class Upstream(NamedTuple):
    """The gradients of a `HeadResult`'s floating fields."""

    target_logprobs: Tensor | None
    top_logprobs: Tensor | None
    entropy: Tensor | None
    logits: Tensor | None


class SoftmaxGradient(NamedTuple):
    """The gradient of the raw logits, in a form that is not vocabulary-wide.

    Every logit has a term that follows from its row's coefficients: see `reference.differentiate`.
    The targets and the top k each have one more, which is their value here.
    """

    coefficients: Tensor
    targets: Targets
    target_values: Tensor | None
    top_tokens: Tensor
    top_values: Tensor | None


def softmax_gradient(
    summary: RowSummary, upstream: Upstream, projection: Projection, derivative_dtype: torch.dtype
) -> SoftmaxGradient:
    """Takes the outputs' gradients back through the softmax and the transform.

    A confident target's own term nearly cancels its softmax term. Both must therefore round the
    softcap's derivative alike, to `derivative_dtype`.
    """
    temperature, scale, softcap = projection.settings
    row_max, log_sum, entropy = summary.softmax()
    targets = Targets(projection.request, len(entropy), entropy.device)
    slope = torch.zeros_like(entropy)
    if upstream.entropy is not None:
        slope.sub_(upstream.entropy).div_(temperature)
    constant = slope * entropy

    def through_temperature(gradient: Tensor) -> Tensor:
        return entropy.new_empty(gradient.shape).copy_(gradient).div_(temperature)

    def through_transform(values: Tensor, logits: Tensor) -> None:
        if softcap is not None:
            values.mul_((logits / softcap).square_().neg_().add_(1).to(derivative_dtype))
        values.mul_(scale)

    target_values = top_values = None
    if upstream.target_logprobs is not None:
        target_values = through_temperature(upstream.target_logprobs)
        constant.index_add_(0, targets.rows, target_values, alpha=-1)
        through_transform(target_values, summary.target_logits)
    if upstream.top_logprobs is not None:
        top_values = through_temperature(upstream.top_logprobs)
        constant.sub_(top_values.sum(1))
        through_transform(top_values, summary.top_logits)
    coefficients = torch.stack([row_max, log_sum, constant, slope], 1)
    return SoftmaxGradient(coefficients, targets, target_values, summary.top_tokens, top_values)


def from_mean(mean: Tensor, weight: Tensor, gradient: SoftmaxGradient, tiling: Tiling) -> Tensor:
    """The hidden rows' gradient: a multiple of each row's mean, plus multiples of the weight's rows
    for its targets and its top k."""
    total = mean * gradient.coefficients[:, 2:3]

    def add(rows: Tensor, tokens: Tensor, values: Tensor) -> None:
        # The weight is rounded as it was for the mean, which a confident row's target cancels.
        part = weight.index_select(0, tokens).to(tiling.operand_dtype).to(total.dtype)
        total.index_add_(0, rows, part.mul_(values[:, None]))

    values = gradient.target_values
    if values is not None:
        for span in spans(len(values), tiling.gathered_rows):
            add(gradient.targets.rows[span], gradient.targets.tokens[span], values[span])
    values = gradient.top_values
    if values is not None:
        for span in spans(values.numel(), tiling.gathered_rows):
            rows = torch.arange(span.start, span.stop, device=total.device)
            rows.floor_divide_(values.shape[1])
            add(rows, gradient.top_tokens.view(-1)[span], values.view(-1)[span])
    return total


def from_tiles(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    needs: tuple[bool, bool, bool],
    gradient: SoftmaxGradient,
    upstream: Upstream,
    projection: Projection,
) -> tuple[Tensor | None, ...]:
    """The gradients of hidden, weight and bias. Each is `None` unless `needs` asks for it."""
    request, transform, tiling, *_ = projection
    kernels, wide = tiling.kernels_on(hidden.device), tiling.sum_dtype
    through_softmax = any(part is not None for part in upstream[:3])
    reprojects = through_softmax or transform.softcap is not None
    grad_hidden = hidden.new_empty(hidden.shape, dtype=wide) if needs[0] else None
    grad_weight = _blank_gradient(weight, zero=len(hidden) == 0) if needs[1] else None
    grad_bias = weight.new_zeros(len(weight), dtype=wide) if needs[2] else None

    weight, bias = transform.kept_rows(weight, bias)
    if grad_weight is not None and transform.cut is not None:
        grad_weight[len(weight) :].zero_()
    apart = needs[1] and tiling.sums_apart(weight, len(hidden))
    tiles = Tiles(tiling, hidden, weight, bias, request.child_rows, weight_sum=apart)
    for columns, weight_part, bias_part in tiles.weight_parts():
        total = None if grad_weight is None else grad_weight[columns]
        if tiles.weight_sum is not None:
            total = tiles.weight_sum[: len(weight_part)]
        for rows, hidden_part in tiles.hidden_parts():
            direct = None if upstream.logits is None else upstream.logits[rows, columns]
            if reprojects or direct is None:
                tile = tiles.raw_logits(hidden_part, weight_part)
                if direct is not None and (direct.dtype != tile.dtype or direct.stride(1) != 1):
                    direct = tile.new_empty(tile.shape).copy_(direct)
                settings = *projection.settings, bias_part, columns.start
                targets = gradient.targets.of(rows, gradient.target_values)
                top = _top_of(rows, gradient.top_tokens, gradient.top_values)
                kernels.differentiate(
                    tile, gradient.coefficients[rows], *settings, *targets, *top, direct
                )
                del direct
            else:
                tile = tiles.blank(*direct.shape).copy_(direct).mul_(transform.scale)
            if grad_bias is not None:
                grad_bias[columns].add_(tile.sum(0, dtype=wide))
            if grad_hidden is not None:
                add_over_vocabulary(grad_hidden[rows], tile, weight_part, first=columns.start == 0)
            if total is not None:
                add_matmul(total, tile.T, hidden_part, first=rows.start == 0)
        if apart and grad_weight is not None and total is not None:
            grad_weight[columns] = total
    return grad_hidden, grad_weight, grad_bias


def _blank_gradient(weight: Tensor, *, zero: bool) -> Tensor:
    """On the CPU this memory is newly mapped at every step, and huge pages fault in faster."""
    advice = native.extension().HugePages() if weight.is_cpu else None
    gradient = weight.new_empty(weight.shape)
    del advice
    return gradient.zero_() if zero else gradient
