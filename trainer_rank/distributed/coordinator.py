"""What one call needs from the other ranks, and the part of it that DDP and FSDP2 share."""

import hashlib
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from trainer_rank.distributed.rendezvous import Departure, Rendezvous, Step, rendezvous_of
from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.execution.runner import Runner
from trainer_rank.memory.free import free_bytes
from trainer_rank.memory.tracker import MemoryMonitor
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.outputs import ForwardOutput
from trainer_rank.planning.balance import AlignedForward, assign_to_ranks
from trainer_rank.planning.batching import Items
from trainer_rank.planning.plan import Child, ForwardKey, TimeModel
from trainer_rank.requests import Request
from trainer_rank.utils import interrupts
from trainer_rank.utils.private_names import Feature, require

Outputs = dict[Request, ForwardOutput]
Reduction = dist.ReduceOp | dist.ReduceOp.RedOpType

_DIGEST_BYTES = 8
_LARGEST_WARM_UP_BYTES = 64 * 2**20
_WARM_UP_SIZE_RATIO = 8
_WARM_UP_FREE_FRACTION = 4  # a collective takes up to twice its size, and NCCL needs some too

# For each set of ranks, the models whose collectives have all been run once.
_warmed_up: WeakKeyDictionary[Rendezvous, WeakSet[nn.Module]] = WeakKeyDictionary()


class Coordinator:
    """Keeps data-parallel ranks in agreement during one call. This base class serves one process.

    Every rank runs the whole model on its own whole items. A coordinator only decides which items
    those are, when the ranks wait for each other, and how their gradients are summed. It is no
    place to share one request between GPUs: tokens, activations and carried state never pass from
    rank to rank through it, and planning, attention and chunks all assume one device.

    `TrainerRank` and `Scheduler` call these methods wherever other ranks could matter, and so do no
    communication themselves. Each call gets a new coordinator. A loop goes:

    1. `read`, in `forward_micro_batches()` itself.
    2. `wait_for_ranks`, `assign_items` and `forward_keys` when the generator starts, or `cancel` if
       it never does.
    3. For each micro-batch: `loop_goes_on`; `align_forwards` and `fits_on_all_ranks`, until every
       rank's plan fits; `run`; and `forwards_done`. The caller's loop body follows.
    4. `finish` if the generator was exhausted, and `close` in any case.

    `forward()` is `read`, and then one micro-batch without `loop_goes_on`.
    """

    rank: int | None = None  # the global rank, if the model is distributed

    @property
    def is_first(self) -> bool:
        """Whether this is the rank that shows the progress bar."""
        return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0

    def propagating_errors(self) -> AbstractContextManager[None]:
        """A block whose errors are raised on every rank."""
        return nullcontext()

    def read(self, model: CausalLM, items: Items, settings: Mapping[str, object]) -> None:
        """Takes the call's checked inputs, and the arguments that all ranks must have alike."""

    def wait_for_ranks(self) -> None:
        """Waits until every rank has started its generator, and raises if one never will."""

    def cancel(self) -> None:
        """Called if the generator is closed or dropped before it has started."""

    def assign_items(
        self,
        items: Items,
        shares_prefixes: Callable[[], bool],
        completed: Sequence[int],
        available_bytes: Callable[[], int],
    ) -> list[int]:
        """Opens the loop, and returns the indices of the items that this rank must run.

        Args:
            items: All the items that this rank was passed.
            shares_prefixes: Says whether common prefixes are computed once, which decides how much
                work an item is. It may run the self-check.
            completed: The scheduler's list of yielded items, which grows as the loop goes on.
            available_bytes: Says how much the call may still allocate.
        """
        return list(range(len(items)))

    def loop_goes_on(self, has_items: bool) -> bool:
        """Whether the loop goes on to another micro-batch, which may be empty on this rank."""
        return has_items

    def forward_keys(self, own: Set[ForwardKey]) -> Set[ForwardKey]:
        """The adapters and gradient modes that this rank may have to run, given its own items'."""
        return own

    def align_forwards(self, runner: Runner, children: Sequence[Child]) -> Sequence[AlignedForward]:
        """The forwards that all ranks must make together, if the engine has that rule."""
        return ()

    def fits_on_all_ranks(self, fits: bool) -> bool:
        """Whether the aligned forwards fit on every rank that takes part in them."""
        return fits

    def run(
        self, runner: Runner, children: Sequence[Child], monitor: MemoryMonitor
    ) -> Outputs | None:
        """Runs the forwards. Returns None if another rank ran out of memory, so all must retry."""
        return runner.run(children, monitor)

    def ran_out_of_memory(self) -> None:
        """Tells the ranks that depend on this one that its `run` ran out of memory."""

    def forwards_done(self, outputs: Outputs) -> None:
        """Called just before a micro-batch is handed to the caller."""

    @property
    def gradient_scale(self) -> float | None:
        """After a `forward()`, the factor on its gradients, if the ranks have agreed on one."""
        return None

    def finish(self) -> None:
        """Called when this rank has no more micro-batches."""

    def close(self) -> None:
        """Called once when the call ends, however it ends."""

    def reduce(self, tensor: torch.Tensor, op: Reduction) -> None:
        """Reduces the tensor in place over the model's ranks."""


