"""Matmuls that add to a sum in place. The sum may be float32 when the operands have 16 bits.

On AMD's CPUs with AVX-512, which PyTorch's BLAS leaves half idle, float32 takes a matmul of our
own (`csrc/head/cpu_matmul.cpp`). It packs an operand into about 600 KiB for each thread, which is
no tensor and is not tracked. The oneDNN in PyTorch multiplies about as fast there. But its linear
operator allocates its result and copies a transposed input, which adds passes over every tile.
"""

import functools
import os

import torch
from torch import Tensor

from trainer_rank import native
from trainer_rank.utils.checking import holds, problem_in
from trainer_rank.utils.messages import warn

# A matmul with a side of up to this many rows counts as thin.
FEW_ROWS = 32
_SWITCH = "TRAINER_RANK_NATIVE_MATMUL"


def set_matmul(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`total[:] = left @ right`, all in one type."""
    if not _suits_native_matmul(left, right):
        return torch.mm(left, right, out=total)
    torch.ops.trainer_rank.multiply(total, left, right, False)
    return total


def add_matmul(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    """`total += left @ right`. The `first` overwrites whatever `total` holds."""
    beta = 0 if first else 1
    if _suits_native_matmul(left, right):
        torch.ops.trainer_rank.multiply(total, left, right, not first)
    elif total.dtype == left.dtype:
        torch.addmm(total, left, right, beta=beta, out=total)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)


def add_over_vocabulary(total: Tensor, tile: Tensor, weight: Tensor, *, first: bool) -> None:
    """`total += tile @ weight`, for a sum that runs over all the tiles of the vocabulary.

    With few rows, a CPU's BLAS adds to `total` term by term, which rounds away the softmax's tail.
    The tile's own sum is then made first.
    """
    if total.is_cpu and total.dtype == tile.dtype and len(tile) <= FEW_ROWS and not first:
        total.add_(tile @ weight)
    else:
        add_matmul(total, tile, weight, first=first)


def _suits_native_matmul(left: Tensor, right: Tensor) -> bool:
    """Our own matmul packs an operand first, which does not pay for a thin one."""
    return (
        left.is_cpu
        and left.dtype == torch.float32
        and min(*left.shape, right.shape[1]) > FEW_ROWS
        and not _switched_off()
        and native.extension().matmul_beats_blas()
    )


def _switched_off() -> bool:
    value = os.environ.get(_SWITCH, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{_SWITCH} must be 0 or 1; found {value!r}")
    return value == "0"


def describe_cpu_matmul() -> str:
    """Says whose matmul the head uses on this CPU. Ours is only for AMD's CPUs with AVX-512."""
    if _switched_off():
        return f"PyTorch's matmul ({_SWITCH}=0)"
    if native.extension().matmul_beats_blas():
        return f"our AVX-512 matmul ({_SWITCH}=0 turns it off)"
    return "PyTorch's matmul"


@functools.cache
def matmul_workspace_bytes(device: torch.device) -> int:
    """What a matmul allocates while it runs. From torch 2.16 on, that is cuBLAS's workspace.

    Earlier releases keep one from the first matmul on. Other threads' allocations may be counted
    too, so this takes the least of several tries.
    """
    if device.type != "cuda":
        return 0

    def allocated_so_far() -> int:
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        return int(stats["requested_bytes"]["all"]["allocated"])

    operand, total = torch.zeros(2, FEW_ROWS, FEW_ROWS, device=device, dtype=torch.float32)
    tries = []
    for _ in range(3):
        before = allocated_so_far()
        set_matmul(total, operand, operand)
        tries.append(allocated_so_far() - before)
    return min(tries)


@functools.cache
def operand_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The type in which operands of `dtype` are multiplied.

    16 bits are widened where a matmul of them cannot have float32 sums: on the CPU, and in
    bfloat16 on GPUs before Ampere.
    """
    if dtype.itemsize > 2:
        return dtype
    if device.type != "cuda":
        return torch.float32
    problem = wide_sum_problem(device, dtype)
    if problem is None:
        return dtype
    warn(
        f"The head multiplies in float32 on {device}, which is slower: matmuls of {dtype} with "
        f"float32 sums {problem}."
    )
    return torch.float32


def wide_sum_problem(device: torch.device, dtype: torch.dtype) -> str | None:
    """Says what goes wrong, if anything, in a matmul of `dtype` with float32 sums.

    It tries both of the head's layouts, on integers whose sums need more than 16 bits.
    """
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randint(100, (2, 24, 24), generator=generator, device="cpu")
    expected = (left[:, :19] @ right[:19] + left.T @ right).float()
    left, right = left.to(dtype).to(device), right.to(dtype).to(device)
    total = torch.full_like(expected, torch.nan).to(device)

    def trial() -> str | None:
        with torch.autocast(device.type, enabled=False):
            add_matmul(total, left[:, :19], right[:19], first=True)
            add_matmul(total, left.T, right, first=False)
        return None if holds(torch.equal(total.cpu(), expected), device) else "are wrong"

    return problem_in(trial)
