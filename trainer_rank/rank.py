"""`TrainerRank`, the entry point: it checks a call's inputs and drives the loop over them."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Literal, cast

import torch
from torch.distributed import ReduceOp

from trainer_rank import distributed, reading
from trainer_rank.carry.offload import Offload
from trainer_rank.cost.profile_file import ProfileStore
from trainer_rank.distributed.coordinator import Coordinator, Reduction
from trainer_rank.inputs import ForwardInput, Unset, UnsetType
from trainer_rank.logit_map.mapper import LogitMapper
from trainer_rank.loop.budget import Budget
from trainer_rank.loop.log import Log, Outcome
from trainer_rank.loop.request_batch import RequestBatch
from trainer_rank.loop.scheduler import Context, Scheduler
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.layers import Recompute
from trainer_rank.outputs import MicroBatch
from trainer_rank.planning.tree import PackingOptions
from trainer_rank.profiling.media import MediaProfiler
from trainer_rank.profiling.profiler import Profiler
from trainer_rank.profiling.self_checks import SelfChecks
from trainer_rank.sampling.measuring import Measurements
from trainer_rank.sampling.sampler import Sampler
from trainer_rank.utils.messages import WarnOnce
from trainer_rank.utils.private_names import Feature, require
from trainer_rank.utils.sizes import format_bytes, parse_bytes


class TrainerRank:
    """Runs requests through a Hugging Face causal LM in micro-batches that fit in memory.

    Make one for each model and keep it, because it holds what has been learned about the model's
    and your loss's memory. Each call reads its inputs into a `RequestBatch`. A `Scheduler` then
    plans, admits and runs one micro-batch at a time, and a `Coordinator` keeps the ranks in
    agreement if the model is under DDP or FSDP2.

    Args:
        model: A causal LM, or a classification model on a causal backbone, with or without PEFT:
            on one CPU or CUDA device, or under DDP or FSDP2.
        memory_budget: The tensor memory that one call may use above what was live when it began:
            bytes, or text such as "1.5GiB". Admission also stays inside what the device has free.
        data: With "replicated", every rank passes the same inputs and is assigned a part of them.
            With "local", each rank passes its own.
        profile: A file that keeps what is learned about memory. Processes may share it.
        log: A JSON Lines file that gets one record for each micro-batch.
        progress: Show a bar of the tokens done, on the first rank.
        share_prefixes: Compute a prefix that several requests have in common once.
        max_child_tokens: A cap on the rows of a child that has several requests, and of the chunks
            of such a group.
        oom_retries: How often a micro-batch whose forward ran out of memory is planned smaller.
        offload: Where the state of a request that runs in chunks may wait, if the device cannot
            hold it. "auto" is pinned host memory for a GPU, and nowhere for the CPU. A folder gets
            temporary files, for either device. `False` is nowhere.
        recompute: With "auto", each child checkpoints as few layers as it can, whatever the model's
            own flag says. With "model", the layers' checkpointing stays as you set it.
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
        offload: str | os.PathLike[str] | Literal[False] = "auto",
        recompute: Literal["auto", "model"] = "auto",
    ) -> None:
        require(Feature.CALLS)
        checked = CausalLM(model)  # refuses a model that cannot work, before any data is read
        if data not in ("replicated", "local"):
            raise ValueError(f"data must be 'replicated' or 'local'; found {data!r}")
        options = read_options(
            profile=profile,
            log=log,
            progress=progress,
            share_prefixes=share_prefixes,
            max_child_tokens=max_child_tokens,
            oom_retries=oom_retries,
            offload=offload,
            recompute=recompute,
        )
        self._recompute: Recompute = recompute
        self._model, self._data, self._is_classifier = model, data, checked.is_classifier
        self._progress = options["progress"]
        self.memory_budget = memory_budget
        packing = PackingOptions(
            packed=True,  # until the self-check says otherwise
            share_prefixes=options["share_prefixes"],
            max_child_tokens=options["max_child_tokens"],
        )
        warn_once = WarnOnce()
        store = ProfileStore(options["profile"], warn_once)
        store.load(checked.identity)
        self._context = Context(
            packing=packing,
            oom_retries=options["oom_retries"],
            offload=options["offload"],
            log=Log(options["log"], warn_once),
            store=store,
            self_checks=SelfChecks(warn_once),
            profiler=Profiler(store, warn_once),
            media=MediaProfiler(warn_once),
            warn_once=warn_once,
        )
        self._mapper = LogitMapper(model, self._context.self_checks, data == "replicated")
        self._sampling = Measurements(warn_once)
        self._loop: Scheduler | None = None  # of the `forward_micro_batches()` under way

    def __repr__(self) -> str:
        budget = None if self.memory_budget is None else format_bytes(self.memory_budget)
        model = type(self._model).__name__
        return f"{type(self).__name__}({model}, memory_budget={budget!r}, data={self._data!r})"

    @property
    def memory_budget(self) -> int | None:
        """The budget in bytes. Setting it does not affect a call that has already been made."""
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

        The call itself checks all the inputs, and reads the gradient mode, the active adapter and
        the budget. No forward runs until the first micro-batch is asked for.

        Args:
            inputs: The items. Each is a `ForwardInput`, or nested lists and tuples of them.
            adapter: The PEFT adapter for requests that name none, or `None` for the base model.
                The default is the active adapter.
            no_grad: For requests that do not set it. The default follows torch's gradient mode.
            yield_empty: Yield one empty micro-batch if there are no items, and yield the same
                number of micro-batches on every rank.
        """
        coordinator = distributed.for_loop(self._model, self._data == "replicated", self._forward)
        if coordinator.rank is not None:
            # This call talks to the other ranks, which it cannot do from inside a suspended loop.
            self._end_suspended_loop()
        with coordinator.propagating_errors():
            model = CausalLM(self._model, self._recompute)
            requests = RequestBatch.read(model, inputs, adapter, no_grad)
            yield_empty = reading.flag("yield_empty", yield_empty)
            settings = {"data": self._data, "yield_empty": yield_empty}
            coordinator.read(requests.model, requests.items, settings)
            batches = self._iterate(requests, coordinator, self.memory_budget, yield_empty)
            next(batches)  # takes the None
            return cast(Generator[MicroBatch, None, None], batches)

    def forward(
        self,
        inputs: ForwardInput | Iterable[Any],
        *,
        adapter: str | UnsetType | None = Unset,
        no_grad: bool | None = None,
    ) -> Any:
        """Returns all the outputs at once, nested as `inputs` is.

        The inputs are admitted as one item, with memory left for one backward. Nothing is learned
        from that backward. `adapter` and `no_grad` are as in `forward_micro_batches`.
        """
        coordinator = distributed.for_forward(
            self._model, self._data == "replicated", inputs, no_grad
        )
        return self._forward(coordinator, inputs, adapter, no_grad)

    def generate(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        adapter: str | UnsetType | None = Unset,
        **options: Any,
    ) -> Any:
        """Takes and returns what the model's own `generate` does, and keeps to the budget.

        Equal prompts are computed once, and finished rows are no longer computed. Rows that do not
        fit together run in waves. In one wave, the tokens are `generate`'s under the same seed.
        Under FSDP2 every rank must call this, if need be with no rows.

        Args:
            input_ids: `[B, T]`, padded on the left.
            attention_mask: `[B, T]`, with zeros for the padding.
            adapter: As in `forward_micro_batches`.
            options: The other arguments of `generate`.
        """
        coordinator = distributed.for_generate(self._model)
        with coordinator.propagating_errors():
            model = CausalLM(self._model, self._recompute)
            coordinator.read(model, (), {})
            outer = None if self._loop is None else self._loop.budget
            with closing(Budget(model.device, self.memory_budget, outer)) as budget:
                sampler = Sampler(model, coordinator, self._context, self._sampling, budget)
                given = {"input_ids": input_ids, "attention_mask": attention_mask, **options}
                return sampler.generate(given, adapter)

    def reduce(self, tensor: torch.Tensor, op: Reduction = ReduceOp.SUM) -> torch.Tensor:
        """Reduces a count or a metric in place over the model's ranks, which must all call it."""
        coordinator = distributed.for_reduce(self._model)
        with coordinator.propagating_errors():
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"reduce() expects a tensor; found {type(tensor).__name__}")
            coordinator.reduce(tensor, op)
        return tensor

    def map_logits(
        self,
        fn: Callable[..., torch.Tensor],
        hidden_states: torch.Tensor,
        *per_row: torch.Tensor,
        adapter: str | UnsetType | None = Unset,
    ) -> torch.Tensor:
        """Equals `fn(logits, *per_row)` for the model's logits of `hidden_states`.

        Only a few rows' logits exist at a time, and backward computes them again. Gradients reach
        the hidden states, the head, `per_row`, and any parameters that `fn` uses.

        Args:
            fn: Takes the logits of some rows and those rows of each `per_row`, and returns one
                tensor with a value for each row. It must treat rows apart. It runs several times on
                a row, so it must have no side effects.
            hidden_states: `[rows, H]` or `[B, T, H]`, from requests with `hidden_states=True`.
            per_row: Tensors whose shapes begin with `[rows]` or `[B, T]`.
            adapter: That of the hidden states' requests. It matters only if the head has one.
        """
        if self._is_classifier:
            raise ValueError(
                "map_logits() needs a vocabulary head, and this is a classification model. Ask for "
                "scores=True."
            )
        if torch.is_grad_enabled():
            require(Feature.GRADIENTS)
        loop_budget = None if self._loop is None else self._loop.budget
        return self._mapper.map(
            fn, hidden_states, per_row, adapter, self.memory_budget, loop_budget
        )

    def reset_profile(self) -> None:
        """Forgets the probes, the loss memory and the floors, in the profile's file too."""
        self._context.store.reset()
        self._context.profiler.reset()
        self._context.media.reset()
        self._sampling.reset()

    def _new_scheduler(
        self,
        requests: RequestBatch,
        coordinator: Coordinator,
        budget_bytes: int | None,
        outer: Scheduler | None,
    ) -> Scheduler:
        if any(request.grad for item in requests.items for request in item):
            require(Feature.GRADIENTS)
        self._context.store.load(requests.model.identity)
        self._mapper.note_adapters(requests)
        if requests.leaves_out_router_loss:
            self._context.warn_once(
                "The config has output_router_logits=True, but the router's auxiliary loss is in "
                "none of the outputs. Ask for router_logits=True, and add it to your loss."
            )
        return Scheduler(requests, coordinator, self._context, budget_bytes, outer)

    def _forward(
        self,
        coordinator: Coordinator,
        inputs: object = (),
        adapter: str | UnsetType | None = Unset,
        no_grad: bool | None = None,
    ) -> Any:
        """Runs one `forward()`. Without inputs, it only joins the other ranks' FSDP2 forwards."""
        with coordinator.propagating_errors():
            model = CausalLM(self._model, self._recompute)
            requests = RequestBatch.read(model, inputs, adapter, no_grad, as_one_item=True)
            coordinator.read(model, requests.items, {})
        with coordinator.propagating_errors():  # `read` may have changed which ranks take part
            scheduler = self._new_scheduler(requests, coordinator, self.memory_budget, self._loop)
            outcome: Outcome = "abandoned"
            try:
                outputs = scheduler.next_batch().outputs[0]
                self._mapper.note_gradient_scale(requests, coordinator.gradient_scale)
                outcome = "returned"
                return outputs
            finally:
                scheduler.close(outcome)

    def _end_suspended_loop(self) -> None:
        if self._loop is not None:
            self._loop.give_way()
            self._end_loop(self._loop)

    def _end_loop(self, scheduler: Scheduler | None) -> None:
        """Closes this loop's scheduler, unless a later loop has already done so."""
        if scheduler is not None and scheduler is self._loop:
            self._loop = None
            scheduler.close()

    def _iterate(
        self,
        requests: RequestBatch,
        coordinator: Coordinator,
        budget_bytes: int | None,
        yield_empty: bool,
    ) -> Generator[MicroBatch | None, None, None]:
        """Yields each micro-batch, and learns its peak memory when the caller resumes the loop.

        It first yields a None that the caller never sees. A generator that has not started runs no
        code when it is dropped, and the other ranks would then wait for this one in vain.
        """
        try:
            yield None
        except BaseException:
            coordinator.cancel()
            raise
        self._end_suspended_loop()
        coordinator.wait_for_ranks()
        with ExitStack() as stack:
            with coordinator.propagating_errors():
                scheduler = self._new_scheduler(requests, coordinator, budget_bytes, None)
            self._loop = scheduler
            stack.callback(self._end_loop, scheduler)
            stack.enter_context(coordinator.propagating_errors())
            scheduler.take_share()
            advance = stack.enter_context(
                _token_bar(scheduler.tokens, self._progress and coordinator.is_first)
            )
            owes_a_batch = yield_empty
            while coordinator.loop_goes_on(scheduler.has_items) or owes_a_batch:
                owes_a_batch = False
                if scheduler.has_items or yield_empty:
                    # A variable would keep the batch's outputs alive in this frame.
                    yield scheduler.next_batch()
                else:
                    # Under FSDP2, a rank without items still joins the other ranks' forwards.
                    scheduler.next_batch()
                if self._loop is not scheduler:
                    raise RuntimeError(
                        "This loop was ended by a later forward_micro_batches() on the same "
                        "TrainerRank. Inside a loop body, use forward()."
                    )
                advance(scheduler.learn())
            coordinator.finish()


