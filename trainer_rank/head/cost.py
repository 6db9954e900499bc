"""An upper bound on the bytes that the head allocates.

The model's memory is probed, because its code is somebody else's. The head's code is ours, so its
memory is counted from the sizes of the requests, without running anything. A profile therefore
holds nothing of a plain head, and stays right when the head changes.

It leaves out no allocation, but counts some small ones for longer than they live. The planner
relies on two things, which `tests/head/test_cost.py` checks: the bound is not below the real peak,
and more work never lowers it. Each has an exception. The bound misses a small buffer that PyTorch's
`index_add_` takes for 16-bit rows of only a few elements, and it can fall when `logits=True` takes
a request out of its pool.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer_rank.head import reference
from trainer_rank.head.matmul import FEW_ROWS, matmul_workspace_bytes
from trainer_rank.head.tiles import Tiling, bytes_per_logit, padded
from trainer_rank.requests import OutputSpec

# Logprobs, entropies and their gradients are float32, whatever the model's type is.
FLOAT_BYTES = torch.float32.itemsize
_TOKEN_BYTES = torch.int64.itemsize
TOP_ENTRY_BYTES = FLOAT_BYTES + _TOKEN_BYTES

# For each `variant`, a module's peak candidates for one tile: pairs of fixed bytes and bytes for
# each row.
Workspaces = Mapping[str, Sequence[Sequence[int]]]


def variant(backward: bool, entropy: bool, top_k: bool) -> str:
    """A key of `Workspaces`, such as "forward+top_k". Profiles store these, so they must stay."""
    parts = ["backward" if backward else "forward"]
    if entropy:
        parts.append("entropy")
    if top_k:
        parts.append("top_k")
    return "+".join(parts)


def index_bytes(device: torch.device) -> int:
    """An index that is made in NumPy. A tensor on the CPU borrows it, and a GPU needs a copy."""
    return 0 if device.type == "cpu" else _TOKEN_BYTES


@dataclass(frozen=True)
class HeadBytes:
    """The head's memory for one child. The hidden states that it is given are not included."""

    outputs: int
    forward: int  # the peak, with the outputs and what is saved
    output_gradients: int = 0
    saved: int = 0  # kept for backward, besides the outputs
    backward: int = 0  # the peak above the outputs, their gradients and what was saved
    backward_alone: int = 0  # the same, if backward freed nothing older than itself


@dataclass
class _Work:
    """The sizes of one projection, or of all the pools' projections added up.

    The pools are counted as one. Otherwise asking for a top-k, which moves a request to another
    pool, could lower the count.
    """

    rows: int
    projections: int = 1
    targets: int = 0  # with the supports' tokens, and without the ignored ones
    top_entries: int = 0  # once for a row that requests share
    top_k: int = 0  # the largest
    entropy: bool = False
    # The rest are bytes.
    logits: int = 0
    outputs: int = 0  # with the logits
    output_gradients: int = 0
    readout_saved: int = 0  # what `read_outputs` keeps to differentiate the requests' copies
    readout_temporaries: int = 0  # and what it holds while it makes them
    joining: int = 0  # what backward holds while it joins their gradients
    statistics: int = 0  # of the projected rows

    @property
    def early_outputs(self) -> int:
        """Logits are written straight into their output. The rest are made after a projection, so
        they are there during one only if another pool came first."""
        return self.outputs if self.projections > 1 else self.logits

    @property
    def result(self) -> int:
        """The top-k and the entropies of its `HeadResult`. The logprobs count as saved."""
        return self.top_entries * TOP_ENTRY_BYTES + self.rows * FLOAT_BYTES


