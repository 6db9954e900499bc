"""Finds a plan for one item that may not fit in one forward."""

from collections.abc import Sequence
from dataclasses import replace

from trainer_rank.planning.chunking import enter_chunks
from trainer_rank.planning.contest import Contest
from trainer_rank.planning.plan import CostModel, Plan
from trainer_rank.planning.splitting import arrange, enter_recomputed, enter_splits, split_to_cap
from trainer_rank.planning.tree import PrefixIndex
from trainer_rank.requests import Request


def plan_item(
    item: int,
    requests: Sequence[Request],
    prefixes: PrefixIndex,
    cost: CostModel,
    limit_bytes: int,
    *,
    first_fit_wins: bool = False,
) -> Plan:
    """The fastest plan that fits or, if none does, the smallest. A caller that only asks whether
    the item fits saves most of the search with `first_fit_wins`.

    The candidates are:

    1. One child for each forward key. If that fits, the search ends.
    2. The same, with the fewest recomputed layers.
    3. Chunks, which compute no prefix twice.
    4. Splits along the prefix tree, with the fewest recomputed layers or replays.

    Splits come last because they are the dearest to search, and the others rule most of them out.
    """
    whole = prefixes.trees(requests)
    coarsest = split_to_cap(whole, prefixes.packing.max_child_tokens)
    is_capped = len(coarsest) > len(whole)
    contest = Contest((item,), cost, limit_bytes, first_fit_wins=first_fit_wins)
    has_room = contest.enter(arrange(coarsest))
    if is_capped or not has_room:
        enter_recomputed(contest, coarsest, cost.recomputable_layers)
        if not contest.is_over and cost.can_chunk:
            enter_chunks(contest, whole, prefixes.packing, cost)
    if not has_room and not contest.is_over:
        enter_splits(contest, coarsest, cost.recomputable_layers)

    plan = contest.fastest or contest.smallest
    assert plan is not None
    split = len(plan.children) > len(whole) or any(child.replayed for child in plan.children)
    limited_by = "max_child_tokens" if is_capped and has_room else plan.limited_by
    return replace(plan, split=split, limited_by=limited_by)
