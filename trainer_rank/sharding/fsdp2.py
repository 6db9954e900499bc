"""One child's forward and backward under FSDP2.

A head that is a unit by itself is reduced at the end of backward. One that is sharded together with
the final norm, as accelerate does it, is reduced first.
"""

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import GradientEdge

from trainer_rank.cost.child_memory import UnshardedBytes
from trainer_rank.cost.media_memory import WholeBytes
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.sharding.base import ForwardOrder, Sharding
from trainer_rank.sharding.fsdp2_collectives import (
    Collectives,
    Kind,
    Peers,
    check_room_for_a_dummy,
    union_of_masks,
)
from trainer_rank.sharding.fsdp2_state import ParameterGroup, TrainedParameter, Units
from trainer_rank.utils import interrupts
from trainer_rank.utils.cleanup import release_failed_backward
from trainer_rank.utils.keys import digest
from trainer_rank.utils.patching import Patch, patched
from trainer_rank.utils.torch_internals import is_reentrant_checkpoint

# Tells the passes of `whole` from a child's, so that each kind expects its own collectives.
_WHOLE = "whole"
# A reduce-scatter has its input, Gloo's copy of that, and the input of the one before it.
_REDUCE_BUFFERS = 3


class FSDP2Sharding(Sharding):
    """The `Sharding` of a model under `fully_shard`: it runs each child as one whole FSDP2 step.

    FSDP2 expects one forward of the root module, and then one backward from its logits. We run
    several forwards before any backward, and apply the head ourselves after the root has returned.
    So each child starts and ends with all weights sharded, and goes through these steps:

    1. `forward()` gives FSDP2 an empty record of the order in which its units run. Each unit is
       gathered, run and resharded, except those that hold the head's weights, which stay gathered.
    2. `enter_head` gathers what the head still lacks, and the caller projects the rows it needs.
       When the `forward()` block ends, the head is resharded too.
    3. `backward` puts that forward's record back, gathers the head again, and runs the backward.
       Each unit's gradients are reduce-scattered as a sum, where FSDP2 would average them.

    A multimodal model's encoders run as often as each rank has media, so their units cannot gather
    themselves. `whole` gathers them all at once and takes their hooks off, and `whole_backward`
    gathers them again and reduces their gradients, with zeros from a rank that had none.

    FSDP2 prefetches as it always does, because the ranks usually meet only before and after each
    pass. `peers` hears of every collective in between, so that a rank which fails can finish the
    pass with dummies. `FSDP2Coordinator` sets `peers`, and decides which children the ranks run
    together. FSDP2's settings are the user's own again after every block.
    """

    def __init__(
        self, modules: Sequence[nn.Module], head: nn.Module, embeddings: nn.Module
    ) -> None:
        self._units = units = Units(modules, head)
        self.peers = Peers()
        self._takes_turns = False
        self._largest_gather_bytes = max(group.gathered_bytes for group in units.groups)
        self.gathered = _unsharded_bytes(units, embeddings)
        self.signature = (digest(units.signature()),)
        self.head_unhooked = units.head_unhooked()
        self.head_outline = [*self.head_unhooked, *units.dummy_head_weights()]
        self.input_dtype = units.input_dtype

    @property
    def interrupted(self) -> bool:
        return self.peers.interrupted

    def on_any_rank(self, value: bool) -> bool:
        return self.peers.on_any_rank(value)

    def gradient_bytes(self, parameter: torch.Tensor) -> int:
        return self._units.padded_shard_bytes(parameter)

    def run_each_collective(self, elements: int) -> None:
        """Runs an all-gather and a reduce-scatter of so many zeros on each process group in use."""
        distinct: dict[tuple[Kind, dist.ProcessGroup], Collectives] = {}
        for group in self._units.groups:
            real = group.collectives()
            distinct["all-gather", real.gather_group] = real
            distinct["reduce-scatter", real.scatter_group] = real
        for (kind, _), real in distinct.items():
            real.run_dummy(kind, elements, torch.float32)

    @contextmanager
    def forward(self, kind: str | None = None) -> Iterator[ForwardOrder]:
        if self._takes_turns:
            self.on_any_rank(True)
        grad = torch.is_grad_enabled()
        # FSDP2 keeps the tensors that it first gathers into, so they must not be inference tensors.
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            order = self._units.new_forward_order()
            with self._one_pass([*order, self._units.not_in_backward()]):
                self._begin(kind, is_backward=False)
                yield order
                self._end()

    def enter_head(self, hidden: torch.Tensor) -> torch.Tensor:
        units = self._units
        for group in units.groups:
            if group not in units.head_groups:  # one may have been prefetched, and never run
                group.reshard()
        for group in units.head_groups:  # a unit inside the head has not run yet
            group.gather()
        return hidden.to(units.head_input_dtype or hidden.dtype)

    def backward(
        self,
        loss: torch.Tensor,
        order: ForwardOrder,
        *,
        ignored: Set[int] = frozenset(),
        only: Sequence[GradientEdge] | None = None,
    ) -> None:
        units = self._units
        with self._one_pass(order):
            groups = units.groups_that_ran()
            gradients = _MatchedGradients(groups, loss, ignored)
            units.prepare_gradient_types()
            gathered = [p.gathered for group in groups for p in group.trained_parameters()]
            inputs: Any = None if only is None else [*only, *gathered]
            gradients.expect(self._begin(gradients.reachable(), is_backward=True))
            self._finish_backward(loss, gradients, units.begin_head_backward, inputs)

    @contextmanager
    def in_turns(self, join: Callable[[], object]) -> Iterator[None]:
        with patched([(vars(self), "_takes_turns", True)]):
            yield
        while self.on_any_rank(False):
            join()

    def without_collectives(self) -> list[Patch]:
        return self._units.only_casting()

    @contextmanager
    def whole(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        with self.forward(_WHOLE), patched(self.without_collectives()):
            for group in self._units.groups_with(modules):
                group.gather()
            yield

    def whole_backward(self, modules: Iterable[nn.Module], loss: torch.Tensor) -> None:
        units = self._units
        with self._one_pass([*units.new_forward_order(), *self.without_collectives()]):
            groups = units.groups_with(modules)
            gradients = _MatchedGradients(groups, loss, frozenset())
            units.prepare_gradient_types()
            everyone = self._begin([_WHOLE, gradients.reachable()], is_backward=True)
            gradients.expect(reachable for _, reachable in everyone)
            for group in groups:
                group.gather()
            self._finish_backward(loss, gradients, units.begin_root_backward)

    def whole_bytes(self, modules: Iterable[nn.Module], trained: Set[nn.Module]) -> WholeBytes:
        groups = self._units.groups_with(modules)
        weights = [group.gathered_bytes for group in groups]
        gradients = [group.gradient_bytes(trained) for group in groups]
        return WholeBytes(
            weights=sum(weights),
            gathering=max(weights, default=0),
            gradients=sum(gradients),
            reducing=_REDUCE_BUFFERS * max(gradients, default=0),
        )

    @contextmanager
    def probing(self, aliases: Mapping[int, nn.Parameter]) -> Iterator[None]:
        """Collectives only allocate in this block, so each rank may probe on its own."""
        with patched([(vars(self), "peers", Peers()), *self._units.aliased(aliases)]):
            try:
                yield
            finally:
                self._units.drop_gathered_gradients()

    @contextmanager
    def _one_pass(self, more: Sequence[Patch]) -> Iterator[None]:
        """A block from before `_begin` to after `_end`, which leaves every weight sharded."""
        units = self._units
        settings = [*more, *units.summing_settings()]
        collectives = self._collectives()
        try:
            with patched([*settings, *collectives]):
                yield
        except BaseException as error:
            self._finish_with_dummies(error)
            raise

    def _begin(self, value: Any = None, *, is_backward: bool) -> list[Any]:
        self._units.reshard()
        # A rank that cannot even hold a dummy must say so while the others can still hear it.
        check_room_for_a_dummy(self._largest_gather_bytes, self._units.device)
        return self.peers.begin(value, is_backward=is_backward)

    def _finish_backward(
        self,
        loss: torch.Tensor,
        gradients: "_MatchedGradients",
        tell_fsdp2: Callable[[], None],
        inputs: Any = None,
    ) -> None:
        try:
            with (
                patched(group.before_reducing(gradients.fill) for group in self._units.groups),
                loss.register_hook(lambda _: tell_fsdp2()),
            ):
                loss.backward(inputs=inputs)
        except BaseException:
            loss.detach_()  # the dummies may need the activations' memory
            release_failed_backward()
            raise
        gradients.drop_unused(self._end(gradients.used()))

    def _end(self, value: Any = None) -> list[Any]:
        self._units.reshard()
        return self.peers.end(value)

    @interrupts.held()
    def _finish_with_dummies(self, error: BaseException) -> None:
        """Joins the collectives that other ranks have started, and makes FSDP2 usable again."""
        calls = self.peers.abandon()
        self._units.recover()
        if calls and isinstance(error, torch.OutOfMemoryError):
            traceback.clear_frames(error.__traceback__)  # they hold the activations
        with suppress(RuntimeError):  # `error` is the one to raise
            for call in calls:
                collectives = self._units.groups[call.group].collectives()
                collectives.run_dummy(call.kind, call.elements, getattr(torch, call.dtype))

    def _collectives(self) -> list[Patch]:
        """Patches that announce every collective to `peers`, or simulate it if there are none."""
        patches: list[Patch] = []
        for index, group in enumerate(self._units.groups):
            real = group.collectives()
            if self.peers.are_present:
                patches += group.with_collectives(real.announced(self.peers, index))
            else:
                patches += group.with_collectives(real.simulated())
        return patches


class _MatchedGradients:
    """Makes every rank reduce the gradients of the same parameters, in one backward.

    FSDP2 packs whichever gradients a rank has into one buffer, so all must have the same ones.
    Ranks can differ in that, when an expert got no tokens or a loss ignored the head's outputs.
    They do not meet during the backward, so they agree before it and after it:

    1. Each rank finds the parameters that its graph can reach, and all `expect` the union.
    2. Just before a group is reduced, `fill` puts zeros where this rank has nothing to add.
    3. `drop_unused` takes away the new gradients that were such zeros on every rank.

    Sets of parameters are bit masks, and travel in hexadecimal.

    Args:
        groups: The parameter groups that the forward ran, which are the same on every rank.
        loss: Where the backward starts.
        ignored: The positions of those inputs of `loss` that add nothing to any gradient.
    """

    def __init__(
        self, groups: Sequence[ParameterGroup], loss: torch.Tensor, ignored: Set[int]
    ) -> None:
        self._bits: dict[ParameterGroup, list[tuple[int, TrainedParameter]]] = {}
        self._all: list[tuple[int, TrainedParameter]] = []
        for group in groups:
            numbered = enumerate(group.trained_parameters(), start=len(self._all))
            self._bits[group] = [(1 << index, parameter) for index, parameter in numbered]
            self._all += self._bits[group]
        self._absent = sum(bit for bit, p in self._all if p.sharded.grad is None)
        self._expected = self._used = 0

        assert loss.grad_fn is not None
        inputs = [node for node, _ in loss.grad_fn.next_functions]
        seen = {None}  # which stands for an input without a graph
        counted = [node for position, node in enumerate(inputs) if position not in ignored]
        self._counted = self._reached_from(counted, seen)
        self._reachable = self._counted | self._reached_from(inputs, seen)

    def reachable(self) -> str:
        return hex(self._reachable)

    def expect(self, everyone: Iterable[str]) -> None:
        self._expected = union_of_masks(everyone)

    def fill(self, group: ParameterGroup) -> None:
        for bit, (name, _, gathered) in self._bits.get(group, ()):
            if gathered.grad is not None and not self._reachable & bit:
                raise TrainerRankRuntimeSupportError(
                    f"{name} got its gradient from a backward inside the model's backward. Under "
                    "FSDP2, only reentrant checkpointing may run one."
                )
            if gathered.grad is not None and self._counted & bit:
                self._used |= bit
            elif self._expected & bit:
                gathered.grad = None  # first, to make room
                gathered.grad = torch.zeros_like(gathered, dtype=gathered.grad_dtype)

    def used(self) -> str:
        return hex(self._used)

    def drop_unused(self, everyone: Iterable[str]) -> None:
        unused = self._absent & ~union_of_masks(everyone)
        for bit, parameter in self._all:
            if unused & bit:
                parameter.sharded.grad = None

    def _reached_from(self, nodes: Iterable[Any], seen: set[Any]) -> int:
        """The parameters behind these autograd nodes, by paths that avoid those already `seen`."""
        leaves, waiting = set(), list(nodes)
        while waiting:
            node = waiting.pop()
            if node in seen:
                continue
            seen.add(node)
            if is_reentrant_checkpoint(node):
                return sum(bit for bit, _ in self._all)  # it hides what it uses
            if hasattr(node, "variable"):
                leaves.add(id(node.variable))
            waiting += (following for following, _ in node.next_functions)
        return sum(bit for bit, parameter in self._all if id(parameter.gathered) in leaves)


def _unsharded_bytes(units: Units, embeddings: nn.Module) -> UnshardedBytes:
    """Counts the whole weights that are live while the head runs forward and backward."""
    first = units.first_groups_in_backward
    first_sizes = [group.gathered_bytes for group in first]
    named = [group for group in units.named_first_prefetches if group not in first]
    named_sizes = [group.gathered_bytes for group in named]
    prefetched_sizes = list(named_sizes)
    if units.first_prefetch_is_implicit:
        # FSDP2 prefetches one more group, but never the embeddings', which comes last.
        others = (group for group in units.groups if group not in (*first, *named))
        sizes = (group.gathered_bytes for group in others if not group.wraps(embeddings))
        prefetched_sizes.append(max(sizes, default=0))
    # While a group is gathered, its weights are also in the all-gather's output buffer. The one
    # that is being prefetched has Gloo's copy of that buffer too.
    earlier_prefetch_bytes = sum(named_sizes) if len(first) > 1 else 0
    in_flight_bytes = max(
        max(first_sizes, default=0) + earlier_prefetch_bytes,
        sum(prefetched_sizes) + max(prefetched_sizes, default=0),
    )
    return UnshardedBytes(
        head_forward=sum(group.gathered_bytes for group in units.head_groups),
        head_backward=sum(first_sizes) + sum(prefetched_sizes),
        all_gather_peak=sum(first_sizes) + in_flight_bytes,
    )
