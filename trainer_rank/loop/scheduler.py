"""One call under way: measure the model, admit the next micro-batch, run it, and learn from it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace

from trainer_rank import native
from trainer_rank.carry.offload import Offload
from trainer_rank.cost import learning
from trainer_rank.cost.memory_model import MemoryModel, with_dummy_forwards
from trainer_rank.cost.profile import MAX_FLOORS
from trainer_rank.cost.profile_file import ProfileStore
from trainer_rank.distributed.coordinator import Coordinator, Outputs
from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.execution.runner import Runner
from trainer_rank.loop import explain
from trainer_rank.loop.admit import Admission, PendingItems, admit, admit_next
from trainer_rank.loop.budget import (
    Budget,
    LoopBody,
    loop_bodies,
    note_body,
    note_graph,
    shared_room_bytes,
)
from trainer_rank.loop.learn import Learner
from trainer_rank.loop.log import Log, MicroBatchRecord, Miss, Outcome
from trainer_rank.loop.request_batch import RequestBatch
from trainer_rank.memory.free import HeapCeiling, heap_ceiling, make_room
from trainer_rank.memory.tracker import MemoryMonitor
from trainer_rank.model.checks.size import Work
from trainer_rank.outputs import MicroBatch
from trainer_rank.planning.plan import Estimate, Plan
from trainer_rank.planning.tree import PackingOptions
from trainer_rank.profiling.media import MediaProfiler
from trainer_rank.profiling.profiler import Profiler
from trainer_rank.profiling.self_checks import SelfChecks
from trainer_rank.requests import Request
from trainer_rank.utils.cleanup import interruptible, pausing_the_collector, release_frames
from trainer_rank.utils.device import is_out_of_memory
from trainer_rank.utils.messages import WarnOnce, first_line, warn
from trainer_rank.utils.rng import watching_draws
from trainer_rank.utils.sizes import format_bytes
from trainer_rank.utils.stopwatch import reporting_measurements

logger = logging.getLogger("trainer_rank")
logger.addHandler(logging.NullHandler())

_BODY_RAN_OUT = (
    "The loop body ran out of memory. The next call plans smaller micro-batches, or refuses an "
    "item that failed alone. This micro-batch may have added a part of its gradient, so zero the "
    "gradients before you try again."
)


@dataclass(frozen=True)
class Context:
    """The settings and learned state that all of a `TrainerRank`'s calls share."""

    packing: PackingOptions
    oom_retries: int
    offload: Offload
    log: Log
    store: ProfileStore
    self_checks: SelfChecks
    profiler: Profiler
    media: MediaProfiler
    warn_once: WarnOnce
    # The caller knows that its loss is light, so no item runs alone to have it measured.
    loss_is_light: bool = False


