"""PyTorch's fused attention operators, called so that they give and take the log-sum-exp."""

import functools
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer_rank.attention.cost import KernelName
from trainer_rank.attention.reference import ReferenceAttention
from trainer_rank.utils.messages import first_line, warn

aten = torch.ops.aten

_EFFICIENT_ROW_ALIGNMENT = 32


class FusedAttention(Protocol):
    """`ReferenceAttention`'s two methods, for a block that is causal or has no mask."""

    @property
    def name(self) -> KernelName: ...

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, grad: Tensor, saved: tuple[Tensor, ...], causal: bool, scale: float
    ) -> tuple[Tensor, ...]:
        """`saved` is (q, k, v, output, log-sum-exp)."""
        ...


class CpuFlash:
    name: KernelName = "cpu"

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

    name: KernelName = "flash"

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
    """For float32. It has no grouped heads, and pads the rows of its log-sum-exp."""

    name: KernelName = "efficient"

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
        padding = -q.shape[2] % _EFFICIENT_ROW_ALIGNMENT
        padded = F.pad(log_sum, (0, padding), value=torch.inf).contiguous()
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
    """The operator for such tensors, or None if it fails or disagrees with the reference."""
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
    """What is wrong with `fused`, or None.

    It is tried on a causal block and on an unmasked one, with slices strided as real ones are.
    """
    generator = torch.Generator().manual_seed(0)

    def sample(count: int, rows: int) -> Tensor:
        values = torch.randn(1, rows + 1, count, width, generator=generator, device="cpu")
        return values.to(device, dtype).transpose(1, 2)[:, :, 1:]

    scale = 0.5 * width**-0.5
    reference = ReferenceAttention(scale)
    for causal, keys in ((True, 5), (False, 3)):
        grad, q = sample(heads, 5), sample(heads, 5)
        k, v = sample(key_heads, keys), sample(key_heads, keys)
        mask = q.new_ones(5, 5, dtype=torch.bool).triu(1) if causal else None
        out, log_sum = reference.forward(q, k, v, mask)
        # Backward is given the output and log-sum-exp over more keys than this step has.
        merged = sample(heads, 5), log_sum + 0.5
        expected = (out, log_sum, *reference.backward(grad, q, k, v, *merged, mask))
        try:
            found = (
                *fused.forward(q, k, v, causal, scale),
                *fused.backward(grad, (q, k, v, *merged), causal, scale),
            )
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return f"failed ({first_line(error)})"
        tolerance = 0.03 if dtype.itemsize == 2 else 0.005  # the reference may be in TF32
        for ours, theirs in zip(expected, found, strict=True):
            if ours.shape != theirs.shape or not (ours - theirs).norm() <= tolerance * ours.norm():
                return "disagrees with the plain expression"
    return None
