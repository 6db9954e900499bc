"""The loss that balances the load of a model's experts, from parts of a batch."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch


class RouterLoss(NamedTuple):
    """The Switch Transformer's auxiliary loss, as transformers computes it.

    Over all the tokens and layers of a batch, it equals

        experts * (share of tokens sent to each expert * mean probability of each expert).sum()

    That is not a sum over tokens, but both factors are. So each part of a batch gives its `sums`,
    and the loss is taken from all of them together.
    """

    top_k: int  # experts that a token is sent to
    coefficient: float  # of this loss in the model's

    def sums(self, router_logits: torch.Tensor) -> torch.Tensor:
        """For `[..., experts]` logits, `[2, experts]`: the tokens sent, and the probabilities."""
        sums: torch.Tensor = _Sums.apply(router_logits, self.top_k)
        return sums

    def unweighted(self, sums: Iterable[torch.Tensor]) -> torch.Tensor:
        """The model's `aux_loss`, for the tokens of all these `sums`."""
        sent, probabilities = torch.stack(list(sums)).sum(0)
        rows = sent.detach().sum() / self.top_k
        return torch.sum(sent / rows * (probabilities / rows)) * len(sent)

    def weighted(self, sums: Iterable[torch.Tensor]) -> torch.Tensor:
        """What the model adds to its cross-entropy."""
        return self.coefficient * self.unweighted(sums)


class _Sums(torch.autograd.Function):
    """Saves only the logits. They are alive anyway, and their softmax would be as large again."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, top_k: int) -> torch.Tensor:
        ctx.save_for_backward(logits)
        probabilities = logits.softmax(-1).flatten(0, -2)
        chosen = probabilities.topk(top_k).indices.flatten()
        sent = chosen.new_zeros(logits.shape[-1]).index_add_(0, chosen, torch.ones_like(chosen))
        return torch.stack([sent.float(), probabilities.sum(0, dtype=torch.float32)])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        (logits,) = ctx.saved_tensors
        probabilities = logits.softmax(-1, dtype=torch.float32)
        mean = (probabilities * gradient[1]).sum(-1, keepdim=True)
        return probabilities.mul_(gradient[1] - mean).to(logits.dtype), None
