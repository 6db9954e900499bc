"""A linear head's backward: from the tiles again, or for a frozen head from the forward's mean."""

from typing import NamedTuple

import torch
from torch import Tensor

from trainer_rank import native
from trainer_rank.head.forward import Projection, Summary, Targets, top_of
from trainer_rank.head.matmul import add_matmul, add_over_vocabulary
from trainer_rank.head.tiles import Tiles, Tiling
from trainer_rank.utils.spans import spans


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
    summary: Summary, upstream: Upstream, projection: Projection, derivative_dtype: torch.dtype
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

    if (values := gradient.target_values) is not None:
        for span in spans(len(values), tiling.gathered_rows):
            add(gradient.targets.rows[span], gradient.targets.tokens[span], values[span])
    if (values := gradient.top_values) is not None:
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
                top = top_of(rows, gradient.top_tokens, gradient.top_values)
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
