"""Decides what may be learned from a micro-batch, by how its loop body ended.

| The body                     | Is recorded as                            |
|------------------------------|-------------------------------------------|
| ran to its end               | a measurement, and a floor if it is split |
| passed the budget            | an overrun, too                           |
| ran out of memory            | an overrun, and nothing else              |
| was left in any other way    | nothing                                   |
"""

from typing import NamedTuple

from trainer_rank.cost import learning
from trainer_rank.loop.record import MicroBatchRecord, Outcome


class Ending(NamedTuple):
    outcome: Outcome
    leftover_bytes: int = 0
    gradient_bytes: int = 0  # the parameter gradients that it made
    floors_are_full: bool = False
    doubts_the_probes: bool = False


def end(record: MicroBatchRecord, outcome: Outcome, *, over_budget: bool) -> Ending:
    """Stops measuring `record`, and updates the profile."""
    monitor, failure, memory_model = record.monitor, record.failure, record.memory_model
    if monitor is not None:
        monitor.close()
    if monitor is None or failure is None or memory_model is None:  # it was never yielded
        return Ending(outcome)
    # A failed allocation that the body outlived was handled by a library, which made do with less.
    left_by_failure = outcome == "abandoned" and monitor.allocation_failed
    ran_out = failure.raised or left_by_failure
    failure.close(error_is_coming=left_by_failure)
    plan = record.plan
    if not plan.children or outcome == "returned":
        return Ending(outcome)

    # A body that catches its own failure, to skip that micro-batch, must be able to do so again.
    # So the failed allocation counts towards a refusal only if the error ended the loop.
    usage = monitor.read(with_failure=outcome == "abandoned")
    floors_are_full = False
    if ran_out:
        wanted_bytes = monitor.read(with_failure=True).peak_bytes
        limit_bytes = record.stats.available_bytes
        learning.learn_failure(memory_model, plan, usage, wanted_bytes, limit_bytes)
    else:
        if outcome == "completed":
            floors_are_full = not learning.learn(memory_model, plan, monitor.forwards, usage)
        if over_budget:
            learning.learn_overrun(memory_model, plan, usage)
    leftover_bytes = learning.leftover_bytes(memory_model, plan, usage)
    return Ending(
        outcome="out_of_memory" if ran_out else outcome,
        leftover_bytes=leftover_bytes,
        gradient_bytes=usage.alive_after_body_bytes - leftover_bytes,
        floors_are_full=floors_are_full,
        doubts_the_probes=learning.doubts_the_probes(memory_model, plan, monitor.forwards),
    )
