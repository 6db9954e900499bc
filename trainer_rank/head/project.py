"""`project_head`: the head on its own, for hidden states from anywhere."""

import numpy as np
import torch

from trainer_rank import reading
from trainer_rank.head.linear import LinearHead
from trainer_rank.head.protocol import Projects, Transform
from trainer_rank.head.readout import read_outputs
from trainer_rank.head.vocab_parallel import VocabParallelHead, VocabShards, is_dtensor
from trainer_rank.inputs import Values
from trainer_rank.outputs import ForwardOutput
from trainer_rank.utils.precision import matmul_dtype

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

    The other arguments mean what they do in `ForwardInput`. `weight` may be a DTensor that is
    sharded by vocabulary. Every rank then passes the same rows and options, gets the whole outputs
    as plain tensors, and must take the same loss of them.
    """
    shards = VocabShards(weight) if is_dtensor(weight) else None
    if shards is not None and is_dtensor(hidden):
        hidden = hidden.full_tensor()
    try:
        _check_operands(hidden, weight, bias)
        transform = Transform(
            reading.finite("scale", scale),
            None if softcap is None else reading.positive("softcap", softcap),
        )
        spec = reading.spec(
            len(hidden),
            len(weight),
            target_tokens=target_tokens,
            top_k=top_k,
            logits=logits,
            entropy=entropy,
            temperature=temperature,
        )
    except (TypeError, ValueError):
        if shards is not None:
            shards.refuse()
        raise
    head: Projects = LinearHead(weight, bias, transform)
    if shards is not None:
        trained = [part is not None and part.requires_grad for part in (hidden, weight, bias)]
        modes = trained, torch.is_grad_enabled(), matmul_dtype(hidden), hidden.shape, bias is None
        options = transform, spec.kinds, spec.sizes, spec.temperature
        targets = b"" if spec.targets is None else spec.targets.tobytes()
        shards.agree(repr((modes, options)).encode() + targets, hidden)
        own_bias = None if bias is None else shards.local(bias)
        head = VocabParallelHead(LinearHead(shards.local(weight), own_bias, transform), shards)
    return read_outputs(head, hidden, [spec], [np.arange(len(hidden))], borrow=True)[0]


def _check_operands(hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    _check_operand("hidden", hidden, 2, hidden)
    _check_operand("weight", weight, 2, hidden)
    if (is_dtensor(hidden) or is_dtensor(bias)) and not is_dtensor(weight):
        raise TypeError("weight must be a DTensor too, when hidden or bias is; found a plain one")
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


def _check_operand(name: str, value: object, dimensions: int, hidden: torch.Tensor) -> None:
    if not isinstance(value, torch.Tensor) or value.dtype not in _DTYPES:
        found = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"{name} must be a floating-point tensor; found {found}")
    if value.ndim != dimensions:
        raise ValueError(f"{name} must have {dimensions} dimensions; found {list(value.shape)}")
    if value.device != hidden.device:
        raise ValueError(f"{name} must be on {hidden.device}, as hidden is; found {value.device}")
