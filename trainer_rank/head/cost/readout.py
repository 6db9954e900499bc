"""Counts the memory of `read_outputs` and of its backward, for either kind of head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from trainer_rank.head.cost.sizes import FLOAT_BYTES, STATISTIC_BYTES, TOKEN_BYTES, TOP_ENTRY_BYTES
from trainer_rank.head.cost.workload import (
    HeadWorkload,
    distinct_rows,
    statistic_bytes,
    target_slots,
    workloads,
)
from trainer_rank.requests import OutputSpec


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
    chunk_rows: int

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
        tile_rows = min(projected_rows, self.chunk_rows)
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
        return min(work.rows, self.chunk_rows)

    @abstractmethod
    def _saved(self, work: HeadWorkload, grad: bool) -> int:
        """What a projection keeps for backward, besides its outputs."""

    @abstractmethod
    def _forward_peak(self, work: HeadWorkload, tile_rows: int, grad: bool) -> int:
        """A projection's peak, with its outputs and what it saves."""

    @abstractmethod
    def _backward_peak(self, work: HeadWorkload, tile_rows: int) -> int:
        """What a projection's backward allocates, besides the gradients of the parameters."""
