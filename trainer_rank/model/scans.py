"""The functions with which transformers' recurrent layers mix rows, and how each is called.

Architectures share a few such functions, under the same names. Each hands over to a fused kernel if
one is installed. Nothing here is trusted: a model that mixes rows in any other way fails the
self-check, and so does a kernel that does not behave as described.
"""

import math
import sys
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from trainer_rank.attention.mask import NotPackableError
from trainer_rank.recurrence.check import forms_of, problem_as_varlen
from trainer_rank.recurrence.scan import Operand, Scan
from trainer_rank.utils.messages import warn

Function = Callable[..., Any]

# In a batch, every segment is padded to whole blocks. So a model's larger block size is lowered to
# this one, which changes only the rounding.
BLOCK_ROWS = 64

_is_varlen: dict[Hashable, bool] = {}  # by kernel, and the forms of its arguments


def delta_rule(
    kernel: Function,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    initial_state: object = None,
    output_final_state: bool = False,
    **options: Any,
) -> tuple[Scan, Function]:
    """Gated DeltaNet, and Kimi's variant of it. `g` is the logarithm of the state's decay, and
    `beta` is how strongly a row writes to it."""
    _refuse_state(initial_state, output_final_state)

    def run(*operands: torch.Tensor, state: torch.Tensor, **options: Any) -> Any:
        *vectors, g, beta = operands
        return kernel(
            *vectors, g=g, beta=beta, initial_state=state, output_final_state=True, **options
        )

    operands = [Operand(query), Operand(key), Operand(value), Operand(g, -0.05), Operand(beta, 0.5)]
    state_shape = value.shape[2], key.shape[3], value.shape[3]
    scan = Scan(run, operands, options, state_shape, BLOCK_ROWS)
    return replace(scan, varlen=_takes_varlen(kernel, scan)), lambda outputs: (outputs, None)


def _takes_varlen(kernel: Function, scan: Scan) -> bool:
    """It is tried at its first call, which is the self-check's. No signature would tell, because
    transformers' fallback takes the same keywords, and then drops or refuses them."""
    key = kernel, forms_of(scan)
    if key not in _is_varlen:
        problem = problem_as_varlen(scan)
        _is_varlen[key] = problem is None
        if problem and scan.operands[0].rows.is_cuda and sys.modules.get("fla"):
            warn(
                "flash-linear-attention takes a slower path, on which it compiles again for each "
                f"number of branches. Given cu_seqlens, its kernel {problem}."
            )
    return _is_varlen[key]


def mamba2(
    kernel: Function,
    values: torch.Tensor,
    dt: torch.Tensor,
    decay_rates: torch.Tensor,
    keys: torch.Tensor,
    queries: torch.Tensor,
    chunk_size: int,
    *,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_states: object = None,
    return_final_states: bool = False,
    **options: Any,
) -> tuple[Scan, Function]:
    """Mamba-2's scan, whose paper calls these x, Δ, A, B and C. The time step is finished here and
    not in the kernel, whose softplus and lower limit would keep padding's from being 0."""
    _refuse_state(initial_states, return_final_states)
    dt = dt.to(torch.promote_types(dt.dtype, torch.float32))
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)

    def run(*operands: torch.Tensor, state: torch.Tensor, rates: Any, **options: Any) -> Any:
        values, dt, keys, queries = operands
        arguments = values, dt, rates, keys, queries
        return kernel(*arguments, initial_states=state, return_final_states=True, **options)

    block_rows = min(chunk_size, BLOCK_ROWS)
    options |= {"rates": decay_rates, "chunk_size": block_rows}
    operands = [Operand(values), Operand(dt, 0.02), Operand(keys), Operand(queries)]
    state_shape = *values.shape[2:], keys.shape[3]
    return Scan(run, operands, options, state_shape, block_rows), lambda outputs: outputs


def _refuse_state(initial: object, wants_final: bool) -> None:
    if initial is not None or wants_final:
        raise NotPackableError("its recurrent layers keep a state of their own")


# Each takes the original and a call's arguments. It returns that call as a `Scan`, and a function
# that turns the scan's outputs into what the original would have returned.
SCANS: dict[str, Callable[..., tuple[Scan, Function]]] = {
    "torch_chunk_gated_delta_rule": delta_rule,
    "chunk_kimi_delta_attention": delta_rule,
    "mamba2_chunk_scan": mamba2,
}
CONVOLUTION = "causal_conv1d_fn"
# The package whose kernel each of those hands over to.
PACKAGES = {
    "torch_chunk_gated_delta_rule": "fla",
    "chunk_kimi_delta_attention": "fla",
    "mamba2_chunk_scan": "mamba_ssm",
    CONVOLUTION: "causal_conv1d",
}
# A whole layer in one kernel, which models try in train mode. If it returns None, they call the
# convolution and the scan.
FUSED_LAYER = "mamba2_split_conv1d_scan_combined"
# Makes the padding mask for recurrent layers, and reads from the device whether there is padding.
PADDING_MASK = "create_recurrent_attention_mask"
