"""Plans whose children are chunks. `chunks.py` does the cutting, and this chooses their size."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby, product

from trainer_rank.planning.chunks import Chunk, cut_into_chunks
from trainer_rank.planning.contest import Children, Contest
from trainer_rank.planning.plan import Child, CostModel, with_margin
from trainer_rank.planning.splitting import ReplaysHead, heads_to_replay
from trainer_rank.planning.tree import PackingOptions, PrefixTree

_FEWEST_ROWS = 16
_MOST_CHUNKS = 1024  # of one tree
# A chunk's size is round, with this many steps to each doubling. The search is then short, and a
# plan that its floor has ruled out does not come back with one row less.
_SIZES_PER_DOUBLING = 8
_NEGLIGIBLE = 64  # smaller chunks are not worth their time if they can save less than 1/64

_Part = tuple[PrefixTree, Chunk | None]  # what a child computes


def enter_chunks(
    contest: Contest,
    trees: Sequence[PrefixTree],
    packing: PackingOptions,
    cost: CostModel,
    *,
    only_leanest: bool = False,
) -> None:
    """Enters the largest chunks that fit, for each way of running them or only for the last."""
    largest = max((tree.rows for tree in trees if _can_chunk(tree, packing)), default=0)
    is_capped = any(len(tree.requests) > 1 for tree in trees)  # a lone request has no cap
    sizes = _sizes(largest, packing.max_child_tokens if is_capped else None)
    in_order = sorted(trees, key=lambda tree: (tree.grad, tree.rows))

    @cache
    def parts(rows: int) -> list[_Part]:
        return [part for tree in in_order for part in _cut(tree, rows, packing)]

    def children(
        offloaded: bool, layers: int, replays_head: ReplaysHead, keeps_last: bool, rows: int
    ) -> Children:
        made = []
        for place, (tree, chunk) in enumerate(parts(rows), 1):
            replayed = tree.grad and not (keeps_last and place == len(parts(rows)))
            child = Child(
                tree,
                replayed=replayed,
                head_replayed=replayed and replays_head(tree),
                recomputed_layers=layers if tree.grad else 0,
                chunk=chunk,
                offloaded=offloaded and chunk is not None,
            )
            made.append(child)
        return tuple(made)

    offloading = (False, True) if cost.offload_limit_bytes else (False,)
    layer_counts, heads = sorted({0, cost.recomputable_layers}), heads_to_replay(trees)
    ways = product(layer_counts, offloading, heads, (True, False))
    if not (trains := any(tree.grad for tree in trees)):
        ways = product([0], offloading, heads[:1], (False,))
    for layers, offloaded, replays_head, keeps_last in list(ways)[-1:] if only_leanest else ways:
        make = partial(children, offloaded, layers, replays_head, keeps_last)
        is_lean = layers == layer_counts[-1] and replays_head is not heads[0] and not keeps_last
        _enter_largest(contest, sizes, make, may_be_smallest=is_lean or not trains)


def _enter_largest(
    contest: Contest, sizes: Sequence[int], make: Callable[[int], Children], may_be_smallest: bool
) -> None:
    """Small chunks are many, and so dear to estimate. The search halves its way down to them, and
    gives up once that cannot lead to a fit, or to a plan that is smaller than the others.

    What one halving has gained says nothing of the next, so it goes by what no halving can save.
    """
    for _, doubling in groupby(sizes, key=int.bit_length):
        if contest.enter_first_that_fits(list(doubling), make):
            return
        least_bytes = with_margin(contest.latest.lasting_bytes)
        if least_bytes > contest.limit_bytes:
            if not may_be_smallest or contest.smallest is None:
                return
            smallest_bytes = contest.smallest.required_bytes
            if smallest_bytes - least_bytes <= smallest_bytes // _NEGLIGIBLE:
                return


def _can_chunk(tree: PrefixTree, packing: PackingOptions) -> bool:
    """Past its limit, RoPE depends on the longest position in a forward, which a chunk changes."""
    limit = packing.rope_length_limit
    return tree.packed and (limit is None or tree.longest <= limit)


def _sizes(tree_rows: int, max_child_tokens: int | None) -> list[int]:
    """The rows that the chunks of this tree may have, from the most."""
    most = min(tree_rows - 1, max_child_tokens or tree_rows)
    fewest = max(_FEWEST_ROWS, min(most // 2, tree_rows // _MOST_CHUNKS))
    steps = range(_SIZES_PER_DOUBLING, 2 * _SIZES_PER_DOUBLING)
    round_sizes = (step << shift for shift in range(most.bit_length()) for step in steps)
    return [rows for rows in round_sizes if fewest <= rows <= most][::-1]


def _cut(tree: PrefixTree, rows: int, packing: PackingOptions) -> list[_Part]:
    if tree.rows > rows and _can_chunk(tree, packing):
        return [(chunk.pieces, chunk) for chunk in cut_into_chunks(tree, rows)]
    return [(piece, None) for piece in tree.pieces(rows)]
