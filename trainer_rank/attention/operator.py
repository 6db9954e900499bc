"""Tree attention as an operator, so that `torch.compile` keeps it inside one graph for any tree.

An operator takes only tensors and numbers. So the graph is given a number that stands for the mask,
and the operator looks the mask up when it runs. To the compiler that number is the size of an empty
tensor, and so is as dynamic as a length is.
"""

import itertools
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer_rank.attention.backend import Attended
from trainer_rank.attention.function import LayerAttention
from trainer_rank.attention.mask import TreeMask
from trainer_rank.utils import dynamo
from trainer_rank.utils.precision import matmul_dtype, no_autocast

_handles: "weakref.WeakValueDictionary[int, MaskHandle]" = weakref.WeakValueDictionary()
_numbers = itertools.count(2)  # the compiler takes sizes of 0 and 1 for constants


class MaskHandle:
    """Takes the place of a `TreeMask` in one call of compiled code. Keep it until the backward."""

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
    pairs = zip(gradients, (q, k, v, sinks), strict=True)
    return [_as_declared(one, like) for one, like in pairs if one is not None and like is not None]


def _as_declared(result: Tensor, like: Tensor) -> Tensor:
    """Without the back end's padding, in the type and layout that the compiler was promised."""
    return result[..., : like.shape[-1]].to(like.dtype).contiguous()


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    rows, heads, _width = q.shape
    sum_dtype = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(rows, heads, v.shape[-1]), q.new_empty(heads, rows, dtype=sum_dtype)


@_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *_: object) -> Any:
    return [one.new_empty(one.shape) for one in (q, k, v, sinks) if one is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, sinks, ctx.number, ctx.call, *_ = inputs
    ctx.save_for_backward(q, k, v, sinks, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, _of_log_sum: None) -> tuple[Tensor | None, ...]:
    dq, dk, dv, *of_sinks = _backward(grad, *ctx.saved_tensors, ctx.number, ctx.call)
    return dq, dk, dv, of_sinks[0] if of_sinks else None, *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_save)
