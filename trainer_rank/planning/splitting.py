"""The split ladder: ever smaller, ever slower ways to run one item."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from trainer_rank.planning.plan import Child, CostModel, Plan
from trainer_rank.planning.tree import PrefixIndex, PrefixTree
from trainer_rank.requests import Request

Trees = list[PrefixTree]
Heads = Callable[[PrefixTree], bool]  # whether a replayed child's head is replayed too

# In turn. A replayed head makes its outputs twice, which for logits can cost more than it saves.
_HEADS_TO_REPLAY: tuple[Heads, ...] = (
    lambda _: False,
    lambda tree: not any(request.spec.logits for request in tree.requests),
    lambda _: True,
)
# However short a child is, it reads every weight: at least the work of this many rows.
_CHILD_ROWS = 16


def plan_item(
    item: int, requests: Sequence[Request], prefixes: PrefixIndex, cost: CostModel, limit_bytes: int
) -> Plan:
    """The fastest plan that fits or, if none does, the one that comes nearest."""
    whole = prefixes.trees(requests)
    search = _Search(item, len(whole), cost, limit_bytes, [])
    rungs: list[Trees] = []
    for trees in _rungs(whole, prefixes.packing.max_child_tokens):
        if live := search.fitting(arrange(trees)):
            only_capped = live.split and not rungs
            return replace(live, limited_by="max_child_tokens") if only_capped else live
        rungs.append(trees)
    for heads in _HEADS_TO_REPLAY:
        if plans := list(search.replaying(rungs, heads)):
            return min(plans, key=_work)
    return min(search.misses, key=lambda miss: miss.required_bytes)


@dataclass(frozen=True)
class _Search:
    item: int
    unsplit_count: int
    cost: CostModel
    limit_bytes: int
    misses: list[Plan]

    def fitting(self, children: tuple[Child, ...]) -> Plan | None:
        split = len(children) > self.unsplit_count or any(child.replayed for child in children)
        plan = Plan((self.item,), children, self.cost.estimate(children), split)
        if plan.required_bytes <= self.limit_bytes:
            return plan
        self.misses.append(plan)
        return None

    def replaying(self, rungs: Sequence[Trees], heads: Heads) -> Iterator[Plan]:
        """For each rung that can fit, and for the largest children that can, the fewest replays."""

        def can_fit(trees: Trees) -> bool:
            return len(trees) > 1 and bool(self.fitting(arrange(trees, len(trees), heads)))

        def cut(max_rows: int) -> Trees:
            return [piece for tree in rungs[0] for piece in tree.pieces(max_rows)]

        if not any(tree.requests[0].grad for tree in rungs[0]):
            return
        cuts = [trees for trees in rungs if can_fit(trees)]
        if cuts:  # halving may leave half the room unused, and each child computes its prefix again
            low, high = (max(tree.rows for tree in trees) for trees in (cuts[0], rungs[0]))
            more = bisect_left(range(low + 1, high), True, key=lambda n: not can_fit(cut(n)))
            cuts += [cut(low + more)] * bool(more)
        for trees in cuts:
            yield from (self._fewest_replays(trees, heads, largest) for largest in (True, False))

    def _fewest_replays(self, trees: Trees, heads: Heads, largest: bool) -> Plan:
        def plan(count: int) -> Plan | None:
            return self.fitting(arrange(trees, count, heads, largest))

        fewest = bisect_left(range(len(trees)), True, 1, key=lambda count: bool(plan(count)))
        found = plan(fewest) or self.fitting(arrange(trees, len(trees), heads))
        assert found is not None
        return found


def arrange(
    trees: Sequence[PrefixTree],
    replayed: int = 0,
    heads: Heads = _HEADS_TO_REPLAY[0],
    replay_largest: bool = True,
) -> tuple[Child, ...]:
    """Children in running order. Those that keep nothing go first, while memory is emptiest. Of the
    rest the largest goes last, so that its backward comes before any gradient is held."""
    by_size = sorted(trees, key=lambda tree: tree.rows, reverse=replay_largest)
    with_grad = [tree for tree in by_size if tree.requests[0].grad]
    return (
        *(Child(tree) for tree in by_size if not tree.requests[0].grad),
        *(Child(tree, True, heads(tree)) for tree in with_grad[:replayed]),
        *(Child(tree) for tree in sorted(with_grad[replayed:], key=lambda t: t.rows + t.longest)),
    )


def within_cap(tree: PrefixTree, max_child_tokens: int | None) -> bool:
    return max_child_tokens is None or tree.rows <= max_child_tokens or len(tree.requests) == 1


def _rungs(trees: list[PrefixTree], max_child_tokens: int | None) -> Iterator[list[PrefixTree]]:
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
    """In forwards of one row. A backward takes about two, and a replay one more."""
    return sum(
        (child.tree.rows + _CHILD_ROWS) * (1 + 2 * child.grad + child.replayed)
        for child in plan.children
    )