def read_options(**given: Any) -> dict[str, Any]:
    """Checks and converts any of the arguments of `TrainerRank` that a trainer passes on."""
    options = dict(given)
    for name, value in given.items():
        if name in ("profile", "log"):
            options[name] = reading.file(name, value)
        elif name in ("progress", "share_prefixes"):
            options[name] = reading.flag(name, value)
        elif name == "max_child_tokens" and value is not None:
            options[name] = reading.integer(name, value, 1)
        elif name == "oom_retries":
            options[name] = reading.integer(name, value, 0)
        elif name == "offload":
            options[name] = Offload.parse(value)
        elif name == "recompute" and value not in ("auto", "model"):
            raise ValueError(f"recompute must be 'auto' or 'model'; found {value!r}")
    if options.get("log") is not None and options["log"] == options.get("profile"):
        raise ValueError(f"profile and log must be two files; both are {options['log']}")
    return options


def profile_store_of(rank: TrainerRank) -> ProfileStore:
    """For the trainers, whose checkpoints carry what their ranks have learned."""
    return rank._context.store


@contextmanager
def _token_bar(total: int, shown: bool) -> Iterator[Callable[[int], object]]:
    """Opens the bar of `progress=True`, and gives the function that advances it."""
    if not shown:
        yield lambda _: None
        return
    from tqdm.auto import tqdm  # slow to import, and it starts a thread

    # A bar inside another, such as one over the steps, is cleared when it ends.
    with tqdm(total=total, unit="tok", unit_scale=True, leave=None) as bar:
        yield bar.update
