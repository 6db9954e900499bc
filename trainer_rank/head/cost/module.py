"""Counts the memory of `ModuleHead.project`, around a chunk whose own memory is measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainer_rank.head.cost.readout import HeadCost
from trainer_rank.head.cost.sizes import FLOAT_BYTES, TOP_ENTRY_BYTES
from trainer_rank.head.cost.workload import HeadWorkload

# For each `variant`, a chunk's peak candidates: pairs of fixed bytes and bytes for each row.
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

    What the module allocates for a chunk cannot be counted, so `profiling/head_probe.py` measures
    it. Each chunk is checkpointed, and a projection saves little more than its rows.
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

        projecting = saved + self._chunk(work, backward=False)
        # The result is allocated after the first chunk, when its type is known.
        if work.rows > self.chunk_rows or work.projections > 1:
            projecting += self._outputs_while_projecting(work) + result
        handing_out = self._outputs(work) + self._hand_out(work) + result
        if grad:
            handing_out += saved
        return max(projecting, handing_out)

    def _backward_peak(self, work: HeadWorkload, tile_rows: int) -> int:
        rows = self._rows_at_a_time(work)
        upstream = (work.top_entries + work.targets + work.entropies) * FLOAT_BYTES
        other_chunks_gradients = (work.rows - rows) * self.hidden_row_bytes
        peak = upstream + other_chunks_gradients + self._chunk(work, backward=True)
        if work.rows == rows:  # a lone chunk's gradient of the parameters is itself their sum
            peak -= self.gradient_bytes
        if work.logits_rows:
            peak += rows * self.widened_logits_row_bytes
        return peak

    def _chunk(self, work: HeadWorkload, *, backward: bool) -> int:
        """A chunk's measured peak, and what grows with its top-k and its targets."""
        rows = self._rows_at_a_time(work)
        candidates = self.workspaces[variant(backward, work.entropies > 0, work.top_entries > 0)]
        measured = max(fixed_bytes + rows * row_bytes for fixed_bytes, row_bytes in candidates)
        top = min(work.top_entries, rows * work.largest_top_k) * TOP_ENTRY_BYTES
        # The top-k is chosen after a copy of the logits is freed, but before an entropy's peak.
        if not work.entropies:
            top = max(0, top - rows * self.logits_row_bytes)
        return measured + top + self._target_indices(work)
