"""Chooses how a model's head runs: fused from its weight, or as a module on chunks of rows."""

import types
from collections.abc import Callable

import torch
from torch import Tensor, nn

from trainer_rank.head.linear import LinearHead, linear
from trainer_rank.head.module import ModuleHead
from trainer_rank.head.protocol import Transform
from trainer_rank.utils.torch_internals import has_hooks

_MOST_CHUNK_ROWS = 1024
# A chunk may always have this many logits. On the CPU it never has more, to stay near the cache.
_CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**24}
# A GPU's chunk grows from there, in steps of rows, until it takes about this part of the limit.
_CHUNKS_IN_THE_LIMIT = 16
_CHUNK_STEP_ROWS = 64
_USUAL_LOGIT_BYTES = 32  # in a chunk's backward. Admission goes by what a probe has measured


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether the layer's weight and bias say all that calling it does."""
    own_forward = type(layer).forward is nn.Linear.forward and "forward" not in vars(layer)
    return (
        (own_forward or _is_float32(layer))
        and not has_hooks(layer)
        and type(layer.weight) is nn.Parameter
    )


def linear_head(layer: nn.Linear, transform: Transform) -> LinearHead:
    dtype = torch.float32 if _is_float32(layer) else None
    return LinearHead(layer.weight, layer.bias, transform, dtype=dtype)


def module_head(
    layer: nn.Module,
    call: Callable[[Tensor], Tensor],
    transform: Transform,
    vocabulary: int,
    device: torch.device,
    limit_bytes: int,
) -> ModuleHead:
    """`call` runs the `layer`, and `limit_bytes` is what the whole micro-batch may allocate."""
    gradient_bytes = sum(one.nbytes for one in layer.parameters() if one.requires_grad)
    rows = chunk_rows(vocabulary, device, limit_bytes)
    kept = vocabulary if transform.cut is None else transform.cut.kept
    return ModuleHead(call, transform, kept, gradient_bytes, rows)


def chunk_rows(vocabulary: int, device: torch.device, limit_bytes: int) -> int:
    """A GPU needs some hundreds of rows, or it waits for the weight and for the launches."""
    rows = max(1, _CHUNK_LOGITS[device.type] // vocabulary)
    if device.type == "cuda":
        affordable = limit_bytes // (_CHUNKS_IN_THE_LIMIT * _USUAL_LOGIT_BYTES * vocabulary)
        rows = max(rows, affordable - affordable % _CHUNK_STEP_ROWS)
    return min(rows, _MOST_CHUNK_ROWS)


def project_in_float32(layer: nn.Module) -> None:
    """Makes a linear head multiply in float32, even under autocast. It stays a fused head."""
    if type(layer).forward is not nn.Linear.forward:
        raise TypeError(f"a float32 head must be a plain nn.Linear; found {type(layer).__name__}")
    vars(layer)["forward"] = types.MethodType(_float32_forward, layer)


def _float32_forward(layer: nn.Linear, rows: Tensor) -> Tensor:
    return linear(rows, layer.weight, layer.bias, torch.float32)


def _is_float32(layer: nn.Module) -> bool:
    return getattr(layer.forward, "__func__", None) is _float32_forward