@dataclass(eq=False)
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
        kinds = spec.kinds if only is None else only
        if kinds == "targets":  # the usual case, which planning asks about many thousands of times
            return _target_slots(spec) * FLOAT_BYTES
        returned = len(spec.returned)
        by_kind = {
            "targets": _target_slots(spec) * FLOAT_BYTES,
            "entropy": spec.length * FLOAT_BYTES,
            "top_k": returned * spec.top_k * TOP_ENTRY_BYTES,
            "logits": returned * self.logits_row_bytes,
            "hidden_states": returned * self.hidden_row_bytes,
        }
        for name in spec.statistics:
            by_kind[name] = spec.length * _statistic_bytes(name)
        return sum(by_kind.get(kind, 0) for kind in kinds.split("+"))

    def output_gradient_bytes(self, spec: OutputSpec) -> int:
        """The bytes of the outputs that can have a gradient: not top-k tokens, nor statistics."""
        top_tokens = spec.top_k and len(spec.returned) * spec.top_k * _TOKEN_BYTES
        statistics = spec.length * sum(map(_statistic_bytes, spec.statistics))
        return self.output_bytes(spec) - top_tokens - statistics

    def of(
        self, specs: Sequence[OutputSpec], shared: Sequence[int], rows: int, grad: bool
    ) -> HeadBytes:
        """The memory for a child of `rows` rows, whose requests each have `shared` leading rows in
        common with the one before."""
        works = self._works(specs, shared)
        projected_rows = _distinct_rows((spec.projected_bits for spec in specs), shared)
        tile_rows = min(projected_rows, self.most_tile_rows)

        forward = outputs = saved = 0
        for work in works:
            kept = self._saved(work, grad)
            projecting = kept + self._forward_peak(work, tile_rows, grad)
            handing_out = work.result + work.readout_temporaries + work.outputs
            if grad:
                handing_out += kept
            peak = work.readout_saved + work.statistics + max(projecting, handing_out)
            forward = max(forward, outputs + saved + peak)
            outputs += work.outputs
            if grad:
                saved += kept + work.readout_saved
        # The hidden states are gathered into one tensor, and then copied for each request.
        hidden_rows = sum(len(spec.returned) for spec in specs if spec.hidden_states)
        hidden = hidden_rows * self.hidden_row_bytes
        outputs += hidden
        saved += hidden_rows * self.index_bytes
        forward = max(forward, outputs + saved + hidden)
        if not grad:
            return HeadBytes(outputs, forward)

        # Each step spreads its rows' gradient over all the child's rows, and autograd adds that to
        # the sum of the steps before it. A step then frees what it saved, and what it was given.
        spread = rows * self.hidden_row_bytes
        backward = alone = summed = 0
        if hidden:
            backward, alone, summed = max(hidden, spread), hidden + spread, spread
        freed = output_gradients = hidden
        for work in reversed(works):
            # A later projection's gradient of the parameters waits beside the sum of the earlier.
            level = summed + self.gradient_bytes * min(2, work.projections)
            joining = summed + work.joining
            projecting = level + self._backward_peak(work, tile_rows)
            spreading = level + work.rows * self.hidden_row_bytes + spread
            alone = max(alone, joining + work.top_entries * FLOAT_BYTES, projecting, spreading)
            # Joining the requests' gradients frees them, and the projection's logprobs.
            joined = work.output_gradients - work.logits + work.targets * FLOAT_BYTES
            projecting -= joined // work.projections
            backward = max(backward, joining - freed, projecting - freed)
            freed += work.output_gradients + self._saved(work, grad)
            backward = max(backward, spreading - freed)
            output_gradients += work.output_gradients
            summed = spread + self.gradient_bytes
        return HeadBytes(outputs, forward, output_gradients, saved, backward, alone)

    def _works(self, specs: Sequence[OutputSpec], shared: Sequence[int]) -> list[_Work]:
        """One for each request that wants logits, and then one for the pools."""
        works = []
        for spec in specs:
            if spec.logits:
                rows = len(spec.returned)
                work = _Work(rows, readout_saved=rows * self.index_bytes)
                work.logits = work.outputs = work.output_gradients = rows * self.logits_row_bytes
                if spec.pool is None:  # this projection makes the request's other outputs too
                    work.top_entries = rows * spec.top_k
                    self._add_requests(work, [spec])
                works.append(work)

        pools = {spec.pool for spec in specs if spec.pool is not None}
        if pools:
            work = _Work(rows=0, projections=len(pools))
            for pool in pools:
                needed = (spec.pooled_bits if spec.pool == pool else 0 for spec in specs)
                rows, (_, top_k) = _distinct_rows(needed, shared), pool
                work.rows += rows
                work.top_entries += rows * top_k
            work.readout_saved = work.rows * self.index_bytes
            self._add_requests(work, [spec for spec in specs if spec.pool is not None])
            works.append(work)
        return works

    def _add_requests(self, work: _Work, specs: list[OutputSpec]) -> None:
        """Adds all their outputs except logits and hidden states, and the cost of handing those
        out. Each value is picked out of the projection's result, put in its place, and copied."""
        index, statistics, normalises = self.index_bytes, set[str](), False
        for spec in specs:
            work.targets += spec.target_count + spec.support_count
            values = _target_slots(spec)
            if spec.entropy:
                work.entropy = True
                work.readout_saved += spec.length * (FLOAT_BYTES + 2 * index)
                values += spec.length
            work.outputs += values * FLOAT_BYTES
            work.output_gradients += values * FLOAT_BYTES
            work.readout_temporaries += values * 2 * FLOAT_BYTES
            if spec.top_k:
                entries = len(spec.returned) * spec.top_k
                work.top_k = max(work.top_k, spec.top_k)
                work.outputs += entries * TOP_ENTRY_BYTES
                work.output_gradients += entries * FLOAT_BYTES
                work.readout_saved += len(spec.returned) * index
                work.readout_temporaries += entries * _TOKEN_BYTES
                work.joining += entries * FLOAT_BYTES
            if spec.statistics:
                statistics.update(spec.statistics)
                work.outputs += spec.length * sum(map(_statistic_bytes, spec.statistics))
                work.readout_temporaries += spec.length * (_TOKEN_BYTES + FLOAT_BYTES + index)
            if spec.support is not None:
                normalises = True
                work.readout_saved += len(spec.scored) * FLOAT_BYTES
                work.readout_temporaries += len(spec.scored) * 3 * FLOAT_BYTES
        work.statistics = work.rows * len(statistics) * _TOKEN_BYTES
        work.readout_saved += work.targets * (FLOAT_BYTES + index)
        if normalises:  # all the logprobs are reordered, and go through a log-sum-exp
            work.readout_saved += work.targets * 2 * index
            work.readout_temporaries += work.targets * 3 * FLOAT_BYTES
            work.joining += work.targets * 2 * FLOAT_BYTES

    def _target_indices(self, work: _Work) -> int:
        """A row and a token for each target, and the bounds of each row's targets."""
        return (2 * work.targets + work.rows + 1) * self.index_bytes

    @abstractmethod
    def _saved(self, work: _Work, grad: bool) -> int:
        """What a projection keeps for backward, besides its outputs."""

    @abstractmethod
    def _forward_peak(self, work: _Work, tile_rows: int, grad: bool) -> int:
        """A projection's peak above what it saves, until it has its result."""

    @abstractmethod
    def _backward_peak(self, work: _Work, tile_rows: int) -> int:
        """What a projection's backward allocates, besides the gradients of the parameters."""


