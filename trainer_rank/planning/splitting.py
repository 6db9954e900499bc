"""Plans whose children have whole requests: an item's trees, cut between their branches."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from trainer_rank.planning.contest import Children, Contest
from trainer_rank.planning.plan import Child
from trainer_rank.planning.tree import PrefixTree

Split = list[PrefixTree]  # an item's requests, as one tree for each child
ReplaysHead = Callable[[PrefixTree], bool]  # whether a replayed child's head is replayed too

_SIZES_TRIED = 256  # for the largest children that fit, between one halving and the next


def heads_to_replay(trees: Sequence[PrefixTree]) -> list[ReplaysHead]:
    """The choices, from the fastest. A replayed head makes its outputs twice, which for logits can
    take more memory than it saves, so one choice leaves those heads out."""
    if any(map(_has_logits, trees)):
        return [_no_head, lambda tree: not _has_logits(tree), _every_head]
    return [_no_head, _every_head]


def _no_head(_: PrefixTree) -> bool:
    return False


def _every_head(_: PrefixTree) -> bool:
    return True


def _has_logits(tree: PrefixTree) -> bool:
    return any(request.spec.logits for request in tree.requests)


def arrange(
    trees: Sequence[PrefixTree],
    replayed: int = 0,
    layers: int = 0,
    replays_head: ReplaysHead = _no_head,
    replay_largest: bool = True,
) -> Children:
    """Makes children of `trees`, in running order. Of those with gradients, `replayed` are
    replayed, and all recompute this many `layers`.

    Those that keep no activations go first, while memory is emptiest. Of the rest the largest goes
    last, so that its backward comes before any gradient has been made.
    """
    by_size = sorted(trees, key=lambda tree: tree.rows, reverse=replay_largest)
    with_grad = [tree for tree in by_size if tree.grad]
    kept = sorted(with_grad[replayed:], key=lambda tree: tree.rows + tree.longest)
    return (
        *(Child(tree) for tree in by_size if not tree.grad),
        *(Child(tree, True, replays_head(tree), layers) for tree in with_grad[:replayed]),
        *(Child(tree, recomputed_layers=layers) for tree in kept),
    )


def within_cap(tree: PrefixTree, max_child_tokens: int | None) -> bool:
    return max_child_tokens is None or tree.rows <= max_child_tokens or len(tree.requests) == 1


def split_to_cap(trees: Split, max_child_tokens: int | None) -> Split:
    """The coarsest split that the cap allows."""
    while not all(within_cap(tree, max_child_tokens) for tree in trees):
        trees = [
            part
            for tree in trees
            for part in ((tree,) if within_cap(tree, max_child_tokens) else tree.halves())
        ]
    return trees


def enter_recomputed(contest: Contest, split: Split, most_layers: int) -> None:
    """Enters `split` without replays, and with as few recomputed layers as will do."""
    if any(tree.grad for tree in split):
        contest.enter_first_that_fits(range(1, most_layers + 1), partial(arrange, split, 0))


def enter_splits(contest: Contest, coarsest: Split, most_layers: int) -> None:
    """Enters the halves of `coarsest`, their halves and so on, without replays and then with."""
    splits = [coarsest]
    for split in _ever_finer(coarsest):
        splits.append(split)
        if not contest.too_slow(children := arrange(split)):
            contest.enter(children)
            enter_recomputed(contest, split, most_layers)
        elif split[0].packed or contest.is_over:  # finer padded children may have less padding
            break
    if not any(tree.grad for tree in coarsest):
        return
    for layers in sorted({0, most_layers}):
        for replays_head in heads_to_replay(coarsest):
            before = contest.fastest
            _enter_replays(contest, splits, layers, replays_head)
            if contest.fastest is not before:  # replaying more heads would only be slower
                break


def _ever_finer(trees: Split) -> Iterator[Split]:
    while any(len(tree.requests) > 1 for tree in trees):
        trees = [half for tree in trees for half in tree.halves()]
        yield trees


def _enter_replays(
    contest: Contest, splits: Sequence[Split], layers: int, replays_head: ReplaysHead
) -> None:
    """Enters each split that can be made to fit, with the fewest replays."""
    coarsest = splits[0]

    def is_too_coarse(split: Split) -> bool:
        """A split that is too slow anyway is not estimated."""
        if len(split) == 1:
            return True
        if contest.too_slow(arrange(split, 1, layers, replays_head, replay_largest=False)):
            return False
        return not contest.enter(arrange(split, len(split), layers, replays_head))

    def cut(max_rows: int) -> Split:
        return [piece for tree in coarsest for piece in tree.pieces(max_rows)]

    usable = [split for split in splits if not is_too_coarse(split)]
    if not usable or contest.is_over:
        return
    # Halving may leave half the memory unused, and each child computes its prefix again.
    # So the largest children that can fit are tried as well.
    low, high = (max(tree.rows for tree in split) for split in (usable[0], coarsest))
    sizes = range(low + 1, high, 1 + low // _SIZES_TRIED)
    if fitting := bisect_left(sizes, True, key=lambda rows: is_too_coarse(cut(rows))):
        usable.append(cut(sizes[fitting - 1]))
    for split in usable:
        make = partial(arrange, split, replays_head=replays_head)
        for largest in (True, False):
            with_replays = partial(make, layers=layers, replay_largest=largest)
            contest.enter_first_that_fits(range(1, len(split)), with_replays)
        for replayed in (len(split) - 1, len(split)):
            contest.enter_first_that_fits(range(1, layers), partial(make, replayed))
