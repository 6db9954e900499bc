"""Counts the bytes that the head allocates.

The model's memory is probed, because its code is somebody else's. The head's code is ours, so its
memory is counted from the sizes of the requests, without running anything. A profile therefore
holds nothing of a plain head, and stays right when the head changes.

`tests/head/test_cost.py` compares the counts with real allocations.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from trainer_rank.head import reference
from trainer_rank.head.matmul import FEW_ROWS, matmul_workspace_bytes
from trainer_rank.head.tiles import Tiling, bytes_per_logit, padded
from trainer_rank.requests import OutputSpec

# Logprobs, entropies and their gradients are float32, whatever the model's type is.
FLOAT_BYTES = torch.float32.itemsize
INT_BYTES = torch.int64.itemsize
TOKEN_BYTES = INT_BYTES
TOP_ENTRY_BYTES = FLOAT_BYTES + TOKEN_BYTES
STATISTIC_BYTES = {
    "is_top1": torch.bool.itemsize,
    "mean_logits": FLOAT_BYTES,
    "log_sum_sq_probs": FLOAT_BYTES,
}


def index_bytes(device: torch.device) -> int:
    """An index that is made in NumPy. A tensor on the CPU borrows it, and a GPU needs a copy."""
    return 0 if device.type == "cpu" else INT_BYTES


class HeadWorkload(NamedTuple):
    """The sizes of one projection, or of all the pools' projections added up.

    The pools are counted as one. Otherwise asking for a top-k, which moves a request to another
    pool, could lower the count, and the planner relies on more work never costing less.
    """

    projections: int
    rows: int
    targets: int  # with the supports' tokens, and without the ignored ones
    target_slots: int  # the requests' own, with the ignored ones
    most_targets_per_row: int
    entropies: int
    top_entries: int  # those that are computed, once for a row that requests share
    returned_top_entries: int  # those that are handed out, once for each request
    largest_top_k: int  # 1 if there is none
    logits_rows: int
    normalised: int  # all of `targets` if any request has a support, and otherwise 0
    supported_positions: int
    statistics: frozenset[str]  # that are computed for every row
    statistic_positions: int  # the lengths of the requests that want any
    statistic_output_bytes: int

    @property
    def readout_indices(self) -> int:
        """The indices that select the rows and hand out the results. Autograd saves them all."""
        returned_top_rows = self.returned_top_entries // self.largest_top_k
        # An entropy is gathered from its row, and then scattered to its position. A normalised
        # logprob is also put back in the requests' order, and matched with its position's sum.
        return self.rows + self.targets + 2 * (self.entropies + self.normalised) + returned_top_rows


def workloads(specs: Sequence[OutputSpec], shared: Sequence[int]) -> list[HeadWorkload]:
    """One for each request that wants logits, and then one for the pools: `read_outputs`' order.

    Each request has `shared` leading rows in common with the one before it.
    """
    found = []
    for spec in specs:
        if not spec.logits:
            continue
        rows = len(spec.returned)
        if spec.pool is None:  # this projection makes the request's other outputs too
            found.append(_workload([spec], rows, top_entries=rows * spec.top_k, logits_rows=rows))
        else:
            found.append(_workload([], rows, top_entries=0, logits_rows=rows))

    pooled = [spec for spec in specs if spec.pool is not None]
    rows_by_pool = {
        pool: distinct_rows((s.pooled_bits if s.pool == pool else 0 for s in specs), shared)
        for pool in {spec.pool for spec in specs if spec.pool is not None}
    }
    if pooled:
        top_entries = sum(top_k * rows for (_, top_k), rows in rows_by_pool.items())
        rows = sum(rows_by_pool.values())
        found.append(_workload(pooled, rows, top_entries, projections=len(rows_by_pool)))
    return found


def distinct_rows(positions: Iterable[int], shared: Sequence[int]) -> int:
    """Counts the rows of a prefix tree that any request needs, and a shared row only once.

    Each request's positions are the set bits of an integer.
    """
    count = on_path = 0
    for needed, common in zip(positions, shared, strict=True):
        on_path &= (1 << common) - 1
        count += (needed & ~on_path).bit_count()
        on_path |= needed
    return count


def target_slots(spec: OutputSpec) -> int:
    return 0 if spec.targets is None else spec.targets.size


def statistic_bytes(spec: OutputSpec) -> int:
    return spec.length * sum(STATISTIC_BYTES[name] for name in spec.statistics)


def _workload(
    specs: list[OutputSpec], rows: int, top_entries: int, logits_rows: int = 0, projections: int = 1
) -> HeadWorkload:
    targets = sum(spec.target_count + spec.support_count for spec in specs)
    supported = [spec for spec in specs if spec.support is not None]
    detailed = [spec for spec in specs if spec.statistics]
    return HeadWorkload(
        projections=projections,
        rows=rows,
        targets=targets,
        target_slots=sum(map(target_slots, specs)),
        most_targets_per_row=max((target_slots(spec) // spec.length for spec in specs), default=0),
        entropies=sum(spec.length for spec in specs if spec.entropy),
        top_entries=top_entries,
        returned_top_entries=sum(spec.top_k * len(spec.returned) for spec in specs),
        largest_top_k=max([1, *(spec.top_k for spec in specs)]),
        logits_rows=logits_rows,
        normalised=targets if supported else 0,
        supported_positions=sum(len(spec.scored) for spec in supported),
        statistics=frozenset(name for spec in detailed for name in spec.statistics),
        statistic_positions=sum(spec.length for spec in detailed),
        statistic_output_bytes=sum(map(statistic_bytes, detailed)),
    )


@dataclass(frozen=True)
class HeadBytes:
    """The head's memory for one child. The hidden states that it is given are not included."""

    outputs: int
    forward: int  # the peak, with the outputs and what is saved
    output_gradients: int = 0
    saved: int = 0  # kept for backward, besides the outputs
    backward: int = 0  # the peak above the outputs, their gradients and what was saved
    backward_alone: int = 0  # the same, if backward freed nothing older than itself


