"""Calls on a model under `DistributedDataParallel` (DDP).

DDP's own reducer needs every rank to run the same number of forwards and backwards, and our ranks
have different numbers of micro-batches and children. So we run the module inside the wrapper, which
needs no communication, and sum the gradients ourselves: `DDPLoop` around a whole loop, and
`DDPForward` around one backward.

The sum cannot overlap with the last backward, as DDP's does, because only the loop body knows which
backward is the last. It may take another, whose sum would count the first one's gradient once for
each rank. It may also read `.grad`, run a collective of its own, raise, or leave a parameter
unused. Summing a copy would take the gradients' memory a second time.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainer_rank.distributed.coordinator import DataParallelCoordinator, Outputs
from trainer_rank.distributed.rendezvous import Departure, Step
from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.execution.guards import WeightGuard
from trainer_rank.inputs import ForwardInput
from trainer_rank.memory.free import free_bytes
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.outputs import differentiable_tensors
from trainer_rank.planning.batching import Items
from trainer_rank.sharding.fsdp2_collectives import union_of_masks, until_gloo_releases
from trainer_rank.sharding.wrappers import unwrap
from trainer_rank.utils import interrupts, torch_internals
from trainer_rank.utils.keys import digest
from trainer_rank.utils.private_names import Feature, require
from trainer_rank.utils.sizes import format_bytes

_LARGEST_BUCKET_BYTES = 25 * 2**20  # DDP's own default
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# These outlive a call, because a backward can come after its call has returned, and two
# `TrainerRank`s can train one model. The first has the models whose gradients are still each rank's
# own part of a sum. The second has the id of each model's latest backward that sums when it ends.
_unsummed: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_summing_backward: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


class DDPCoordinator(DataParallelCoordinator):
    """Sums gradients over DDP's replicas, in place on `.grad`.

    1. `_begin_sum` prepares the gradients that the model already has, so that they count once.
    2. Each rank adds its own gradients, in any number of backwards.
    3. `_finish_sum` all-reduces them.

    Between the first step and the last, the ranks' gradients differ, and an optimizer step would
    make their weights differ too. Wherever that may have happened, we compare checksums of the
    weights.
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

    @torch.no_grad()
    def _begin_sum(self) -> None:
        """Changes the gradients that are already there, so that the sum counts them once.

        - If they are equal on all ranks, they have been reduced before. Only the first rank keeps
          them.
        - If they differ because an earlier sum was never finished, they are its terms, and stay.
        - Otherwise they come from the caller's own backward under `no_sync`. They are divided by
          the number of ranks, so that the sum averages them as DDP's next backward would have.
        """
        was_left_unsummed = self._ddp in _unsummed
        self._check_weights(in_doubt=was_left_unsummed)
        # After a forward of the caller's that had no backward, the reducer would average ours.
        torch_internals.reset_ddp_reducer(self._ddp)
        earlier = {name: p.grad for name, p in self._trained.items() if p.grad is not None}
        are_equal = len(set(self._exchange(Step.EARLIER_GRADIENTS, checksum(earlier)))) == 1
        for gradient in earlier.values():
            if are_equal and not self.is_first:
                gradient.zero_()
            elif not are_equal and not was_left_unsummed:
                gradient.div_(len(self._rendezvous.ranks))
        _unsummed.add(self._ddp)

    @torch.no_grad()
    def _finish_sum(self, available_bytes: int) -> None:
        """All-reduces the gradients. A parameter that no rank used gets none, as in one process."""
        parameters = self._used_on_any_rank()
        missing_bytes = sum(p.nbytes for p in parameters if p.grad is None)
        if missing_bytes > available_bytes:
            raise TrainerRankMemoryError(
                f"The other ranks' gradients need {format_bytes(missing_bytes)} here, and "
                f"{format_bytes(available_bytes)} is left.",
                predicted_peak_bytes=missing_bytes,
                usable_limit_bytes=available_bytes,
                suggestion="Raise memory_budget, or train fewer parameters, as with LoRA.",
            )
        gradients = []
        for p in parameters:
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
            gradients.append(p.grad)
        # The buffer takes at most half of what is left, in case the backend makes a copy of it.
        total_bytes = sum(gradient.nbytes for gradient in gradients)
        own_bytes = min(_LARGEST_BUCKET_BYTES, total_bytes, (available_bytes - missing_bytes) // 2)
        device = gradients[0].device if gradients else None
        buffer = torch.empty(own_bytes, dtype=torch.uint8, device=device)
        # This is the last chance to report a failure, so everything has been allocated before it.
        with interrupts.held():
            bucket_bytes = min(self._exchange(Step.BUCKET_SIZE, own_bytes))
            for bucket in _buckets(gradients, bucket_bytes):
                _all_reduce(bucket, buffer, self._ddp.process_group)
        _unsummed.discard(self._ddp)

    def _used_on_any_rank(self) -> list[nn.Parameter]:
        """The parameters that have a gradient somewhere. Each rank sends its own as a bit mask."""
        parameters = list(self._trained.values())
        own = sum(1 << index for index, p in enumerate(parameters) if p.grad is not None)
        used = union_of_masks(self._exchange(Step.SUM_GRADIENTS, hex(own)))
        return [p for index, p in enumerate(parameters) if used >> index & 1]

    def _check_weights(self, in_doubt: bool) -> None:
        """Compares the ranks' weights, if any rank has a reason to doubt them."""
        if not any(self._exchange(Step.WEIGHTS_IN_DOUBT, in_doubt)):
            return
        if len(set(self._exchange(Step.WEIGHTS, checksum(self._trained)))) > 1:
            raise RuntimeError(
                "The ranks' weights differ. Under DDP, gradients are summed when the loop ends, so "
                "the optimizer must not step inside it, or after a loop that was left early."
            )

    def _broadcast_buffers(self) -> None:
        """Gives every rank the first one's buffers, as DDP does before a forward with gradients.

        A buffer whose shape or type differs among the ranks is left alone.
        """
        ddp = self._ddp
        if not ddp.broadcast_buffers:
            return
        buffers = {
            f"{name} {list(buffer.shape)} {buffer.dtype}": buffer
            for name, buffer in ddp.module.named_buffers()
            if name not in ddp.parameters_to_ignore and buffer.numel()
        }
        with interrupts.held():
            first, *others = self._exchange(Step.BUFFERS, list(buffers))
            common = set(first).intersection(*others)
            for description in first:
                if description not in common:
                    continue
                # Writing to `.data` leaves the version alone, which a graph may have saved.
                values = buffers[description].data
                dense = values.to(self._device).contiguous()
                self._broadcast(dense.view(-1).view(torch.uint8))
                if dense is not values:
                    values.copy_(dense)

    def _broadcast(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, group=self._ddp.process_group, group_src=0)

    def _run_each_collective(self, model: CausalLM, elements: int) -> None:
        super()._run_each_collective(model, elements)
        self._broadcast(self._zeros(elements))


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
        self.sums_gradients = False  # some rank has a request with gradients, and the sum is open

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
        if any(self._exchange(Step.ANY_GRADIENTS, _has_gradients(items))):
            self._broadcast_buffers()
            self._weights = WeightGuard(self._trained)
            self._begin_sum()
            self.sums_gradients = True
        return own

    def loop_goes_on(self, has_items: bool) -> bool:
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
        if not self.sums_gradients:
            return
        if self._ddp not in _unsummed:
            raise RuntimeError(
                "Another loop's gradients were summed inside this loop, and would count once "
                "for each rank. Zero the gradients, and use forward() in a loop's body."
            )
        self._check_weights(in_doubt=self._weights.first_changed() is not None)
        self._finish_sum(self._available_bytes())
        self.sums_gradients = False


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
        if any(items):
            self._alone = not _has_gradients(items)
        self._description = self._describe(items)
        if not self._alone:
            self._warm_up(model)
            with self.propagating_errors():
                self._broadcast_buffers()

    def forwards_done(self, outputs: Outputs) -> None:
        if not self._alone:
            descriptions = self._exchange(Step.FORWARD, self._description, last=True)
            self._scale = self._gradient_scale(descriptions)
        for tensor in differentiable_tensors(outputs.values()):
            tensor.register_hook(self._on_output_gradient)

    @property
    def gradient_scale(self) -> float | None:
        return None if self._alone else self._scale

    def head_callback(self, hidden: Tensor, forward_scale: float | None) -> Callable[[], float]:
        """What `before_head_backward` returns.

        After `forward()`, backward reaches the head before it reaches that call's outputs, so the
        sum has to begin there. Inputs that all the ranks repeat must also count only once in the
        head's gradient, as they do in the rest of the model's.
        """
        scale, summed = 1.0, None
        if self._replicated and not self._open_loops():
            if forward_scale is not None:
                scale = forward_scale
            else:  # the ranks have not compared their inputs, so they compare the hidden states
                summed = checksum({"hidden_states": hidden.contiguous()})

        def on_backward() -> float:
            self._ensure_a_sum()
            if summed is None:
                return scale
            with self.propagating_errors():
                return self._gradient_scale(self._exchange(Step.MAP_LOGITS, summed))

        return on_backward

    def _open_loops(self) -> list[DDPLoop]:
        loops = self._rendezvous.loops
        return [loop for loop in loops if isinstance(loop, DDPLoop) and loop._ddp is self._ddp]

    def _on_output_gradient(self, gradient: Tensor | None) -> Tensor | None:
        self._ensure_a_sum()
        return gradient if gradient is None or self._scale == 1 else gradient * self._scale

    def _ensure_a_sum(self) -> None:
        """From inside a backward, sees to it that a loop or this backward sums what it adds."""
        loops = self._open_loops()
        if not loops:
            self._sum_when_this_backward_ends()
        elif not any(loop.sums_gradients for loop in loops):
            raise RuntimeError(
                "Under DDP, a loop without gradients sums none, so its body cannot run a backward."
            )

    def _sum_when_this_backward_ends(self) -> None:
        backward = torch_internals.current_backward_id()
        if _summing_backward.get(self._ddp) == backward:
            return  # it has already reached another output, of this call or of another
        _summing_backward[self._ddp] = backward
        with self._rendezvous.propagating_errors():
            self._begin_sum()
        next_round = self._rendezvous.round

        def give_up() -> None:
            if self._rendezvous.round == next_round:  # the others are still waiting for the sum
                self._rendezvous.leave(Departure.BACKWARD)

        def finish() -> None:
            if_dropped.detach()
            with self._rendezvous.propagating_errors():
                self._finish_sum(free_bytes(self._device))

        # A backward that fails drops its callbacks without calling them.
        if_dropped = weakref.finalize(finish, give_up)
        torch_internals.call_after_backward(finish)


def seems_to_need_gradients(inputs: object, no_grad: object) -> bool:
    """The guess that `DDPForward` starts with, for arguments that have not been checked yet.

    It goes by the requests that can be seen without raising, and without using up an iterator.
    """

    def grad(flag: object, default: bool) -> bool:
        return not flag if isinstance(flag, int | np.bool_) else default

    default = grad(no_grad, torch.is_grad_enabled())
    modes: list[bool] = []
    waiting, visited = [inputs], set()
    while waiting:
        part = waiting.pop()
        if isinstance(part, ForwardInput):
            modes.append(grad(part.no_grad, default))
        elif isinstance(part, list | tuple) and id(part) not in visited:  # it may contain itself
            visited.add(id(part))
            waiting += part
    return any(modes) if modes else default


def before_head_backward(
    model: nn.Module, replicated: bool, hidden: Tensor, forward_scale: float | None
) -> Callable[[], float] | None:
    """What `map_logits` calls when backward reaches the logits of `hidden`. None without DDP.

    The call returns the factor for the head's gradients. `forward_scale` is the `gradient_scale` of
    the `forward()` that made `hidden`, if that had gradients.
    """
    ddp = unwrap(model).ddp
    if ddp is None:
        return None
    return DDPForward(ddp, replicated, grad=True).head_callback(hidden, forward_scale)


def _has_gradients(items: Items) -> bool:
    return any(request.grad for item in items for request in item)


def checksum(tensors: Mapping[str, Tensor]) -> str:
    """Sums each tensor's bits as integers, so the order of the additions does not matter."""
    sums = []
    for tensor in tensors.values():
        integer = _INTEGER_OF_SIZE[tensor.element_size()]
        sums.append(tensor.detach().to_dense().view(integer).sum(dtype=integer).long())
    return digest((list(tensors), torch.stack(sums).tolist() if sums else []))


def _buckets(gradients: Sequence[Tensor], bucket_bytes: int) -> Iterator[list[Tensor]]:
    """Groups small gradients of one type. A large one is alone, and is summed without a copy."""
    bucket: list[Tensor] = []
    filled_bytes = 0
    for gradient in sorted(gradients, key=lambda tensor: (str(tensor.dtype), tensor.nbytes)):
        overflows = filled_bytes + gradient.nbytes > bucket_bytes
        if bucket and (overflows or gradient.dtype != bucket[0].dtype):
            yield bucket
            bucket, filled_bytes = [], 0
        bucket.append(gradient)
        filled_bytes += gradient.nbytes
    if bucket:
        yield bucket


def _all_reduce(bucket: Sequence[Tensor], buffer: Tensor, group: dist.ProcessGroup) -> None:
    """Sums the bucket's gradients in place, in one collective. Several go through `buffer`."""

    def sum_in_place(dense: Tensor) -> None:
        with until_gloo_releases(dense):
            dist.all_reduce(dense.detach(), group=group)  # an alias, so that its end shows

    if len(bucket) == 1:
        dense = bucket[0].contiguous()
        sum_in_place(dense)
        bucket[0].copy_(dense)
        return
    flat = buffer[: sum(gradient.nbytes for gradient in bucket)].view(bucket[0].dtype)
    pieces = flat.split([gradient.numel() for gradient in bucket])
    views = [piece.view(gradient.shape) for piece, gradient in zip(pieces, bucket, strict=True)]
    torch_internals.copy_each(views, bucket)
    sum_in_place(flat)
    torch_internals.copy_each(bucket, views)
