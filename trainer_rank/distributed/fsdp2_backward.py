"""A micro-batch's graphs under FSDP2, kept apart from the caller's.

The caller's backward ends at a gate, which only takes the outputs' gradients. When it is over, each
child gets a backward of its own, in an order that all ranks share. So no loss can change which
collectives run, and each child's gradients are scattered before the next child's are made.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from trainer_rank.distributed.coordinator import Outputs
from trainer_rank.execution.replay import Replays
from trainer_rank.execution.runner import Runner
from trainer_rank.memory.monitor import MemoryMonitor
from trainer_rank.outputs import ForwardOutput, floating_tensors
from trainer_rank.planning.lockstep import AlignedForward
from trainer_rank.sharding.fsdp2 import Order
from trainer_rank.utils.precision import gradient_mode

Gradients = list[torch.Tensor | None]


@dataclass(eq=False)
class _Backward:
    slot: AlignedForward
    root: torch.Tensor
    order: Order
    replay: Callable[[], None] | None
    gradients: Gradients  # of its outputs; the root takes them from here

    @property
    def is_wanted(self) -> bool:
        return any(gradient is not None for gradient in self.gradients)


class DeferredBackward:
    """`on_backward` is called when a backward of the caller's, which reached the gate, is over."""

    def __init__(self, runner: Runner, on_backward: Callable[[], None]) -> None:
        self.share = 1.0  # by which the outputs' gradients are multiplied
        self.reached = False
        self._runner, self._on_backward = runner, on_backward
        self._backwards: list[_Backward] | None = []

    def forward(self, slots: Sequence[AlignedForward], monitor: MemoryMonitor) -> Outputs:
        runner = self._runner
        outputs: Outputs = {}
        replays = Replays(runner.model) if any(slot.child.replayed for slot in slots) else None
        for slot in slots:
            child = slot.child
            with nullcontext() if slot.is_dummy else monitor.child(), gradient_mode(child.grad):
                found = self._forward(slot, replays if child.replayed else None)
            if not slot.is_dummy:
                outputs.update(zip(child.tree.requests, found, strict=True))
        tensors = _differentiable(outputs.values())
        if not tensors:
            return outputs
        with gradient_mode(True):
            gated = _Gate.apply(_anchor(tensors[0].device), self, tensors)
        gated[0].grad_fn.register_prehook(monitor.backward_begins)
        swaps = dict(zip(map(id, tensors), gated, strict=True))
        return {request: _swapped(output, swaps) for request, output in outputs.items()}

    def wanted(self) -> list[bool]:
        return [one.is_wanted for one in self._unspent()]

    def backward(self, wanted: Sequence[bool]) -> None:
        """Of the children that some rank's loss wants."""
        backwards, sharding = self._unspent(), self._runner.model.sharding
        self.drop()
        for anyone in reversed(wanted):
            one = backwards.pop()
            if anyone and one.slot.replayed_somewhere:
                with sharding.forward():
                    self._replay(one)
            if anyone:
                sharding.backward(one.root, one.order, counts=one.is_wanted)

    def drop(self) -> None:
        self._backwards, self.reached = None, False

    def receive(self, gradients: Sequence[torch.Tensor | None]) -> None:
        scaled = (g if g is None or self.share == 1 else g * self.share for g in gradients)
        for one in self._unspent():
            one.gradients[:] = [next(scaled) for _ in one.gradients]
        self.reached = True
        # Last of all: FSDP2 has a callback too, if the loss has a plain forward of the model in it.
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(lambda: queue(self._on_backward))

    def _unspent(self) -> list[_Backward]:
        if self._backwards is None:
            raise RuntimeError(
                "Under FSDP2 a micro-batch gets exactly one backward, inside the loop body. Add "
                "its losses up first."
            )
        return self._backwards

    def _forward(self, slot: AlignedForward, replays: Replays | None) -> list[ForwardOutput]:
        with self._runner.model.sharding.forward() as order:
            hidden, found = self._runner.run_child(slot.child, replays)
        if slot.child.grad:
            tensors = _differentiable(found)
            gradients: Gradients = [None] * len(tensors)
            root = _Root.apply(_anchor(hidden.device), gradients, hidden, *tensors)
            replay = replays.latest() if replays else None
            self._unspent().append(_Backward(slot, root, order, replay, gradients))
        return found

    def _replay(self, one: _Backward) -> None:
        """A rank that has kept its child still has to join the others' all-gathers."""
        if one.replay is not None:
            one.replay()
        else:
            with gradient_mode(False):
                self._runner.run_child(one.slot.dummy, None)


def _anchor(device: torch.device) -> torch.Tensor:
    return torch.empty(0, device=device, requires_grad=True)


def _differentiable(outputs: Any) -> list[torch.Tensor]:
    return [t for output in outputs for t in floating_tensors(output) if t.requires_grad]


def _swapped(output: ForwardOutput, swaps: dict[int, torch.Tensor]) -> ForwardOutput:
    changes: dict[str, Any] = {n: swaps.get(id(value), value) for n, value in vars(output).items()}
    if (top := output.top_k) is not None:
        changes["top_k"] = top._replace(logprobs=swaps.get(id(top.logprobs), top.logprobs))
    return ForwardOutput(**changes)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _anchor: torch.Tensor, graphs: DeferredBackward, boxed: list[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        ctx.graphs = graphs
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in boxed)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, None, None]:
        ctx.graphs.receive(gradients)
        return None, None, None


class _Root(torch.autograd.Function):
    """Holds a child's graph but not its outputs, and their gradients no longer than needed."""

    @staticmethod
    def forward(
        ctx: Any,
        _anchor: torch.Tensor,
        gradients: Gradients,
        hidden: torch.Tensor,
        *_: torch.Tensor,
    ) -> torch.Tensor:
        ctx.gradients, ctx.shape = gradients, hidden.shape
        return hidden.new_zeros(())

    @staticmethod
    def backward(ctx: Any, one: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = ctx.gradients[:]
        ctx.gradients.clear()
        ignored = all(gradient is None for gradient in gradients)
        return None, None, one.new_zeros(ctx.shape) if ignored else None, *gradients
