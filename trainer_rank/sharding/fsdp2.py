"""One child's forward and backward under FSDP2."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import nn

from trainer_rank.cost.child_memory import UnshardedBytes
from trainer_rank.sharding.fsdp2_comm import Collective, GuardedCollective, SimulatedCollective
from trainer_rank.sharding.fsdp2_state import ParameterGroup, Units
from trainer_rank.sharding.protocol import ForwardOrder
from trainer_rank.sharding.steps import Step
from trainer_rank.utils.digest import digest
from trainer_rank.utils.patching import Patch, patched


class Exchange(Protocol):
    def __call__(self, step: Step, value: Any, *, unit: str) -> list[Any]:
        """Waits until every rank is at this step of this unit, and returns all their values."""


class FSDP2Sharding:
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

    A rank that failed between two collectives would leave the others waiting in the second. So each
    collective first allocates its buffers, and then waits for all ranks through `exchange`, which
    raises if one has failed. `FSDP2Coordinator` sets `exchange`, and decides which children the
    ranks run together. FSDP2's settings are the user's own again after every block.
    """

    def __init__(
        self, modules: Sequence[nn.Module], head: nn.Module, embeddings: nn.Module
    ) -> None:
        self._units = units = Units(modules, head)
        self.exchange: Exchange | None = None  # None in a probe, which involves no other rank
        self.interrupted = False
        self.gathered: UnshardedBytes | None = _unsharded_bytes(units, embeddings)
        self.signature: tuple[object, ...] = (digest(units.signature()),)
        self.head_unhooked: Sequence[Patch] = units.head_unhooked()
        self.head_outline: Sequence[Patch] = [*self.head_unhooked, *units.dummy_head_weights()]

    def on_any_rank(self, step: Step, value: bool) -> bool:
        return any(self._exchange(step, value))

    def gradient_bytes(self, parameter: torch.Tensor) -> int:
        return self._units.padded_shard_bytes(parameter)

    @contextmanager
    def forward(self) -> Iterator[ForwardOrder]:
        grad = torch.is_grad_enabled()
        # FSDP2 keeps the tensors that it first gathers into, so they must not be inference tensors.
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            order = self._units.new_forward_order()
            with self._one_pass([*order, self._units.not_in_backward()], is_dummy=False):
                yield order

    def enter_head(self, hidden: torch.Tensor) -> torch.Tensor:
        for group in self._units.head_groups:  # a unit inside the head has not run yet
            group.gather()
        return hidden.to(self._units.head_input_dtype or hidden.dtype)

    def backward(self, loss: torch.Tensor, order: ForwardOrder, *, is_dummy: bool = False) -> None:
        with (
            self._one_pass(order, is_dummy),
            loss.register_hook(lambda _: self._units.begin_head_backward()),
        ):
            loss.backward()

    @contextmanager
    def probing(self, aliases: Mapping[int, nn.Parameter]) -> Iterator[None]:
        """Collectives only allocate in this block, so each rank may probe on its own."""
        units = self._units
        alone = (vars(self), "exchange", None)
        with patched([alone, *units.without_all_reduce(), *units.aliased(aliases)]):
            try:
                yield
            finally:
                units.drop_gathered_gradients()

    @contextmanager
    def _one_pass(self, more: Sequence[Patch], is_dummy: bool) -> Iterator[None]:
        """A block for one forward or one backward, which leaves every weight sharded."""
        units = self._units
        patches = [*more, *units.summing_settings()]
        for group in units.groups:
            patches += group.intercepted(
                all_gather=functools.partial(self._collective, Step.ALL_GATHER, group),
                reduce_scatter=functools.partial(self._collective, Step.REDUCE_SCATTER, group),
                before_reducing=functools.partial(self._match_gradients, group, is_dummy),
            )
        with patched(patches):
            try:
                units.reshard()
                yield
                units.reshard()
            except BaseException:
                units.recover()
                raise

    def _collective(self, step: Step, group: ParameterGroup, real: Collective) -> Collective:
        if self.exchange is None:
            return SimulatedCollective()
        return GuardedCollective(real, functools.partial(self._exchange, step, unit=group.name))

    def _match_gradients(self, group: ParameterGroup, is_dummy: bool) -> None:
        """Gives every rank gradients for the same parameters of `group`, by adding zeros.

        FSDP2 packs whichever gradients a rank has into one buffer. Ranks can differ in that, when
        an expert got no tokens or a loss ignored the head's outputs.
        """
        trained = group.gathered_trained_parameters()
        if not trained:
            return
        if is_dummy:
            for parameter in trained:
                parameter.grad = None
        used = [index for index, parameter in enumerate(trained) if parameter.grad is not None]
        everyone = self._exchange(Step.USED_PARAMETERS, used, unit=group.name)
        for index in sorted(set().union(*everyone).difference(used)):
            trained[index].grad = torch.zeros_like(trained[index])

    def _exchange(self, step: Step, value: Any = None, *, unit: str = "") -> list[Any]:
        if self.exchange is None:
            return [value]
        try:
            return self.exchange(step, value, unit=unit)
        except Exception:
            self.interrupted = True
            raise


def _unsharded_bytes(units: Units, embeddings: nn.Module) -> UnshardedBytes:
    """Counts the whole weights that are live while the head runs forward and backward."""
    first = units.first_groups_in_backward
    first_sizes = [group.gathered_bytes for group in first]
    # FSDP2 meanwhile prefetches one more group, but never the embeddings', which comes last.
    others = [group for group in units.groups if group not in first and not group.wraps(embeddings)]
    prefetched_bytes = max((group.gathered_bytes for group in others), default=0)
    # While a group is gathered, its weights are also in the all-gather's output buffer. The
    # prefetched one has Gloo's copy of that buffer too.
    in_flight_bytes = max(*first_sizes, 2 * prefetched_bytes)
    return UnshardedBytes(
        head_forward=sum(group.gathered_bytes for group in units.head_groups),
        head_backward=sum(first_sizes) + prefetched_bytes,
        all_gather_peak=sum(first_sizes) + in_flight_bytes,
    )
