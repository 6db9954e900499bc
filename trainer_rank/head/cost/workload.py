"""Finds the sizes of the projections that `read_outputs` will run for a child's requests."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trainer_rank.head.cost.sizes import STATISTIC_BYTES
from trainer_rank.requests import OutputSpec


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
