"""Chooses how one item runs: whole, with recomputed layers, in chunks, or split and replayed.

`plan_item` gives candidates of each kind to a `PlanSearch`, which keeps the fastest that fits. The
cutting itself is elsewhere: `tree.py` cuts a tree between its requests, for a split, and
`chunks.py` cuts it between any two rows.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, product, takewhile
from typing import NamedTuple

from trainer_rank.planning.chunks import Chunk, Cutter
from trainer_rank.planning.plan import Child, CostModel, EncoderPlan, Estimate, Plan, with_margin
from trainer_rank.planning.tree import PackingOptions, PrefixIndex, PrefixTree
from trainer_rank.requests import Request

Children = tuple[Child, ...]
_Split = list[PrefixTree]  # an item's requests, as one tree for each child
_ReplaysHead = Callable[[PrefixTree], bool]  # whether a replayed child's head is replayed too
_Part = tuple[PrefixTree, Chunk | None]  # what a child computes

_SIZES_TRIED = 256  # for the largest children that fit, between one halving and the next
_FEWEST_ROWS = 16
_MOST_CHUNKS = 1024  # of one tree
# A chunk's size is round, with this many steps to each doubling. The search is then short, and a
# plan that its floor has ruled out does not come back with one row less.
_SIZES_PER_DOUBLING = 8
_NEGLIGIBLE = 64  # smaller chunks are not worth their time if they can save less than 1/64
# If the leanest chunks miss a limit by more than 1/32 of it, no others are taken to fit.
_NEAR_MISS = 32


class Cuts:
    """Makes the trees of items, and their parts, once for all the searches of one admission. A cost
    model knows a child by its tree, so it works out each of these once too."""

    def __init__(self) -> None:
        self.trees = cache(PrefixIndex.trees)
        self.halves = cache(PrefixTree.halves)
        self.pieces = cache(PrefixTree.pieces)
        self.cutter = cache(Cutter)
        self.children: dict[tuple[PrefixTree, int, _Way], Children] = {}  # all replayed


def plan_item(
    item: int,
    requests: Sequence[Request],
    prefixes: PrefixIndex,
    cost: CostModel,
    within_bytes: int,
    *,
    first_fit_wins: bool = False,
    most_bytes: int | None = None,
    cuts: Cuts | None = None,
) -> Plan:
    """The fastest plan that fits or, if none does, the smallest. A caller that only asks whether
    the item fits saves most of the search with `first_fit_wins`. It gets any plan that fits or, if
    none does, any other. `most_bytes` is for a caller that has no use for a smallest plan which
    takes more than that even without its loss.

    The candidates are:

    1. One child for each forward key. If that fits, the search ends.
    2. The same, with the fewest recomputed layers.
    3. Chunks, which compute no prefix twice.
    4. Splits along the prefix tree, with the fewest recomputed layers or replays.

    Splits come last because they are the dearest to search, and the others rule most of them out.
    If a trained encoder has to save memory too, all this is repeated for each way that it can.
    """
    cuts = cuts or Cuts()
    whole = cuts.trees(prefixes, tuple(requests))
    coarsest = _split_to_cap(whole, prefixes.packing.max_child_tokens, cuts)
    is_capped = len(coarsest) > len(whole)
    search = PlanSearch((item,), cost, within_bytes, first_fit_wins=first_fit_wins)
    has_media = any(tree.has_media for tree in whole)
    for encoder in cost.encoder_plans(requests) if has_media else [(EncoderPlan.KEPT, 0)]:
        search.encoder = encoder
        has_room = search.try_plan(arrange(coarsest))
        lasting_bytes = search.latest.lasting_bytes
        if is_capped or not has_room:
            search.try_recomputing(coarsest)
            if not search.is_over and cost.can_chunk:
                _try_chunks(search, _Chunked(whole, prefixes.packing, cost, cuts))
        if not has_room and not search.is_over:
            _try_splits(search, coarsest, lasting_bytes, most_bytes, cuts)
        if has_room or search.is_over:
            break

    plan = search.result
    repeats = any(child.replayed or child.encoder for child in plan.children)
    split = len(plan.children) > len(whole) or repeats
    limited_by = "max_child_tokens" if is_capped and has_room else plan.limited_by
    return replace(plan, split=split, limited_by=limited_by)


def plan_leanest(
    trees: Sequence[PrefixTree], packing: PackingOptions, cost: CostModel, within_bytes: int
) -> Plan:
    """A plan that uses every means of saving memory, in the largest chunks that fit. It is a far
    shorter search than `plan_item`, for a caller that asks about many lengths."""
    search = PlanSearch((0,), cost, within_bytes, first_fit_wins=True)
    search.try_plan(arrange(trees, layers=cost.recomputable_layers))
    chunked = _Chunked(trees, packing, cost, Cuts())
    _try_largest_chunks(search, chunked.sizes, partial(chunked.children, chunked.ways[-1]), True)
    return search.result


class PlanSearch:
    """Is given candidate plans for the same items, and keeps the fastest that fits.

    An estimate of memory costs far more than one of time. So a search asks `too_slow` first, and
    gives up on all candidates that can only be slower than that one.

    Attributes:
        fastest: The fastest candidate so far that fits.
        smallest: The smallest candidate so far that does not.
        latest: The estimate of the latest candidate.
        encoder: How the candidates run the encoders from now on, and the time that this adds.
    """

    def __init__(
        self,
        items: tuple[int, ...],
        cost: CostModel,
        within_bytes: int,
        *,
        time_to_beat: int | None = None,
        first_fit_wins: bool = False,
    ) -> None:
        self.fastest: Plan | None = None
        self.smallest: Plan | None = None
        self.latest = Estimate(0)
        self.encoder = EncoderPlan.KEPT, 0
        self._items, self.cost, self.within_bytes = items, cost, within_bytes
        self._time_to_beat, self.first_fit_wins = time_to_beat, first_fit_wins

    @property
    def result(self) -> Plan:
        plan = self.fastest or self.smallest
        assert plan is not None
        return plan

    @property
    def is_over(self) -> bool:
        """Whether no further candidate can win."""
        return self._time_to_beat == 0

    def too_slow(self, children: Children) -> bool:
        return self._time_to_beat is not None and self._time(children) >= self._time_to_beat

    def least_bytes(self, children: Children) -> int:
        """The least that a candidate requires if it has these children, or larger ones."""
        estimate = self.cost.estimate(self._with_encoder(children))
        return with_margin(estimate.peak_bytes - estimate.loss_bytes)

    def try_plan(self, children: Children) -> bool:
        """Returns whether this candidate fits."""
        return self._fits(self._estimate(children))

    def try_until_settled(self, steps: Sequence[int], make: Callable[[int], Children]) -> bool:
        """Bisects candidates that get slower and smaller with each step, for the first that fits.

        Returns whether further steps would be in vain, as when one of these fits or is too slow.
        """
        make = cache(make)
        plan = cache(lambda step: self._estimate(make(step)))

        def fits_by_its_estimate(step: int) -> bool:
            """A floor holds for one candidate and says nothing of its neighbours, so it does not
            steer the bisection. Later steps are then tried until no floor is in the way."""
            return replace(plan(step).estimate, floor_bytes=0).required_bytes <= self.within_bytes

        if not steps or self.is_over:
            return self.is_over
        is_cut_short = self.too_slow(make(steps[-1]))
        if is_cut_short:
            if self.too_slow(make(steps[0])):
                return True
            steps = steps[: bisect_left(steps, True, key=lambda step: self.too_slow(make(step)))]
        last = plan(steps[-1])
        if not self._can_offload(last, sparing_bytes=last.estimate.offloaded_surplus_bytes):
            return True  # smaller chunks carry no less
        if not fits_by_its_estimate(steps[-1]):
            return is_cut_short
        if self.is_over:
            return True
        first = bisect_left(steps, True, key=fits_by_its_estimate)
        return any(self._fits(plan(step)) for step in steps[first:]) or is_cut_short

    def try_recomputing(self, split: _Split) -> None:
        """Tries `split` without replays, and with as few recomputed layers as will do."""
        if any(tree.grad for tree in split):
            counts = range(1, self.cost.recomputable_layers + 1)
            self.try_until_settled(counts, lambda layers: arrange(split, layers=layers))

    def _time(self, children: Children) -> int:
        return self.cost.time.of(children) + self.encoder[1]

    def _with_encoder(self, children: Children) -> Children:
        if encoder := self.encoder[0]:
            return tuple(replace(child, encoder=encoder) for child in children)
        return children

    def _estimate(self, children: Children) -> Plan:
        children = self._with_encoder(children)
        plan = Plan(self._items, children, self.cost.estimate(children))
        self.latest = plan.estimate
        if self._fits(plan):
            if not self.too_slow(children):
                self.fastest = plan
                self._time_to_beat = 0 if self.first_fit_wins else self._time(children)
        # Plans tie when the loss sets their peak. A later one has more room in the other phases.
        elif self._can_offload(plan) and (
            self.smallest is None or plan.required_bytes <= self.smallest.required_bytes
        ):
            self.smallest = plan
        return plan

    def _fits(self, plan: Plan) -> bool:
        return plan.required_bytes <= self.within_bytes and self._can_offload(plan)

    def _can_offload(self, plan: Plan, sparing_bytes: int = 0) -> bool:
        nbytes = plan.estimate.offloaded_bytes - sparing_bytes
        return nbytes <= 0 or nbytes <= self.cost.offload_limit_bytes


def _heads_to_replay(trees: Sequence[PrefixTree]) -> list[_ReplaysHead]:
    """The choices, from the fastest. A replayed head makes its outputs twice, which for logits can
    take more memory than it saves, so one choice leaves those heads out."""
    if any(map(_has_logits, trees)):
        return [_no_head, _heads_without_logits, _every_head]
    return [_no_head, _every_head]


def _no_head(_: PrefixTree) -> bool:
    return False


def _every_head(_: PrefixTree) -> bool:
    return True


def _heads_without_logits(tree: PrefixTree) -> bool:
    return not _has_logits(tree)


def _has_logits(tree: PrefixTree) -> bool:
    return any(request.spec.logits for request in tree.requests)


def arrange(
    trees: Sequence[PrefixTree],
    replayed: int = 0,
    layers: int = 0,
    replays_head: _ReplaysHead = _no_head,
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
        *(
            Child(tree, replayed=True, head_replayed=replays_head(tree), recomputed_layers=layers)
            for tree in with_grad[:replayed]
        ),
        *(Child(tree, recomputed_layers=layers) for tree in kept),
    )


def within_cap(tree: PrefixTree, max_child_tokens: int | None) -> bool:
    return max_child_tokens is None or tree.rows <= max_child_tokens or len(tree.requests) == 1


def _split_to_cap(trees: _Split, max_child_tokens: int | None, cuts: Cuts) -> _Split:
    """The coarsest split that the cap allows."""
    while not all(within_cap(tree, max_child_tokens) for tree in trees):
        trees = [
            part
            for tree in trees
            for part in ((tree,) if within_cap(tree, max_child_tokens) else cuts.halves(tree))
        ]
    return trees


def _try_splits(
    search: PlanSearch, coarsest: _Split, lasting_bytes: int, most_bytes: int | None, cuts: Cuts
) -> None:
    """Tries the halves of `coarsest`, their halves and so on, without replays and then with.

    Each split takes the `lasting_bytes` of the whole, and what its longest request does alone. If
    that is too much, only those are tried that may be the item's smallest plan.
    """
    if len(coarsest) == len(coarsest[0].requests) == 1:
        return
    most_layers = search.cost.recomputable_layers
    longest = [max(coarsest, key=lambda tree: tree.longest).longest_alone()]
    ways = (0, _no_head), (1, _no_head), (1, _every_head)
    alone = (arrange(longest, replayed, most_layers, head) for replayed, head in ways)
    alone_bytes = min(map(search.least_bytes, alone))
    if most_bytes is not None and alone_bytes > most_bytes:
        return
    least_bytes = max(with_margin(lasting_bytes), alone_bytes)
    if least_bytes > search.within_bytes:
        if not search.first_fit_wins and least_bytes <= search.result.required_bytes:
            _try_smallest_splits(search, [coarsest, *_ever_finer(coarsest, cuts)])
        return

    splits = [coarsest]
    for split in _ever_finer(coarsest, cuts):
        splits.append(split)
        children = arrange(split)
        if not search.too_slow(children):
            search.try_plan(children)
            search.try_recomputing(split)
        elif split[0].packed or search.is_over:  # finer padded children may have less padding
            break
    if not any(tree.grad for tree in coarsest):
        return
    for layers in sorted({0, most_layers}):
        for replays_head in _heads_to_replay(coarsest):
            before = search.fastest
            _try_replays(search, splits, layers, replays_head, cuts)
            if search.fastest is not before:  # replaying more heads would only be slower
                break


def _try_smallest_splits(search: PlanSearch, splits: Sequence[_Split]) -> None:
    """Replays every child. Finer children take less at a time, but each leaves its graph, so the
    smallest split is the last before memory rises again. That is mostly the finest."""
    splits = [split for split in splits if len(split) > 1]

    @cache
    def required_bytes(replays_head: _ReplaysHead, place: int) -> int:
        split = splits[place]
        search.try_plan(arrange(split, len(split), search.cost.recomputable_layers, replays_head))
        return search.latest.required_bytes

    def rises_after(replays_head: _ReplaysHead, place: int) -> bool:
        return required_bytes(replays_head, place) < required_bytes(replays_head, place + 1)

    for replays_head in _heads_to_replay(splits[0]):
        rises, last = partial(rises_after, replays_head), len(splits) - 1
        if not last:
            required_bytes(replays_head, last)
        elif rises(last - 1):
            bisect_left(range(last), True, key=rises)


def _ever_finer(trees: _Split, cuts: Cuts) -> Iterator[_Split]:
    while any(len(tree.requests) > 1 for tree in trees):
        trees = [half for tree in trees for half in cuts.halves(tree)]
        yield trees


def _try_replays(
    search: PlanSearch,
    splits: Sequence[_Split],
    layers: int,
    replays_head: _ReplaysHead,
    cuts: Cuts,
) -> None:
    """Tries each split that can be made to fit, with the fewest replays."""
    coarsest = splits[0]

    def is_too_coarse(split: _Split) -> bool:
        """A split that is too slow anyway is not estimated."""
        if len(split) == 1:
            return True
        if search.too_slow(arrange(split, 1, layers, replays_head, replay_largest=False)):
            return False
        return not search.try_plan(arrange(split, len(split), layers, replays_head))

    def cut(max_rows: int) -> _Split:
        return [piece for tree in coarsest for piece in cuts.pieces(tree, max_rows)]

    usable = [split for split in splits if not is_too_coarse(split)]
    if not usable or search.is_over:
        return
    # Halving may leave half the memory unused, and each child computes its prefix again.
    # So the largest children that can fit are tried as well.
    low, high = (max(tree.rows for tree in split) for split in (usable[0], coarsest))
    sizes = range(low + 1, high, 1 + low // _SIZES_TRIED)
    fitting = bisect_left(sizes, True, key=lambda rows: is_too_coarse(cut(rows)))
    if fitting:
        usable.append(cut(sizes[fitting - 1]))
    for split in usable:
        make = partial(arrange, split, replays_head=replays_head)
        for largest in (True, False):
            with_replays = partial(make, layers=layers, replay_largest=largest)
            search.try_until_settled(range(1, len(split)), with_replays)
        for replayed in (len(split) - 1, len(split)):
            search.try_until_settled(range(1, layers), partial(make, replayed))


class _Way(NamedTuple):
    """How chunks run."""

    layers: int
    offloaded: bool
    replays_head: _ReplaysHead
    keeps_last: bool  # the last child is not replayed


class _Chunked:
    """The candidates that run some trees in chunks: one for each of the `ways` and `sizes`. Both
    are in order, from the fastest to the leanest."""

    def __init__(
        self, trees: Sequence[PrefixTree], packing: PackingOptions, cost: CostModel, cuts: Cuts
    ) -> None:
        self._trees = sorted(trees, key=lambda tree: (tree.grad, tree.rows))
        self._packing, self._cuts = packing, cuts
        self._cuttable = [tree for tree in trees if _can_chunk(tree, packing)]
        largest = max((tree.rows for tree in self._cuttable), default=0)
        is_capped = any(len(tree.requests) > 1 for tree in trees)  # a lone request has no cap
        self.sizes = _sizes(largest, packing.max_child_tokens if is_capped else None)

        self.trains, heads = any(tree.grad for tree in trees), _heads_to_replay(trees)
        offloading = (False, True) if cost.offload_limit_bytes else (False,)
        layer_counts = sorted({0, cost.recomputable_layers})
        if self.trains:
            ways = product(layer_counts, offloading, heads, (True, False))
        else:
            ways = product([0], offloading, heads[:1], (False,))
        self.ways = list(map(_Way._make, ways))

    def is_lean(self, way: _Way) -> bool:
        """Whether it replays every child, with every layer recomputed."""
        return way.layers == self.ways[-1].layers and not way.keeps_last

    def children(self, way: _Way, rows: int) -> Children:
        known, replaying = self._cuts.children, way._replace(keeps_last=False)
        children: Children = ()
        for tree in self._trees:
            if (key := (tree, rows, replaying)) not in known:
                known[key] = tuple(_child(part, way) for part in self._cut(tree, rows))
            children += known[key]
        if not way.keeps_last:
            return children
        return *children[:-1], replace(children[-1], replayed=False, head_replayed=False)

    def last_chunk(self, way: _Way, rows: int) -> Children:
        """One of the `children` of a lean way, which is cut without cutting the rest."""
        tree = max(self._cuttable, key=lambda tree: tree.rows)
        chunk = self._cutter(tree).last_chunk(rows)
        return (_child((chunk.pieces, chunk), way),)

    def _cut(self, tree: PrefixTree, rows: int) -> list[_Part]:
        if tree.rows > rows and tree in self._cuttable:
            return [(chunk.pieces, chunk) for chunk in self._cutter(tree).chunks(rows)]
        return [(piece, None) for piece in self._cuts.pieces(tree, rows)]

    def _cutter(self, tree: PrefixTree) -> Cutter:
        return self._cuts.cutter(tree, self._packing.keeps_media_whole)


def _child(part: _Part, way: _Way) -> Child:
    tree, chunk = part
    offloaded = way.offloaded and chunk is not None
    if not tree.grad:
        return Child(tree, chunk=chunk, offloaded=offloaded)
    return Child(tree, True, way.replays_head(tree), way.layers, chunk, offloaded)


def _try_chunks(search: PlanSearch, chunked: _Chunked) -> None:
    """Tries the largest chunks that fit, for each way of running them."""
    if search.first_fit_wins:
        nearly = _nearly_fitting_chunks(search, chunked)
        if nearly is None or search.try_plan(nearly.children):
            return
    for way in chunked.ways:
        is_leanest = chunked.is_lean(way) and way.replays_head is not _no_head
        may_be_smallest = not search.first_fit_wins and (is_leanest or not chunked.trains)
        _try_largest_chunks(search, chunked.sizes, partial(chunked.children, way), may_be_smallest)


def _nearly_fitting_chunks(search: PlanSearch, chunked: _Chunked) -> Plan | None:
    """A plan that fits or nearly does, if there is one. The search is short: it tries only the lean
    ways, no way that leaves too much between its largest chunks, and no size whose last chunk is
    too large even alone."""
    within_bytes = search.within_bytes + search.within_bytes // _NEAR_MISS
    near = PlanSearch((), search.cost, within_bytes, first_fit_wins=True)
    near.encoder = search.encoder

    def may_fit(way: _Way, doubling: Sequence[int]) -> bool:
        return near.least_bytes(chunked.last_chunk(way, doubling[-1])) <= within_bytes

    for way in filter(chunked.is_lean, reversed(chunked.ways)) if chunked.sizes else ():
        if near.try_plan(chunked.children(way, _doublings(chunked.sizes)[0][-1])):
            break
        if with_margin(near.latest.lasting_bytes) > within_bytes:
            continue
        # The smallest sizes come first, because their last chunks are the quickest to estimate.
        doublings = takewhile(partial(may_fit, way), reversed(_doublings(chunked.sizes)))
        sizes = sorted(chain.from_iterable(doublings), reverse=True)
        _try_largest_chunks(near, sizes, partial(chunked.children, way), False)
        if near.fastest:
            break
    return near.fastest


def _doublings(sizes: Sequence[int]) -> list[Sequence[int]]:
    """The sizes, in runs that each span a factor of two. A search tries the last of each run, and
    small sizes are dear to cut, so the runs are counted off from the smallest."""
    stops = reversed(range(len(sizes), 0, -_SIZES_PER_DOUBLING))
    return [sizes[max(0, stop - _SIZES_PER_DOUBLING) : stop] for stop in stops]


def _try_largest_chunks(
    search: PlanSearch, sizes: Sequence[int], make: Callable[[int], Children], may_be_smallest: bool
) -> None:
    """Small chunks are many, and so dear to estimate. The search halves its way down to them, and
    gives up once that cannot lead to a fit, or to a plan that is smaller than the others.

    What one halving has gained says nothing of the next, so it goes by what no halving can save.
    An item's "smallest plan" is therefore the smallest that was tried, within about 1/64.
    """
    for doubling in _doublings(sizes):
        if search.try_until_settled(doubling, make):
            return
        least_bytes = with_margin(search.latest.lasting_bytes)
        if least_bytes > search.within_bytes:
            if not may_be_smallest or search.smallest is None:
                return
            smallest_bytes = search.smallest.required_bytes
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
