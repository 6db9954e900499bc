"""Makes every rank reduce the gradients of the same parameters, in one backward under FSDP2."""

import functools
import operator
from collections.abc import Iterable, Sequence, Set
from typing import Any

import torch

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.sharding.fsdp2_state import ParameterGroup, TrainedParameter


class MatchedGradients:
    """FSDP2 packs whichever gradients a rank has into one buffer, so all must have the same ones.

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
        inputs, seen = [node for node, _ in loss.grad_fn.next_functions], {None}
        counted = [node for position, node in enumerate(inputs) if position not in ignored]
        self._counted = self._reached_from(counted, seen)
        self._reachable = self._counted | self._reached_from(inputs, seen)

    def reachable(self) -> str:
        return hex(self._reachable)

    def expect(self, everyone: Iterable[str]) -> None:
        self._expected = _union(everyone)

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
        unused = self._absent & ~_union(everyone)
        for bit, parameter in self._all:
            if unused & bit:
                parameter.sharded.grad = None

    def _reached_from(self, nodes: Iterable[Any], seen: set[Any]) -> int:
        """The parameters behind these autograd nodes, by paths that avoid those already `seen`."""
        leaves, waiting = set(), list(nodes)
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            if "checkpoint" in type(node).__name__.lower():
                return sum(bit for bit, _ in self._all)  # a reentrant one hides what it uses
            if hasattr(node, "variable"):
                leaves.add(id(node.variable))
            waiting += (following for following, _ in node.next_functions)
        return sum(bit for bit, parameter in self._all if id(parameter.gathered) in leaves)


def _union(masks: Iterable[str]) -> int:
    return functools.reduce(operator.or_, (int(mask, base=16) for mask in masks))
