"""FSDP2. Every rank joins every forward and backward, with a filler if it has nothing of its own.

A rank whose loop body is over, or that had none, waits for the next micro-batch in `exchange`. From
there it joins whatever the others' bodies still do: a `forward()`, or a backward.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from torch import nn

from trainer_rank.distributed.coordinator import Coordinator, Outputs
from trainer_rank.distributed.data_parallel import DataParallelCoordinator
from trainer_rank.distributed.fsdp2_backward import DeferredBackward
from trainer_rank.distributed.rendezvous import Rendezvous
from trainer_rank.execution.runner import Runner
from trainer_rank.execution.weight_guard import WeightGuard
from trainer_rank.memory.monitor import MemoryMonitor
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.self_check import sample_tokens
from trainer_rank.planning.batching import Items
from trainer_rank.planning.lockstep import AlignedForward, align_forwards, outline
from trainer_rank.planning.plan import Child, ForwardKey
from trainer_rank.sharding.fsdp2 import Sharding
from trainer_rank.sharding.fsdp2_state import mesh_of

_FORWARD, _BACKWARD = "forward() in a loop's body", "a backward"
_OUT_OF_MEMORY = "a forward that ran out of memory"
_DUMMY_TOKENS = 2  # one would take some models' path for decoding

# By a number that the ranks share. Their outputs own them, and so does the loop's current round.
_graphs: weakref.WeakKeyDictionary[Rendezvous, weakref.WeakValueDictionary[int, DeferredBackward]]
_graphs = weakref.WeakKeyDictionary()


class _Again(Exception):
    """Another rank's forward ran out of memory."""


class FSDP2Coordinator(DataParallelCoordinator):
    def __init__(self, module: Any, replicated: bool) -> None:
        mesh, device = mesh_of(module), module._get_fsdp_state()._device
        super().__init__(mesh.mesh.flatten().tolist(), mesh.get_all_groups(), device, replicated)
        self._module = module
        self._graphs = _graphs.setdefault(self.rendezvous, weakref.WeakValueDictionary())
        self._forward_keys: set[ForwardKey] = set()
        self._slots: Sequence[AlignedForward] = ()
        self._share = 1.0

    def exchange(self, step: str, value: Any = None, *, last: bool = False) -> list[Any]:
        """In a loop's body, a forward or a backward gets the values of the ranks that want it."""
        while True:
            messages, loop = self.rendezvous.gather(step, value, last=last), self._loop()
            steps = {message.step for message in messages}
            joined = next((one for one in (_FORWARD, _BACKWARD) if one in steps), None)
            if loop is None or joined is None:
                self.rendezvous.expect_one_step(messages)
                return [message.value for message in messages]
            values = [message.value for message in messages if message.step == joined]
            if joined == step:
                return values
            with self.propagating_errors():
                if joined == _BACKWARD:
                    loop.joined_a_backward = True
                    self._backward(values)
                else:
                    loop.join_forward(FSDP2Forward(loop._module, self._replicated, values))

    def forward_keys(self, own: Set[ForwardKey]) -> Set[ForwardKey]:
        return self._forward_keys

    def align_forwards(self, runner: Runner, children: Sequence[Child]) -> Sequence[AlignedForward]:
        everyone = self.rendezvous.exchange("the plans", outline(children))
        tokens = sample_tokens(runner.model, _DUMMY_TOKENS)
        self._slots = align_forwards(children, everyone, tokens, runner.packed)
        return self._slots

    def all_can(self, fits: bool) -> bool:
        return all(self.rendezvous.exchange("admission", fits))

    def run(
        self, runner: Runner, children: Sequence[Child], monitor: MemoryMonitor
    ) -> Outputs | None:
        graphs, number = (
            DeferredBackward(runner, self._after_the_callers_backward),
            self.rendezvous.round,
        )
        try:
            outputs = graphs.forward(self._slots, monitor)
            _meet(self.rendezvous, "the end of the forwards", None, last=self._loop() is None)
        except _Again:
            return None
        graphs.share, self._graphs[number] = self._share, graphs
        if loop := self._loop():
            loop.held.append(graphs)
        return outputs

    def ran_out_of_memory(self) -> None:
        self.rendezvous.gather(_OUT_OF_MEMORY)

    def _adopt(self, model: CausalLM, everyone: Sequence[Sequence[ForwardKey]]) -> None:
        assert isinstance(model.sharding, Sharding)
        rendezvous = self.rendezvous
        model.sharding.meet = lambda step, value: _meet(rendezvous, step, value)
        self._forward_keys = {(adapter, grad) for theirs in everyone for adapter, grad in theirs}
        with self.propagating_errors():
            for adapter, _ in self._forward_keys:
                model.adapters.learn(adapter)

    def _loop(self) -> "FSDP2Loop | None":
        loops = (loop for loop in reversed(self.rendezvous.loops) if isinstance(loop, FSDP2Loop))
        return next(loops, None)

    def _after_the_callers_backward(self) -> None:
        wanted = {number: one.wanted() for number, one in self._graphs.items() if one.reached}
        if wanted:  # or an earlier callback of this backward has seen to them
            with self.propagating_errors():
                self._backward(self.exchange(_BACKWARD, wanted))

    def _backward(self, everyone: Sequence[Mapping[str, list[bool]]]) -> None:
        for number in sorted({key for theirs in everyone for key in theirs}, key=int, reverse=True):
            if (graphs := self._graphs.get(int(number))) is None:
                raise RuntimeError(
                    "Another rank runs a backward through outputs that this one has let go. Under "
                    "FSDP2, every rank must take the backward of a forward() outside a loop."
                )
            flags = (theirs[number] for theirs in everyone if number in theirs)
            graphs.backward([any(slot) for slot in zip(*flags, strict=True)])
        self.rendezvous.exchange("the end of a backward", last=self._loop() is None)


