"""Walks `hidden @ weight.T` one tile at a time, in reused buffers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from trainer_rank.head.kernels import kernels_for
from trainer_rank.head.kernels import reference as reference_kernels
from trainer_rank.head.matmul import product_dtype, set_product
from trainer_rank.utils.spans import spans

_ALIGNMENT = 8  # of a tile's rows, in elements: cuBLAS and the kernels then move 16 bytes at once
_GPU_SIDE = 8192
_TILES_IN_A_GPU = 512


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    product_dtype: torch.dtype  # of the matrix products' operands, and of the tile
    kernels: Any = None  # None suits the device
    fewest_columns: int | None = None  # what a tile that does not fit may be narrowed to

    @classmethod
    def for_device(cls, device: torch.device, dtype: torch.dtype) -> Self:
        """On the CPU, a tile stays in cache between its passes."""
        dtype = product_dtype(device, dtype)
        kernels = kernels_for(device, dtype)
        if device.type != "cuda":
            return cls(2048, 512, dtype, kernels)
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        return cls.for_gpu(total_bytes, dtype, kernels)

    @classmethod
    def for_gpu(cls, total_bytes: int, dtype: torch.dtype, kernels: Any) -> Self:
        """As tall as a small share of the card allows: the weight is read once for each chunk of
        rows, and a gradient that one chunk makes needs no wide sum."""
        row_bytes = _GPU_SIDE * bytes_per_logit(dtype, kernels)
        rows = _GPU_SIDE
        while rows > 512 and rows * row_bytes * _TILES_IN_A_GPU > total_bytes:
            rows //= 2
        return cls(rows, _GPU_SIDE, dtype, kernels, fewest_columns=256)

    @property
    def sum_dtype(self) -> torch.dtype:
        """Of everything but the matrix products' operands."""
        return torch.promote_types(self.product_dtype, torch.float32)

    @property
    def gathered_rows(self) -> int:
        """The rows of the weight that a frozen head's backward takes at a time."""
        return max(1, self.rows // 4)

    def kernels_on(self, device: torch.device) -> Any:
        return self.kernels or kernels_for(device, self.product_dtype)

    def sums_apart(self, weight: Tensor, rows: int) -> bool:
        """Whether the weight's gradient is summed in a buffer, and not where it belongs."""
        in_one_product = weight.dtype == self.product_dtype and rows <= self.rows
        return weight.dtype != self.sum_dtype and not in_one_product


def bytes_per_logit(dtype: torch.dtype, kernels: Any) -> int:
    """A tile's own, and the temporaries of the plain kernels."""
    wide = max(dtype.itemsize, 4)
    return dtype.itemsize + (kernels is reference_kernels) * wide * (2 + (dtype.itemsize < wide))


def padded(columns: int) -> int:
    return columns + -columns % _ALIGNMENT


class Tiles:
    """Each tile overwrites the one before it, and so does each converted part of an operand."""

    def __init__(
        self,
        tiling: Tiling,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        child_rows: int,
        *,
        weight_sum: bool = False,
    ) -> None:
        self._tiling, self._hidden, self._weight, self._bias = tiling, hidden, weight, bias
        self._rows = self._copy_buffer(hidden, min(tiling.rows, len(hidden)))
        rows = min(tiling.rows, max(child_rows, len(hidden)))
        self._columns = min(tiling.columns, len(weight))
        while True:
            try:
                self._allocate(rows, weight_sum)
                return
            except torch.OutOfMemoryError:
                if self._columns <= (tiling.fewest_columns or self._columns):
                    raise
            self._columns = padded(self._columns) // 2

    def weight_parts(self) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Spans of the vocabulary, each with its weight and bias as the kernels take them."""
        for columns in spans(len(self._weight) if len(self._hidden) else 0, self._columns):
            bias = None if self._bias is None else _through(self._biases, self._bias[columns])
            yield columns, _through(self._weights, self._weight[columns]), bias

    def hidden_parts(self) -> Iterator[tuple[slice, Tensor]]:
        for rows in spans(len(self._hidden), self._tiling.rows):
            yield rows, _through(self._rows, self._hidden[rows])

    def blank(self, rows: int, columns: int) -> Tensor:
        return self._tile.as_strided((rows, columns), (padded(columns), 1))

    def products(self, hidden_part: Tensor, weight_part: Tensor) -> Tensor:
        tile = self.blank(len(hidden_part), len(weight_part))
        return set_product(tile, hidden_part, weight_part.T)

    def _allocate(self, rows: int, weight_sum: bool) -> None:
        """All of these or none, so that a narrower attempt has the room that this one had."""
        tiling, weight, columns = self._tiling, self._weight, self._columns
        wide = tiling.sum_dtype
        self._tile, self._weights, self._biases, self.weight_sum = (
            weight.new_empty(rows * padded(columns), dtype=tiling.product_dtype),
            self._copy_buffer(weight, columns),
            None if self._bias is None else weight.new_empty(columns, dtype=wide),
            weight.new_empty(columns, weight.shape[1], dtype=wide) if weight_sum else None,
        )

    def _copy_buffer(self, operand: Tensor, rows: int) -> Tensor | None:
        dtype = self._tiling.product_dtype
        if operand.dtype == dtype:
            return None
        return operand.new_empty(rows, operand.shape[1], dtype=dtype)


def _through(buffer: Tensor | None, part: Tensor) -> Tensor:
    return part if buffer is None else buffer[: len(part)].copy_(part)
