"""Decides what may be learned from a micro-batch, by how its loop body ended.

| The body                      | Is recorded as                                              |
|-------------------------------|-------------------------------------------------------------|
| ran to its end                | a measurement, and a floor for a split or recomputed item   |
| did so, and passed the budget | an overrun, too                                             |
| ran out of memory             | an overrun, and nothing else                                |
| was left in any other way     | nothing                                                     |
"""

import sys
from typing import NamedTuple

from trainer_rank.cost import learning
from trainer_rank.loop.record import MicroBatchRecord, Outcome
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.utils.cleanup import release_failed_backward


class Ending(NamedTuple):
    outcome: Outcome
    leftover_bytes: int = 0
    gradient_bytes: int = 0  # the parameter gradients that it made
    floors_are_full: bool = False
    doubts_the_probes: bool = False


def end(
    record: MicroBatchRecord,
    outcome: Outcome,
    model: CausalLM,
    first_leftovers: learning.FirstLeftovers,
    *,
    over_budget: bool,
) -> Ending:
    """Stops measuring `record`, and updates the profile."""
    monitor, memory_model = record.monitor, record.memory_model
    if monitor is not None:
        monitor.close()
    if monitor is None or memory_model is None or not monitor.body_has_begun:
        return Ending(outcome)
    # An error in a `for` loop's body never enters the generator, so only the ledger can tell.
    ran_out = monitor.allocation_failed
    plan = record.plan
    if not plan.children or outcome == "returned":
        return Ending(outcome)

    usage, floors_are_full = monitor.read(), False
    # The body may have dropped the gradients again, so they are looked up and not predicted.
    plan_memory, parameters = memory_model.plan_memory, model.parameters
    made = (name for name in plan_memory.without_gradient if parameters[name].grad is not None)
    gradient_bytes = plan_memory.gradient_bytes_of(made)
    leftover_bytes = max(0, usage.alive_after_body_bytes - gradient_bytes)
    if ran_out:
        # A body that catches its failure, to skip that micro-batch, must be able to do so again.
        # And what fails after backward may be outside a loop whose generator is still suspended.
        may_refuse = outcome == "abandoned" and not monitor.backward_has_ended
        wanted, limit_bytes = monitor.read(with_failure=True), record.stats.available_bytes
        learning.learn_failure(memory_model, plan, wanted, limit_bytes, may_refuse=may_refuse)
    elif outcome == "completed":
        floors_are_full = not learning.learn(
            memory_model, plan, monitor.forwards, usage, leftover_bytes, first_leftovers
        )
        if over_budget:
            learning.learn_overrun(memory_model, plan, usage)
    # Any error or interrupt may have come in backward. A loop can also be dropped as Python exits.
    has_graph = any(child.grad for child in plan.children)
    if has_graph and (ran_out or outcome == "abandoned") and not sys.is_finalizing():
        release_failed_backward()
    return Ending(
        outcome="out_of_memory" if ran_out else outcome,
        leftover_bytes=leftover_bytes,
        gradient_bytes=gradient_bytes,
        floors_are_full=floors_are_full,
        doubts_the_probes=learning.doubts_the_probes(memory_model, plan, monitor.forwards),
    )