class FSDP2Loop(FSDP2Coordinator):
    """`join_forward` runs a `forward()` without inputs under the coordinator that it is given."""

    def __init__(
        self, module: nn.Module, replicated: bool, join_forward: Callable[[Coordinator], object]
    ) -> None:
        super().__init__(module, replicated)
        self.join_forward = join_forward
        self.held: list[DeferredBackward] = []
        self.joined_a_backward = False
        self._weights: WeightGuard | None = None

    def read(self, model: CausalLM, items: Items, terms: Mapping[str, Any]) -> None:
        super().read(model, items, terms)
        self._adopt(model, self.exchange("the adapters", _forward_keys(items)))

    def another_round(self, has_items: bool) -> bool:
        self._check_still_open()
        more = any(self.exchange("the next micro-batch", has_items))
        self._drop_held()
        return more

    def align_forwards(self, runner: Runner, children: Sequence[Child]) -> Sequence[AlignedForward]:
        if self._weights is None:  # no sooner: FSDP2 may move the shards at its first forward
            parameters = runner.model.parameters.items()
            self._weights = WeightGuard({name: p for name, p in parameters if p.requires_grad})
        return super().align_forwards(runner, children)

    def finish(self) -> None:
        stepped = self._weights is not None and self._weights.first_changed() is not None
        everyone = self.exchange("the weights", [stepped, self.joined_a_backward])
        if all(map(any, zip(*everyone, strict=True))):
            raise RuntimeError(
                "The weights changed while some rank had no backward of its own, so its shards "
                "missed that step. Under FSDP2, the optimizer must not step inside the loop."
            )
        super().finish()

    def close(self) -> None:
        self._drop_held()
        super().close()

    def _drop_held(self) -> None:
        while self.held:
            self.held.pop().drop()


class FSDP2Forward(FSDP2Coordinator):
    """`asked` has the other ranks' kinds, when this one is only joining them."""

    def __init__(self, module: nn.Module, replicated: bool, asked: list[Any] | None = None) -> None:
        super().__init__(module, replicated)
        self._asked = asked

    def read(self, model: CausalLM, items: Items, terms: Mapping[str, Any]) -> None:
        loop = self._loop()
        if loop is not None and loop._module is self._module:
            self._adopt(model, self._asked or self.exchange(_FORWARD, _forward_keys(items)))
            return
        everyone = self.exchange(
            "forward()", [_forward_keys(items), self._describe(items)], last=True
        )
        kinds, descriptions = zip(*everyone, strict=True)
        self._share = self._weight(descriptions) if loop is None else 1.0
        self._adopt(model, kinds)


def _forward_keys(items: Items) -> list[ForwardKey]:
    return sorted({(one.adapter, one.grad) for item in items for one in item})


def _meet(rendezvous: Rendezvous, step: str, value: Any, *, last: bool = False) -> list[Any]:
    messages = rendezvous.gather(step, value, last=last)
    if any(message.step == _OUT_OF_MEMORY for message in messages):
        raise _Again
    rendezvous.expect_one_step(messages)
    return [message.value for message in messages]
