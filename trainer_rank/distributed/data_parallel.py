"""What DDP and FSDP2 have in common."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from trainer_rank.distributed.coordinator import Coordinator, Reduction
from trainer_rank.distributed.fsdp2_backward import DeferredBackward
from trainer_rank.distributed.fsdp2_peers import EarlierCalls
from trainer_rank.distributed.rendezvous import Departure, Rendezvous, Step
from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.memory.free import free_bytes
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.planning.balance import assign_to_ranks
from trainer_rank.planning.batching import Items
from trainer_rank.planning.plan import TimeModel
from trainer_rank.utils import interrupts
from trainer_rank.utils.private_names import Feature, require

# MERGED Makes NCCL allocate its buffers before free memory is read.
#
# NCCL takes its memory from the driver, outside PyTorch's allocator. It makes a communicator at a
# process group's first collective, and connects each of its algorithms when a collective first
# chooses that one. Left alone, that would be in the first backward or the first sum of gradients,
# when our own micro-batches have filled the card.


# Runs one collective on this many float32 zeros.
Dummy = Callable[[int], object]

# NCCL chooses its algorithm by the size of the message, so the sizes run from small to large.
_LARGEST_BYTES, _SIZE_RATIO = 64 * 2**20, 8
_FREE_FRACTION = 4  # a dummy takes up to twice its size, and NCCL needs some too


def warm_up(dummies: Sequence[Dummy], rendezvous: Rendezvous, device: torch.device) -> None:
    """Runs each dummy at several sizes. Every rank must call this, with the same dummies."""
    ranks = len(rendezvous.ranks)
    room_bytes = min(_LARGEST_BYTES, free_bytes(device) // _FREE_FRACTION)
    with interrupts.held():
        largest_bytes = min(rendezvous.exchange(Step.WARM_UP, room_bytes))
        share = max(1, largest_bytes // torch.float32.itemsize // ranks)  # each rank's elements
        while share:
            for dummy in dummies:
                dummy(share * ranks)
            share //= _SIZE_RATIO


def all_reduce_dummy(group: dist.ProcessGroup, device: torch.device) -> Dummy:
    def dummy(elements: int) -> None:
        dist.all_reduce(torch.zeros(elements, dtype=torch.float32, device=device), group=group)

    return dummy


# MERGED What has to outlive a call, kept in one object for each process group.


@dataclass(frozen=True)
class GroupState:
    """The state of one set of ranks, which all their models and `TrainerRank`s have in common.

    A coordinator lasts for one call, but a backward can come after its call has returned, and two
    `TrainerRank`s can train one model. Nothing here keeps a model or a graph alive.
    """

    rendezvous: Rendezvous
    # The models whose collectives have all been run once.
    warmed_up: WeakSet[nn.Module] = field(default_factory=WeakSet)
    # DDP: the models whose gradients are still each rank's own part of a sum.
    unsummed: WeakSet[nn.Module] = field(default_factory=WeakSet)
    # DDP: for each model, the id of the latest backward that will sum its gradients when it ends.
    summing_backward: WeakKeyDictionary[nn.Module, int] = field(default_factory=WeakKeyDictionary)
    # FSDP2: the graphs that await a backward, by the rendezvous round in which their forwards
    # began. That number is the same on every rank.
    deferred: WeakValueDictionary[int, DeferredBackward] = field(
        default_factory=WeakValueDictionary
    )
    # FSDP2: for each model, the collectives that its next passes are expected to make.
    earlier_calls: WeakKeyDictionary[nn.Module, EarlierCalls] = field(
        default_factory=WeakKeyDictionary
    )


# By the default process group first, so that `destroy_process_group()` lets the states go.
_states: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], GroupState]]
_states = WeakKeyDictionary()


def group_state(ranks: Sequence[int]) -> GroupState:
    """The state of these global ranks, which is made on first use."""
    assert dist.group.WORLD is not None
    known, key = _states.setdefault(dist.group.WORLD, {}), tuple(sorted(ranks))
    if key not in known:
        known[key] = GroupState(Rendezvous(key))
    return known[key]


_DIGEST_BYTES = 8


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
        self._state = group_state(ranks)
        self._rendezvous = self._state.rendezvous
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
        # Ranks with different active adapters have different time models, so one serves them all.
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
            with_prefixes = all(self._exchange(Step.ASSIGN_ITEMS, any(items) and shares_prefixes()))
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
        """In a model's first call on all ranks. Gloo, which serves the CPU, keeps no buffers."""
        if self._device.type != "cpu" and model.module not in self._state.warmed_up:
            warm_up(self._dummies(model), self._rendezvous, self._device)
            self._state.warmed_up.add(model.module)

    def _dummies(self, model: CausalLM) -> list[Dummy]:
        """One for each collective that calls on this model can make."""
        return [all_reduce_dummy(group, self._device) for group in self._groups]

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
            for array in (request.tokens, spec.targets, spec.output_mask, spec.support):
                if array is not None:
                    digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()