class Scheduler:
    """Turns the requests of one call into micro-batches, one at a time.

    `TrainerRank` calls `next_batch()`, yields the result, and calls `learn()` when the caller's
    loop body has ended. For each micro-batch the scheduler

    1. measures the model as it is now, with any self-check and probes that are due;
    2. asks `admit.py` for the next items and their plan;
    3. makes room in that plan for the other ranks' forwards, and raises if it does not fit;
    4. has the coordinator run it, and admits a smaller plan if a forward runs out of memory;
    5. keeps measuring through the caller's loss and backward, for the `Learner` and the log.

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
        self._learner = Learner(call.model, self.budget)
        self._take(list(range(len(call.items))))
        self._completed: list[int] = []
        self._current: MicroBatchRecord | None = None
        self._body: LoopBody | None = None

    @property
    def has_items(self) -> bool:
        return bool(self._pending.indices)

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
            with watching_draws(), reporting_measurements():
                runner, memory, admission = self._measure_and_admit()
            return self._run_or_refuse(runner, memory, admission)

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
        keys = {(request.adapter, request.grad) for request in self._pending.requests}
        self._work = Work.of(self._pending.requests)
        self._with_media = [request for request in self._pending.requests if request.media]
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
            release_frames(error)
            pending = []
            if not self._call.is_one_item:
                pending = [index for index in self._pending.indices if self._pending.items[index]]
            # Closures in the failed frames keep some tensors until this block has ended.
            limit_bytes = self.budget.limit_bytes() + max(0, self.budget.used_bytes - used_bytes)
            raise explain.probe_error(self.budget, limit_bytes, pending, self._completed) from error

    @contextmanager
    def _about(self, request: Request) -> Iterator[None]:
        """Names the request in any error from the first look at its media."""
        try:
            with self._call.naming(request):
                yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            release_frames(error)
            refused = [] if self._call.is_one_item else [request.item]
            what = f"the media of item {request.item}" if refused else "a request's media"
            raise explain.probe_error(
                self.budget, self.budget.limit_bytes(), refused, self._completed, what
            ) from error

    def _measure_and_admit(self) -> tuple[Runner, MemoryModel, Admission]:
        """Admits the next micro-batch. Before it settles for a refusal, it repeats the probes that
        are in doubt and tries leaner runners, because each gives admission another memory model."""
        limit_bytes, room_bytes = self.budget.limit_bytes(), shared_room_bytes(self.budget)
        # Measuring the model also keeps to what other calls have left, if it can. But under FSDP2
        # the ranks ask for their runners together, so one cannot ask twice.
        if room_bytes and room_bytes < limit_bytes and not self._call.model.under_fsdp2:
            with suppress(TrainerRankMemoryError):
                runner = self._checked_runner(room_bytes)
                memory, admission = self._admit_next(runner, probe_bytes=room_bytes)
                if admission.fits and not self._learner.doubts_the_probes:
                    return runner, memory, admission

        runner = self._checked_runner(limit_bytes)
        memory, admission = self._admit_next(runner)
        if self._learner.doubts_the_probes or not admission.fits:
            longest, limit_bytes = self._pending.longest, self.budget.limit_bytes()
            if self._context.profiler.reprobe(runner, memory, longest, limit_bytes):
                memory, admission = self._admit_next(runner)
        while not admission.fits:
            leaner = runner.leaner()
            if leaner is None:
                break
            runner = leaner
            memory, admission = self._admit_next(runner)
        return runner, memory, admission

    def _checked_runner(self, limit_bytes: int) -> Runner:
        """A runner for the model as it is now, after any self-check that is due."""
        context = self._context
        with self._profiling():
            runner = context.self_checks.runner(self._call.model, limit_bytes, self._work)
            runner = context.media.runner(runner, self._with_media, limit_bytes, self._about)
        return replace(runner, offload=context.offload)

    def _admit_next(
        self, runner: Runner, probe_bytes: int | None = None
    ) -> tuple[MemoryModel, Admission]:
        """The runner's memory model, and what that admits. Any probes that are due keep to
        `probe_bytes`, or to the limit."""
        context = self._context
        limit_bytes, used_bytes = self.budget.limit_bytes(), self.budget.used_bytes
        with self._profiling():
            within_bytes, pending = probe_bytes or limit_bytes, self._pending
            indices = pending.indices if self._with_media else ()  # there may be many thousands
            waiting = (request for index in indices for request in pending.items[index])
            media = context.media.memory(runner, waiting, within_bytes, self._forward_keys)
            memory = context.profiler.memory_model(
                runner, self._forward_keys, pending.longest, within_bytes, media
            )
        if self.budget.used_bytes != used_bytes:  # a probe has left a library's workspace behind
            limit_bytes = self.budget.limit_bytes()
        packing, limits = runner.packing(context.packing), self._learner.limits(limit_bytes)
        with pausing_the_collector():
            admission = admit_next(self._pending, packing, memory, limits, context.loss_is_light)
        learning.mark_floors_used(memory)
        return memory, admission

    def _admit_again(
        self, earlier: Admission, memory: MemoryModel, aim_bytes: int | None = None
    ) -> Admission:
        """Offers the same items again, under the limits as they are now or with another aim."""
        limits = self._learner.limits(self.budget.limit_bytes())
        if aim_bytes is not None:
            limits = replace(limits, aim_bytes=aim_bytes)
        admission = admit(earlier.queue, memory, limits)
        learning.mark_floors_used(memory)
        return admission

    def _with_other_ranks(self, runner: Runner, memory: MemoryModel, own: Admission) -> Admission:
        """Adds the forwards that this rank must join under FSDP2, and shrinks `own` until they fit.

        A rank whose plan fits repeats the exchange for as long as another's does not. In one
        process and under DDP, this returns `own`.
        """
        joint = own
        while own.fits:
            aligned = self._coordinator.align_forwards(runner, own.plan.children)
            joint = own
            if aligned:
                joint = replace(own, plan=with_dummy_forwards(own.plan, aligned, own.memory_model))
            if self._coordinator.fits_on_all_ranks(joint.fits):
                break
            if not joint.fits:
                before_bytes = own.plan.required_bytes
                own = self._admit_again(own, memory, aim_bytes=before_bytes - joint.missing_bytes)
                if own.plan.required_bytes >= before_bytes:
                    # `joint` is the refusal, and raising it ends the other ranks' wait.
                    break
        return joint

    def _run_or_refuse(
        self, runner: Runner, memory: MemoryModel, admission: Admission
    ) -> MicroBatch:
        """Raises if the plan does not fit. Otherwise it runs the forwards, again and smaller for
        as long as some rank runs out of memory."""
        device, outputs = self.budget.device, None
        misses: list[Miss] = []
        while outputs is None:
            agreed = self._with_other_ranks(runner, memory, admission)
            if not agreed.fits:
                raise self._refusal(agreed)
            record = self._begin(agreed)
            record.misses = misses
            # Cached memory is given back first, if the plan or the libraries need it.
            make_room(device, record.plan.required_bytes)
            heap_bytes, is_nested = self._heap_bytes(record.plan), bool(loop_bodies())
            self._heap_ceiling = heap_ceiling(device, heap_bytes, above_unused=is_nested)
            record.allocator_at_start = self._learner.allocator.prepare(record.plan, memory.mode)
            monitor = record.start(device, self._learner.held.backward_begins)
            try:
                with watching_draws() if _runs_again(runner, record.plan) else nullcontext():
                    outputs = self._coordinator.run(runner, record.plan.children, monitor)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                admission = self._admit_smaller(admission, memory, record, monitor, error)
            if outputs is None:
                monitor.close()
        live_bytes = monitor.live_bytes
        make_room(device, max(0, record.plan.required_bytes - live_bytes))
        batch = self._hand_over(record, outputs)
        monitor.body_begins()
        # Later calls on this thread must leave room for what this one holds.
        if self._call.is_one_item:
            heap_left_bytes = None if heap_bytes is None else heap_bytes - live_bytes
            note_graph(outputs.values(), self.budget, live_bytes, heap_left_bytes)
        else:
            self._body = note_body(self.budget, monitor)
        return batch

    def _heap_bytes(self, plan: Plan) -> int | None:
        """A plan that offloads would gain nothing if the heap took what its state has left."""
        return plan.required_bytes if plan.estimate.offloaded_bytes else self.budget.heap_bytes()

    def _refusal(self, admission: Admission) -> Exception:
        self._begin(admission)
        self._finish("refused")
        if self._call.is_one_item:  # a smaller micro-batch would have left this call more
            for body in loop_bodies():
                body.monitor.note_refusal()
        model, held, offload = self._call.model, self._learner.held, self._context.offload
        with pausing_the_collector():
            refusal = explain.Refusal(admission, model, self.budget, held, offload)
            return refusal.error(self._completed, by_index=not self._call.is_one_item)

    def _admit_smaller(
        self,
        earlier: Admission,
        memory: MemoryModel,
        record: MicroBatchRecord,
        monitor: MemoryMonitor,
        error: RuntimeError,
    ) -> Admission:
        """After a forward ran out of memory, returns a smaller plan that aims for half, or raises.

        Only forwards are retried. A loop body that ran out may have added a part of its gradient.
        """
        monitor.close()
        release_frames(error)
        self._coordinator.ran_out_of_memory()
        self._learner.forward_ran_out(record)
        failed, finished = record.plan, len(monitor.forwards)
        record.add_miss(finished, first_line(error))
        admission = self._admit_again(earlier, memory)
        smaller = admission.fits and admission.plan.required_bytes < failed.required_bytes
        typed = explain.forward_error(
            failed,
            finished,
            admission.limits.limit_bytes,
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
        self._learner.held.yielded(batch, outputs.values(), record.plan.estimate.output_bytes)
        return batch

    def _finish(self, outcome: Outcome) -> None:
        """Stops measuring the current micro-batch, learns what it shows, and logs it."""
        record, self._current, self._body = self._current, None, None
        if record is None:
            return
        excess_peak_bytes = self.budget.take_excess_peak()
        over_budget = excess_peak_bytes is not None
        real_outcome = self._learner.micro_batch_ended(record, outcome, over_budget=over_budget)
        if real_outcome != outcome:  # it is "out_of_memory", and the caller has PyTorch's error
            logger.warning(_BODY_RAN_OUT)
        call = {"call": self._call_number, "budget_bytes": self.budget.total_bytes}
        if self._coordinator.rank is not None:
            call["rank"] = self._coordinator.rank
        self._context.log.write(call | record.log_fields(real_outcome))
        if self._learner.floors_are_full:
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
    repeats_layers = any(
        child.replayed or child.recomputed_layers or child.encoder for child in plan.children
    )
    return repeats_layers or not runner.plain_head
