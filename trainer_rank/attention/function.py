"""Tree attention as one autograd function, on whichever back end suits the tensors."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from trainer_rank.attention.backend import QKV, Attended, Backend, Scoring
from trainer_rank.attention.call import AttentionCall
from trainer_rank.attention.carried import CarriedAttention
from trainer_rank.attention.check import Case
from trainer_rank.attention.choice import backend_for
from trainer_rank.attention.mask import TreeMask
from trainer_rank.utils.precision import backward_without_autocast, matmul_dtype, no_autocast


def tree_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: TreeMask,
    *,
    scale: float,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    dropout: float = 0.0,
    backend: Backend | None = None,
    name: Hashable = None,
) -> torch.Tensor:
    """Takes [1, heads, rows, width] and gives [1, rows, heads, width].

    For each sequence in the tree, the result equals::

        softmax(cat([softcap * tanh(scale * q @ k.mT / softcap) + mask, sinks]))[..., :-1] @ v

    Without a `backend`, it takes the fastest that passes its check on such tensors. In a chunk,
    `name` tells this layer's carried keys from the other layers'.
    """
    dtype, value_width = matmul_dtype(q), v.shape[-1]
    q, k, v = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (q, k, v))
    with no_autocast(q.device):
        layer = LayerAttention.of((q, k, v), mask, scale, softcap, dropout, backend, name)
        qkv = layer.backend.operands((q, k, v))
        link = layer.carried and layer.carried.hand_on(qkv)
        out: torch.Tensor = _TreeAttention.apply(*qkv, sinks, link, layer)
        del qkv
    if out.shape[-1] != value_width:
        out = out[..., :value_width].contiguous()
    return out.unsqueeze(0)


@dataclass(frozen=True, eq=False)
class LayerAttention:
    """One layer's forward and backward without autograd, on the back end's `operands`.

    No scores are saved. Backward computes them again from the log-sum-exp.
    """

    mask: TreeMask
    backend: Backend
    scoring: Scoring
    carried: CarriedAttention | None  # in a chunk

    @classmethod
    def of(
        cls,
        qkv: QKV,
        mask: TreeMask,
        scale: float,
        softcap: float | None,
        dropout: float,
        backend: Backend | None = None,
        name: Hashable = None,
    ) -> "LayerAttention":
        """Draws the dropout's seed, and chooses a back end unless one is given."""
        seed = int(torch.randint(2**62, (), device="cpu")) if dropout else 0
        scoring = Scoring(scale, softcap, dropout, seed)
        backend = backend or backend_for(Case.of(qkv, mask, scoring))
        return cls(mask, backend, scoring, CarriedAttention.of(mask, backend, name))

    def forward(self, qkv: QKV, sinks: torch.Tensor | None) -> Attended:
        plan = self.mask.plan(self.backend)
        with self._observed(qkv, backward=False):
            out, log_sum = plan.forward(qkv, self.scoring)
        if self.carried is not None:
            out = out.to(log_sum.dtype)
            self.carried.merge_into(Attended(out, log_sum), qkv[0], self.scoring)
        if sinks is not None:  # a sink is one more logit, whose value is zero
            merged = torch.logaddexp(log_sum, sinks.to(log_sum.dtype)[:, None])
            out.mul_((log_sum - merged).exp_().mT[..., None])
            log_sum = merged
        return Attended(out.to(qkv[0].dtype), log_sum)

    def backward(
        self,
        grad: torch.Tensor,
        qkv: QKV,
        result: Attended,
        trained_sinks: torch.Tensor | None,
        *,
        trains_carried_keys: bool = False,
    ) -> tuple[torch.Tensor | None, ...]:
        """The gradients of the queries, keys, values and sinks. They may be in a wider type."""
        plan, grad = self.mask.plan(self.backend), grad.contiguous()
        with self._observed(qkv, backward=True):
            gradients = plan.backward(grad, qkv, result, self.scoring)
        if self.carried is not None:
            gradients = gradients[0].to(result.log_sum.dtype), *gradients[1:]
            self.carried.add_gradients(
                gradients[0], grad, qkv[0], result, self.scoring, trains_keys=trains_carried_keys
            )
        if trained_sinks is None:
            return *gradients, None
        weights = (trained_sinks[:, None] - result.log_sum).exp_().mT
        return *gradients, -(weights * (grad.to(weights.dtype) * result.out).sum(-1)).sum(0)

    def _observed(self, qkv: QKV, *, backward: bool) -> AbstractContextManager[None]:
        """Tells a probe which allocations are this call's temporaries."""
        if (observer := self.mask.layout.observer) is None:
            return nullcontext()
        call = AttentionCall.of(*qkv, self.backend.name)._replace(
            backward=backward,
            softcap=self.scoring.softcap is not None,
            dropout=self.scoring.dropout > 0,
            window_size=self.mask.window_size,
        )
        return observer(call)


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        _link: torch.Tensor | None,  # see `carry/carry.py`
        layer: LayerAttention,
    ) -> torch.Tensor:
        result = layer.forward((q, k, v), sinks)
        ctx.save_for_backward(q, k, v, sinks, *result)
        ctx.layer, ctx.device = layer, q.device
        return result.out

    @staticmethod
    @backward_without_autocast
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, sinks, *result = ctx.saved_tensors
        trained_sinks = sinks if ctx.needs_input_grad[3] else None
        linked = ctx.needs_input_grad[4]
        gradients = ctx.layer.backward(
            grad, (q, k, v), Attended(*result), trained_sinks, trains_carried_keys=linked
        )
        return *gradients, torch.empty(0, device=q.device) if linked else None, None
