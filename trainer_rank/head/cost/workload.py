"""Finds the sizes of the projections that `read_outputs` will run for a child's requests."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trainer_rank.requests import OutputSpec


class HeadWorkload(NamedTuple):
    """The sizes of one projection, or of all the pools' projections added up.

    The pools are counted as one. Otherwise asking for a top-k, which moves a request to another
    pool, could lower the count, and the planner relies on more work never costing less.
    """

    projections: int
    rows: int
    targets: int  # without the ignored ones
    target_slots: int  # with them
    most_targets_per_row: int
    entropies: int
    top_entries: int  # those that are computed, once for a row that requests share
    returned_top_entries: int  # those that are handed out, once for each request
    largest_top_k: int  # 1 if there is none
    logits_rows: int

    @property
    def readout_indices(self) -> int:
        """The indices that select the rows and hand out the results. Autograd saves them all."""
        returned_top_rows = self.returned_top_entries // self.largest_top_k
        # An entropy is gathered from its row, and then scattered to its position.
        return self.rows + self.targets + 2 * self.entropies + returned_top_rows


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
        pool: distinct_rows((one.pooled_bits if one.pool == pool else 0 for one in specs), shared)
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


def _workload(
    specs: list[OutputSpec], rows: int, top_entries: int, logits_rows: int = 0, projections: int = 1
) -> HeadWorkload:
    return HeadWorkload(
        projections=projections,
        rows=rows,
        targets=sum(spec.target_count for spec in specs),
        target_slots=sum(map(target_slots, specs)),
        most_targets_per_row=max((target_slots(spec) // spec.length for spec in specs), default=0),
        entropies=sum(spec.length for spec in specs if spec.entropy),
        top_entries=top_entries,
        returned_top_entries=sum(spec.top_k * len(spec.returned) for spec in specs),
        largest_top_k=max([1, *(spec.top_k for spec in specs)]),
        logits_rows=logits_rows,
    )
