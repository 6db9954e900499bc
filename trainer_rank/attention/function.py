"""Tree attention as the model's layers call it, on whichever back end suits the tensors.

`tree_attention` is an autograd function. `traceable_tree_attention` is the same as an operator, so
that `torch.compile` keeps it inside one graph for any tree. Both run a `LayerAttention`.
"""

import itertools
import weakref
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer_rank.attention.backend import QKV, Attended, Backend, Scoring, merge_log_sums
from trainer_rank.attention.carried import CarriedAttention
from trainer_rank.attention.choice import Case, backend_for
from trainer_rank.attention.layout import AttentionCall, TreeMask
from trainer_rank.attention.two_way import TwoWayPlan
from trainer_rank.utils import dynamo
from trainer_rank.utils.precision import (
    backward_without_autocast,
    matmul_dtype,
    no_autocast,
    sum_dtype,
)


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: TreeMask,
    *,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    backend: Backend | None = None,
    name: Hashable = None,
) -> Tensor:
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
        link = None if layer.carried is None else layer.carried.hand_on(qkv)
        out: Tensor = _TreeAttention.apply(*qkv, sinks, link, layer)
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

    def forward(self, qkv: QKV, sinks: Tensor | None) -> Attended:
        plan = self.mask.plan(self.backend)
        with self._observed(qkv, backward=False):
            out, log_sum = plan.forward(qkv, self.scoring)
        if two_way := TwoWayPlan.of(self.mask, self.backend):
            out = out.to(log_sum.dtype)
            two_way.add_to(Attended(out, log_sum), qkv, self.scoring)
        if self.carried is not None:
            out = out.to(log_sum.dtype)
            self.carried.add_blocks(Attended(out, log_sum), qkv[0], self.scoring)
        if sinks is not None:  # a sink is one more logit, whose value is zero
            log_sum, share = merge_log_sums(sinks.to(log_sum.dtype)[:, None], log_sum)
            out.mul_(share)
            del share
        return Attended(out.to(qkv[0].dtype), log_sum)

    def backward(
        self,
        grad: Tensor,
        qkv: QKV,
        result: Attended,
        trained_sinks: Tensor | None,
        *,
        trains_carried_keys: bool = False,
    ) -> tuple[Tensor | None, ...]:
        """The gradients of the queries, keys, values and sinks. They may be in a wider type."""
        plan, grad = self.mask.plan(self.backend), grad.contiguous()
        with self._observed(qkv, backward=True):
            gradients = plan.backward(grad, qkv, result, self.scoring)
        if two_way := TwoWayPlan.of(self.mask, self.backend):
            two_way.add_gradients(gradients, grad, qkv, result, self.scoring)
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
        observer = self.mask.layout.observer
        if observer is None:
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
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        _link: Tensor | None,  # see `ChunkCarry.link`
        layer: LayerAttention,
    ) -> Tensor:
        result = layer.forward((q, k, v), sinks)
        ctx.save_for_backward(q, k, v, sinks, *result)
        ctx.layer, ctx.device = layer, q.device
        return result.out

    @staticmethod
    @backward_without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, *result = ctx.saved_tensors
        trained_sinks = sinks if ctx.needs_input_grad[3] else None
        linked = ctx.needs_input_grad[4]
        gradients = ctx.layer.backward(
            grad, (q, k, v), Attended(*result), trained_sinks, trains_carried_keys=linked
        )
        return *gradients, torch.empty(0, device=q.device) if linked else None, None


_handles: "weakref.WeakValueDictionary[int, MaskHandle]" = weakref.WeakValueDictionary()
_numbers = itertools.count(2)  # the compiler takes sizes of 0 and 1 for constants


class MaskHandle:
    """Takes the place of a `TreeMask` in one call of compiled code. Keep it until the backward.

    An operator takes only tensors and numbers. So the graph is given a number that stands for the
    mask, and the operator looks the mask up when it runs. To the compiler that number is the size
    of an empty tensor, and so is as dynamic as a length is.
    """

    def __init__(self, mask: TreeMask) -> None:
        self.mask = mask
        self.calls = 0  # of the operator so far
        self.layers: dict[int, LayerAttention] = {}  # by call
        self.sized = torch.empty(next(_numbers), 0, device=mask.device)
        dynamo.mark_dynamic(self.sized, [0])
        _handles[len(self.sized)] = self

    def __getitem__(self, index: tuple[object, ...]) -> "MaskHandle":
        self.mask[index]  # which refuses anything but the whole
        return self


def traceable_tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    handle: MaskHandle,
    *,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Equals `tree_attention` with the handle's mask."""
    dtype = matmul_dtype(q)
    q, k, v = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (q, k, v))
    handle.calls += 1
    out: Tensor
    out, _ = _forward(q, k, v, sinks, handle.sized.shape[0], handle.calls, scale, softcap, dropout)
    return out.unsqueeze(0)


@torch.library.custom_op("trainer_rank::tree_attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    number: int,
    call: int,
    scale: float,
    softcap: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    handle = _handles[number]
    with no_autocast(q.device):
        if call not in handle.layers:  # or the graph recomputes it, and needs the same dropout
            handle.layers[call] = LayerAttention.of((q, k, v), handle.mask, scale, softcap, dropout)
        layer = handle.layers[call]
        out, log_sum = layer.forward(layer.backend.operands((q, k, v)), sinks)
    return _as_declared(out, v), log_sum.contiguous()


@torch.library.custom_op("trainer_rank::tree_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    out: Tensor,
    log_sum: Tensor,
    number: int,
    call: int,
) -> list[Tensor]:
    layer = _handles[number].layers[call]
    qkv = layer.backend.operands((q, k, v))
    if padding := qkv[2].shape[-1] - v.shape[-1]:
        grad, out = (F.pad(tensor, (0, padding)) for tensor in (grad, out))
    with no_autocast(q.device):
        gradients = layer.backward(grad, qkv, Attended(out, log_sum), sinks)
    return [
        _as_declared(gradient, operand)
        for gradient, operand in zip(gradients, (q, k, v, sinks), strict=True)
        if gradient is not None and operand is not None
    ]


def _as_declared(result: Tensor, like: Tensor) -> Tensor:
    """Without the back end's padding, in the type and layout that the compiler was promised."""
    return result[..., : like.shape[-1]].to(like.dtype).contiguous()


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    rows, heads, _width = q.shape
    return q.new_empty(rows, heads, v.shape[-1]), q.new_empty(heads, rows, dtype=sum_dtype(q.dtype))


@_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *_: object) -> Any:
    return [tensor.new_empty(tensor.shape) for tensor in (q, k, v, sinks) if tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, sinks, ctx.number, ctx.call, *_ = inputs
    ctx.save_for_backward(q, k, v, sinks, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, _of_log_sum: None) -> tuple[Tensor | None, ...]:
    dq, dk, dv, *of_sinks = _backward(grad, *ctx.saved_tensors, ctx.number, ctx.call)
    return dq, dk, dv, of_sinks[0] if of_sinks else None, *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_save)
