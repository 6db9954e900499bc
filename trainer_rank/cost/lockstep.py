"""What it costs a plan to keep other ranks company."""

from collections.abc import Sequence
from dataclasses import replace

from trainer_rank.cost.bounds import Bounds
from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.planning.lockstep import AlignedForward
from trainer_rank.planning.plan import Estimate, Plan


def with_dummy_forwards(plan: Plan, slots: Sequence[AlignedForward], cost: MemoryModel) -> Plan:
    """With its children in the slots' order, and room for the fillers."""
    own = tuple(slot.child for slot in slots if not slot.is_dummy)
    estimate = cost.estimate(own) if own else Estimate(0)
    alone, joined = (
        cost.plan_memory.plan(children, Bounds.lower)
        for children in (own, [s.child for s in slots])
    )
    backward = joined.backward
    for slot in slots:
        if slot.replayed_somewhere and not slot.child.replayed:  # a filler runs before its backward
            dummy = cost.plan_memory.child(slot.dummy).forward
            backward = max(backward, joined.output_gradients + joined.gradients + dummy)
    peak = max(estimate.peak_bytes + joined.retained - alone.retained, joined.forward)
    if backward > alone.backward:
        peak = max(peak, joined.retained + backward + estimate.caller_bytes)
    estimate = replace(
        estimate,
        peak_bytes=peak,
        with_held_bytes=cost.held_bytes + joined.forward,
        gradient_bytes=joined.gradients,
    )
    return replace(plan, children=own, estimate=estimate)
