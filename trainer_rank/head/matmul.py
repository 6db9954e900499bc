"""Matrix products that add to a sum in place. Sums are wide, whatever the operands are."""

import functools

import torch
from torch import Tensor

from trainer_rank import native
from trainer_rank.head.cost import FEW_ROWS
from trainer_rank.utils.messages import first_line, warn


def set_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`total[:] = left @ right`, all in one type."""
    if not _suits_own_product(left, right):
        return torch.mm(left, right, out=total)
    torch.ops.trainer_rank.multiply(total, left, right, False)
    return total


def add_product(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    """`total += left @ right`. The `first` overwrites whatever `total` holds."""
    beta = 0 if first else 1
    if _suits_own_product(left, right):
        torch.ops.trainer_rank.multiply(total, left, right, not first)
    elif total.dtype == left.dtype:
        torch.addmm(total, left, right, beta=beta, out=total)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)


def add_over_vocabulary(total: Tensor, tile: Tensor, weight: Tensor, *, first: bool) -> None:
    """For few rows, a CPU's BLAS adds to the sum term by term, and rounds the tail away."""
    if total.is_cpu and total.dtype == tile.dtype and len(tile) <= FEW_ROWS and not first:
        total.add_(tile @ weight)
    else:
        add_product(total, tile, weight, first=first)


def _suits_own_product(left: Tensor, right: Tensor) -> bool:
    """A thin product is not worth packing an operand for."""
    return (
        left.is_cpu
        and left.dtype == torch.float32
        and min(*left.shape, right.shape[1]) > FEW_ROWS
        and native.extension().product_beats_blas()
    )


@functools.cache
def product_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The type in which operands of `dtype` are multiplied. 16 bits are widened where products of
    them cannot have float32 sums: on the CPU, and in bfloat16 on GPUs before Ampere."""
    if dtype.itemsize > 2:
        return dtype
    if device.type != "cuda":
        return torch.float32
    if (problem := wide_sum_problem(device, dtype)) is None:
        return dtype
    warn(
        f"The head multiplies in float32 on {device}, which is slower: products of {dtype} with "
        f"float32 sums {problem}."
    )
    return torch.float32


def wide_sum_problem(device: torch.device, dtype: torch.dtype) -> str | None:
    """Tries both layouts of the head's products, on integers whose sums need over 16 bits."""
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randint(100, (2, 24, 24), generator=generator, device="cpu")
    expected = (left[:, :19] @ right[:19] + left.T @ right).float()
    left, right = left.to(dtype).to(device), right.to(dtype).to(device)
    total = torch.full_like(expected, torch.nan).to(device)
    try:
        with torch.autocast(device.type, enabled=False):
            add_product(total, left[:, :19], right[:19], first=True)
            add_product(total, left.T, right, first=False)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError) as error:
        return f"failed ({first_line(error)})"
    return None if torch.equal(total.cpu(), expected) else "are wrong"
