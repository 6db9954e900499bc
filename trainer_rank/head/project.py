"""`project_head`: the head on its own, for hidden states from anywhere."""

import numpy as np
import torch

from trainer_rank import conversion
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.head.linear import LinearHead
from trainer_rank.head.protocol import Transform
from trainer_rank.head.readout import read_outputs
from trainer_rank.inputs import Values
from trainer_rank.outputs import ForwardOutput
from trainer_rank.precision import matmul_dtype

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def project_head(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    target_tokens: Values | None = None,
    top_k: int | None = None,
    logits: bool = False,
    entropy: bool = False,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> ForwardOutput:
    """Projects `[N, H]` rows onto a `[V, H]` vocabulary, without ever holding `[N, V]` logits
    unless they are asked for. The outputs and their gradients equal those of::

        logits = softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)
        logprobs = log_softmax(logits.float() / temperature, dim=-1)

    The other arguments mean what they do in `ForwardInput`.
    """
    _check_operand("hidden", hidden, 2, hidden)
    _check_operand("weight", weight, 2, hidden)
    if weight.shape[1] != hidden.shape[1] or len(weight) == 0:
        raise ValueError(
            f"weight must have shape [V, {hidden.shape[1]}], with V > 0; found {list(weight.shape)}"
        )
    if matmul_dtype(weight) != matmul_dtype(hidden):
        raise TypeError(f"weight must be {hidden.dtype}, as hidden is; found {weight.dtype}")
    if bias is not None:
        _check_operand("bias", bias, 1, hidden)
        if len(bias) != len(weight):
            raise ValueError(f"bias must have shape [{len(weight)}]; found {list(bias.shape)}")
    transform = Transform(
        conversion.finite("scale", scale),
        None if softcap is None else conversion.positive("softcap", softcap),
    )
    wanted = conversion.wanted(
        len(hidden),
        len(weight),
        target_tokens=target_tokens,
        top_k=top_k,
        logits=logits,
        entropy=entropy,
        temperature=temperature,
    )
    head = LinearHead(weight, bias, transform)
    return read_outputs(head, hidden, [wanted], [np.arange(len(hidden))], borrow=True)[0]


def _check_operand(name: str, value: object, dimensions: int, hidden: torch.Tensor) -> None:
    if not isinstance(value, torch.Tensor) or value.dtype not in _DTYPES:
        found = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"{name} must be a floating-point tensor; found {found}")
    if hasattr(value, "device_mesh"):
        raise TrainerRankRuntimeSupportError(f"{name} is a DTensor, which is not supported")
    if value.ndim != dimensions:
        raise ValueError(f"{name} must have {dimensions} dimensions; found {list(value.shape)}")
    if value.device != hidden.device:
        raise ValueError(f"{name} must be on {hidden.device}, as hidden is; found {value.device}")