def _distinct_rows(positions: Iterable[int], shared: Sequence[int]) -> int:
    """Counts the rows of a prefix tree that any request needs, and a shared row only once.

    Each request's positions are the set bits of an integer.
    """
    count = on_path = 0
    for needed, common in zip(positions, shared, strict=True):
        on_path &= (1 << common) - 1
        count += (needed & ~on_path).bit_count()
        on_path |= needed
    return count


def _target_slots(spec: OutputSpec) -> int:
    return 0 if spec.targets is None else spec.targets.size


def _statistic_bytes(name: str) -> int:
    return torch.bool.itemsize if name == "is_top1" else FLOAT_BYTES


@dataclass(eq=False)
class ModuleHeadCost(HeadCost):
    """The cost of a head that is somebody else's module.

    What the module allocates for a tile cannot be counted, so a probe measures it. Each tile is
    computed again in backward, and a projection saves only its rows.
    """

    workspaces: Workspaces
    # The gradient of returned logits is widened to float32, if it has another type.
    widened_logits_row_bytes: int

    def _saved(self, work: _Work, grad: bool) -> int:
        return work.rows * self.hidden_row_bytes

    def _forward_peak(self, work: _Work, tile_rows: int, grad: bool) -> int:
        peak = self._tile(work, backward=False)
        # The result is allocated after the first tile, when its type is known.
        if work.rows > self.most_tile_rows or work.projections > 1:
            peak += work.early_outputs + work.result
        return peak

    def _backward_peak(self, work: _Work, tile_rows: int) -> int:
        rows = min(work.rows, self.most_tile_rows)
        upstream = (work.top_entries + work.targets + work.rows) * FLOAT_BYTES
        other_tiles_gradients = (work.rows - rows) * self.hidden_row_bytes
        peak = upstream + other_tiles_gradients + self._tile(work, backward=True)
        if work.rows == rows:  # a lone tile's gradient of the parameters is itself their sum
            peak -= self.gradient_bytes
        if work.logits:
            peak += rows * self.widened_logits_row_bytes
        return peak

    def _tile(self, work: _Work, *, backward: bool) -> int:
        """A tile's measured peak, and what grows with its top-k and its targets."""
        rows = min(work.rows, self.most_tile_rows)
        candidates = self.workspaces[variant(backward, work.entropy, work.top_k > 0)]
        measured = max(fixed_bytes + rows * row_bytes for fixed_bytes, row_bytes in candidates)
        top_row_bytes = work.top_k * TOP_ENTRY_BYTES
        # The top-k is chosen after a copy of the logits is freed, but before an entropy's peak.
        if not work.entropy:
            top_row_bytes = max(0, top_row_bytes - self.logits_row_bytes)
        return measured + rows * top_row_bytes + self._target_indices(work)


