"""Walks `hidden @ weight.T` one tile at a time, in one reused buffer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch

from trainer_rank.head.protocol import Transform


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    product_dtype: torch.dtype  # of the matrix products

    @classmethod
    def for_device(cls, device: torch.device, dtype: torch.dtype) -> Self:
        """On the CPU, a tile stays in cache between its passes, and 16-bit products are widened:
        most processors have no fast ones. On a GPU, a tile is big enough to hide the launches."""
        if device.type == "cpu":
            return cls(1024, 1024, torch.promote_types(dtype, torch.float32))
        return cls(2048, 8192, dtype)

    @property
    def sum_dtype(self) -> torch.dtype:
        """Of everything but the matrix products."""
        return torch.promote_types(self.product_dtype, torch.float32)


def spans(total: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


class TileBuffer:
    """Each tile overwrites the one before it, so only one ever exists."""

    def __init__(self, tiling: Tiling, hidden: torch.Tensor, rows: int, vocabulary: int) -> None:
        size = min(tiling.rows, max(rows, len(hidden))) * min(tiling.columns, vocabulary)
        self._wide = hidden.new_empty(size, dtype=tiling.sum_dtype)
        self._narrow = None
        if tiling.product_dtype != tiling.sum_dtype:
            self._narrow = hidden.new_empty(size, dtype=tiling.product_dtype)

    def tile(self, rows: int, columns: int) -> torch.Tensor:
        return self._wide[: rows * columns].view(rows, columns)

    def logits(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        transform: Transform,
    ) -> torch.Tensor:
        tile = self.tile(len(hidden), len(weight))
        if self._narrow is None:
            torch.mm(hidden, weight.T, out=tile)
        else:
            tile.copy_(torch.mm(hidden, weight.T, out=self._narrow[: tile.numel()].view_as(tile)))
        if bias is not None:
            tile.add_(bias)
        transform.apply_(tile)
        return tile

    def as_operand(self, tile: torch.Tensor) -> torch.Tensor:
        """`tile` in the type of the matrix products."""
        if self._narrow is None:
            return tile
        return self._narrow[: tile.numel()].view_as(tile).copy_(tile)
