"""Calls on a model under `fully_shard` (FSDP2)."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import nn

from trainer_rank.distributed.coordinator import Coordinator, DataParallelCoordinator, Outputs
from trainer_rank.distributed.fsdp2_backward import DeferredBackward
from trainer_rank.distributed.fsdp2_recovery import AnotherRankRanOutOfMemory, StorePeers
from trainer_rank.distributed.rendezvous import Rendezvous, Step
from trainer_rank.execution.guards import WeightGuard
from trainer_rank.execution.runner import Runner
from trainer_rank.memory.tracker import MemoryMonitor
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.trials import sample_tokens
from trainer_rank.planning.balance import AlignedForward, align_forwards, outline
from trainer_rank.planning.batching import Items
from trainer_rank.planning.plan import Child, ForwardKey
from trainer_rank.sharding.fsdp2 import FSDP2Sharding
from trainer_rank.sharding.fsdp2_state import device_of, mesh_of

_DUMMY_TOKENS = 2  # with one token, some models would take their path for decoding
# What a loop's body can do that every rank must join, in the order in which they are joined.
_JOINED_STEPS = Step.FORWARD_IN_BODY, Step.BACKWARD

# For each set of ranks, the graphs that await a backward, which may come after their call has
# returned. Their key is the round in which their forwards began, which is the same on every rank.
_deferred: WeakKeyDictionary[Rendezvous, WeakValueDictionary[int, DeferredBackward]]
_deferred = WeakKeyDictionary()

# For each `DeferredBackward` that a backward has reached, its key in `_deferred`, and whether each
# of its children got a gradient.
_Reached = Sequence[tuple[int, Sequence[bool]]]


class FSDP2Coordinator(DataParallelCoordinator):
    """Keeps the ranks in lockstep, although each has its own items, memory and loss.

    Under FSDP2, every forward and backward gathers weights from all ranks. So all of them must run
    the same number of forwards, with the same adapters and gradient modes, and then the same
    backwards in the same order. For each micro-batch:

    1. Each rank plans its own children. In `align_forwards` the ranks exchange those plans, and
       each puts a dummy forward wherever another rank has a child and it has none.
    2. `fits_on_all_ranks` asks whether that still fits. If not, the scheduler plans again.
    3. `run` makes the aligned forwards, and returns outputs that are cut off from the model's
       graphs by a `DeferredBackward`. If one rank runs out of memory, all go back to step 1.
    4. The caller's backward only collects the outputs' gradients. When it ends, the ranks exchange
       which children got any, and all of them run those children's backwards.

    A rank whose loop body is over, or that had none, waits for the next micro-batch in `_exchange`.
    From there it joins any `forward()` or backward that the other ranks' bodies still make.

    This class decides what runs, and `FSDP2Sharding` runs each forward and backward. `FSDP2Loop`
    and `FSDP2Forward` add how the two kinds of call begin and end.
    """

    def __init__(self, module: nn.Module, replicated: bool) -> None:
        mesh = mesh_of(module)
        ranks = mesh.mesh.flatten().tolist()
        super().__init__(ranks, mesh.get_all_groups(), device_of(module), replicated)
        self._module = module
        self._peers = StorePeers(self._rendezvous, module)
        self._deferred = _deferred.setdefault(self._rendezvous, WeakValueDictionary())
        self._forward_keys: set[ForwardKey] = set()  # of all ranks
        self._aligned: Sequence[AlignedForward] = ()
        self._scale = 1.0  # of the outputs' gradients

    def forward_keys(self, own: Set[ForwardKey]) -> Set[ForwardKey]:
        return self._forward_keys

    def align_forwards(self, runner: Runner, children: Sequence[Child]) -> Sequence[AlignedForward]:
        everyone = self._rendezvous.exchange(Step.PLANS, outline(children))
        tokens = sample_tokens(runner.model, _DUMMY_TOKENS)
        self._aligned = align_forwards(children, everyone, tokens, runner.packed)
        return self._aligned

    def fits_on_all_ranks(self, fits: bool) -> bool:
        return all(self._rendezvous.exchange(Step.ADMISSION, fits))

    def run(
        self, runner: Runner, children: Sequence[Child], monitor: MemoryMonitor
    ) -> Outputs | None:
        number, loop = self._rendezvous.round, self._open_loop()
        deferred = DeferredBackward(runner, self._scale, self._after_the_callers_backward)
        try:
            outputs = deferred.forward(self._aligned, monitor)
            self._peers.exchange(Step.END_OF_FORWARDS, None, last=loop is None)
        except AnotherRankRanOutOfMemory:
            return None
        self._deferred[number] = deferred
        if loop is not None:
            loop.deferred.append(deferred)
        return outputs

    def ran_out_of_memory(self) -> None:
        self._rendezvous.gather(Step.OUT_OF_MEMORY)

    def _exchange(self, step: Step, value: Any = None, *, last: bool = False) -> list[Any]:
        """Inside a loop, first joins each forward and backward that other ranks are waiting for.

        If `step` is itself one of those, the result has only the values of the ranks at that step.
        """
        while True:
            messages, loop = self._rendezvous.gather(step, value, last=last), self._open_loop()
            steps = {message.step for message in messages}
            joined = next((wanted for wanted in _JOINED_STEPS if wanted in steps), None)
            if loop is None or joined is None:
                self._rendezvous.expect_one_step(messages)
                return [message.value for message in messages]
            values = [message.value for message in messages if message.step is joined]
            if joined is step:
                return values
            with self.propagating_errors():
                if joined is Step.BACKWARD:
                    loop.joined_a_backward = True
                    self._backward(values)
                else:
                    loop.join_forward(FSDP2Forward(loop._module, self._replicated, values))

    def _prepare(self, model: CausalLM, forward_keys: Sequence[Sequence[ForwardKey]]) -> None:
        """Connects the model to the other ranks, and checks that it has all their adapters."""
        assert isinstance(model.sharding, FSDP2Sharding)
        model.sharding.peers = self._peers
        self._forward_keys = {(name, grad) for theirs in forward_keys for name, grad in theirs}
        with self.propagating_errors():
            for adapter, _ in self._forward_keys:
                model.adapters.learn(adapter)

    def _run_each_collective(self, model: CausalLM, elements: int) -> None:
        assert isinstance(model.sharding, FSDP2Sharding)
        super()._run_each_collective(model, elements)
        model.sharding.run_each_collective(elements)

    def _open_loop(self) -> "FSDP2Loop | None":
        """The innermost FSDP2 loop that is open on these ranks, over this model or another."""
        for loop in reversed(self._rendezvous.loops):
            if isinstance(loop, FSDP2Loop):
                return loop
        return None

    def _after_the_callers_backward(self) -> None:
        reached = [
            (number, deferred.has_gradients())
            for number, deferred in self._deferred.items()
            if deferred.was_reached
        ]
        if reached:  # otherwise an earlier callback of the same backward has run them
            with self.propagating_errors():
                self._backward(self._exchange(Step.BACKWARD, reached))

    def _backward(self, everyone: Sequence[_Reached]) -> None:
        """Runs the backward of each child that got a gradient on any rank, the latest first."""
        reached = [dict(theirs) for theirs in everyone]
        for number in sorted({number for theirs in reached for number in theirs}, reverse=True):
            deferred = self._deferred.get(number)
            if deferred is None:
                raise RuntimeError(
                    "Another rank runs a backward through outputs that this one has let go. Under "
                    "FSDP2, every rank must take the backward of a forward() outside a loop."
                )
            by_rank = (theirs[number] for theirs in reached if number in theirs)
            deferred.backward([any(of_child) for of_child in zip(*by_rank, strict=True)])
        self._rendezvous.exchange(Step.END_OF_BACKWARD, last=self._open_loop() is None)


class FSDP2Loop(FSDP2Coordinator):
    """One `forward_micro_batches()` under FSDP2. It goes on while any rank has items.

    `join_forward` must run a `forward()` without inputs, under the coordinator that it is given.
    That is how this rank joins a `forward()` in another rank's loop body.
    """

    def __init__(
        self, module: nn.Module, replicated: bool, join_forward: Callable[[Coordinator], object]
    ) -> None:
        super().__init__(module, replicated)
        self.join_forward = join_forward
        # The latest graphs. Another rank may need their backward after our caller dropped them.
        self.deferred: list[DeferredBackward] = []
        self.joined_a_backward = False
        self._weights: WeightGuard | None = None

    def read(self, model: CausalLM, items: Items, settings: Mapping[str, object]) -> None:
        super().read(model, items, settings)
        self._prepare(model, self._exchange(Step.FORWARD_KEYS, _forward_keys(items)))

    def loop_goes_on(self, has_items: bool) -> bool:
        self._check_still_open()
        any_has_items = any(self._exchange(Step.NEXT_MICRO_BATCH, has_items))
        self._drop_graphs()
        return any_has_items

    def align_forwards(self, runner: Runner, children: Sequence[Child]) -> Sequence[AlignedForward]:
        if self._weights is None:  # not sooner, because FSDP2's first forward may move the shards
            parameters = runner.model.parameters.items()
            self._weights = WeightGuard({name: p for name, p in parameters if p.requires_grad})
        return super().align_forwards(runner, children)

    def finish(self) -> None:
        stepped = self._weights is not None and self._weights.first_changed() is not None
        everyone = self._exchange(Step.WEIGHTS, [stepped, self.joined_a_backward])
        stepped_by_rank, joined_by_rank = zip(*everyone, strict=True)
        if any(stepped_by_rank) and any(joined_by_rank):
            raise RuntimeError(
                "The weights changed while some rank had no backward of its own, so its shards "
                "missed that step. Under FSDP2, the optimizer must not step inside the loop."
            )
        super().finish()

    def close(self) -> None:
        self._drop_graphs()
        super().close()

    def _drop_graphs(self) -> None:
        while self.deferred:
            self.deferred.pop().drop()


class FSDP2Forward(FSDP2Coordinator):
    """One `forward()` under FSDP2.

    Outside a loop, every rank must call it. In the body of a loop over the same model, any rank
    may, and the others join with dummy forwards. On a rank that only joins, `joining` has the
    forward keys of the ranks that made the call.
    """

    def __init__(
        self, module: nn.Module, replicated: bool, joining: Sequence[Sequence[ForwardKey]] = ()
    ) -> None:
        super().__init__(module, replicated)
        self._joining = joining

    def read(self, model: CausalLM, items: Items, settings: Mapping[str, object]) -> None:
        loop, own = self._open_loop(), _forward_keys(items)
        if loop is not None and loop._module is self._module:
            if self._joining:
                self._prepare(model, self._joining)
            else:
                self._prepare(model, self._exchange(Step.FORWARD_IN_BODY, own))
            return
        everyone = self._exchange(Step.FORWARD, [own, self._describe(items)], last=True)
        forward_keys, descriptions = zip(*everyone, strict=True)
        if loop is None:
            self._scale = self._gradient_scale(descriptions)
        self._warm_up(model)
        self._prepare(model, forward_keys)


class FSDP2Generate(FSDP2Coordinator):
    """One `generate()` under FSDP2, which every rank must call. Its loop is over the model's
    forwards, and goes on while any rank has one."""

    def read(self, model: CausalLM, items: Items, settings: Mapping[str, object]) -> None:
        self._exchange(Step.GENERATE)
        self._warm_up(model)
        self._prepare(model, ())

    def loop_goes_on(self, has_items: bool) -> bool:
        return any(self._peers.exchange(Step.NEXT_TOKEN, has_items, last=not has_items))


def _forward_keys(items: Items) -> list[ForwardKey]:
    return sorted({(request.adapter, request.grad) for item in items for request in item})
