"""Calls on a model under `DistributedDataParallel` (DDP)."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainer_rank.distributed.coordinator import Outputs
from trainer_rank.distributed.data_parallel import DataParallelCoordinator, Dummy
from trainer_rank.distributed.ddp_sums import (
    GradientSum,
    broadcast_buffers,
    broadcast_dummy,
    checksum,
)
from trainer_rank.distributed.rendezvous import Departure, Step
from trainer_rank.execution.guards import WeightGuard
from trainer_rank.memory.free import free_bytes
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.outputs import floating_tensors
from trainer_rank.planning.batching import Items
from trainer_rank.sharding.protocol import unwrap
from trainer_rank.utils import torch_internals
from trainer_rank.utils.private_names import Feature, require


class DDPCoordinator(DataParallelCoordinator):
    """Sums gradients over DDP's replicas, without using DDP's own reducer.

    That reducer needs every rank to run the same number of forwards and backwards, and our ranks
    have different numbers of micro-batches and children. So we run the module inside the wrapper,
    which needs no communication, and sum the gradients ourselves:

    1. `_begin_sum` prepares the gradients that the model already has, so that they count once.
    2. Each rank adds its own gradients, in any number of backwards.
    3. `_finish_sum` all-reduces them.

    Between the first step and the last, the ranks' gradients differ, and an optimizer step would
    make their weights differ too. Wherever that may have happened, we compare checksums of the
    weights. `DDPLoop` takes these steps around a whole loop, and `DDPForward` around one backward.
    """

    def __init__(self, ddp: DistributedDataParallel, replicated: bool) -> None:
        require(Feature.DDP)
        group, device = ddp.process_group, next(ddp.parameters()).device
        super().__init__(dist.get_process_group_ranks(group), [group], device, replicated)
        self._ddp = ddp

    @functools.cached_property
    def _trained(self) -> dict[str, nn.Parameter]:
        named, ignored = self._ddp.module.named_parameters(), self._ddp.parameters_to_ignore
        return {name: p for name, p in named if p.requires_grad and name not in ignored}

    def _dummies(self, model: CausalLM) -> list[Dummy]:
        return [*super()._dummies(model), broadcast_dummy(self._ddp.process_group, self._device)]

    def _begin_sum(self) -> GradientSum:
        was_left_unsummed = self._ddp in self._state.unsummed
        self._check_weights(in_doubt=was_left_unsummed)
        # After a forward of the caller's that had no backward, the reducer would average ours.
        torch_internals.reset_ddp_reducer(self._ddp)
        gradient_sum = GradientSum(self._trained, self._rendezvous, self._ddp.process_group)
        gradient_sum.begin(was_left_unsummed)
        self._state.unsummed.add(self._ddp)
        return gradient_sum

    def _finish_sum(self, gradient_sum: GradientSum, available_bytes: int) -> None:
        gradient_sum.finish(available_bytes)
        self._state.unsummed.discard(self._ddp)

    def _check_weights(self, in_doubt: bool) -> None:
        """Compares the ranks' weights, if any rank has a reason to doubt them."""
        if not any(self._exchange(Step.WEIGHTS_IN_DOUBT, in_doubt)):
            return
        if len(set(self._exchange(Step.WEIGHTS, checksum(self._trained)))) > 1:
            raise RuntimeError(
                "The ranks' weights differ. Under DDP, gradients are summed when the loop ends, so "
                "the optimizer must not step inside it, or after a loop that was left early."
            )


class DDPLoop(DDPCoordinator):
    """One `forward_micro_batches()` under DDP. The sum begins with the loop, and ends with it.

    The ranks wait for each other once before the first loop body, so that none adds a gradient if
    another refuses its items. From then on each goes at its own pace, and only looks before each
    micro-batch whether another has failed. With `yield_empty` they stay in lockstep instead,
    because the loop body may then have collectives of its own.
    """

    def __init__(self, ddp: DistributedDataParallel, replicated: bool) -> None:
        super().__init__(ddp, replicated)
        self._in_lockstep = False
        self._all_have_accepted = False  # every rank has checked its items, and refused none
        self._sum: GradientSum | None = None  # None if no rank has a request with gradients

    @property
    def sums_gradients(self) -> bool:
        return self._sum is not None

    def read(self, model: CausalLM, items: Items, settings: Mapping[str, object]) -> None:
        super().read(model, items, settings)
        counts = self._exchange(Step.COUNT_TRAINED, len(self._trained), last=True)
        self._check_alike("the number of trained weights", counts)
        self._in_lockstep = bool(settings["yield_empty"])

    def assign_items(
        self,
        items: Items,
        shares_prefixes: Callable[[], bool],
        completed: Sequence[int],
        available_bytes: Callable[[], int],
    ) -> list[int]:
        self._available_bytes = available_bytes
        own = super().assign_items(items, shares_prefixes, completed, available_bytes)
        has_gradients = any(request.grad for item in items for request in item)
        if any(self._exchange(Step.ANY_GRADIENTS, has_gradients)):
            broadcast_buffers(self._ddp, self._rendezvous, self._device)
            self._weights = WeightGuard(self._trained)
            self._sum = self._begin_sum()
        return own

    def another_round(self, has_items: bool) -> bool:
        self._check_still_open()
        if self._in_lockstep:
            return any(self._exchange(Step.NEXT_MICRO_BATCH, has_items))
        # Until all have accepted, this rank goes on to its own check even if another has refused.
        # The error can then list the refused items of both.
        if self._all_have_accepted:
            self._rendezvous.raise_if_any_failed()
        elif not has_items:
            self._wait_before_body()
        return has_items

    def forwards_done(self, outputs: Outputs) -> None:
        if self._in_lockstep or not self._all_have_accepted:
            self._wait_before_body()

    def finish(self) -> None:
        self._sum_gradients()
        super().finish()

    def settle(self, error: Exception) -> None:
        """Also sums the gradients of the items that were completed before the failure."""
        super().settle(error)
        with suppress(RuntimeError), self.propagating_errors():  # `error` is the one to raise
            self._sum_gradients()

    def _wait_before_body(self) -> None:
        """Raises if any rank has refused its items, or failed in this micro-batch's forwards."""
        self._exchange(Step.LOOP_BODY)
        self._all_have_accepted = True

    def _sum_gradients(self) -> None:
        if self._sum is None:
            return
        if self._ddp not in self._state.unsummed:
            raise RuntimeError(
                "Another loop's gradients were summed inside this loop, and would count once "
                "for each rank. Zero the gradients, and use forward() in a loop's body."
            )
        self._check_weights(in_doubt=self._weights.first_changed() is not None)
        self._finish_sum(self._sum, self._available_bytes())
        self._sum = None