# The most values, in the sums' type, that a linear head holds for a row beside its tile.
_ROW_SCALARS = 4


class LinearHeadCost(HeadCost):
    """The cost of a plain linear head. Only the width, type and device of `hidden` matter.

    An *entry* is a target or one of the top k.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tiling: Tiling,
        *,
        logits_dtype: torch.dtype,
        can_save_mean: bool,
        has_softcap: bool,
    ) -> None:
        vocabulary, width = weight.shape
        trained = [part for part in (weight, bias) if part is not None and part.requires_grad]
        super().__init__(
            hidden_row_bytes=width * hidden.element_size(),
            logits_row_bytes=vocabulary * logits_dtype.itemsize,
            gradient_bytes=sum(parameter.nbytes for parameter in trained),
            index_bytes=index_bytes(hidden.device),
            most_tile_rows=tiling.rows,
        )
        kernels, columns = tiling.kernels_on(hidden.device), min(tiling.columns, vocabulary)
        operand, wide = tiling.operand_dtype, tiling.sum_dtype
        self._can_save_mean, self._has_softcap = can_save_mean, has_softcap
        self._sum_bytes, self._sum_row_bytes = wide.itemsize, width * wide.itemsize

        def converted(dtype: torch.dtype, elements: int) -> int:
            return 0 if dtype == operand else elements * operand.itemsize

        # What a walk over the tiles holds: see `Tiles`.
        self._walk_bytes = matmul_workspace_bytes(hidden.device)
        self._walk_bytes += converted(weight.dtype, columns * width)
        if bias is not None:
            self._walk_bytes += columns * wide.itemsize
        self._few_rows = FEW_ROWS if hidden.is_cpu and operand == wide else 0
        self._tile_row_bytes = padded(columns) * bytes_per_logit(operand, kernels)
        self._tile_row_bytes += converted(hidden.dtype, width)
        self._locating_bytes = self._selecting_bytes = 0
        if kernels is reference:  # its temporaries for each row, each target and each of the top k
            self._tile_row_bytes += 8 * wide.itemsize
            self._locating_bytes = 3 * _TOKEN_BYTES + 2 * wide.itemsize
            self._selecting_bytes = 5 * _TOKEN_BYTES + 4 * wide.itemsize

        # What `from_tiles` adds: the sums of the parameters' gradients, by whether the rows take
        # several tiles, and a tile's part of the gradient of returned logits.
        self._parameter_sums = {False: 0, True: 0}
        for several, rows in ((False, 1), (True, tiling.rows + 1)):
            if weight.requires_grad and tiling.sums_apart(weight, rows):
                self._parameter_sums[several] += columns * self._sum_row_bytes
            if bias is not None and bias.requires_grad:
                self._parameter_sums[several] += (columns + vocabulary) * wide.itemsize
        self._logits_gradient_row_bytes = converted(logits_dtype, columns)
        # What `from_mean` takes of the weight at a time. It may have that in two types.
        self._gathered_rows = tiling.gathered_rows
        self._gathered_row_bytes = width * weight.element_size() + _TOKEN_BYTES
        if not weight.dtype == operand == wide:
            self._gathered_row_bytes += self._sum_row_bytes

    def _saves_mean(self, work: _Work, grad: bool) -> bool:
        return self._can_save_mean and grad and not work.logits

    def _saved(self, work: _Work, grad: bool) -> int:
        """The `RowSummary`, and the rows unless their mean takes their place."""
        row_bytes = reference.STATE_COLUMNS * self._sum_bytes
        if self._saves_mean(work, grad):
            row_bytes += self._sum_row_bytes
        if work.entropy or not self._saves_mean(work, grad):
            row_bytes += self.hidden_row_bytes
        entries = work.targets + work.top_entries
        return work.rows * row_bytes + entries * self._sum_bytes + work.top_entries * _TOKEN_BYTES

    def _forward_peak(self, work: _Work, tile_rows: int, grad: bool) -> int:
        """It can peak while it walks the tiles, or while it sorts the top-k and makes logprobs."""
        level = work.early_outputs + work.rows * _ROW_SCALARS * self._sum_bytes
        if self._saves_mean(work, grad) and not work.entropy:  # the rows are not saved
            level += work.rows * self.hidden_row_bytes
        finishing = (work.top_entries + work.targets) * 2 * self._sum_bytes
        finishing += work.top_entries * _TOKEN_BYTES  # their order
        return level + max(self._walk(work, tile_rows, grad), finishing)

    def _backward_peak(self, work: _Work, tile_rows: int) -> int:
        """The upstream gradients, the `SoftmaxGradient` and the rows' gradient, beside the largest
        of the temporaries that make them."""
        entries = work.targets + work.top_entries
        level = (entries + work.rows) * FLOAT_BYTES + entries * self._sum_bytes
        level += work.rows * (_ROW_SCALARS * self._sum_bytes + self._sum_row_bytes)
        summing = self._target_indices(work)
        if self._can_save_mean:
            summing += min(entries, self._gathered_rows) * self._gathered_row_bytes
        if work.entropy or not self._saves_mean(work, grad=True):
            walking = self._walk(work, tile_rows, grad=True)
            walking += self._parameter_sums[work.rows > self.most_tile_rows]
            if work.logits and (entries or work.entropy or self._has_softcap):
                walking += min(work.rows, tile_rows) * self._logits_gradient_row_bytes
            summing = max(summing, walking)
        capping = entries * 2 * self._sum_bytes if self._has_softcap else 0
        rounded = self.hidden_row_bytes != self._sum_row_bytes
        return level + max(summing, capping, work.rows * self.hidden_row_bytes if rounded else 0)

    def _walk(self, work: _Work, tile_rows: int, grad: bool) -> int:
        """What is held during a walk over the tiles, in either direction."""
        total = self._walk_bytes + tile_rows * self._tile_row_bytes + self._target_indices(work)
        total += max(
            work.targets * self._locating_bytes, tile_rows * work.top_k * self._selecting_bytes
        )
        if grad:  # see `add_over_vocabulary`
            total += min(work.rows, self._few_rows) * self._sum_row_bytes
        return total
