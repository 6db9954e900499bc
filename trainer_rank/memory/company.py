"""What it costs a plan to keep other ranks company."""

from collections.abc import Sequence
from dataclasses import replace

from trainer_rank.memory.cost_model import MeasuredCost
from trainer_rank.memory.curve import Curve
from trainer_rank.planning.lineup import Slot
from trainer_rank.planning.plan import Estimate, Plan


def in_company(plan: Plan, slots: Sequence[Slot], cost: MeasuredCost) -> Plan:
    """With its children in the slots' order, and room for the fillers."""
    own = tuple(slot.child for slot in slots if not slot.is_filler)
    estimate = cost.estimate(own) if own else Estimate(0)
    alone, joined = (
        cost.pricing.plan(children, Curve.least) for children in (own, [s.child for s in slots])
    )
    backward = joined.backward
    for slot in slots:
        if slot.replayed_somewhere and not slot.child.replayed:  # a filler runs before its backward
            filler = cost.pricing.child(slot.filler).forward
            backward = max(backward, joined.output_gradients + joined.gradients + filler)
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
