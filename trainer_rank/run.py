"""One call under way: plan the next micro-batch, admit it, run it, and learn from it."""

import traceback
from dataclasses import replace

import torch

from trainer_rank import failures
from trainer_rank.calibration import Calibration
from trainer_rank.call import Call
from trainer_rank.execution.runner import Runner
from trainer_rank.memory import ledgers
from trainer_rank.memory.cost_model import MeasuredCost
from trainer_rank.memory.free import free_bytes
from trainer_rank.memory.watch import Watch
from trainer_rank.outputs import ForwardOutput, MicroBatch, MicroBatchStats
from trainer_rank.planning.choice import order_items, plan_micro_batch
from trainer_rank.planning.plan import Estimate, Plan
from trainer_rank.planning.tree import Forest, Rules
from trainer_rank.requests import Request


class Run:
    """Holds no tensor between micro-batches. `outer` is the loop whose body made this call."""

    def __init__(
        self,
        call: Call,
        calibration: Calibration,
        rules: Rules,
        budget_bytes: int | None,
        oom_retries: int,
        outer: "Run | None",
    ) -> None:
        self.completed: list[int] = []
        self._call = call
        self._calibration = calibration
        self._rules = replace(rules, mixable_length=call.model.mixable_length)
        self._budget_bytes = budget_bytes
        self._oom_retries = oom_retries
        self._outer = outer
        self._device = ledgers.resolve(call.model.device)
        self._used = ledgers.open_window(self._device)
        self._kinds = {(request.adapter, request.grad) for request in call.requests}
        self._pending = list(range(len(call.items)))
        self._forest: Forest | None = None
        self._kept_bytes = 0
        self._ceiling_bytes: int | None = None  # set by a forward that ran out of memory
        self._in_flight: tuple[Plan, MeasuredCost, Watch] | None = None

    def next_batch(self) -> MicroBatch:
        if not self._kinds:
            return self._batch(
                Plan(tuple(self._pending), (), Estimate(0)), {}, self._limit(), False
            )
        runner, cost = self._prepare()
        limit_bytes = self._limit()
        plan, cost = self._plan(cost, min(limit_bytes, self._ceiling_bytes or limit_bytes))
        if plan.required_bytes > limit_bytes:
            by_budget = self._budget_left() == limit_bytes
            raise failures.refusal(plan, limit_bytes, by_budget, self.completed)

        for retries_left in range(self._oom_retries, -1, -1):
            watch = Watch(self._device)
            self._in_flight = plan, cost, watch
            try:
                outputs = runner.run(plan.children, watch)
                break
            except torch.OutOfMemoryError as error:
                watch.close()
                _release(error)
                failed, limit_bytes = plan, self._limit()
                self._ceiling_bytes = plan.required_bytes // 2
                plan, cost = self._plan(cost, min(limit_bytes, self._ceiling_bytes))
                if not retries_left or plan.required_bytes >= failed.required_bytes:
                    finished = len(watch.forwards)
                    raise failures.out_of_memory(
                        failed, finished, limit_bytes, self.completed
                    ) from error
                self._calibration.say_once(
                    "A forward ran out of memory though it was predicted to fit. The rest of the "
                    "call is planned smaller."
                )
        watch.body_begins()
        return self._batch(plan, outputs, limit_bytes, cost.is_cold(plan.children))

    def learn(self) -> None:
        """For a micro-batch whose loop body ended normally."""
        if self._in_flight is None:
            return
        plan, cost, watch = self._in_flight
        watch.close()
        if not cost.learn(plan, watch.forwards, watch.read()):
            self._calibration.say_once(
                f"The table of floors is full ({cost.profile.floors.capacity:,}), so new splits "
                "get none; their estimates still hold. reset_profile() empties it."
            )
        self._kept_bytes = cost.kept_bytes
        self._in_flight = None

    def close(self) -> None:
        self._used.close()
        if self._in_flight is not None:
            self._in_flight[2].close()

    def _prepare(self) -> tuple[Runner, MeasuredCost]:
        try:
            runner = self._calibration.runner(self._call.model)
            cost = self._calibration.cost(runner, self._kinds, self._limit())
        except torch.OutOfMemoryError as error:
            _release(error)
            raise failures.out_of_memory(None, 0, self._limit(), self.completed) from error
        if self._forest is None or self._forest.rules.packed != runner.packed:
            self._forest = Forest(self._call.requests, replace(self._rules, packed=runner.packed))
            pending = set(self._pending)
            self._pending = [i for i in order_items(self._call.items, self._forest) if i in pending]
        return runner, replace(cost, kept_bytes=self._kept_bytes)

    def _plan(self, cost: MeasuredCost, limit_bytes: int) -> tuple[Plan, MeasuredCost]:
        """An item that does not fit with every guess against it runs alone, with the benefit of the
        doubt. What was really seen binds it either way."""
        assert self._forest is not None
        pending = self._pending
        for cautious in (True, False):
            cost = replace(cost, cautious=cautious)
            plan = plan_micro_batch(pending, self._call.items, self._forest, cost, limit_bytes)
            if plan.required_bytes <= limit_bytes:
                break
            pending = list(plan.items)
        return plan, cost

    def _budget_left(self) -> int | None:
        if self._budget_bytes is None:
            return None
        runs = [self] if self._outer is None else [self, self._outer]
        return max(0, self._budget_bytes - max(run._used.read().current_bytes for run in runs))

    def _limit(self) -> int:
        free, left = free_bytes(self._device), self._budget_left()
        return free if left is None else min(free, left)

    def _batch(
        self, plan: Plan, outputs: dict[Request, ForwardOutput], limit_bytes: int, cold: bool
    ) -> MicroBatch:
        indices = sorted(plan.items)
        del self._pending[: len(indices)]
        self.completed += indices
        stats = MicroBatchStats(
            logical_tokens=sum(len(request.tokens) for request in outputs),
            packed_tokens=sum(child.tree.rows for child in plan.children),
            subforward_count=len(plan.children),
            replayed_count=sum(child.replayed for child in plan.children),
            estimated_required_bytes=plan.required_bytes,
            floor_bytes=plan.estimate.floor_bytes,
            available_bytes=limit_bytes,
            cold_start=cold,
        )
        return MicroBatch(
            inputs=[self._call.inputs[index] for index in indices],
            outputs=self._call.nest(indices, outputs),
            indices=indices,
            stats=stats,
            _item_count=len(self._call.items),
        )


def _release(error: BaseException | None) -> None:
    """Frees the tensors that a failed forward's frames hold, and keeps their trace as a note."""
    while error is not None:
        error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
        error.__traceback__ = None
        error = error.__cause__
