"""Counts the memory of `LinearHead.project`: its tile, its buffers and its kernels' temporaries."""

import itertools
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from trainer_rank.head.cost.readout import HeadCost
from trainer_rank.head.cost.sizes import FLOAT_BYTES, INT_BYTES, TOKEN_BYTES, index_bytes
from trainer_rank.head.cost.workload import HeadWorkload
from trainer_rank.head.kernels import reference
from trainer_rank.head.matmul import FEW_ROWS, matmul_workspace_bytes
from trainer_rank.head.tiles import Tiling, bytes_per_logit, padded

# How many values in the sums' type each row has, in the function that is named.
_STATISTICS = 4  # `Summary.outputs`: the log-sum, the entropy and their temporaries
_MEAN_FACTORS = 2  # `scan`: the factor that normalises the mean, and its temporary
_COEFFICIENT_PARTS = 5  # `softmax_gradient`, before it stacks the coefficients
_REFERENCE_ROW_TEMPORARIES = 8  # `reference.accumulate`

_ROUNDED_DERIVATIVE_BYTES = torch.bfloat16.itemsize  # the softcap's, in `softmax_gradient`


@dataclass(frozen=True)
class LinearHeadCost(HeadCost):
    """The cost of a plain linear head, for which every allocation is known.

    An *entry* here is a target or one of the top k. A field is 0 where this head, on this device
    and in these types, does not make that allocation.
    """

    sum_bytes: int  # of one value in the type of the sums
    sum_row_bytes: int  # a hidden row in that type: its mean, or its gradient while it is summed
    rounded_row_bytes: int  # that gradient in the hidden states' own type
    can_save_mean: bool
    has_softcap: bool

    # What `Tiles` holds, and what one chunk of rows adds.
    tile_row_bytes: int
    converted_parameter_bytes: int  # one tile's part of the weight and bias
    chunk_row_bytes: int  # a converted hidden row, and the reference kernels' temporaries
    few_rows_matmul_row_bytes: int  # see `add_over_vocabulary`
    matmul_bytes: int  # the workspace that each matmul takes while it runs
    locating_bytes: int  # the reference kernels' temporaries for each entry of a chunk
    selecting_bytes: int  # their candidates for each of a chunk's top k

    # What backward adds.
    parameter_sum_bytes: int  # the wide sums of the parameters' gradients
    several_chunks_sum_bytes: int  # the weight's, if it is needed only for several chunks
    converted_logits_row_bytes: int  # one tile's part of the gradient of returned logits
    gathered_rows: int  # the rows of the weight that `from_mean` takes at a time
    gathered_row_bytes: int

    @classmethod
    def for_operands(
        cls,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tiling: Tiling,
        *,
        logits_dtype: torch.dtype,
        can_save_mean: bool,
        has_softcap: bool,
    ) -> Self:
        """Only the width, type and device of `hidden` matter."""
        vocabulary, width = weight.shape
        kernels, columns = tiling.kernels_on(hidden.device), min(tiling.columns, vocabulary)
        operand_dtype = tiling.operand_dtype
        sum_bytes, operand_bytes = tiling.sum_dtype.itemsize, operand_dtype.itemsize
        hidden_row_bytes, sum_row_bytes = width * hidden.element_size(), width * sum_bytes

        converted_parameter_bytes = chunk_row_bytes = locating_bytes = selecting_bytes = 0
        if weight.dtype != operand_dtype:
            converted_parameter_bytes += columns * width * operand_bytes
        if bias is not None:
            converted_parameter_bytes += columns * sum_bytes
        if hidden.dtype != operand_dtype:
            chunk_row_bytes += width * operand_bytes
        if kernels is reference:
            chunk_row_bytes += _REFERENCE_ROW_TEMPORARIES * sum_bytes
            # `_locate_targets` makes a row and a column, up to four masks, and two values.
            locating_bytes = 2 * INT_BYTES + 4 * torch.bool.itemsize + 2 * sum_bytes
            # `_select_top` has the tile's best, twice as many candidates, and those it chooses.
            selecting_bytes = 4 * (TOKEN_BYTES + sum_bytes) + INT_BYTES

        parameter_sum_bytes = several_chunks_sum_bytes = 0
        if weight.requires_grad and tiling.sums_apart(weight, rows=1):
            parameter_sum_bytes = columns * sum_row_bytes
        elif weight.requires_grad and tiling.sums_apart(weight, rows=tiling.rows + 1):
            several_chunks_sum_bytes = columns * sum_row_bytes
        if bias is not None and bias.requires_grad:
            parameter_sum_bytes += columns * sum_bytes
            if bias.dtype != tiling.sum_dtype:
                parameter_sum_bytes += vocabulary * sum_bytes

        sums_few_rows_apart = hidden.is_cpu and operand_dtype == tiling.sum_dtype
        return cls(
            hidden_row_bytes=hidden_row_bytes,
            logits_row_bytes=vocabulary * logits_dtype.itemsize,
            gradient_bytes=sum(
                p.nbytes for p in (weight, bias) if p is not None and p.requires_grad
            ),
            index_bytes=index_bytes(hidden.device),
            chunk_rows=tiling.rows,
            sum_bytes=sum_bytes,
            sum_row_bytes=sum_row_bytes,
            rounded_row_bytes=0 if hidden.dtype == tiling.sum_dtype else hidden_row_bytes,
            can_save_mean=can_save_mean,
            has_softcap=has_softcap,
            tile_row_bytes=padded(columns) * bytes_per_logit(operand_dtype, kernels),
            converted_parameter_bytes=converted_parameter_bytes,
            chunk_row_bytes=chunk_row_bytes,
            few_rows_matmul_row_bytes=sum_row_bytes if sums_few_rows_apart else 0,
            matmul_bytes=matmul_workspace_bytes(hidden.device),
            locating_bytes=locating_bytes,
            selecting_bytes=selecting_bytes,
            parameter_sum_bytes=parameter_sum_bytes,
            several_chunks_sum_bytes=several_chunks_sum_bytes,
            converted_logits_row_bytes=(
                0 if logits_dtype == operand_dtype else columns * operand_bytes
            ),
            gathered_rows=tiling.gathered_rows,
            gathered_row_bytes=_gathered_row_bytes(weight, tiling),
        )

    def _saves_mean(self, work: HeadWorkload, grad: bool) -> bool:
        return self.can_save_mean and grad and not work.logits_rows

    def _saved(self, work: HeadWorkload, grad: bool) -> int:
        """The `Summary`, the rows, and what is needed to differentiate each request's copy."""
        row_bytes = reference.STATE_COLUMNS * self.sum_bytes
        if self._saves_mean(work, grad):
            row_bytes += self.sum_row_bytes
        if work.entropies or not self._saves_mean(work, grad):
            row_bytes += self.hidden_row_bytes
        return (
            work.rows * row_bytes
            + work.targets * (self.sum_bytes + FLOAT_BYTES)
            + work.top_entries * (self.sum_bytes + TOKEN_BYTES)
            + (work.entropies + work.supported_positions) * FLOAT_BYTES
            + work.readout_indices * self.index_bytes
        )

    def _forward_peak(self, work: HeadWorkload, tile_rows: int, grad: bool) -> int:
        """It can peak while it scans the tiles, sorts the top-k, or hands out the results."""
        saved, saves_mean = self._saved(work, grad), self._saves_mean(work, grad)
        temporaries = max(
            self.matmul_bytes,
            self._chunk_targets(work) * self.locating_bytes,
            self._chunk_top_entries(work) * self.selecting_bytes,
        )
        if self.can_save_mean and grad:
            temporaries = max(temporaries, self._few_rows_matmul(work))
        level = self._outputs_while_projecting(work) + saved
        if saves_mean:
            temporaries += work.rows * _MEAN_FACTORS * self.sum_bytes
            if not work.entropies:  # the selected rows are not saved, but are there until the end
                level += work.rows * self.hidden_row_bytes

        logprobs_to_come = work.targets * FLOAT_BYTES
        scanning = self._tiles(work, tile_rows) + temporaries - logprobs_to_come
        sorting = (
            work.top_entries * (INT_BYTES + TOKEN_BYTES)  # the order, and the tokens in that order
            + work.rows * _STATISTICS * FLOAT_BYTES
            + work.targets * 2 * FLOAT_BYTES  # the two terms of a logprob
        )
        still_live = saved if grad else (work.top_entries + work.targets) * TOKEN_BYTES
        handing_out = self._hand_out(work) + work.top_entries * FLOAT_BYTES
        return max(level + max(scanning, sorting), self._outputs(work) + still_live + handing_out)

    def _backward_peak(self, work: HeadWorkload, tile_rows: int) -> int:
        """It can peak while it prepares the `SoftmaxGradient`, sums the rows' gradient from the
        mean or from the tiles, or rounds that sum."""
        entries = work.targets + work.top_entries
        entries_at_a_time = max(work.targets, work.top_entries)
        softmax_gradient = (work.rows * reference.COEFFICIENT_COLUMNS + entries) * self.sum_bytes

        preparing = softmax_gradient + self._target_indices(work)
        preparing += work.rows * _COEFFICIENT_PARTS * self.sum_bytes
        if self.has_softcap:
            preparing += entries_at_a_time * (self.sum_bytes + _ROUNDED_DERIVATIVE_BYTES)

        summing = self._target_indices(work)
        if self.can_save_mean:
            summing += min(entries_at_a_time, self.gathered_rows) * self.gathered_row_bytes
        if work.entropies or not self._saves_mean(work, grad=True):
            summing = max(summing, self._backward_tiles(work, tile_rows))
        rounding = work.rows * self.rounded_row_bytes

        upstream, rows_gradient = entries * FLOAT_BYTES, work.rows * self.sum_row_bytes
        return upstream + max(preparing, rows_gradient + max(softmax_gradient + summing, rounding))

    def _backward_tiles(self, work: HeadWorkload, tile_rows: int) -> int:
        """What `from_tiles` holds besides the gradients that it returns."""
        rows = self._rows_at_a_time(work)
        total = self._tiles(work, tile_rows) + self.parameter_sum_bytes
        if work.rows > rows:
            total += self.several_chunks_sum_bytes
        reprojects = self.has_softcap or work.targets or work.top_entries or work.entropies
        if work.logits_rows and reprojects:
            total += rows * self.converted_logits_row_bytes
        entries = max(self._chunk_targets(work), self._chunk_top_entries(work))
        matmul = self.matmul_bytes + self._few_rows_matmul(work)
        return total + max(matmul, entries * self.locating_bytes)

    def _tiles(self, work: HeadWorkload, tile_rows: int) -> int:
        """What is held throughout a walk over the tiles, in either direction."""
        return (
            tile_rows * self.tile_row_bytes
            + self.converted_parameter_bytes
            + self._rows_at_a_time(work) * self.chunk_row_bytes
            + self._target_indices(work)
        )

    def _few_rows_matmul(self, work: HeadWorkload) -> int:
        return min(self._rows_at_a_time(work), FEW_ROWS) * self.few_rows_matmul_row_bytes

    def _chunk_targets(self, work: HeadWorkload) -> int:
        """The most targets that one chunk can have. A row that several requests score has the
        targets of them all and may be in any chunk, so the other chunks are given only the mean."""
        rows_elsewhere = work.rows - self._rows_at_a_time(work)
        per_row = min(work.most_targets_per_row, work.targets // max(1, work.rows))
        return max(0, work.targets - rows_elsewhere * per_row)

    def _chunk_top_entries(self, work: HeadWorkload) -> int:
        return self._rows_at_a_time(work) * work.largest_top_k if work.top_entries else 0


def _gathered_row_bytes(weight: Tensor, tiling: Tiling) -> int:
    """`from_mean` converts a row of the weight up to twice, and has it in two types at a time."""
    dtypes = [weight.dtype, tiling.operand_dtype, tiling.sum_dtype]
    sizes = [dtype.itemsize for dtype, _ in itertools.groupby(dtypes)]
    return weight.shape[1] * max(map(sum, itertools.pairwise([*sizes, 0]))) + INT_BYTES
