"""One call under way: plan the next micro-batch, admit it, run it, and learn from it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

from trainer_rank import native
from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.cost.profile import MAX_FLOORS
from trainer_rank.distributed.coordinator import Coordinator, Outputs
from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.execution.runner import Runner
from trainer_rank.loop import neighbours, oom
from trainer_rank.loop.admission import Admission
from trainer_rank.loop.alignment import align_with_other_ranks
from trainer_rank.loop.budget import Budget
from trainer_rank.loop.carryover import Carryover
from trainer_rank.loop.context import Context
from trainer_rank.loop.ending import end
from trainer_rank.loop.offload_shortage import OffloadShortage
from trainer_rank.loop.pending import PendingItems
from trainer_rank.loop.record import MicroBatchRecord, Miss, Outcome
from trainer_rank.loop.refusal import Refusal
from trainer_rank.loop.request_batch import RequestBatch
from trainer_rank.loop.selector import Selector
from trainer_rank.memory.free import HeapCeiling, fragmentation, heap_ceiling, make_room
from trainer_rank.memory.ledgers import is_out_of_memory
from trainer_rank.memory.tracker import MemoryMonitor
from trainer_rank.model.checks.size import Work
from trainer_rank.outputs import MicroBatch
from trainer_rank.planning.plan import Estimate, Plan
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.messages import first_line, warn
from trainer_rank.utils.rng import watching_draws
from trainer_rank.utils.sizes import format_bytes

logger = logging.getLogger("trainer_rank")
logger.addHandler(logging.NullHandler())

# Tensors of ragged sizes need about twice their peak in malloc's heap. Allowing less would have
# every micro-batch page its activations in again.
_HEAP_PER_BUDGET = 2
_BODY_RAN_OUT = (
    "The loop body ran out of memory. The next call plans smaller micro-batches, or refuses an "
    "item that failed alone. This micro-batch may have added a part of its gradient, so zero the "
    "gradients before you try again."
)


class Scheduler:
    """Turns the requests of one call into micro-batches, one at a time.

    `TrainerRank` calls `next_batch()`, yields the result, and calls `learn()` when the caller's
    loop body has ended. For each micro-batch the scheduler

    1. gets a `MemoryModel` for the model as it is now, which may run the self-check and probes;
    2. asks the `Selector` for the next items and their plan, and raises if it refuses;
    3. has the coordinator run the plan's children, and plans smaller if they run out of memory;
    4. keeps measuring through the caller's loss and backward, and learns from that.

    It holds no tensor between micro-batches. `outer` is the loop whose body made this call.
    """

    def __init__(
        self,
        call: RequestBatch,
        coordinator: Coordinator,
        context: Context,
        budget_bytes: int | None,
        outer: "Scheduler | None",
    ) -> None:
        outer_budget = None if outer is None else outer.budget
        self.budget: Budget = Budget(call.model.device, budget_bytes, outer_budget)
        self._call, self._coordinator, self._context = call, coordinator, context
        self._call_number = context.log.begin_call()
        on_cpu = self.budget.device.type == "cpu"
        self._huge_pages = native.extension().HugePages() if on_cpu else None
        self._heap_ceiling: HeapCeiling | None = None
        self._carryover = Carryover()
        self._fragmentation = fragmentation(self.budget.device)
        self._take(list(range(len(call.items))))
        self._completed: list[int] = []
        self._doubts_the_probes = False
        self._aim_after_miss_bytes: int | None = None
        self._current: MicroBatchRecord | None = None
        self._body: neighbours.LoopBody | None = None

    @property
    def has_items(self) -> bool:
        return bool(self._pending)

    @property
    def tokens(self) -> int:
        """The number of tokens in this rank's items."""
        return sum(len(request.tokens) for request in self._pending.requests)

    @interruptible
    def take_share(self) -> None:
        """Agrees with the other ranks on which items are this rank's."""
        model, limit = self._call.model, self.budget.limit_bytes

        def shares_prefixes() -> bool:
            runner = self._context.self_checks.runner(model, limit(), Work.of(self._call.requests))
            return runner.packed and runner.packing(self._context.packing).share_prefixes

        with self._profiling(), model.precision(), watching_draws():
            own = self._coordinator.assign_items(
                self._call.items, shares_prefixes, self._completed, limit
            )
            self._take(own)

    @interruptible
    def next_batch(self) -> MicroBatch:
        if not self._forward_keys:  # only empty items are left
            plan = Plan(tuple(self._pending.indices), (), Estimate(0), limited_by="items")
            self._current = MicroBatchRecord(plan, self.budget.limit_bytes())
            return self._hand_over(self._current, {})
        with self._call.model.precision():
            with watching_draws():
                runner, memory_model, admission = self._plan()
            return self._run_or_refuse(runner, memory_model, admission)

    def learn(self) -> int:
        """Learns from a micro-batch whose loop body ended normally, and returns its tokens."""
        tokens = 0 if self._current is None else self._current.stats.logical_tokens
        self._finish("completed")
        return tokens

    def close(self, outcome: Outcome = "abandoned") -> None:
        """Ends the call. A micro-batch that is still under way is logged with `outcome`."""
        self._huge_pages = self._heap_ceiling = None
        self._coordinator.close()
        self.budget.close()
        try:
            self._finish(outcome)
        finally:  # a warning may have been made an error
            self._context.store.save()

    def give_way(self) -> None:
        """For a suspended loop that a later call is about to close. The caller's code has long
        left its body, so what was allocated in the meantime is not held against its budget."""
        self.budget.take_excess_peak()

    def _take(self, own: list[int]) -> None:
        self._pending = PendingItems(self._call.items, own)
        self._selector = Selector(self._pending, self._carryover, self._fragmentation)
        keys = {(request.adapter, request.grad) for request in self._pending.requests}
        self._work = Work.of(self._pending.requests)
        self._forward_keys = self._coordinator.forward_keys(keys)

    @contextmanager
    def _profiling(self) -> Iterator[None]:
        """Gives the typed error if the self-check or a probe runs out of memory."""
        used_bytes = self.budget.used_bytes
        try:
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            oom.release(error)
            pending = [index for index in self._pending.indices if self._pending.items[index]]
            pending = [] if self._call.is_one_item else pending
            # Closures in the failed frames keep some tensors until this block has ended.
            limit_bytes = self.budget.limit_bytes() + max(0, self.budget.used_bytes - used_bytes)
            raise oom.probe_error(self.budget, limit_bytes, pending, self._completed) from error

    def _plan(self) -> tuple[Runner, MemoryModel, Admission]:
        """Before it gives up, it measures the model again and tries a leaner runner."""
        limit_bytes = self.budget.limit_bytes()
        room_bytes = neighbours.shared_room_bytes(self.budget)
        # Under FSDP2 the ranks ask for their runners together, so one cannot ask twice.
        if room_bytes and room_bytes < limit_bytes and not self._call.model.under_fsdp2:
            # Measuring the model also keeps to what other calls have left, if it can.
            with suppress(TrainerRankMemoryError):
                runner = self._checked_runner(room_bytes)
                memory_model, limit_bytes = self._prepare(runner, room_bytes)
                if (admission := self._selector.choose(memory_model, limit_bytes)).fits:
                    return runner, memory_model, admission
        runner = self._checked_runner(limit_bytes)
        memory_model, limit_bytes = self._prepare(runner)
        admission = self._selector.choose(memory_model, limit_bytes)
        in_doubt = self._doubts_the_probes or not admission.fits
        if in_doubt and self._probes_were_wrong(runner, memory_model, limit_bytes):
            memory_model, limit_bytes = self._prepare(runner)
            admission = self._selector.choose(memory_model, limit_bytes)
        while not admission.fits and (leaner := runner.leaner()) is not None:
            runner = leaner
            memory_model, limit_bytes = self._prepare(runner)
            admission = self._selector.choose(memory_model, limit_bytes)
        return runner, memory_model, admission

    def _checked_runner(self, limit_bytes: int) -> Runner:
        """A runner for the model as it is now, after any self-check that is due."""
        context = self._context
        with self._profiling():
            runner = context.self_checks.runner(self._call.model, limit_bytes, self._work)
        return replace(runner, offload=context.offload)

    def _prepare(self, runner: Runner, probe_bytes: int | None = None) -> tuple[MemoryModel, int]:
        """The runner's memory model, and the memory limit. Any probes that are due keep to
        `probe_bytes`, or to the limit."""
        context = self._context
        limit_bytes, used_bytes = self.budget.limit_bytes(), self.budget.used_bytes
        with self._profiling():
            memory_model = context.profiler.memory_model(
                runner, self._forward_keys, self._pending.longest, probe_bytes or limit_bytes
            )
        packing = runner.packing(context.packing)
        self._pending.sort(packing, memory_model.plan_memory, limit_bytes)
        if self.budget.used_bytes != used_bytes:  # a probe has left a library's workspace behind
            limit_bytes = self.budget.limit_bytes()
        self._set_aim()
        return memory_model, limit_bytes

    def _set_aim(self) -> None:
        """Has plans keep below the limit, where a miss or the memory of other calls asks for it."""
        aims = self._aim_after_miss_bytes, neighbours.shared_room_bytes(self.budget)
        self._selector.ceiling_bytes = min((aim for aim in aims if aim is not None), default=None)

    def _probes_were_wrong(
        self, runner: Runner, memory_model: MemoryModel, limit_bytes: int
    ) -> bool:
        """Repeats the probes that this process has not measured cleanly. That is worth its time
        before an item is refused, and after a forward took far less than they predict."""
        longest = self._pending.longest
        return self._context.profiler.reprobe(runner, memory_model, longest, limit_bytes)

    def _run_or_refuse(
        self, runner: Runner, memory_model: MemoryModel, admission: Admission
    ) -> MicroBatch:
        """Raises if the plan does not fit. Otherwise it runs the forwards, again and smaller for
        as long as some rank runs out of memory."""

        def replan(ceiling_bytes: int) -> Admission:
            return self._selector.replan(memory_model, self.budget.limit_bytes(), ceiling_bytes)

        device, outputs = self.budget.device, None
        misses: list[Miss] = []
        while outputs is None:
            agreed = align_with_other_ranks(admission, self._coordinator, runner, replan)
            if not agreed.fits:
                raise self._refusal(agreed)
            record = self._begin(agreed)
            record.misses = misses
            make_room(device, record.plan.required_bytes)
            heap_bytes, is_nested = self._heap_bytes(record.plan), bool(neighbours.loop_bodies())
            self._heap_ceiling = heap_ceiling(device, heap_bytes, above_unused=is_nested)
            record.allocator_at_start = self._fragmentation.prepare(record.plan, memory_model.mode)
            monitor = record.start(device, self._carryover.backward_begins)
            try:
                with watching_draws() if _runs_again(runner, record.plan) else nullcontext():
                    outputs = self._coordinator.run(runner, record.plan.children, monitor)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                admission = self._plan_smaller(record, monitor, memory_model, error)
            if outputs is None:
                monitor.close()
        held_bytes = monitor.live_bytes
        make_room(device, max(0, record.plan.required_bytes - held_bytes))
        batch = self._hand_over(record, outputs)
        monitor.body_begins()
        if self._call.is_one_item:
            heap_left_bytes = None if heap_bytes is None else heap_bytes - held_bytes
            neighbours.note_graph(outputs.values(), self.budget, held_bytes, heap_left_bytes)
        else:
            self._body = neighbours.note_body(self.budget, monitor)
        return batch

    def _heap_bytes(self, plan: Plan) -> int | None:
        """What new tensors and malloc's unused heap may take together, on the CPU.

        A plan that offloads would gain nothing if the heap took the memory that its state has left.
        """
        if plan.estimate.offloaded_bytes:
            return plan.required_bytes
        if (cap_bytes := self.budget.cap_bytes()) is None:
            return None
        return _HEAP_PER_BUDGET * cap_bytes - self.budget.used_bytes

    def _refusal(self, admission: Admission) -> Exception:
        self._begin(admission)
        self._finish("refused")
        if self._call.is_one_item:  # a smaller micro-batch would have left this call more
            for body in neighbours.loop_bodies():
                body.monitor.note_refusal()
        model, packing = self._call.model, self._pending.prefixes.packing
        shortage = OffloadShortage.of(admission, packing, self._context.offload, model.device)
        refusal = Refusal(admission, model, packing, self.budget, self._carryover, shortage)
        return refusal.error(self._completed, by_index=not self._call.is_one_item)

    def _plan_smaller(
        self,
        record: MicroBatchRecord,
        monitor: MemoryMonitor,
        memory_model: MemoryModel,
        error: RuntimeError,
    ) -> Admission:
        """After a forward ran out of memory, returns a plan of half the size, or raises."""
        monitor.close()
        oom.release(error)
        self._coordinator.ran_out_of_memory()
        self._learn_from_failure(record)
        failed, finished = record.plan, len(monitor.forwards)
        record.add_miss(finished, first_line(error))
        self._aim_after_miss_bytes = failed.required_bytes // 2
        self._set_aim()
        limit_bytes = self.budget.limit_bytes()
        admission = self._selector.replan(memory_model, limit_bytes)
        smaller = admission.fits and admission.plan.required_bytes < failed.required_bytes
        typed = oom.forward_error(
            failed,
            finished,
            limit_bytes,
            self._completed,
            can_shrink=smaller,
            by_index=not self._call.is_one_item,
        )
        logger.warning("%s (%s)", typed.args[0], first_line(error))
        if len(record.misses) > self._context.oom_retries or not smaller:
            self._finish("out_of_memory")
            try:
                raise typed from error
            finally:
                del typed  # or this frame and the error would keep each other alive
        self._context.warn_once(
            "A forward ran out of memory though it was predicted to fit. The rest of the call is "
            "planned smaller."
        )
        return admission

    def _learn_from_failure(self, record: MicroBatchRecord) -> None:
        start, monitor = record.allocator_at_start, record.monitor
        if start is not None and monitor is not None and monitor.failed_peak_bytes:
            self._fragmentation.learn_from_failure(start, monitor.failed_peak_bytes)

    def _begin(self, admission: Admission) -> MicroBatchRecord:
        plan, available_bytes = admission.plan, admission.available_bytes
        self._current = MicroBatchRecord(plan, available_bytes, admission.memory_model)
        return self._current

    def _hand_over(self, record: MicroBatchRecord, outputs: Outputs) -> MicroBatch:
        self._coordinator.forwards_done(outputs)
        indices = sorted(record.plan.items)
        self._pending.remove(record.plan.items)
        self._completed += indices
        batch = MicroBatch(
            inputs=[self._call.inputs[index] for index in indices],
            outputs=self._call.nest(indices, outputs),
            indices=indices,
            stats=record.stats,
            _item_count=len(self._call.items),
        )
        self._carryover.yielded(batch, outputs.values(), record.plan.estimate.output_bytes)
        return batch

    def _finish(self, outcome: Outcome) -> None:
        """Stops measuring the current micro-batch, learns what it shows, and logs it."""
        record, self._current, self._body = self._current, None, None
        if record is None:
            return
        excess_peak_bytes = self.budget.take_excess_peak()
        ending = end(
            record,
            outcome,
            self._call.model,
            self._carryover.first_leftovers,
            over_budget=excess_peak_bytes is not None,
        )
        if ending.outcome == "out_of_memory":
            self._learn_from_failure(record)
            if outcome != "out_of_memory":
                logger.warning(_BODY_RAN_OUT)
        call = {"call": self._call_number, "budget_bytes": self.budget.total_bytes}
        if self._coordinator.rank is not None:
            call["rank"] = self._coordinator.rank
        self._context.log.write(call | record.log_fields(ending.outcome))
        self._carryover.body_ended(ending.leftover_bytes, ending.gradient_bytes)
        self._doubts_the_probes = ending.doubts_the_probes
        if ending.floors_are_full:
            self._context.warn_once(
                f"The table of floors is full ({MAX_FLOORS:,}), so new splits get none; their "
                "estimates still hold. reset_profile() empties it."
            )
        if excess_peak_bytes is not None and outcome not in ("refused", "out_of_memory"):
            warn(
                f"Memory peaked at {format_bytes(excess_peak_bytes)}, which is over the "
                f"memory_budget of {format_bytes(self.budget.total_bytes or 0)}."
            )


def _runs_again(runner: Runner, plan: Plan) -> bool:
    """Whether backward will repeat a part of the forwards, and so their random draws."""
    repeats_layers = any(child.replayed or child.recomputed_layers for child in plan.children)
    return repeats_layers or not runner.plain_head
