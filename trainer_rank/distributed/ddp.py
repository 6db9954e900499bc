"""DDP. Its reducer wants a known number of steps, so the ranks run the module inside it, each at
its own pace, and the gradients are summed once, when the loop ends."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from trainer_rank.distributed.coordinator import Outputs
from trainer_rank.distributed.data_parallel import DataParallelCoordinator
from trainer_rank.distributed.ddp_gradients import Gradients, checksum
from trainer_rank.execution.weight_guard import WeightGuard
from trainer_rank.memory.free import free_bytes
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.outputs import floating_tensors
from trainer_rank.planning.batching import Items

# Models whose gradients still await their sum, and the backward that will sum each one's next.
_unsummed: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_summing: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


class DDPCoordinator(DataParallelCoordinator):
    def __init__(self, ddp: Any, replicated: bool) -> None:
        group, device = ddp.process_group, next(ddp.parameters()).device
        super().__init__(dist.get_process_group_ranks(group), [group], device, replicated)
        self._ddp = ddp

    @functools.cached_property
    def _trained(self) -> dict[str, nn.Parameter]:
        named, ignored = self._ddp.module.named_parameters(), self._ddp.parameters_to_ignore
        return {name: p for name, p in named if p.requires_grad and name not in ignored}

    def _begin_gradients(self) -> Gradients:
        unsummed = self._ddp in _unsummed
        self._check_weights(unsummed)
        # After a forward of the caller's that had no backward, the reducer would average ours.
        self._ddp.reducer._reset_state()
        gradients = Gradients(self._trained, self.rendezvous, self._ddp.process_group)
        gradients.keep_earlier_ones_once(unsummed)
        _unsummed.add(self._ddp)
        return gradients

    def _check_weights(self, in_doubt: bool) -> None:
        if not any(self.exchange("the start or end of a loop or backward", in_doubt)):
            return
        if len(set(self.exchange("the weights", checksum(self._trained)))) > 1:
            raise RuntimeError(
                "The ranks' weights differ. Under DDP, gradients are summed when the loop ends, so "
                "the optimizer must not step inside it, or after a loop that was left early."
            )


class DDPLoop(DDPCoordinator):
    def read(self, model: CausalLM, items: Items, terms: Mapping[str, Any]) -> None:
        super().read(model, items, {**terms, "the number of trained weights": len(self._trained)})
        self._in_step = terms["yield_empty"]
        self._gradients: Gradients | None = None

    def begin(
        self,
        items: Items,
        shares_prefixes: Callable[[], bool],
        completed: Sequence[int],
        room_bytes: Callable[[], int],
    ) -> list[int]:
        self._room_bytes = room_bytes
        mine = super().begin(items, shares_prefixes, completed, room_bytes)
        if any(self.exchange("the loop", any(one.grad for item in items for one in item))):
            self._weights = WeightGuard(self._trained)
            self._gradients = self._begin_gradients()
        return mine

    @property
    def sums(self) -> bool:
        return self._gradients is not None

    def another_round(self, has_items: bool) -> bool:
        self._check_still_open()
        if self._in_step:
            return any(self.exchange("the next micro-batch", has_items))
        self.rendezvous.check()
        return has_items

    def forwards_done(self, outputs: Outputs) -> None:
        if self._in_step:  # the body may have collectives of its own, which all must reach
            self.exchange("the loop body")

    def finish(self) -> None:
        self._sum()
        super().finish()

    def settle(self, error: Exception) -> None:
        super().settle(error)
        with suppress(RuntimeError), self.propagating_errors():
            self._sum()

    def _sum(self) -> None:
        if self._gradients is not None:
            if self._ddp not in _unsummed:
                raise RuntimeError(
                    "Another loop's gradients were summed inside this loop, and would count once "
                    "for each rank. Zero the gradients, and use forward() in a loop's body."
                )
            self._check_weights(self._weights.first_changed() is not None)
            self._gradients.sum(self._room_bytes())
            self._gradients = None
            _unsummed.discard(self._ddp)


class DDPForward(DDPCoordinator):
    """`forward()` needs the other ranks only for gradients, and only outside a loop's body."""

    def __init__(self, ddp: Any, replicated: bool, grad: bool) -> None:
        super().__init__(ddp, replicated)
        self._alone = not grad or bool(self._loops())
        self._share = 1.0

    def propagating_errors(self) -> AbstractContextManager[None]:
        return nullcontext() if self._alone else super().propagating_errors()

    def read(self, model: CausalLM, items: Items, terms: Mapping[str, Any]) -> None:
        self._inputs = None if self._loops() else self._describe(items)

    def forwards_done(self, outputs: Outputs) -> None:
        tensors = [t for one in outputs.values() for t in floating_tensors(one) if t.requires_grad]
        if not self._alone or (tensors and not self._loops()):
            self._share = self._weight(self.exchange("forward()", self._inputs, last=True))
        for tensor in tensors:
            tensor.register_hook(self._backward_reaches)

    def _loops(self) -> list[DDPLoop]:
        loops = (loop for loop in self.rendezvous.loops if isinstance(loop, DDPLoop))
        return [loop for loop in loops if loop._ddp is self._ddp]

    def _backward_reaches(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        task, loops = torch._C._current_graph_task_id(), self._loops()
        if loops and not any(loop.sums for loop in loops):
            raise RuntimeError(
                "Under DDP, a loop without gradients sums none, so its body cannot run a backward."
            )
        if not loops and _summing.get(self._ddp) != task:
            _summing[self._ddp] = task
            with self.rendezvous.propagating_errors():
                finish = functools.partial(self._sum, self._begin_gradients())
            torch.autograd.Variable._execution_engine.queue_callback(finish)
        return gradient if gradient is None or self._share == 1 else gradient * self._share

    def _sum(self, gradients: Gradients) -> None:
        with self.rendezvous.propagating_errors():
            gradients.sum(free_bytes(self._device))
        _unsummed.discard(self._ddp)