@dataclass(frozen=True)
class HeadCost(ABC):
    """Predicts the head's memory for a child, from the outputs that its requests want.

    `read_outputs` runs a child's projections one after another, and then copies out the hidden
    states. Backward takes the same steps in reverse. This class follows the level of memory through
    those steps, and a subclass says what one projection saves and how high it peaks.
    """

    hidden_row_bytes: int
    logits_row_bytes: int
    gradient_bytes: int  # of the head's own parameters
    index_bytes: int
    most_tile_rows: int

    def output_bytes(self, spec: OutputSpec, only: str | None = None) -> int:
        """The bytes of a request's outputs, or `only` of some, named as in `OutputSpec.kinds`."""
        kinds, returned = spec.kinds if only is None else only, len(spec.returned)
        by_kind = {
            "targets": target_slots(spec) * FLOAT_BYTES,
            "entropy": spec.length * FLOAT_BYTES,
            "top_k": returned * spec.top_k * TOP_ENTRY_BYTES,
            "logits": returned * self.logits_row_bytes,
            "hidden_states": returned * self.hidden_row_bytes,
        }
        for name in spec.statistics:
            by_kind[name] = spec.length * STATISTIC_BYTES[name]
        return sum(by_kind.get(kind, 0) for kind in kinds.split("+"))

    def output_gradient_bytes(self, spec: OutputSpec) -> int:
        """The bytes of the outputs that can have a gradient: not top-k tokens, nor statistics."""
        top_tokens = len(spec.returned) * spec.top_k * TOKEN_BYTES
        return self.output_bytes(spec) - top_tokens - statistic_bytes(spec)

    def of(
        self, specs: Sequence[OutputSpec], shared: Sequence[int], rows: int, grad: bool
    ) -> HeadBytes:
        """The memory for a child of `rows` rows, whose requests each have `shared` leading rows in
        common with the one before."""
        works = workloads(specs, shared)
        projected_rows = distinct_rows((spec.projected_bits for spec in specs), shared)
        tile_rows = min(projected_rows, self.most_tile_rows)
        outputs = sum(map(self.output_bytes, specs))
        hidden_rows = sum(len(spec.returned) for spec in specs if spec.hidden_states)
        hidden_outputs = hidden_rows * self.hidden_row_bytes
        hidden_indices = hidden_rows * self.index_bytes

        forward = level = saved = without_gradient = 0
        for work in works:
            peak = self._forward_peak(work, tile_rows, grad) + self._statistics(work)
            forward = max(forward, level + saved + peak)
            level += self._outputs(work) + work.statistic_output_bytes
            without_gradient += work.returned_top_entries * TOKEN_BYTES
            without_gradient += work.statistic_output_bytes
            if grad:
                saved += self._saved(work, grad)
        # The hidden states are gathered into one tensor, and then copied for each request.
        forward = max(forward, level + saved + 2 * hidden_outputs + hidden_indices)
        if not grad:
            return HeadBytes(outputs, forward)

        backward, backward_alone = self._backward_peaks(works, tile_rows, rows, hidden_outputs)
        return HeadBytes(
            outputs=outputs,
            forward=forward,
            output_gradients=outputs - without_gradient,
            saved=saved + hidden_indices,
            backward=backward,
            backward_alone=backward_alone,
        )

    def _backward_peaks(
        self, works: list[HeadWorkload], tile_rows: int, child_rows: int, hidden_outputs: int
    ) -> tuple[int, int]:
        """`HeadBytes.backward` and `HeadBytes.backward_alone`.

        Each step spreads its rows' gradient over all the child's rows, and autograd adds that to
        the sum of the steps before it. A projection can peak at three moments: while the requests'
        gradients are joined, inside its own backward, and while its gradient is spread.
        """
        spread = child_rows * self.hidden_row_bytes
        peak = peak_alone = summed = 0
        freed = hidden_outputs
        if hidden_outputs:
            peak, peak_alone, summed = max(hidden_outputs, spread), hidden_outputs + spread, spread
        for work in reversed(works):
            # A later projection's gradient of the parameters waits beside the sum of the earlier.
            level = summed + self.gradient_bytes * min(2, work.projections)
            joining = summed + work.returned_top_entries * FLOAT_BYTES
            joining += 2 * work.normalised * FLOAT_BYTES
            projecting = level + self._backward_peak(work, tile_rows)
            spreading = level + spread + work.rows * self.hidden_row_bytes

            handed_out = work.returned_top_entries + work.target_slots + work.targets
            freed_by_joining = handed_out * FLOAT_BYTES // work.projections
            output_gradients = self._outputs(work) - work.returned_top_entries * TOKEN_BYTES
            freed_at_end = output_gradients + self._saved(work, grad=True)

            highest = max(joining, projecting - freed_by_joining, spreading - freed_at_end)
            peak = max(peak, highest - freed)
            joining_alone = joining + work.top_entries * FLOAT_BYTES
            peak_alone = max(peak_alone, joining_alone, projecting, spreading)
            freed += freed_at_end
            summed = spread + self.gradient_bytes
        return peak, peak_alone

    def _outputs(self, work: HeadWorkload) -> int:
        return (
            work.logits_rows * self.logits_row_bytes
            + (work.target_slots + work.entropies) * FLOAT_BYTES
            + work.returned_top_entries * TOP_ENTRY_BYTES
        )

    def _outputs_while_projecting(self, work: HeadWorkload) -> int:
        """Logits are written straight into their output. The rest are made after a projection, so
        they are there during one only if another pool came first."""
        if work.projections > 1:
            return self._outputs(work)
        return work.logits_rows * self.logits_row_bytes

    def _hand_out(self, work: HeadWorkload) -> int:
        """The tensors that hold all the requests' values just before each request gets its copy."""
        scattered = work.target_slots + work.entropies  # as computed, and in their positions
        # With a support: as computed, in the requests' order, and two steps of a log-sum-exp.
        normalising = 4 * work.normalised + 3 * work.supported_positions
        return work.returned_top_entries * TOKEN_BYTES + (2 * scattered + normalising) * FLOAT_BYTES

    def _statistics(self, work: HeadWorkload) -> int:
        """What statistics add to a forward's peak. None takes more for a row than a token does.

        They are handed out one at a time: selected, compared with the labels, and scattered.
        """
        for_rows = work.rows * len(work.statistics) * TOKEN_BYTES
        handing_out = work.statistic_positions * (TOKEN_BYTES + FLOAT_BYTES + self.index_bytes)
        return for_rows + handing_out + work.statistic_output_bytes

    def _target_indices(self, work: HeadWorkload) -> int:
        """A row and a token for each target, and the bounds of each row's targets."""
        return (2 * work.targets + work.rows + 1) * self.index_bytes

    def _rows_at_a_time(self, work: HeadWorkload) -> int:
        return min(work.rows, self.most_tile_rows)

    @abstractmethod
    def _saved(self, work: HeadWorkload, grad: bool) -> int:
        """What a projection keeps for backward, besides its outputs."""

    @abstractmethod
    def _forward_peak(self, work: HeadWorkload, tile_rows: int, grad: bool) -> int:
        """A projection's peak, with its outputs and what it saves."""

    @abstractmethod
    def _backward_peak(self, work: HeadWorkload, tile_rows: int) -> int:
        """What a projection's backward allocates, besides the gradients of the parameters."""