class DataParallelCoordinator(Coordinator):
    """The part of coordinating ranks that does not depend on the engine.

    It checks that the ranks make the same call, assigns replicated items to them, tracks whether
    the loop is open, and implements `reduce()`. All agreement goes through the ranks' `Rendezvous`.
    `DDPCoordinator` and `FSDP2Coordinator` add how forwards run and how gradients are summed.

    Args:
        ranks: The global ranks that have the model.
        groups: The process group along each dimension of the mesh that those ranks form.
        device: The device that the groups' collectives take tensors on.
        replicated: Whether every rank passes the same inputs.
    """

    def __init__(
        self,
        ranks: Sequence[int],
        groups: Sequence[dist.ProcessGroup],
        device: torch.device,
        replicated: bool,
    ) -> None:
        require(Feature.RANKS)
        self._rendezvous = rendezvous_of(ranks)
        self.rank = self._rendezvous.rank
        self._groups, self._device, self._replicated = groups, device, replicated
        self._completed: Sequence[int] = ()
        self._time = TimeModel()
        self._loop_number = 0  # the same on every rank, and different for every loop

    @property
    def is_first(self) -> bool:
        return self.rank == self._rendezvous.ranks[0]

    def propagating_errors(self) -> AbstractContextManager[None]:
        return self._rendezvous.propagating_errors()

    def read(self, model: CausalLM, items: Items, settings: Mapping[str, object]) -> None:
        own = [settings, self._describe(items), model.time]
        all_settings, inputs, times = zip(*self._exchange(Step.LOOP, own, last=True), strict=True)
        for name in settings:
            self._check_alike(name, [theirs[name] for theirs in all_settings])
        hint = ' If each rank brings its own, pass data="local".'
        self._check_alike("inputs", inputs, hint)
        # All ranks must find the same assignment of items, but their time models may differ, as
        # when they have different adapters active. So the first rank's serves them all.
        self._time = TimeModel(*times[0])
        self._warm_up(model)
        self._loop_number = self._rendezvous.round

    def wait_for_ranks(self) -> None:
        self._rendezvous.wait_for_start(self._loop_number)

    def cancel(self) -> None:
        self._rendezvous.cancel_start(self._loop_number)

    def assign_items(
        self,
        items: Items,
        shares_prefixes: Callable[[], bool],
        completed: Sequence[int],
        available_bytes: Callable[[], int],
    ) -> list[int]:
        self._completed = completed
        rendezvous = self._rendezvous
        own = list(range(len(items)))
        if self._replicated and items:
            # Every rank computes the same assignment, so no indices are sent.
            shares_here = shares_prefixes() if any(items) else False
            with_prefixes = all(self._exchange(Step.ASSIGN_ITEMS, shares_here))
            assignment = assign_to_ranks(items, len(rendezvous.ranks), with_prefixes, self._time)
            own = assignment[rendezvous.ranks.index(rendezvous.rank)]
        rendezvous.loops.append(self)
        return own

    def finish(self) -> None:
        self._exchange(Step.END_OF_LOOP, last=True)
        self._rendezvous.loops.remove(self)

    def settle(self, error: Exception) -> None:
        """With replicated inputs, gives a memory error all ranks' completed and refused items."""
        if not self._replicated:
            return
        refused = error.refused_indices if isinstance(error, TrainerRankMemoryError) else ()
        everyone = self._rendezvous.exchange(Step.SETTLE, [self._completed, refused], last=True)
        if isinstance(error, TrainerRankMemoryError):
            all_completed, all_refused = zip(*everyone, strict=True)
            error.completed_indices = tuple(sorted(set().union(*all_completed)))
            error.refused_indices = tuple(sorted(set().union(*all_refused)))

    def close(self) -> None:
        if self in self._rendezvous.loops:
            self._rendezvous.leave(Departure.LOOP_BODY)

    def reduce(self, tensor: torch.Tensor, op: Reduction) -> None:
        # NCCL takes only dense tensors on its device, and Gloo has no average.
        averages = op == dist.ReduceOp.AVG
        if averages and not tensor.is_floating_point():
            raise TypeError(f"an average needs a floating tensor; found {tensor.dtype}")
        values = tensor.detach().to(self._device).contiguous()
        own = [str(tensor.dtype), list(tensor.shape)]
        everyone = self._exchange(Step.REDUCE, own)
        if any(theirs != own for theirs in everyone):
            found = [f"{dtype} of shape {shape}" for dtype, shape in everyone]
            raise ValueError(f"reduce() expects one type and shape on every rank; found {found}")
        # The exchange above may join whole backwards, which is too long to hold an interrupt for.
        with interrupts.held():
            self._rendezvous.exchange(Step.ALL_REDUCE)
            for group in self._groups:
                dist.all_reduce(values, dist.ReduceOp.SUM if averages else op, group)
        if averages:
            values.div_(len(self._rendezvous.ranks))
        tensor.detach().copy_(values)

    def _exchange(self, step: Step, value: Any = None, *, last: bool = False) -> list[Any]:
        """`Rendezvous.exchange`, at the steps where FSDP2 may have to join other work first."""
        return self._rendezvous.exchange(step, value, last=last)

    def _warm_up(self, model: CausalLM) -> None:
        """In a model's first call, makes NCCL allocate its buffers before free memory is read.

        NCCL takes its memory from the driver, outside PyTorch's allocator. It makes a communicator
        at a process group's first collective, and connects each of its algorithms when a collective
        first chooses that one, by the size of its message. Left alone, that would be in the first
        backward or sum of gradients, when our own micro-batches have filled the card. So every
        collective runs here at several sizes. Gloo, which serves the CPU, keeps no buffers.
        """
        warmed_up = _warmed_up.setdefault(self._rendezvous, WeakSet())
        if self._device.type == "cpu" or model.module in warmed_up:
            return
        rank_count = len(self._rendezvous.ranks)
        room_bytes = min(_LARGEST_WARM_UP_BYTES, free_bytes(self._device) // _WARM_UP_FREE_FRACTION)
        with interrupts.held():
            largest_bytes = min(self._rendezvous.exchange(Step.WARM_UP, room_bytes))
            elements_per_rank = max(1, largest_bytes // torch.float32.itemsize // rank_count)
            while elements_per_rank:
                self._run_each_collective(model, elements_per_rank * rank_count)
                elements_per_rank //= _WARM_UP_SIZE_RATIO
        warmed_up.add(model.module)

    def _run_each_collective(self, model: CausalLM, elements: int) -> None:
        """Runs each collective that calls on this model can make, on so many zeros."""
        for group in self._groups:
            dist.all_reduce(self._zeros(elements), group=group)

    def _zeros(self, elements: int) -> torch.Tensor:
        return torch.zeros(elements, dtype=torch.float32, device=self._device)

    def _check_alike(self, name: str, values: Sequence[object], hint: str = "") -> None:
        ranks = self._rendezvous.ranks
        for rank, value in zip(ranks, values, strict=True):
            if value != values[0]:
                raise ValueError(
                    f"{name} must be the same on every rank, but rank {ranks[0]} has "
                    f"{values[0]!r} and rank {rank} has {value!r}.{hint}"
                )

    def _check_still_open(self) -> None:
        if self not in self._rendezvous.loops:
            raise RuntimeError("This loop was ended by a failure on some rank. Start a new one.")

    def _describe(self, items: Items) -> str | None:
        """A short text that is equal on ranks with equal inputs, or None if they may differ."""
        return f"{len(items)} items with digest {_digest(items)}" if self._replicated else None

    def _gradient_scale(self, descriptions: Sequence[str | None]) -> float:
        """The factor on a gradient from `forward()`, so that inputs all ranks have count once."""
        repeated = self._replicated and len(set(descriptions)) == 1
        return 1 / len(descriptions) if repeated else 1.0


def _digest(items: Items) -> str:
    digest = hashlib.blake2b(digest_size=_DIGEST_BYTES)
    for item in items:
        for request in item:
            spec = request.spec
            options = spec.kinds, spec.sizes, spec.temperature, request.adapter, request.grad
            digest.update(repr((request.item, request.place, options)).encode())
            for array in (request.keys, spec.targets, spec.output_mask, spec.support):
                if array is not None:
                    digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()
