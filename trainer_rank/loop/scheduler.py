"""One call under way: plan the next micro-batch, admit it, run it, and learn from it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from trainer_rank import native
from trainer_rank.cost.lockstep import with_dummy_forwards
from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.cost.profile_file import ProfileStore
from trainer_rank.distributed.coordinator import Coordinator, Outputs
from trainer_rank.execution.runner import Runner
from trainer_rank.loop import oom
from trainer_rank.loop.admission import Admission, admit, running_order
from trainer_rank.loop.held_outputs import HeldOutputs
from trainer_rank.loop.log import Log
from trainer_rank.loop.record import MicroBatchRecord, Miss
from trainer_rank.loop.request_batch import RequestBatch
from trainer_rank.memory import ledgers
from trainer_rank.memory.free import free_bytes, make_room
from trainer_rank.memory.monitor import MemoryMonitor
from trainer_rank.outputs import MicroBatch
from trainer_rank.planning.plan import Estimate, Plan
from trainer_rank.planning.tree import PackingOptions, PrefixIndex
from trainer_rank.profiling.profiler import Profiler
from trainer_rank.profiling.self_checks import SelfChecks
from trainer_rank.utils.messages import WarnOnce

logger = logging.getLogger("trainer_rank")
logger.addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Context:
    """What all the calls of one `TrainerRank` have in common."""

    packing: PackingOptions
    oom_retries: int
    log: Log
    store: ProfileStore
    self_checks: SelfChecks
    profiler: Profiler
    warn_once: WarnOnce


class Scheduler:
    """Holds no tensor between micro-batches. `outer` is the loop whose body made this call."""

    def __init__(
        self,
        call: RequestBatch,
        coordinator: Coordinator,
        context: Context,
        budget_bytes: int | None,
        outer: "Scheduler | None",
    ) -> None:
        self.completed: list[int] = []
        self._call = call
        self._coordinator = coordinator
        self._context = context
        self._number = context.log.begin_call()
        self._budget_bytes = budget_bytes
        self._outer = outer
        self._device = ledgers.resolve(call.model.device)
        self._used = ledgers.open_meter(self._device)
        self._huge_pages = native.extension().HugePages() if self._device.type == "cpu" else None
        self._take(list(range(len(call.items))))
        self._prefixes: PrefixIndex | None = None
        self._held = HeldOutputs()
        self._kept_bytes = 0
        self._last_count = 1
        self._ceiling_bytes: int | None = None  # set by a forward that ran out of memory
        self._current: MicroBatchRecord | None = None

    @property
    def has_items(self) -> bool:
        return bool(self._pending)

    @property
    def tokens(self) -> int:
        """Of this rank's items."""
        return sum(len(request.tokens) for request in self._requests)

    def take_share(self) -> None:
        def shares_prefixes() -> bool:
            runner = self._context.self_checks.runner(self._call.model, self._limit())
            return runner.packed and self._context.packing.share_prefixes

        items, room = self._call.items, self._limit
        with self._measuring(), self._call.model.precision():
            self._take(self._coordinator.begin(items, shares_prefixes, self.completed, room))

    def next_batch(self) -> MicroBatch:
        with self._call.model.precision():
            return self._next_batch()

    def _next_batch(self) -> MicroBatch:
        if not self._forward_keys:
            plan = Plan(tuple(self._pending), (), Estimate(0), limited_by="items")
            self._current = MicroBatchRecord(plan, self._limit())
            return self._batch(self._current, {})
        limit_bytes, level = self._limit(), self._used.read().current_bytes
        runner, cost = self._prepare(limit_bytes)
        if self._used.read().current_bytes != level:  # a probe has left a library's workspace
            limit_bytes = self._limit()
        admission = self._admit(cost, limit_bytes)
        misses: list[Miss] = []
        outputs = None
        while outputs is None:
            record = self._begin(self._align_forwards(admission, runner, cost), misses)
            make_room(self._device, record.plan.required_bytes)
            monitor = record.monitor = MemoryMonitor(self._device, self._held.backward_begins)
            try:
                if (
                    outputs := self._coordinator.run(runner, record.plan.children, monitor)
                ) is None:
                    monitor.close()
            except RuntimeError as error:
                if not oom.is_out_of_memory(error):
                    raise
                admission = self._after_a_miss(record, monitor, cost, error)
        make_room(self._device, max(0, record.plan.required_bytes - monitor.live_bytes))
        monitor.body_begins()
        return self._batch(record, outputs)

    def learn(self) -> int:
        """For a micro-batch whose loop body ended normally. Returns its tokens."""
        record = self._current
        self._finish("completed")
        if record is None or record.cost is None or record.monitor is None:
            return 0
        if not record.cost.learn(record.plan, record.monitor.forwards, record.monitor.read()):
            self._context.warn_once(
                f"The table of floors is full ({record.cost.profile.floors.capacity:,}), so new "
                "splits get none; their estimates still hold. reset_profile() empties it."
            )
        self._kept_bytes = record.cost.kept_bytes
        return record.stats.logical_tokens

    def close(self, outcome: str = "abandoned") -> None:
        """`outcome` is that of a micro-batch that is still in flight."""
        self._coordinator.close()
        self._used.close()
        self._huge_pages = None
        self._finish(outcome)
        self._context.store.save()

    def _take(self, indices: list[int]) -> None:
        """The other ranks' items stay in their places, empty."""
        self._pending, mine = indices, set(indices)
        self._items = [item if i in mine else [] for i, item in enumerate(self._call.items)]
        self._requests = [request for item in self._items for request in item]
        self._forward_keys = self._coordinator.forward_keys(
            {(one.adapter, one.grad) for one in self._requests}
        )
        self._longest = max((len(request.tokens) for request in self._requests), default=0)

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not oom.is_out_of_memory(error):
                raise
            oom.release(error)
            raise oom.out_of_memory(None, 0, self._limit(), self.completed) from error

    def _prepare(self, limit_bytes: int) -> tuple[Runner, MemoryModel]:
        with self._measuring():
            runner = self._context.self_checks.runner(self._call.model, limit_bytes)
            cost = self._context.profiler.memory_model(
                runner, self._forward_keys, self._longest, limit_bytes
            )
        if self._prefixes is None or self._prefixes.packing.packed != runner.packed:
            mixable = self._call.model.rope_length_limit
            packing = replace(
                self._context.packing, packed=runner.packed, rope_length_limit=mixable
            )
            self._prefixes = PrefixIndex(self._requests, packing)
            pending = set(self._pending)
            order = running_order(self._items, self._prefixes, cost, limit_bytes)
            self._pending = [item for item in order if item in pending]
        return runner, replace(cost, kept_bytes=self._kept_bytes)

    def _admit(self, cost: MemoryModel, limit_bytes: int, most: int | None = None) -> Admission:
        assert self._prefixes is not None
        held_bytes = self._held.passing_bytes
        cost = replace(cost, held_bytes=held_bytes * self._held.seen_to_pass)
        limits = limit_bytes, held_bytes, self._ceiling_bytes if most is None else most
        return admit(self._pending, self._items, self._prefixes, cost, *limits, self._last_count)

    def _align_forwards(self, own: Admission, runner: Runner, cost: MemoryModel) -> Admission:
        """With room for what the other ranks' plans ask of this one, or the refusal."""
        admission = own
        while own.fits:
            slots = self._coordinator.align_forwards(runner, own.plan.children)
            admission = (
                replace(own, plan=with_dummy_forwards(own.plan, slots, own.cost)) if slots else own
            )
            if self._coordinator.all_can(admission.fits):
                return admission
            if (excess := admission.plan.required_bytes - own.available_bytes) > 0:
                before = own.plan.required_bytes
                own = self._admit(cost, self._limit(), before - excess)
                if own.plan.required_bytes >= before:
                    break
        self._begin(admission, [])
        if admission.plan.children:
            admission.cost.refused(admission.plan, admission.available_bytes)
        self._finish("refused")
        by_budget = (left := self._budget_left()) is not None and left <= self._limit()
        raise oom.refusal(admission.plan, admission.available_bytes, by_budget, self.completed)

    def _begin(self, admission: Admission, misses: list[Miss]) -> MicroBatchRecord:
        self._current = MicroBatchRecord(admission.plan, admission.available_bytes, admission.cost)
        self._current.misses = misses
        return self._current

    def _after_a_miss(
        self,
        record: MicroBatchRecord,
        monitor: MemoryMonitor,
        cost: MemoryModel,
        error: RuntimeError,
    ) -> Admission:
        """A smaller plan, or the typed error."""
        monitor.close()
        oom.release(error)
        self._coordinator.ran_out_of_memory()
        failed, finished = record.plan, len(monitor.forwards)
        cause = str(error).partition("\n")[0]
        record.missed(finished, cause)
        self._ceiling_bytes = failed.required_bytes // 2
        admission = self._admit(cost, self._limit())
        typed = oom.out_of_memory(failed, finished, self._limit(), self.completed)
        logger.warning("%s (%s)", typed.args[0], cause)
        smaller = admission.fits and admission.plan.required_bytes < failed.required_bytes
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

    def _budget_left(self) -> int | None:
        if self._budget_bytes is None:
            return None
        runs = [self] if self._outer is None else [self, self._outer]
        return max(0, self._budget_bytes - max(run._used.read().current_bytes for run in runs))

    def _limit(self) -> int:
        free, left = free_bytes(self._device), self._budget_left()
        return free if left is None else min(free, left)

    def _batch(self, record: MicroBatchRecord, outputs: Outputs) -> MicroBatch:
        self._coordinator.forwards_done(outputs)
        indices = sorted(record.plan.items)
        start = self._pending.index(record.plan.items[0]) if indices else 0
        del self._pending[start : start + len(indices)]
        self.completed += indices
        self._last_count = len(indices) or self._last_count
        batch = MicroBatch(
            inputs=[self._call.inputs[index] for index in indices],
            outputs=self._call.nest(indices, outputs),
            indices=indices,
            stats=record.stats,
            _item_count=len(self._call.items),
        )
        self._held.yielded(batch, outputs.values(), record.plan.estimate.output_bytes)
        return batch

    def _finish(self, outcome: str) -> None:
        record, self._current = self._current, None
        if record is None:
            return
        if record.monitor is not None:
            record.monitor.close()
        call = {"call": self._number, "outcome": outcome, "budget_bytes": self._budget_bytes}
        rank = {} if self._coordinator.rank is None else {"rank": self._coordinator.rank}
        self._context.log.write(call | rank | record.record())