# For each `variant`, a tile's peak candidates: pairs of fixed bytes and bytes for each row.
Workspaces = Mapping[str, Sequence[Sequence[int]]]


def variant(backward: bool, entropy: bool, top_k: bool) -> str:
    """A key of `Workspaces`, such as "forward+top_k". Profiles store these, so they must stay."""
    parts = ["backward" if backward else "forward"]
    if entropy:
        parts.append("entropy")
    if top_k:
        parts.append("top_k")
    return "+".join(parts)


@dataclass(frozen=True)
class ModuleHeadCost(HeadCost):
    """The cost of a head that is somebody else's module.

    What the module allocates for a tile cannot be counted, so `profiling/probe.py` measures
    it. Each tile is checkpointed, and a projection saves little more than its rows.
    """

    workspaces: Workspaces
    # The gradient of returned logits is widened to float32, if it has another type.
    widened_logits_row_bytes: int

    def _saved(self, work: HeadWorkload, grad: bool) -> int:
        return (
            work.rows * self.hidden_row_bytes
            + (work.targets + work.entropies + work.supported_positions) * FLOAT_BYTES
            + work.readout_indices * self.index_bytes
        )

    def _forward_peak(self, work: HeadWorkload, tile_rows: int, grad: bool) -> int:
        saved = self._saved(work, grad)
        result = work.top_entries * TOP_ENTRY_BYTES
        if work.entropies:
            result += work.rows * FLOAT_BYTES

        projecting = saved + self._tile(work, backward=False)
        # The result is allocated after the first tile, when its type is known.
        if work.rows > self.most_tile_rows or work.projections > 1:
            projecting += self._outputs_while_projecting(work) + result
        handing_out = self._outputs(work) + self._hand_out(work) + result
        if grad:
            handing_out += saved
        return max(projecting, handing_out)

    def _backward_peak(self, work: HeadWorkload, tile_rows: int) -> int:
        rows = self._rows_at_a_time(work)
        upstream = (work.top_entries + work.targets + work.entropies) * FLOAT_BYTES
        other_tiles_gradients = (work.rows - rows) * self.hidden_row_bytes
        peak = upstream + other_tiles_gradients + self._tile(work, backward=True)
        if work.rows == rows:  # a lone tile's gradient of the parameters is itself their sum
            peak -= self.gradient_bytes
        if work.logits_rows:
            peak += rows * self.widened_logits_row_bytes
        return peak

    def _tile(self, work: HeadWorkload, *, backward: bool) -> int:
        """A tile's measured peak, and what grows with its top-k and its targets."""
        rows = self._rows_at_a_time(work)
        candidates = self.workspaces[variant(backward, work.entropies > 0, work.top_entries > 0)]
        measured = max(fixed_bytes + rows * row_bytes for fixed_bytes, row_bytes in candidates)
        top = min(work.top_entries, rows * work.largest_top_k) * TOP_ENTRY_BYTES
        # The top-k is chosen after a copy of the logits is freed, but before an entropy's peak.
        if not work.entropies:
            top = max(0, top - rows * self.logits_row_bytes)
        return measured + top + self._target_indices(work)


