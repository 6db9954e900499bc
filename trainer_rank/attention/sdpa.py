"""PyTorch's fused attention operators, called so that they give and take the log-sum-exp."""

import functools
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer_rank.attention.reference import ReferenceAttention
from trainer_rank.utils.messages import warn

aten = torch.ops.aten


class FusedAttention(Protocol):
    """`ReferenceAttention`'s two methods, for a block that is causal or has no mask."""

    name: str

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, grad: Tensor, saved: tuple[Tensor, ...], causal: bool, scale: float
    ) -> tuple[Tensor, ...]:
        """`saved` is (q, k, v, output, log-sum-exp)."""
        ...


class CpuFlash:
    name = "cpu"

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        operator = aten._scaled_dot_product_flash_attention_for_cpu
        out, log_sum = operator(q, k, v, 0.0, causal, scale=scale)
        return out, log_sum

    def backward(
        self, grad: Tensor, saved: tuple[Tensor, ...], causal: bool, scale: float
    ) -> tuple[Tensor, ...]:
        operator = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return tuple(operator(grad, *saved, 0.0, causal, scale=scale))


class CudaFlash:
    """For 16-bit types."""

    name = "flash"

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        result = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
        return result[0], result[1]

    def backward(
        self, grad: Tensor, saved: tuple[Tensor, ...], causal: bool, scale: float
    ) -> tuple[Tensor, ...]:
        q, k, v, out, log_sum = saved
        seed = q.new_empty(2, dtype=torch.uint64)  # unread without dropout
        lengths = None, None, q.shape[2], k.shape[2]
        operator = aten._scaled_dot_product_flash_attention_backward
        tensors = grad, q, k, v, out, log_sum.contiguous()
        return tuple(operator(*tensors, *lengths, 0.0, causal, seed, seed, scale=scale))


class CudaEfficient:
    """For float32. It has no grouped heads, and pads the log-sum-exp to a multiple of 32 rows."""

    name = "efficient"

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        operator = aten._scaled_dot_product_efficient_attention
        result = operator(q, _repeat(k, q), _repeat(v, q), None, True, 0.0, causal, scale=scale)
        return result[0], result[1][..., : q.shape[2]]

    def backward(
        self, grad: Tensor, saved: tuple[Tensor, ...], causal: bool, scale: float
    ) -> tuple[Tensor, ...]:
        q, k, v, out, log_sum = saved
        padded = F.pad(log_sum, (0, -q.shape[2] % 32), value=torch.inf).contiguous()
        seed = torch.zeros((), dtype=torch.int64, device="cpu")  # unread without dropout
        tensors = grad, q, _repeat(k, q), _repeat(v, q), None, out, padded, seed, seed
        grad_q, *repeated, _ = aten._scaled_dot_product_efficient_attention_backward(
            *tensors, 0.0, [True, True, True, False], causal, scale=scale
        )
        return grad_q, *(part.unflatten(1, (k.shape[1], -1)).sum(2) for part in repeated)


def _repeat(per_key: Tensor, q: Tensor) -> Tensor:
    groups = q.shape[1] // per_key.shape[1]
    return per_key if groups == 1 else per_key.repeat_interleave(groups, dim=1)


@functools.cache
def fused_for(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int
) -> FusedAttention | None:
    """The operator for such tensors, or None if it fails or disagrees with the plain path."""
    fused: FusedAttention = CpuFlash()
    if device.type == "cuda":
        fused = CudaFlash() if dtype.itemsize == 2 else CudaEfficient()
    problem = disagreement(fused, device, dtype, heads, key_heads, width)
    if problem is None:
        return fused
    warn(f"Fused attention {problem} on {device} in {dtype}; using a slower, plain path.")
    return None


def disagreement(
    fused: FusedAttention,
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    key_heads: int,
    width: int,
) -> str | None:
    """Tries both kinds of block, on slices strided as real ones are."""
    generator = torch.Generator().manual_seed(0)

    def sample(count: int, rows: int) -> Tensor:
        values = torch.randn(1, rows + 1, count, width, generator=generator, device="cpu")
        return values.to(device, dtype).transpose(1, 2)[:, :, 1:]

    scale = 0.5 * width**-0.5
    plain = ReferenceAttention(scale)
    for causal, keys in ((True, 5), (False, 3)):
        grad, q = sample(heads, 5), sample(heads, 5)
        k, v = sample(key_heads, keys), sample(key_heads, keys)
        hidden = q.new_ones(5, 5, dtype=torch.bool).triu(1) if causal else None
        out, log_sum = plain.forward(q, k, v, hidden)
        # As if there were more keys than these.
        merged = sample(heads, 5), log_sum + 0.5
        expected = (out, log_sum, *plain.backward(grad, q, k, v, *merged, hidden))
        try:
            found = (
                *fused.forward(q, k, v, causal, scale),
                *fused.backward(grad, (q, k, v, *merged), causal, scale),
            )
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return f"failed ({str(error).partition(chr(10))[0]})"
        tolerance = 0.03 if dtype.itemsize == 2 else 0.005  # the plain path may be in TF32
        for ours, theirs in zip(expected, found, strict=True):
            if ours.shape != theirs.shape or not (ours - theirs).norm() <= tolerance * ours.norm():
                return "disagrees with the plain expression"
    return None
