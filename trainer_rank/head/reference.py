"""The two passes over a tile of raw logits, in plain PyTorch.

`torch.ops.trainer_rank` has the same two as C++ and CUDA kernels, with the same signatures. These
serve every other case, and define what those must equal. None waits for the device.

A tile holds `hidden @ weight.T` for the tokens from `first_token` on, and its logits are
`softcap * tanh(scale * (tile + bias) / softcap)`. Row r's targets are those from `target_starts[r]`
to `target_starts[r + 1]`, counted from `target_starts[0]`. Targets and top tokens may lie in other
tiles.
"""

import torch
from torch import Tensor

from trainer_rank.head.protocol import Transform

STATE_COLUMNS = 3  # of `accumulate`'s state
# The tail of a softmax is below float16's range, so a float16 tile is multiplied by this `gain`.
# A power of two leaves the rounding alone.
FLOAT16_GAIN = 2.0**14
# Keeps 0 * -inf out of entropies and gradients; its exp() is 0 in float32 and float64.
LOWEST_EXPONENT = -800.0


def initial_state(rows: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    state = torch.zeros(rows, STATE_COLUMNS, device=device, dtype=dtype)
    state[:, 0].fill_(torch.finfo(dtype).min)
    return state


def accumulate(
    tile: Tensor,
    state: Tensor,
    temperature: float,
    scale: float = 1.0,
    softcap: float | None = None,
    bias: Tensor | None = None,
    first_token: int = 0,
    target_starts: Tensor | None = None,
    target_tokens: Tensor | None = None,
    target_values: Tensor | None = None,
    top_tokens: Tensor | None = None,
    top_values: Tensor | None = None,
    mean: Tensor | None = None,
    gain: float = 1.0,
    best_tokens: Tensor | None = None,
    logit_sums: Tensor | None = None,
    square_sums: Tensor | None = None,
) -> None:
    """Folds a tile into each row's (max, sum of exp(d), sum of d exp(d)), where
    d = (logit - max) / temperature over all tiles so far. Tiles come from token 0 upwards.

    It writes the logits of the targets, and keeps each row's k largest logits, in no order.
    The tile is left with its logits. With a `mean`, it is left with `gain * exp(d)` times the
    cap's derivative, and the mean is restated relative to the new maximum.

    The last three start at zero. For each row they keep the first token that has the maximum, the
    sum of the logits, and the sum of exp(d) squared.
    """
    logits = _logits(tile, state.dtype, bias, scale, softcap)
    if target_starts is not None and target_tokens is not None and target_values is not None:
        offsets, inside = _locate_targets(target_starts, target_tokens, first_token, tile.shape[1])
        torch.where(inside, logits[offsets], target_values, out=target_values)
        del offsets, inside
    if top_tokens is not None and top_values is not None:
        _select_top(logits, first_token, top_tokens, top_values)

    old_max, total, weighted = state.unbind(1)
    if best_tokens is not None:
        largest, columns = logits.max(1)
        torch.where(largest > old_max, columns.add_(first_token), best_tokens, out=best_tokens)
        del largest, columns
    if logit_sums is not None:
        logit_sums.add_(logits.sum(1))
    new_max = torch.maximum(old_max, logits.amax(1))
    shift = (old_max - new_max).div_(temperature).clamp_(min=LOWEST_EXPONENT)
    shrink = shift.exp()
    exponents = (logits - new_max[:, None]).div_(temperature).clamp_(min=LOWEST_EXPONENT)
    terms = exponents.exp()
    weighted.addcmul_(shift, total).mul_(shrink).add_(exponents.mul_(terms).sum(1))
    total.mul_(shrink).add_(terms.sum(1))
    if square_sums is not None:
        square_sums.mul_(shrink).mul_(shrink).add_(torch.square(terms, out=exponents).sum(1))
    old_max.copy_(new_max)
    del exponents

    if mean is None:
        tile.copy_(logits)
        return
    mean.mul_(shrink[:, None])
    if softcap is not None:
        terms.mul_(logits.copy_(tile.copy_(_cap_derivative_(logits, softcap))))
    tile.copy_(terms.mul_(gain))


def differentiate(
    tile: Tensor,
    coefficients: Tensor,
    temperature: float,
    scale: float = 1.0,
    softcap: float | None = None,
    bias: Tensor | None = None,
    first_token: int = 0,
    target_starts: Tensor | None = None,
    target_tokens: Tensor | None = None,
    target_values: Tensor | None = None,
    top_tokens: Tensor | None = None,
    top_values: Tensor | None = None,
    direct: Tensor | None = None,
) -> None:
    """Replaces the raw logits by their gradient.

    With a row's coefficients (max, log of sum, constant, slope) and its softmax p, a logit's
    gradient is `p * (constant + slope * log p) + direct`. The values of the targets and of the top
    are gradients of raw logits already, and are added last.
    """
    logits = _logits(tile, coefficients.dtype, bias, scale, softcap)
    row_max, log_sum, constant, slope = coefficients[:, :, None].unbind(1)
    log_p = (logits - row_max).div_(temperature).sub_(log_sum).clamp_(min=LOWEST_EXPONENT)
    gradient = log_p.exp().mul_(log_p.mul_(slope).add_(constant))
    if direct is not None:
        gradient.add_(log_p.copy_(direct))
    del log_p
    gradient.mul_(scale)
    if softcap is not None:
        gradient.mul_(_cap_derivative_(logits, softcap))
    width = tile.shape[1]
    if target_starts is not None and target_tokens is not None and target_values is not None:
        (rows, columns), inside = _locate_targets(target_starts, target_tokens, first_token, width)
        offsets = columns.add_(rows, alpha=width)
        gradient.view(-1).index_add_(0, offsets, target_values.where(inside, 0))
    if top_tokens is not None and top_values is not None:
        columns, inside = _locate(top_tokens, first_token, width)
        gradient.scatter_add_(1, columns, top_values.where(inside, 0))
    tile.copy_(gradient)


def _logits(
    tile: Tensor, dtype: torch.dtype, bias: Tensor | None, scale: float, softcap: float | None
) -> Tensor:
    """The tile's logits in `dtype`. They overwrite the tile if it has that type."""
    logits = tile.to(dtype)
    if bias is not None:
        logits.add_(bias)
    Transform(scale, softcap).apply_(logits)
    return logits


def _cap_derivative_(logits: Tensor, softcap: float) -> Tensor:
    return logits.div_(softcap).square_().neg_().add_(1)


def _locate(tokens: Tensor, first_token: int, width: int) -> tuple[Tensor, Tensor]:
    """Each token's column, clamped to the tile, and whether the token lies inside the tile."""
    columns = tokens - first_token
    inside = (columns >= 0) & (columns < width)
    return columns.clamp_(0, width - 1), inside


def _locate_targets(
    starts: Tensor, tokens: Tensor, first_token: int, width: int
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    rows = torch.repeat_interleave(starts.diff(), output_size=len(tokens))
    columns, inside = _locate(tokens, first_token, width)
    return (rows, columns), inside


def _select_top(logits: Tensor, first_token: int, tokens: Tensor, values: Tensor) -> None:
    k = values.shape[1]
    filled = min(k, first_token)
    best, columns = logits.topk(min(k, logits.shape[1]), sorted=False)
    candidates = torch.cat([values[:, :filled], best], 1)
    candidate_tokens = torch.cat([tokens[:, :filled], columns.add_(first_token)], 1)
    kept = min(k, candidates.shape[1])
    values[:, :kept], chosen = candidates.topk(kept, sorted=False)
    tokens[:, :kept] = candidate_tokens.gather(1, chosen)
