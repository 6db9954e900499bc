"""The three passes over a tile of logits, in plain PyTorch.

`torch.ops.trainer_rank` has the same three as C++ kernels for float32 on the CPU, with the same
signatures. These serve every other device and type, and define what the C++ ones must equal.
"""

import sys
from typing import Any

import torch

from trainer_rank import native

# Keeps 0 * -inf out of entropies and gradients; its exp() is 0 in float32 and float64.
_LOWEST_EXPONENT = -800.0


def has_native_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32


def status(device: torch.device | str) -> str:
    """One line for a person: which kernels the head uses on `device`, and why."""
    if has_native_kernels(torch.device(device), torch.float32):
        return "C++ kernels"
    return "PyTorch's operators, since there are no kernels for this device"


def kernels_for(device: torch.device, dtype: torch.dtype) -> Any:
    if not has_native_kernels(device, dtype):
        return sys.modules[__name__]
    native.extension()
    return torch.ops.trainer_rank


def initial_state(rows: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    state = torch.zeros(rows, 3, device=device, dtype=dtype)
    state[:, 0] = torch.finfo(dtype).min
    return state


def accumulate(tile: torch.Tensor, state: torch.Tensor, temperature: float) -> None:
    """Folds a tile into each row's (max, sum of exp(d), sum of d exp(d)).

    Here d = (logit - max) / temperature, over all the tiles so far.
    """
    old_max, total, weighted = state.unbind(1)
    new_max = torch.maximum(old_max, tile.amax(1))
    shift = (old_max - new_max).div_(temperature).clamp_(min=_LOWEST_EXPONENT)
    factor = shift.exp()
    exponents = (tile - new_max[:, None]).div_(temperature).clamp_(min=_LOWEST_EXPONENT)
    terms = exponents.exp()
    weighted.addcmul_(shift, total).mul_(factor).add_(exponents.mul_(terms).sum(1))
    total.mul_(factor).add_(terms.sum(1))
    old_max.copy_(new_max)


def select_top(
    tile: torch.Tensor, first_token: int, values: torch.Tensor, tokens: torch.Tensor
) -> None:
    """Keeps each row's k largest logits so far, in no order. Tiles come from token 0 upwards."""
    k = values.shape[1]
    filled = min(k, first_token)
    best, columns = tile.topk(min(k, tile.shape[1]), sorted=False)
    candidates = torch.cat([values[:, :filled], best], 1)
    candidate_tokens = torch.cat([tokens[:, :filled], columns.add_(first_token)], 1)
    kept = min(k, candidates.shape[1])
    values[:, :kept], chosen = candidates.topk(kept, sorted=False)
    tokens[:, :kept] = candidate_tokens.gather(1, chosen)


def differentiate(
    tile: torch.Tensor,
    coefficients: torch.Tensor,
    direct: torch.Tensor | None,
    temperature: float,
    scale: float,
    softcap: float | None,
) -> None:
    """Replaces logits by the gradient of the products that they were made from.

    With a row's coefficients (max, log of sum, constant, slope) and its softmax p, a logit's own
    gradient is `p * (constant + slope * log p) + direct`.
    """
    row_max, log_sum, constant, slope = coefficients[:, :, None].unbind(1)
    log_p = (tile - row_max).div_(temperature).sub_(log_sum).clamp_(min=_LOWEST_EXPONENT)
    gradient = log_p.exp().mul_(log_p.mul_(slope).add_(constant))
    if direct is not None:
        gradient.add_(direct)
    if softcap is None:
        torch.mul(gradient, scale, out=tile)
    else:
        tile.div_(softcap).square_().sub_(1).mul_(gradient).mul_(-scale)
