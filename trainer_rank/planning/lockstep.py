"""Lines the ranks' children up, for an engine under which every rank joins every forward."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_rank.planning.plan import Child
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Ints, OutputSpec, Request

Outline = Sequence[tuple[str, bool, bool]]  # each child's adapter, gradient mode and replay


@dataclass(frozen=True, eq=False)
class AlignedForward:
    """One forward that all ranks make together, with one adapter and one gradient mode."""

    own: Child | None
    dummy: Child  # a few tokens, for a rank that has nothing else to run
    replayed_somewhere: bool

    @property
    def child(self) -> Child:
        return self.own or self.dummy

    @property
    def is_dummy(self) -> bool:
        return self.own is None


def outline(children: Sequence[Child]) -> Outline:
    return [(child.adapter, child.grad, child.replayed) for child in children]


def align_forwards(
    own: Sequence[Child], everyone: Sequence[Outline], dummy_tokens: Ints, packed: bool
) -> list[AlignedForward]:
    """Children of one kind keep their order, and end together. So fillers run while memory is
    emptiest, and one rank's replayed children tend to meet another's."""
    replayed: defaultdict[tuple[bool, str], dict[int, bool]] = defaultdict(dict)
    for theirs in everyone:
        seen: defaultdict[tuple[bool, str], int] = defaultdict(int)
        for adapter, grad, is_replayed in reversed(theirs):
            flags, from_end = replayed[grad, adapter], seen[grad, adapter]
            flags[from_end] = flags.get(from_end, False) or is_replayed
            seen[grad, adapter] += 1
    slots: list[AlignedForward] = []
    for (grad, adapter), flags in sorted(replayed.items()):
        request = Request(0, (), dummy_tokens, OutputSpec(len(dummy_tokens)), adapter, grad)
        dummy = Child(PrefixTree((request,), np.zeros(1, np.int64), packed))
        mine = [child for child in own if child.kind == (adapter, grad)]
        children = [*[None] * (len(flags) - len(mine)), *mine]
        slots += map(AlignedForward, children, [dummy] * len(flags), reversed(flags.values()))
    return slots
