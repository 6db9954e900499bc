"""The private names of PyTorch that this library relies on, so that an upgrade breaks one file.

FSDP2's are in `sharding/fsdp2_state.py`, and the attention operators in `attention/sdpa.py`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend

SavedTensorHooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds the module's own parameters. Writing to it bypasses `__setattr__`."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds the module's own buffers. Writing to it bypasses `__setattr__`."""
    return module._buffers


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has forward or backward hooks of its own."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module that was given to `torch.compile`, if `module` is what that returned."""
    return module._modules.get("_orig_mod")


def dtype_of_autocast(autocast: torch.autocast) -> torch.dtype | None:
    """The type that this context manager would cast to, or None if it is disabled."""
    return autocast.fast_dtype if autocast._enabled else None


def version_counter(tensor: torch.Tensor) -> int:
    """Autograd's count of in-place writes. It misses those through `.data`."""
    return tensor._version


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """The innermost pack and unpack hooks that are active, such as those of `save_on_cpu`."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks if hooks else None


def sdpa_backend(*operands: Any, **options: Any) -> SDPBackend:
    """The kernel that `scaled_dot_product_attention` would choose for these arguments."""
    return SDPBackend(torch._fused_sdp_choice(*operands, **options))


def forward_before_accelerate(module: nn.Module) -> Callable[..., Any] | None:
    """The module's own `forward`, if accelerate has wrapped that for mixed precision.

    This name is accelerate's. It is here because `sharding` needs it, and lies below `model`.
    """
    return vars(module).get("_original_forward")


def onednn_has_bfloat16() -> bool:
    """Whether oneDNN computes bfloat16 matmuls on this CPU."""
    return bool(
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
