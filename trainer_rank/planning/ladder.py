"""The split ladder: ever smaller, ever slower ways to run one item."""

import functools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from trainer_rank.planning.plan import Child, CostModel, Plan
from trainer_rank.planning.tree import Forest, PrefixTree
from trainer_rank.requests import Request

Heads = Callable[[PrefixTree], bool]

# In turn. A replayed head makes its outputs twice, which for logits can cost more than it saves.
_HEADS_TO_REPLAY: tuple[Heads, ...] = (
    lambda _: False,
    lambda tree: not any(request.wanted.logits for request in tree.requests),
    lambda _: True,
)
# However short a child is, it reads every weight: at least the work of this many rows.
_CHILD_ROWS = 16


def plan_item(
    item: int, requests: Sequence[Request], forest: Forest, cost: CostModel, limit_bytes: int
) -> Plan:
    """The fastest plan that fits or, if none does, the one that comes nearest."""
    whole = forest.trees(requests)

    def plan(
        trees: Sequence[PrefixTree], replayed: int, heads: Heads = _HEADS_TO_REPLAY[0]
    ) -> Plan:
        children = arrange(trees, replayed, heads)
        split = replayed > 0 or len(trees) > len(whole)
        return Plan((item,), children, cost.estimate(children), split)

    def fits(candidate: Plan) -> bool:
        return candidate.required_bytes <= limit_bytes

    rungs: list[list[PrefixTree]] = []
    misses = []
    for trees in _rungs(whole, forest.rules.max_child_tokens):
        live = plan(trees, 0)
        if fits(live):
            only_capped = live.split and not rungs
            return replace(live, limited_by="max_child_tokens") if only_capped else live
        rungs.append(trees)
        misses.append(live)

    for heads in _HEADS_TO_REPLAY:
        fitting = []
        for trees in rungs:
            replayable = sum(tree.requests[0].grad for tree in trees)
            if replayable == 0 or len(trees) == 1:
                continue
            replaying = functools.partial(plan, trees, heads=heads)
            if fits(smallest := replaying(replayable)):
                fewest = bisect_left(range(replayable), True, 1, key=lambda n: fits(replaying(n)))
                fitting.append(replaying(fewest))
            else:
                misses.append(smallest)
        if fitting:
            return min(fitting, key=_work)
    return min(misses, key=lambda miss: miss.required_bytes)


def arrange(
    trees: Sequence[PrefixTree], replayed: int = 0, heads: Heads = _HEADS_TO_REPLAY[0]
) -> tuple[Child, ...]:
    """Children in running order. Those that keep nothing go first, while memory is emptiest, and
    the largest are the ones replayed. Of the rest the largest goes last, so that its backward comes
    before any gradient is held. `heads` says which have their heads replayed too."""
    by_size = sorted(trees, key=lambda tree: -tree.rows)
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
