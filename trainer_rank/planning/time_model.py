"""Predicts how long children take, in multiply-adds.

The figures only rank one plan against another. They are whole numbers that follow from the model's
sizes and the kind of device, and never from a clock, so one input always gives one plan.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from trainer_rank.planning.tree import PrefixTree

if TYPE_CHECKING:
    from trainer_rank.planning.plan import Child

_HEAD_PASSES = 3  # its forward, and a backward that makes the logits again
# A chunk's backward fetches the keys of its path, and fetches and returns their gradients.
_MOVES_PER_BACKWARD = 3


class TimeModel(NamedTuple):
    """The coefficients, which `model/speed.py` gives for a real model. The defaults describe a
    typical one on a CPU, with every weight trained.

    `work` is the arithmetic that a tree needs however it is run. `of` is the time of a plan, which
    adds the fixed cost of each pass through the model, and all that is computed or moved again.
    """

    layers: int = 1
    row: int = 2**14  # one row's forward through all layers, without attention's scores
    trained_row: int = 2**14  # the part of `row` whose weights get a gradient
    pair: int = 1  # one row attending to one key, in all layers
    head_row: int = 0  # projecting one row onto the vocabulary
    # However short a pass is, it reads every weight, which takes as long as this many rows.
    overhead_rows: int = 16
    launches: int = 0  # launching a pass's kernels, which a device's own work can hide
    moved_row: int = 0  # moving one row's keys and values to or from where they are offloaded
    # A micro-batch with this much work gains nothing from growing. A GPU has no such limit.
    ample_work: int | None = None
    other_experts: int = 0  # the weights that a row is not routed to. A pass reads them too

    @property
    def overhead(self) -> int:
        """What a child with gradients takes beyond its `work`, if it computes nothing again."""
        return sum(self._with_overhead(0, 0))

    def of(self, children: Iterable["Child"]) -> int:
        """The time of these children's forwards and backwards."""
        return sum(map(self._child, children))

    def work(self, trees: Iterable[PrefixTree]) -> int:
        """The time of these trees' forwards and backwards, without any overhead."""
        total = 0
        for tree in trees:
            forward, backward = self._passes(tree.rows, tree.pairs)
            head = self.head_row * tree.projected_rows
            total += forward + (backward + _HEAD_PASSES * head if tree.grad else head)
        return total

    def _child(self, child: "Child") -> int:
        tree, chunk = child.tree, child.chunk
        pairs, moved = tree.pairs, 0
        if chunk is not None:  # it reads the keys of its path as it does the weights
            pairs += int(chunk.starts @ (tree.lengths - tree.shared))
            pairs += self.overhead_rows * chunk.path_length
            moved = self.moved_row * (chunk.path_length + tree.rows) if child.offloaded else 0
        forward, backward = self._with_overhead(tree.rows, pairs)
        forward, backward = max(forward, self.launches) + moved, max(backward, self.launches)
        head = self.head_row * tree.projected_rows
        if not child.grad:
            return forward + head
        again = forward * child.replayed + head * child.head_replayed
        again += forward * child.recomputed_layers // self.layers
        return forward + backward + _HEAD_PASSES * head + _MOVES_PER_BACKWARD * moved + again

    def _with_overhead(self, rows: int, pairs: int) -> tuple[int, int]:
        forward, backward = self._passes(rows + self.overhead_rows, pairs)
        experts = self.overhead_rows * self.other_experts
        return forward + experts, backward + experts

    def _passes(self, rows: int, pairs: int) -> tuple[int, int]:
        """The forward and the backward of the layers."""
        forward = rows * self.row + pairs * self.pair
        return forward, forward + rows * self.trained_row + pairs * self.pair