class DDPForward(DDPCoordinator):
    """One `forward()` under DDP, which needs the other ranks only to sum its gradients.

    Without gradients, a rank may call it alone. In a loop's body it also may, because the loop sums
    whatever its backward adds. Otherwise every rank must call it. A hook on the outputs then begins
    the sum when a backward first reaches them, and the end of that backward finishes the sum.

    `grad` is a first guess at whether any request has gradients. It decides whether the other ranks
    are told of an error in the inputs, and `read` then replaces it with the truth.
    """

    def __init__(self, ddp: DistributedDataParallel, replicated: bool, grad: bool) -> None:
        super().__init__(ddp, replicated)
        self._alone = not grad or bool(self._open_loops())
        self._description: str | None = None
        self._scale = 1.0

    def propagating_errors(self) -> AbstractContextManager[None]:
        return nullcontext() if self._alone else super().propagating_errors()

    def read(self, model: CausalLM, items: Items, settings: Mapping[str, object]) -> None:
        if self._open_loops():
            return
        if modes := [request.grad for item in items for request in item]:
            self._alone = not any(modes)
        self._description = self._describe(items)
        if not self._alone:
            self._warm_up(model)
            with self.propagating_errors():
                broadcast_buffers(self._ddp, self._rendezvous, self._device)

    def forwards_done(self, outputs: Outputs) -> None:
        tensors = [t for one in outputs.values() for t in floating_tensors(one) if t.requires_grad]
        if not self._alone:
            descriptions = self._exchange(Step.FORWARD, self._description, last=True)
            self._scale = self._gradient_scale(descriptions)
        for tensor in tensors:
            tensor.register_hook(self._on_output_gradient)

    def _open_loops(self) -> list[DDPLoop]:
        loops = (loop for loop in self._rendezvous.loops if isinstance(loop, DDPLoop))
        return [loop for loop in loops if loop._ddp is self._ddp]

    @property
    def gradient_scale(self) -> float | None:
        return None if self._alone else self._scale

    def _on_output_gradient(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        loops = self._open_loops()
        if not loops:
            self._sum_when_this_backward_ends()
        elif not any(loop.sums_gradients for loop in loops):
            raise RuntimeError(
                "Under DDP, a loop without gradients sums none, so its body cannot run a backward."
            )
        return gradient if gradient is None or self._scale == 1 else gradient * self._scale

    def _sum_when_this_backward_ends(self) -> None:
        backward = torch_internals.current_backward_id()
        if self._state.summing_backward.get(self._ddp) == backward:
            return  # it has already reached another output, of this call or of another
        self._state.summing_backward[self._ddp] = backward
        with self._rendezvous.propagating_errors():
            gradient_sum = self._begin_sum()
        next_round = self._rendezvous.round

        def give_up() -> None:
            if self._rendezvous.round == next_round:  # the others are still waiting for the sum
                self._rendezvous.leave(Departure.BACKWARD)

        def finish() -> None:
            if_dropped.detach()
            with self._rendezvous.propagating_errors():
                self._finish_sum(gradient_sum, free_bytes(self._device))

        # A backward that fails drops its callbacks without calling them.
        if_dropped = weakref.finalize(finish, give_up)
        torch_internals.call_after_backward(finish)


# MERGED Sums the gradients that `map_logits` gives to a head under DDP.


def before_head_backward(
    model: nn.Module, replicated: bool, hidden: Tensor, forward_scale: float | None
) -> Callable[[], float] | None:
    """What to call when backward reaches the head's logits of `hidden`. None without DDP.

    The call returns the factor for the head's gradients. `forward_scale` is the `gradient_scale` of
    the `forward()` that made `hidden`, if that had gradients.
    """
    ddp = unwrap(model).ddp
    return None if ddp is None else _DDPHead(ddp, replicated, hidden, forward_scale).on_backward


class _DDPHead(DDPForward):
    """In a loop's body there is nothing to do, because the loop sums whatever backward adds.

    After `forward()`, backward reaches the head before it reaches that call's outputs, so the sum
    has to begin here. Inputs that all the ranks repeat must also count only once in the head's
    gradient, as they do in the rest of the model's.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        replicated: bool,
        hidden: Tensor,
        forward_scale: float | None,
    ) -> None:
        super().__init__(ddp, replicated, True)
        self._head_scale = 1.0
        self._checksum: str | None = None
        if replicated and not self._open_loops():
            if forward_scale is not None:
                self._head_scale = forward_scale
            else:  # the ranks have not compared their inputs, so they compare the hidden states
                self._checksum = checksum({"hidden_states": hidden.contiguous()})

    def on_backward(self) -> float:
        self._on_output_gradient(None)
        if self._checksum is None:
            return self._head_scale
        with self.propagating_errors():
            return self._gradient_scale(self._exchange(Step.MAP_LOGITS, self._checksum))
