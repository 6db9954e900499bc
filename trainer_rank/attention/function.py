"""Tree attention as one autograd function.

`TreeMask` lists the steps, each a slice of queries and a slice of keys. A step gives the output and
the log-sum-exp over its own keys, which is all that is needed to merge it exactly with the other
steps of the same queries. Backward takes the same steps again, so no scores are saved.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from trainer_rank.attention.cost import AttentionCall
from trainer_rank.attention.mask import TreeMask
from trainer_rank.attention.reference import ReferenceAttention
from trainer_rank.attention.sdpa import FusedAttention, fused_for
from trainer_rank.utils.precision import backward_without_autocast, matmul_dtype, no_autocast


@dataclass(frozen=True, eq=False)
class _Options:
    """The arguments of one call that are not tensors, which backward needs again."""

    mask: TreeMask
    fused: FusedAttention | None
    scale: float
    softcap: float | None
    dropout: float
    seed: int  # of the dropout, so that backward draws the same

    def reference(self, device: torch.device) -> ReferenceAttention:
        generator = torch.Generator(device).manual_seed(self.seed) if self.dropout else None
        return ReferenceAttention(self.scale, self.softcap, self.dropout, generator)

    def observed(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, backward: bool
    ) -> AbstractContextManager[None]:
        """Tells a probe which allocations are this call's temporaries."""
        if self.mask.observer is None:
            return nullcontext()
        call = AttentionCall.of(q, k, v, self.fused.name if self.fused else "plain")._replace(
            backward=backward,
            softcap=self.softcap is not None,
            dropout=self.dropout > 0,
            window_size=self.mask.window_size,
        )
        return self.mask.observer(call)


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
) -> torch.Tensor:
    """Takes [1, heads, rows, width] and gives [1, rows, heads, width].

    For each sequence in the tree, the result equals::

        softmax(cat([softcap * tanh(scale * q @ k.mT / softcap) + mask, sinks]))[..., :-1] @ v
    """
    dtype = matmul_dtype(q)
    # The fused operators read the last axis as contiguous without checking.
    q, k, v = ((t if t.stride(-1) == 1 else t.contiguous()).to(dtype) for t in (q, k, v))
    seed = int(torch.randint(2**62, (), device="cpu")) if dropout else 0
    with no_autocast(q.device):
        fused = None
        if softcap is None and not dropout and q.shape[-1] == v.shape[-1]:
            fused = fused_for(q.device, dtype, q.shape[1], k.shape[1], q.shape[-1])
        options = _Options(mask, fused, scale, softcap, dropout, seed)
        out: torch.Tensor = _TreeAttention.apply(q, k, v, sinks, options)
    return out


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        options: _Options,
    ) -> torch.Tensor:
        _, heads, rows, _ = q.shape
        sum_dtype = torch.promote_types(q.dtype, torch.float32)
        result = q.new_zeros(1, rows, heads, v.shape[-1], dtype=sum_dtype)
        out = result.transpose(1, 2)
        log_sum = q.new_full((1, heads, rows), torch.finfo(sum_dtype).min, dtype=sum_dtype)
        reference = options.reference(q.device)
        with options.observed(q, k, v, backward=False):
            for step in options.mask.steps(options.fused is not None):
                operands = q[:, :, step.queries], k[:, :, step.keys], v[:, :, step.keys]
                causal = step.fused and step.queries == step.keys
                if options.fused is not None and step.fused:
                    part, part_sum = options.fused.forward(*operands, causal, options.scale)
                else:
                    part, part_sum = reference.forward(*operands, options.mask.masked_pairs(step))
                if causal:  # the first step for these rows
                    out[:, :, step.queries], log_sum[:, :, step.queries] = part, part_sum
                else:
                    merged = torch.logaddexp(log_sum[:, :, step.queries], part_sum)
                    out[:, :, step.queries].lerp_(
                        part.to(sum_dtype), (part_sum - merged).exp_()[..., None]
                    )
                    log_sum[:, :, step.queries] = merged
                    del merged
                del part, part_sum
        if sinks is not None:  # a sink is one more logit, whose value is zero
            merged = torch.logaddexp(log_sum, sinks.to(sum_dtype)[:, None])
            out.mul_((log_sum - merged).exp_()[..., None])
            log_sum = merged
        result = result.to(q.dtype)
        ctx.save_for_backward(q, k, v, sinks, result, log_sum)
        ctx.options, ctx.device = options, q.device
        return result

    @staticmethod
    @backward_without_autocast
    def backward(ctx: Any, grad_result: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, sinks, result, log_sum = ctx.saved_tensors
        options: _Options = ctx.options
        out, grad = result.transpose(1, 2), grad_result.contiguous().transpose(1, 2)
        totals = [torch.zeros_like(tensor, dtype=log_sum.dtype) for tensor in (q, k, v)]
        reference = options.reference(q.device)
        with options.observed(q, k, v, backward=True):
            for step in options.mask.steps(options.fused is not None):
                rows, keys = step.queries, step.keys
                saved = (
                    *(q[:, :, rows], k[:, :, keys], v[:, :, keys]),
                    *(out[:, :, rows], log_sum[:, :, rows]),
                )
                if options.fused is not None and step.fused:
                    causal = rows == keys
                    parts = options.fused.backward(grad[:, :, rows], saved, causal, options.scale)
                else:
                    parts = reference.backward(
                        grad[:, :, rows], *saved, options.mask.masked_pairs(step)
                    )
                for index, span in enumerate((rows, keys, keys)):
                    totals[index][:, :, span] += parts[index]
                del parts
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            weights = (sinks[:, None] - log_sum).exp_()
            grad_sinks = -(weights * (grad.to(log_sum.dtype) * out).sum(-1)).sum((0, 2))
        return *totals, grad_sinks, None
