"""Aligns the ranks' children, for an engine such as FSDP2 where every rank joins every forward."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_rank.planning.plan import Child, ForwardKey
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Ints, OutputSpec, Request

# What a rank tells the others of its plan: each child's adapter, gradient mode and replay.
Outline = Sequence[tuple[str, bool, bool]]


@dataclass(frozen=True, eq=False)
class AlignedForward:
    """One forward that all ranks make together, with one adapter and one gradient mode."""

    own: Child | None  # None if this rank has no child to run here
    dummy: Child  # a few tokens, which it then runs in order to join the others' collectives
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
    """The forwards that all ranks make, in the one order that each rank works out alike.

    The children of one forward key keep their order, and the ranks' lists are aligned at their
    ends. Dummies therefore run first, while memory is emptiest, and one rank's replayed children
    tend to coincide with another's.
    """
    # For each key: whether any rank replays its last child, its last but one, and so on.
    replayed: defaultdict[ForwardKey, dict[int, bool]] = defaultdict(dict)
    for theirs in everyone:
        seen: Counter[ForwardKey] = Counter()
        for adapter, grad, is_replayed in reversed(theirs):
            flags, from_end = replayed[adapter, grad], seen[adapter, grad]
            flags[from_end] = flags.get(from_end, False) or is_replayed
            seen[adapter, grad] += 1

    aligned = []
    for key in sorted(replayed, key=lambda key: key[::-1]):  # those without gradients first
        request = Request(0, (), dummy_tokens, OutputSpec(len(dummy_tokens)), *key)
        dummy = Child(PrefixTree((request,), np.zeros(1, np.int64), packed))
        mine = [child for child in own if child.key == key]
        for from_end in reversed(range(len(replayed[key]))):
            child = mine[-1 - from_end] if from_end < len(mine) else None
            aligned.append(AlignedForward(child, dummy, replayed[key][from_end]))
    return aligned
