"""`TrainerRank`: the loop that yields each micro-batch, and learns from it on resumption."""

import os
from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing
from typing import Any, Literal

import torch
from torch.distributed import ReduceOp

from trainer_rank.cost.profile_file import ProfileStore
from trainer_rank.distributed import factory
from trainer_rank.distributed.coordinator import Coordinator
from trainer_rank.inputs import ForwardInput, Unset, UnsetType
from trainer_rank.loop.log import Log
from trainer_rank.loop.progress import token_bar
from trainer_rank.loop.request_batch import RequestBatch
from trainer_rank.loop.scheduler import Context, Scheduler
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.outputs import MicroBatch
from trainer_rank.planning.tree import PackingOptions
from trainer_rank.profiling.profiler import Profiler
from trainer_rank.profiling.self_checks import SelfChecks
from trainer_rank.utils import validation
from trainer_rank.utils.messages import WarnOnce
from trainer_rank.utils.sizes import parse_bytes


class TrainerRank:
    """Runs requests through a Hugging Face causal LM in micro-batches that fit.

    Args:
        model: The model, with or without PEFT: on one CPU or CUDA device, or under DDP or FSDP2.
        memory_budget: The tensor memory that one call may use above what was live when it began:
            bytes, or text such as "1.5GiB". Admission also stays inside what the device has free.
        data: Whether every rank passes the same inputs and gets its share, or passes its own.
        profile: A file that keeps what is learned about memory. Processes may share it.
        log: A JSON Lines file that gets one record for each micro-batch.
        progress: Show a bar of the tokens done, on the first rank.
        share_prefixes: Compute a prefix that several requests have in common once.
        max_child_tokens: A cap on the rows of a child that has several requests.
        oom_retries: How often a micro-batch whose forward ran out of memory is planned smaller.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        memory_budget: int | float | str | None = None,
        data: Literal["replicated", "local"] = "replicated",
        profile: str | os.PathLike[str] | None = None,
        log: str | os.PathLike[str] | None = None,
        progress: bool = False,
        share_prefixes: bool = True,
        max_child_tokens: int | None = None,
        oom_retries: int = 2,
    ) -> None:
        checked = CausalLM(model)  # refuses a model that cannot work, before any data is read
        if data not in ("replicated", "local"):
            raise ValueError(f"data must be 'replicated' or 'local'; found {data!r}")
        if max_child_tokens is not None:
            max_child_tokens = validation.integer("max_child_tokens", max_child_tokens, 1)
        self._model, self._data = model, data
        self._progress = validation.flag("progress", progress)
        self.memory_budget = memory_budget
        packing = PackingOptions(
            True, validation.flag("share_prefixes", share_prefixes), max_child_tokens
        )
        oom_retries = validation.integer("oom_retries", oom_retries, 0)
        profile_path, log_path = validation.file("profile", profile), validation.file("log", log)
        if profile_path is not None and profile_path == log_path:
            raise ValueError(f"profile and log must be two files; both are {log_path}")
        warn_once = WarnOnce()
        store = ProfileStore(profile_path, warn_once)
        store.load(checked.identity)
        self._context = Context(
            packing=packing,
            oom_retries=oom_retries,
            log=Log(log_path, warn_once),
            store=store,
            self_checks=SelfChecks(warn_once),
            profiler=Profiler(store, warn_once),
            warn_once=warn_once,
        )
        self._loop: Scheduler | None = None

    @property
    def memory_budget(self) -> int | None:
        """In bytes. A call keeps the budget that it was made with."""
        return self._memory_budget

    @memory_budget.setter
    def memory_budget(self, value: int | float | str | None) -> None:
        self._memory_budget = None if value is None else parse_bytes("memory_budget", value)

    def forward_micro_batches(
        self,
        inputs: Iterable[Any],
        *,
        adapter: str | UnsetType | None = Unset,
        no_grad: bool | None = None,
        yield_empty: bool = False,
    ) -> Generator[MicroBatch, None, None]:
        """Yields every item of `inputs` once, whole, in any order. Run backward in the loop body.

        An item is a `ForwardInput`, or nested lists and tuples of them. This call checks them all,
        and takes the gradient mode and the active adapter. With `yield_empty`, a call without items
        yields one empty micro-batch, and every rank is yielded the same number.
        """
        coordinator = factory.for_loop(self._model, self._data == "replicated", self._forward)
        if coordinator.rank is not None:  # the ranks meet in this call, and not inside that loop
            self._end_loop(self._loop)
        with coordinator.propagating_errors():
            call = RequestBatch.read(CausalLM(self._model), inputs, adapter, no_grad)
            yield_empty = validation.flag("yield_empty", yield_empty)
        coordinator.read(call.model, call.items, {"data": self._data, "yield_empty": yield_empty})
        return self._iterate(call, coordinator, self.memory_budget, yield_empty)

    def forward(
        self,
        inputs: ForwardInput | Iterable[Any],
        *,
        adapter: str | UnsetType | None = Unset,
        no_grad: bool | None = None,
    ) -> Any:
        """All the outputs at once, nested as `inputs` is, with room left for one backward."""
        grad = torch.is_grad_enabled() if no_grad is None else no_grad is not True
        coordinator = factory.for_forward(self._model, self._data == "replicated", grad)
        return self._forward(coordinator, inputs, adapter, no_grad)

    def reduce(self, tensor: torch.Tensor, op: Any = ReduceOp.SUM) -> torch.Tensor:
        """Reduces a count or a metric in place over the model's ranks, which must all call it."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"reduce() expects a tensor; found {type(tensor).__name__}")
        factory.for_forward(self._model, replicated=False, grad=False).reduce(tensor, op)
        return tensor

    def reset_profile(self) -> None:
        """Forgets the probes, the caller's share and the floors, in the profile's file too."""
        self._context.store.reset()
        self._context.profiler.reset()

    def _begin(
        self,
        call: RequestBatch,
        coordinator: Coordinator,
        budget_bytes: int | None,
        outer: Scheduler | None,
    ) -> Scheduler:
        self._context.store.load(call.model.identity)
        return Scheduler(call, coordinator, self._context, budget_bytes, outer)

    def _forward(
        self,
        coordinator: Coordinator,
        inputs: object = (),
        adapter: str | UnsetType | None = Unset,
        no_grad: bool | None = None,
    ) -> Any:
        with coordinator.propagating_errors():
            call = RequestBatch.read(
                CausalLM(self._model), inputs, adapter, no_grad, as_one_item=True
            )
            coordinator.read(call.model, call.items, {})
            with closing(self._begin(call, coordinator, self.memory_budget, self._loop)) as run:
                outputs = run.next_batch().outputs[0]
                run.close("returned")
                return outputs

    def _end_loop(self, run: Scheduler | None) -> None:
        if run is not None and run is self._loop:
            self._loop = None
            run.close()

    def _iterate(
        self,
        call: RequestBatch,
        coordinator: Coordinator,
        budget_bytes: int | None,
        yield_empty: bool,
    ) -> Generator[MicroBatch, None, None]:
        self._end_loop(self._loop)
        with ExitStack() as stack:
            with coordinator.propagating_errors():
                run = self._loop = self._begin(call, coordinator, budget_bytes, None)
            stack.callback(self._end_loop, run)
            stack.enter_context(coordinator.propagating_errors())
            run.take_share()
            advance = stack.enter_context(
                token_bar(run.tokens, self._progress and coordinator.is_first)
            )
            owes_a_batch = yield_empty
            while coordinator.another_round(run.has_items) or owes_a_batch:
                owes_a_batch = False
                if run.has_items or yield_empty:
                    yield run.next_batch()  # never named, so this frame does not keep its outputs
                else:
                    run.next_batch()  # under FSDP2, the other ranks' children need this one
                if self._loop is not run:
                    raise RuntimeError(
                        "This loop was ended by a later forward_micro_batches() on the same "
                        "TrainerRank. Inside a loop body, use forward()."
                    )
                advance(run.learn())
            coordinator.finish()
