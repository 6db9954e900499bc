"""One-line reprs for objects that hold tensors.

They show shapes and types and never a tensor's values, so printing one does not wait for a GPU.
"""

from collections.abc import Mapping

import numpy as np
import torch


def short_repr(owner: object, fields: Mapping[str, object]) -> str:
    """For example `TopK(logprobs=<float32[12, 5] requires_grad>, tokens=<int64[12, 5]>)`."""
    shown = ", ".join(f"{name}={_summary(value)}" for name, value in fields.items())
    return f"{type(owner).__name__}({shown})"


def _summary(value: object) -> str:
    if isinstance(value, torch.Tensor):
        shape = "[nested]" if value.is_nested else list(value.shape)
        words = [f"{str(value.dtype).removeprefix('torch.')}{shape}"]
        if value.device.type != "cpu":
            words.append(str(value.device))
        if value.requires_grad:
            words.append("requires_grad")
        return f"<{' '.join(words)}>"
    if isinstance(value, np.ndarray):
        return f"<numpy {value.dtype}{list(value.shape)}>"
    if isinstance(value, str | range) or hasattr(value, "_fields") or not hasattr(value, "__len__"):
        return repr(value)
    return f"<{type(value).__name__} of {len(value)}>"