# How many values in the sums' type each row has, in the function that is named.
_STATISTICS = 4  # `RowSummary.outputs`: the log-sum, the entropy and their temporaries
_MEAN_FACTORS = 2  # `summarise`: the factor that normalises the mean, and its temporary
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

    # What `Tiles` holds, and what one tile of rows adds.
    tile_row_bytes: int
    converted_parameter_bytes: int  # one tile's part of the weight and bias
    own_row_bytes: int  # a converted hidden row, and the reference kernels' temporaries
    few_rows_matmul_row_bytes: int  # see `add_over_vocabulary`
    matmul_bytes: int  # the workspace that each matmul takes while it runs
    locating_bytes: int  # the reference kernels' temporaries for each entry of a tile
    selecting_bytes: int  # their candidates for each of a tile's top k

    # What backward adds.
    parameter_sum_bytes: int  # the wide sums of the parameters' gradients
    several_tiles_sum_bytes: int  # the weight's, if it is needed only for several tiles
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

        converted_parameter_bytes = own_row_bytes = locating_bytes = selecting_bytes = 0
        if weight.dtype != operand_dtype:
            converted_parameter_bytes += columns * width * operand_bytes
        if bias is not None:
            converted_parameter_bytes += columns * sum_bytes
        if hidden.dtype != operand_dtype:
            own_row_bytes += width * operand_bytes
        if kernels is reference:
            own_row_bytes += _REFERENCE_ROW_TEMPORARIES * sum_bytes
            # `_locate_targets` makes a row and a column, up to four masks, and two values.
            locating_bytes = 2 * INT_BYTES + 4 * torch.bool.itemsize + 2 * sum_bytes
            # `_select_top` has the tile's best, twice as many candidates, and those it chooses.
            selecting_bytes = 4 * (TOKEN_BYTES + sum_bytes) + INT_BYTES

        parameter_sum_bytes = several_tiles_sum_bytes = 0
        if weight.requires_grad and tiling.sums_apart(weight, rows=1):
            parameter_sum_bytes = columns * sum_row_bytes
        elif weight.requires_grad and tiling.sums_apart(weight, rows=tiling.rows + 1):
            several_tiles_sum_bytes = columns * sum_row_bytes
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
            most_tile_rows=tiling.rows,
            sum_bytes=sum_bytes,
            sum_row_bytes=sum_row_bytes,
            rounded_row_bytes=0 if hidden.dtype == tiling.sum_dtype else hidden_row_bytes,
            can_save_mean=can_save_mean,
            has_softcap=has_softcap,
            tile_row_bytes=padded(columns) * bytes_per_logit(operand_dtype, kernels),
            converted_parameter_bytes=converted_parameter_bytes,
            own_row_bytes=own_row_bytes,
            few_rows_matmul_row_bytes=sum_row_bytes if sums_few_rows_apart else 0,
            matmul_bytes=matmul_workspace_bytes(hidden.device),
            locating_bytes=locating_bytes,
            selecting_bytes=selecting_bytes,
            parameter_sum_bytes=parameter_sum_bytes,
            several_tiles_sum_bytes=several_tiles_sum_bytes,
            converted_logits_row_bytes=(
                0 if logits_dtype == operand_dtype else columns * operand_bytes
            ),
            gathered_rows=tiling.gathered_rows,
            gathered_row_bytes=_gathered_row_bytes(weight, tiling),
        )

    def _saves_mean(self, work: HeadWorkload, grad: bool) -> bool:
        return self.can_save_mean and grad and not work.logits_rows

    def _saved(self, work: HeadWorkload, grad: bool) -> int:
        """The `RowSummary`, the rows, and what is needed to differentiate each request's copy."""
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
            self._tile_targets(work) * self.locating_bytes,
            self._tile_top_entries(work) * self.selecting_bytes,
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
            total += self.several_tiles_sum_bytes
        reprojects = self.has_softcap or work.targets or work.top_entries or work.entropies
        if work.logits_rows and reprojects:
            total += rows * self.converted_logits_row_bytes
        entries = max(self._tile_targets(work), self._tile_top_entries(work))
        matmul = self.matmul_bytes + self._few_rows_matmul(work)
        return total + max(matmul, entries * self.locating_bytes)

    def _tiles(self, work: HeadWorkload, tile_rows: int) -> int:
        """What is held throughout a walk over the tiles, in either direction."""
        return (
            tile_rows * self.tile_row_bytes
            + self.converted_parameter_bytes
            + self._rows_at_a_time(work) * self.own_row_bytes
            + self._target_indices(work)
        )

    def _few_rows_matmul(self, work: HeadWorkload) -> int:
        return min(self._rows_at_a_time(work), FEW_ROWS) * self.few_rows_matmul_row_bytes

    def _tile_targets(self, work: HeadWorkload) -> int:
        """The most targets that one tile can have. A row that several requests score has the
        targets of them all and may be in any tile, so the other tiles are given only the mean."""
        rows_elsewhere = work.rows - self._rows_at_a_time(work)
        per_row = min(work.most_targets_per_row, work.targets // max(1, work.rows))
        return max(0, work.targets - rows_elsewhere * per_row)

    def _tile_top_entries(self, work: HeadWorkload) -> int:
        return self._rows_at_a_time(work) * work.largest_top_k if work.top_entries else 0


def _gathered_row_bytes(weight: Tensor, tiling: Tiling) -> int:
    """`from_mean` converts a row of the weight up to twice, and has it in two types at a time."""
    dtypes = [weight.dtype, tiling.operand_dtype, tiling.sum_dtype]
    sizes = [dtype.itemsize for dtype, _ in itertools.groupby(dtypes)]
    return weight.shape[1] * max(map(sum, itertools.pairwise([*sizes, 0]))) + INT_BYTES
