"""Walks `hidden @ weight.T` one tile at a time, in reused buffers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from trainer_rank.head import reference
from trainer_rank.head.kernels import Kernels, kernels_for
from trainer_rank.head.matmul import operand_dtype, set_matmul
from trainer_rank.utils.precision import sum_dtype
from trainer_rank.utils.sizes import spans

_ALIGNMENT = 8  # of a tile's rows, in elements: cuBLAS and the kernels then move 16 bytes at once
_CPU_ROWS, _CPU_COLUMNS = 2048, 512  # small enough to stay in cache between the passes
_GPU_SIDE = 8192  # reasoned, and not tuned on a card
_GPU_FEWEST_ROWS, _GPU_FEWEST_COLUMNS = 512, 256
_TILES_IN_A_GPU = 512  # a tile takes at most this fraction of the card


@dataclass(frozen=True)
class Tiling:
    """The shape and type of a linear head's tiles, and the kernels that pass over them."""

    rows: int
    columns: int
    operand_dtype: torch.dtype  # of the matmuls' operands, and of the tile
    kernels: Kernels | None = None  # by default, those for the rows' device
    fewest_columns: int | None = None  # what a tile that does not fit may be narrowed to

    @classmethod
    def for_device(cls, device: torch.device, dtype: torch.dtype) -> Self:
        dtype = operand_dtype(device, dtype)
        kernels = kernels_for(device, dtype)
        if device.type != "cuda":
            return cls(_CPU_ROWS, _CPU_COLUMNS, dtype, kernels)
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        return cls.for_gpu(total_bytes, dtype, kernels)

    @classmethod
    def for_gpu(cls, total_bytes: int, dtype: torch.dtype, kernels: Kernels) -> Self:
        """The tallest tile that takes only a small part of the card.

        Height pays, because the weight is read once for each tile's rows, and because a weight's
        gradient that one matmul makes needs no float32 sum.
        """
        row_bytes = _GPU_SIDE * bytes_per_logit(dtype, kernels)
        rows = _GPU_SIDE
        while rows > _GPU_FEWEST_ROWS and rows * row_bytes * _TILES_IN_A_GPU > total_bytes:
            rows //= 2
        return cls(rows, _GPU_SIDE, dtype, kernels, fewest_columns=_GPU_FEWEST_COLUMNS)

    @property
    def sum_dtype(self) -> torch.dtype:
        """The type of everything except the matmuls' operands."""
        return sum_dtype(self.operand_dtype)

    @property
    def gathered_rows(self) -> int:
        """The rows of the weight that a frozen head's backward takes at a time."""
        return max(1, self.rows // 4)

    def kernels_on(self, device: torch.device) -> Kernels:
        return self.kernels or kernels_for(device, self.operand_dtype)

    def sums_apart(self, weight: Tensor, rows: int) -> bool:
        """Whether the weight's gradient is summed in a wider buffer, and then copied into place."""
        in_one_matmul = weight.dtype == self.operand_dtype and rows <= self.rows
        return weight.dtype != self.sum_dtype and not in_one_matmul


def bytes_per_logit(dtype: torch.dtype, kernels: Kernels) -> int:
    """The bytes of one logit in a tile, and in the temporaries that `kernels` make of it."""
    if kernels is not reference:
        return dtype.itemsize
    wide = sum_dtype(dtype)
    # They hold the exponents and the terms, and a wide copy of a 16-bit tile.
    temporaries = 2 if dtype == wide else 3
    return dtype.itemsize + temporaries * wide.itemsize


def padded(columns: int) -> int:
    return columns + -columns % _ALIGNMENT


class Tiles:
    """The buffers for one walk over the tiles.

    Each tile overwrites the one before it, and so does each part of an operand that has to be
    converted to another type. If the buffers do not fit, the tile is narrowed by halves.
    Admission counts the full width, so that a prediction does not depend on what is free.
    """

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
            bias = None if self._bias is None else _converted(self._biases, self._bias[columns])
            yield columns, _converted(self._weights, self._weight[columns]), bias

    def hidden_parts(self) -> Iterator[tuple[slice, Tensor]]:
        for rows in spans(len(self._hidden), self._tiling.rows):
            yield rows, _converted(self._rows, self._hidden[rows])

    def blank(self, rows: int, columns: int) -> Tensor:
        return self._tile.as_strided((rows, columns), (padded(columns), 1))

    def raw_logits(self, hidden_part: Tensor, weight_part: Tensor) -> Tensor:
        tile = self.blank(len(hidden_part), len(weight_part))
        return set_matmul(tile, hidden_part, weight_part.T)

    def _allocate(self, rows: int, weight_sum: bool) -> None:
        """Keeps all of the buffers or none, so that a failed attempt leaves its memory free."""
        tiling, weight, columns = self._tiling, self._weight, self._columns
        wide = tiling.sum_dtype
        self._tile, self._weights, self._biases, self.weight_sum = (
            weight.new_empty(rows * padded(columns), dtype=tiling.operand_dtype),
            self._copy_buffer(weight, columns),
            None if self._bias is None else weight.new_empty(columns, dtype=wide),
            weight.new_empty(columns, weight.shape[1], dtype=wide) if weight_sum else None,
        )

    def _copy_buffer(self, operand: Tensor, rows: int) -> Tensor | None:
        dtype = self._tiling.operand_dtype
        if operand.dtype == dtype:
            return None
        return operand.new_empty(rows, operand.shape[1], dtype=dtype)


def _converted(buffer: Tensor | None, part: Tensor) -> Tensor:
    return part if buffer is None else buffer[: len(part)].copy_(part)
