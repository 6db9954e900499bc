"""Makes every rank reduce the gradients of the same parameters, in one backward under FSDP2."""

import functools
import operator
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.sharding.fsdp2_state import ParameterGroup, TrainedParameter


class MatchedGradients:
    """FSDP2 packs whichever gradients a rank has into one buffer, so all must have the same ones.

    Ranks can differ in that, when an expert got no tokens or a loss ignored the head's outputs.
    They do not meet during the backward, so they agree before it and after it:

    1. Each rank finds the parameters that its graph can reach, and all `expect` the union.
    2. Just before a group is reduced, `fill` adds zeros for the expected gradients that are absent.
    3. `drop_unused` takes away the new gradients that were such zeros on every rank.

    Sets of parameters travel as bit masks in hexadecimal.

    Args:
        groups: The parameter groups that the forward ran, which are the same on every rank.
        is_dummy: Whether this rank's gradients are to count for nothing.
    """

    def __init__(self, groups: Sequence[ParameterGroup], is_dummy: bool) -> None:
        self._is_dummy = is_dummy
        self._bits: dict[ParameterGroup, list[tuple[int, TrainedParameter]]] = {}
        self._all: list[tuple[int, TrainedParameter]] = []
        for group in groups:
            numbered = enumerate(group.trained_parameters(), start=len(self._all))
            self._bits[group] = [(1 << index, parameter) for index, parameter in numbered]
            self._all += self._bits[group]
        self._absent = sum(bit for bit, p in self._all if p.sharded.grad is None)
        self._expected = self._used = 0

    def reachable_from(self, loss: torch.Tensor) -> str:
        leaves = _leaves(loss)
        return hex(sum(bit for bit, p in self._all if leaves is None or p.gathered in leaves))

    def expect(self, everyone: Iterable[str]) -> None:
        self._expected = _union(everyone)

    def fill(self, group: ParameterGroup) -> None:
        for bit, (name, _, gathered) in self._bits.get(group, ()):
            if self._is_dummy:
                gathered.grad = None
            if gathered.grad is not None:
                self._used |= bit
                if not self._expected & bit:
                    raise TrainerRankRuntimeSupportError(
                        f"{name} got its gradient from a backward inside the model's backward. "
                        "Under FSDP2, only reentrant checkpointing may run one."
                    )
            elif self._expected & bit:
                gathered.grad = torch.zeros_like(gathered)

    def used(self) -> str:
        return hex(self._used)

    def drop_unused(self, everyone: Iterable[str]) -> None:
        unused = self._absent & ~_union(everyone)
        for bit, parameter in self._all:
            if unused & bit:
                parameter.sharded.grad = None


def _union(masks: Iterable[str]) -> int:
    return functools.reduce(operator.or_, (int(mask, base=16) for mask in masks))


def _leaves(loss: torch.Tensor) -> set[nn.Parameter] | None:
    """The tensors that backward can reach, or None if a reentrant checkpoint hides some."""
    leaves, seen, waiting = set(), {loss.grad_fn, None}, [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        assert node is not None
        if hasattr(node, "variable"):
            leaves.add(node.variable)
        elif "checkpoint" in type(node).__name__.lower():
            return None
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                waiting.append(following)
    return leaves
