"""Attention on one small tile in plain PyTorch: for masks, softcaps, dropout and odd widths."""

from dataclasses import dataclass

import torch

TILE_QUERIES = 256
TILE_KEYS = 512


@dataclass(frozen=True, eq=False)
class ReferenceAttention:
    """Computes the steps that no fused operator can. Those operators are checked against it.

    Tensors are [1, heads, rows, width]. To draw the same dropout, backward must take the tiles in
    the forward's order, with a generator in the same state.
    """

    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    generator: torch.Generator | None = None

    def forward(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and log-sum-exp over these keys alone. `mask` is true for pairs to skip."""
        scores = _masked(self._scores(_grouped(q, k), _wide(k)), mask)
        log_sum = scores.logsumexp(-1)
        weights = scores.sub_(log_sum[..., None]).exp_()
        if self.dropout:
            weights *= self._dropout_factors(weights)
        return (weights @ _wide(v)).view(*q.shape[:3], -1), log_sum.view(q.shape[:3])

    def backward(
        self,
        grad: torch.Tensor,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor,
        log_sum: torch.Tensor,
        mask: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """This tile's part of the gradients, given the output and log-sum-exp over all keys."""
        queries, keys, grad = _grouped(q, k), _wide(k), _grouped(grad, k)
        scores = self._scores(queries, keys)
        derivative = None if self.softcap is None else 1 - (scores / self.softcap).square_()
        weights = _masked(scores, mask).sub_(_grouped(log_sum[..., None], k)).exp_()
        grad_scores = grad @ _wide(v).mT
        used = weights
        if self.dropout:
            factors = self._dropout_factors(weights)
            grad_scores *= factors
            used = factors.mul_(weights)
        grad_scores.sub_((grad * _grouped(out, k)).sum(-1, keepdim=True)).mul_(weights)
        grad_scores *= self.scale if derivative is None else derivative.mul_(self.scale)
        return (grad_scores @ keys).view(q.shape), grad_scores.mT @ queries, used.mT @ grad

    def _scores(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        scores = (queries @ keys.mT).mul_(self.scale)
        if self.softcap is not None:
            scores.div_(self.softcap).tanh_().mul_(self.softcap)
        return scores

    def _dropout_factors(self, weights: torch.Tensor) -> torch.Tensor:
        kept = torch.empty_like(weights).bernoulli_(1 - self.dropout, generator=self.generator)
        return kept.div_(1 - self.dropout) if self.dropout < 1 else kept


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _grouped(per_query: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """Stacks the query heads that share a key head, so that keys need not be repeated."""
    return _wide(per_query).reshape(1, k.shape[1], -1, per_query.shape[-1])


def _masked(scores: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    # Not -inf: a row with no visible key in this tile must merge with weight 0, and not as NaN.
    if mask is not None:
        scores.view(-1, *mask.shape).masked_fill_(mask, torch.finfo(scores.dtype).min)
    return scores
