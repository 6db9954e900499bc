"""Finds a plan for one item that may not fit in one forward."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from trainer_rank.planning.plan import Child, CostModel, Plan
from trainer_rank.planning.tree import PrefixIndex, PrefixTree
from trainer_rank.requests import Request

Split = list[PrefixTree]  # an item's requests, as one tree for each child
ReplaysHead = Callable[[PrefixTree], bool]  # whether a replayed child's head is replayed too

# These are tried in turn. A replayed head makes its outputs twice, which for logits can take more
# memory than it saves.
_HEADS_TO_REPLAY: tuple[ReplaysHead, ...] = (
    lambda _: False,
    lambda tree: not any(request.spec.logits for request in tree.requests),
    lambda _: True,
)
# However short a child is, it reads every weight, which takes as long as this many rows.
_OVERHEAD_ROWS = 16
_FORWARDS_PER_BACKWARD = 2  # a backward takes about twice the time of its forward


def plan_item(
    item: int, requests: Sequence[Request], prefixes: PrefixIndex, cost: CostModel, limit_bytes: int
) -> Plan:
    """The fastest plan that fits or, if none does, the smallest.

    It tries ever smaller and slower plans:

    1. One child for each forward key.
    2. 2, 4, ... children, cut along the prefix tree, which all keep their activations.
    3. Those cuts, with as few children replayed as will do.
    4. The same with the heads replayed too.
    """
    whole = prefixes.trees(requests)
    search = _Search(item, len(whole), cost, limit_bytes)
    splits: list[Split] = []
    for split in _ever_finer(whole, prefixes.packing.max_child_tokens):
        if plan := search.fitting(arrange(split)):
            only_capped = plan.split and not splits
            return replace(plan, limited_by="max_child_tokens") if only_capped else plan
        splits.append(split)
    for replays_head in _HEADS_TO_REPLAY:
        if plans := list(search.with_replays(splits, replays_head)):
            return min(plans, key=_work)
    # Plans tie when the loss sets their peak. The last has the most room to spare in other phases.
    return min(reversed(search.too_large), key=lambda plan: plan.required_bytes)


@dataclass(frozen=True)
class _Search:
    """Tries plans for one item against one limit, and keeps those that did not fit."""

    item: int
    unsplit_count: int
    cost: CostModel
    limit_bytes: int
    too_large: list[Plan] = field(default_factory=list)

    def fitting(self, children: tuple[Child, ...]) -> Plan | None:
        split = len(children) > self.unsplit_count or any(child.replayed for child in children)
        plan = Plan((self.item,), children, self.cost.estimate(children), split)
        if plan.required_bytes <= self.limit_bytes:
            return plan
        self.too_large.append(plan)
        return None

    def with_replays(self, splits: Sequence[Split], replays_head: ReplaysHead) -> Iterator[Plan]:
        """For each split that can be made to fit, the plans with the fewest replays."""
        coarsest = splits[0]

        def can_fit(split: Split) -> bool:
            return len(split) > 1 and bool(self.fitting(arrange(split, len(split), replays_head)))

        def cut(max_rows: int) -> Split:
            return [piece for tree in coarsest for piece in tree.pieces(max_rows)]

        if not any(tree.requests[0].grad for tree in coarsest):
            return
        usable = [split for split in splits if can_fit(split)]
        if usable:
            # Halving may leave half the memory unused, and each child computes its prefix again.
            # So the largest children that can fit are tried as well.
            low, high = (max(tree.rows for tree in split) for split in (usable[0], coarsest))
            more = bisect_left(range(low + 1, high), True, key=lambda n: not can_fit(cut(n)))
            if more:
                usable.append(cut(low + more))
        for split in usable:
            for replay_largest in (True, False):
                yield self._fewest_replays(split, replays_head, replay_largest)

    def _fewest_replays(self, split: Split, replays_head: ReplaysHead, largest: bool) -> Plan:
        def plan(count: int) -> Plan | None:
            return self.fitting(arrange(split, count, replays_head, largest))

        fewest = bisect_left(range(len(split)), True, 1, key=lambda count: bool(plan(count)))
        found = plan(fewest) or self.fitting(arrange(split, len(split), replays_head))
        assert found is not None
        return found


def arrange(
    trees: Sequence[PrefixTree],
    replayed: int = 0,
    replays_head: ReplaysHead = _HEADS_TO_REPLAY[0],
    replay_largest: bool = True,
) -> tuple[Child, ...]:
    """Makes children of `trees`, in running order, of which `replayed` are replayed.

    Those that keep no activations go first, while memory is emptiest. Of the rest the largest goes
    last, so that its backward comes before any gradient has been made.
    """
    by_size = sorted(trees, key=lambda tree: tree.rows, reverse=replay_largest)
    with_grad = [tree for tree in by_size if tree.requests[0].grad]
    return (
        *(Child(tree) for tree in by_size if not tree.requests[0].grad),
        *(Child(tree, True, replays_head(tree)) for tree in with_grad[:replayed]),
        *(Child(tree) for tree in sorted(with_grad[replayed:], key=lambda t: t.rows + t.longest)),
    )


def within_cap(tree: PrefixTree, max_child_tokens: int | None) -> bool:
    return max_child_tokens is None or tree.rows <= max_child_tokens or len(tree.requests) == 1


def _ever_finer(trees: Split, max_child_tokens: int | None) -> Iterator[Split]:
    """The coarsest split that the cap allows, and then its halves, down to single requests."""
    while not all(within_cap(tree, max_child_tokens) for tree in trees):
        trees = [
            part
            for tree in trees
            for part in ((tree,) if within_cap(tree, max_child_tokens) else tree.halves())
        ]
    yield trees
    while any(len(tree.requests) > 1 for tree in trees):
        trees = [half for tree in trees for half in tree.halves()]
        yield trees


def _work(plan: Plan) -> int:
    """The time that a plan takes, in forwards of one row."""
    total = 0
    for child in plan.children:
        forwards = 2 if child.replayed else 1
        if child.grad:
            forwards += _FORWARDS_PER_BACKWARD
        total += forwards * (child.tree.rows + _OVERHEAD_ROWS)
    return total
