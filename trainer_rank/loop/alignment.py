"""Makes room in a plan for the forwards that a rank has to join under FSDP2."""

from collections.abc import Callable
from dataclasses import replace

from trainer_rank.cost.memory_model import with_dummy_forwards
from trainer_rank.distributed.coordinator import Coordinator
from trainer_rank.execution.runner import Runner
from trainer_rank.loop.admission import Admission


def align_with_other_ranks(
    own: Admission, coordinator: Coordinator, runner: Runner, replan: Callable[[int], Admission]
) -> Admission:
    """Adds the memory of the other ranks' forwards to `own`, and shrinks it until the sum fits.

    `replan` plans again under the ceiling that it is given. A rank whose plan fits repeats the
    exchange for as long as another's does not. In one process and under DDP, this returns `own`.
    """
    joint = own
    while own.fits:
        aligned = coordinator.align_forwards(runner, own.plan.children)
        joint = own
        if aligned:
            joint = replace(own, plan=with_dummy_forwards(own.plan, aligned, own.memory_model))
        if coordinator.fits_on_all_ranks(joint.fits):
            break
        if not joint.fits:
            before = own.plan.required_bytes
            own = replan(before - joint.missing_bytes)
            if own.plan.required_bytes >= before:
                break
    return joint
