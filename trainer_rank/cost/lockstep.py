"""The memory that a plan takes when it has to run in lockstep with other ranks' plans."""

from collections.abc import Sequence
from dataclasses import replace

from trainer_rank.cost.bounds import Bound
from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.planning.lockstep import AlignedForward
from trainer_rank.planning.plan import Estimate, Plan


def with_dummy_forwards(
    plan: Plan, aligned: Sequence[AlignedForward], memory_model: MemoryModel
) -> Plan:
    """`plan` with its children in the aligned order, and an estimate that includes the dummies."""
    plan_memory = memory_model.plan_memory
    own = tuple(forward.child for forward in aligned if not forward.is_dummy)
    estimate = memory_model.estimate(own) if own else Estimate(0)
    alone = plan_memory.plan(own, Bound.LOWER)
    joined = plan_memory.plan([forward.child for forward in aligned], Bound.LOWER)

    backward = joined.backward
    for forward in aligned:
        # While another rank replays, this one runs a dummy forward in the middle of its backward.
        if forward.replayed_somewhere and not forward.child.replayed:
            dummy_bytes = plan_memory.child(forward.dummy).forward
            backward = max(backward, joined.output_gradients + joined.gradients + dummy_bytes)
    peak = max(estimate.peak_bytes + joined.retained - alone.retained, joined.forward)
    if backward > alone.backward:
        peak = max(peak, joined.retained + backward + estimate.loss_bytes)
    estimate = replace(
        estimate,
        peak_bytes=peak,
        forward_beside_outputs_bytes=memory_model.freed_output_bytes + joined.forward,
        gradient_bytes=joined.gradients,
    )
    return replace(plan, children=own, estimate=estimate)
