"""What a call learns from each micro-batch: for the profile, and for its own next `Limits`."""

import sys
import weakref
from collections.abc import Iterable

from torch.multiprocessing.reductions import StorageWeakRef

from trainer_rank.cost import learning
from trainer_rank.loop.admit import UNLIMITED_BYTES, Limits
from trainer_rank.loop.budget import Budget, shared_room_bytes
from trainer_rank.loop.log import MicroBatchRecord, Outcome
from trainer_rank.memory.free import fragmentation
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.outputs import ForwardOutput, MicroBatch, floating_tensors
from trainer_rank.utils.cleanup import release_failed_backward


class HeldMemory:
    """What the caller's loop holds from one micro-batch into the next. It keeps no tensor alive.

                             micro-batch 1               micro-batch 2
                         forward | loss, backward    forward | loss, backward
        held outputs             |---------------------------|
        leftovers                    |-----------------------------|
        gradients                          |-------------------------------------

    *Held outputs* are the last micro-batch's. In `for batch in ...` the variable keeps them through
    the next forward, and drops them at the next yield. *Leftovers* are whatever else a loop body
    leaves alive, mostly its own variables, which the next body replaces. Parameter gradients stay.

    Admission may count on the held outputs' memory for the next loss and backward, unless the
    caller collects outputs. Watching one output of each micro-batch shows whether they do.
    """

    def __init__(self) -> None:
        self.outputs_were_freed = False  # by the time that the latest backward began
        self.last_leftover_bytes = 0
        self.largest_leftover_bytes = 0  # of any loop body in this call
        self.gradient_bytes = 0  # that this call has made
        self._batch: weakref.ref[MicroBatch] | None = None
        self._batch_bytes = 0
        self._watched: list[StorageWeakRef] = []  # the largest output of the last two batches

    @property
    def output_bytes(self) -> int:
        """The outputs that the next yield should free. It is 0 if they are gone already, or if
        the caller has kept the outputs before them."""
        collects = not all(reference.expired() for reference in self._watched[:-1])
        is_alive = self._batch is not None and self._batch() is not None
        return self._batch_bytes if is_alive and not collects else 0

    def yielded(self, batch: MicroBatch, outputs: Iterable[ForwardOutput], nbytes: int) -> None:
        self._batch, self._batch_bytes = weakref.ref(batch), nbytes
        tensors = [tensor for output in outputs for tensor in floating_tensors(output)]
        if tensors:
            largest = max(tensors, key=lambda tensor: tensor.nbytes)
            self._watched = [*self._watched[-1:], StorageWeakRef(largest.untyped_storage())]

    def backward_begins(self) -> None:
        self.outputs_were_freed = len(self._watched) == 2 and self._watched[0].expired()

    def body_ended(self, leftover_bytes: int, gradient_bytes: int) -> None:
        self.last_leftover_bytes = leftover_bytes
        self.largest_leftover_bytes = max(self.largest_leftover_bytes, leftover_bytes)
        self.gradient_bytes += gradient_bytes


class Learner:
    """Learns from the micro-batches of one call.

    Attributes:
        held: What the caller's loop holds.
        allocator: What is known of the device's fragments. It outlives the call.
        doubts_the_probes: Whether the last micro-batch took far less than the probes predict.
        floors_are_full: Whether the last micro-batch's floor found no room in the table.
    """

    def __init__(self, model: CausalLM, budget: Budget) -> None:
        self.held = HeldMemory()
        self.allocator = fragmentation(budget.device)
        self.doubts_the_probes = self.floors_are_full = False
        self._model, self._budget = model, budget
        self._aim_bytes = UNLIMITED_BYTES
        self._first_leftovers: learning.FirstLeftovers = {}

    def limits(self, limit_bytes: int) -> Limits:
        """What the next micro-batch may use, when `limit_bytes` may be allocated."""
        room_bytes = shared_room_bytes(self._budget)
        return Limits(
            limit_bytes,
            aim_bytes=self._aim_bytes if room_bytes is None else min(self._aim_bytes, room_bytes),
            allocator=self.allocator,
            held_output_bytes=self.held.output_bytes,
            outputs_were_freed=self.held.outputs_were_freed,
            leftover_bytes=self.held.last_leftover_bytes,
            largest_leftover_bytes=self.held.largest_leftover_bytes,
        )

    def forward_ran_out(self, record: MicroBatchRecord) -> None:
        """The rest of the call aims for at most half of what the failed plan required."""
        self._tell_the_allocator(record)
        self._aim_bytes = min(self._aim_bytes, record.plan.required_bytes // 2)

    def micro_batch_ended(
        self, record: MicroBatchRecord, outcome: Outcome, *, over_budget: bool
    ) -> Outcome:
        """Stops measuring `record`, updates the profile, and returns how it really ended.

        - A loop body that ran to its end is a measurement of the loss, and gives a floor for a
          split or recomputed item. If it passed the budget, it is an overrun too.
        - One that ran out of memory is an overrun, and nothing else.
        - One that was left in any other way shows nothing.
        """
        monitor, memory, plan = record.monitor, record.memory_model, record.plan
        if monitor is not None:
            monitor.close()
        self.doubts_the_probes = self.floors_are_full = False
        body_is_ours = plan.children and outcome != "returned"  # `forward()` has no loop body
        if monitor is None or memory is None or not (monitor.body_has_begun and body_is_ours):
            self.held.body_ended(leftover_bytes=0, gradient_bytes=0)
            return outcome

        # An error in a `for` loop's body never enters the generator, so only the ledger can tell.
        ran_out, usage = monitor.allocation_failed, monitor.read()
        # The body may have dropped the gradients again, so they are looked up and not predicted.
        plan_memory, parameters = memory.plan_memory, self._model.parameters
        made = (name for name in plan_memory.without_gradient if parameters[name].grad is not None)
        gradient_bytes = plan_memory.gradient_bytes_of(made)
        leftover_bytes = max(0, usage.alive_after_body_bytes - gradient_bytes)
        self.held.body_ended(leftover_bytes, gradient_bytes)
        if ran_out:
            # A body that catches its failure, to skip that micro-batch, must be able to do so
            # again. And what fails after backward may be outside a loop that is still suspended.
            may_refuse = outcome == "abandoned" and not monitor.backward_has_ended
            wanted, limit_bytes = monitor.read(with_failure=True), record.stats.available_bytes
            learning.learn_failure(memory, plan, wanted, limit_bytes, may_refuse=may_refuse)
        elif outcome == "completed":
            self.floors_are_full = not learning.learn(
                memory, plan, monitor.forwards, usage, leftover_bytes, self._first_leftovers
            )
            if over_budget:
                learning.learn_overrun(memory, plan, usage)
        # Any error or interrupt may have come in backward. A loop can also be dropped at exit.
        has_graph = any(child.grad for child in plan.children)
        if has_graph and (ran_out or outcome == "abandoned") and not sys.is_finalizing():
            release_failed_backward()
        self.doubts_the_probes = learning.doubts_the_probes(memory, plan, monitor.forwards)
        if not ran_out:
            return outcome
        self._tell_the_allocator(record)
        return "out_of_memory"

    def _tell_the_allocator(self, record: MicroBatchRecord) -> None:
        """Fragments may have made this micro-batch run out of memory, and its aim then falls."""
        start, monitor = record.allocator_at_start, record.monitor
        if start is not None and monitor is not None and monitor.failed_peak_bytes:
            self.allocator.learn_from_failure(start, monitor.failed_peak_bytes)
