"""Planning against a toy cost model: a byte for each retained row."""

import random

import numpy as np
import pytest

from trainer_rank.attention.layout import lay_out
from trainer_rank.planning.batching import Queue, largest_count, order_items, plan_micro_batch
from trainer_rank.planning.plan import Estimate, TimeModel
from trainer_rank.planning.tree import PackingOptions, PrefixIndex
from trainer_rank.requests import OutputSpec, Request


class RowCost:
    """Live children retain 1 a row. The largest takes `transient` a row more, and 1 if replayed."""

    time, recomputable_layers, can_chunk, offload_limit_bytes = TimeModel(), 0, False, 0

    def __init__(self, transient=0, output_bytes=0):
        self.transient, self.output_bytes = transient, output_bytes

    def estimate(self, children):
        retained = sum(c.tree.rows for c in children if c.grad and not c.replayed)
        passing = max(c.tree.rows * (self.transient + c.replayed) for c in children)
        outputs = self.output_bytes * sum(len(c.tree.requests) for c in children)
        return Estimate(retained + passing, output_bytes=outputs)


def make_items(*items, grad=True):
    return [
        [Request(i, (j,), np.array(t), OutputSpec(len(t)), "", grad) for j, t in enumerate(item)]
        for i, item in enumerate(items)
    ]


def distinct(count, length=100, first=0):
    return [[first + i] * length for i in range(count)]


def distinct_items(count, **options):
    return [[tokens] for tokens in distinct(count, **options)]


def plans(items, limit, cost=None, **packing):
    prefixes = PrefixIndex(
        [r for item in items for r in item], PackingOptions(**{"packed": True, **packing})
    )
    pending, result = order_items(items, prefixes), []
    while pending:
        queue = Queue(pending, items, prefixes, guess=len(result[-1].items) if result else 1)
        result.append(plan_micro_batch(queue, cost or RowCost(), limit))
        pending = pending[len(result[-1].items) :]
    return result


def random_sequences(rng, count):
    return [[rng.randrange(2) for _ in range(rng.randint(1, 7))] for _ in range(count)]


@pytest.mark.parametrize("seed", range(30))
def test_any_subset_packs_each_prefix_once_and_attends_to_exactly_its_ancestors(seed):
    rng = random.Random(seed)
    [requests] = make_items(random_sequences(rng, 14))
    [whole] = PrefixIndex(requests, PackingOptions(packed=True)).trees(
        rng.sample(requests, rng.randint(1, 14))
    )
    for tree in (whole, *whole.halves()):
        prefixes = {tuple(r.tokens[: i + 1]) for r in tree.requests for i in range(len(r.tokens))}
        layout = lay_out(tree)
        assert tree.rows == layout.tokens.size == len(prefixes)
        expected = np.zeros((tree.rows, tree.rows), int)
        for request, rows in zip(tree.requests, layout.rows, strict=True):
            assert layout.tokens[0, rows].tolist() == request.tokens.tolist()
            assert layout.positions[rows].tolist() == list(range(len(rows)))
            expected[np.ix_(rows, rows)] = np.tri(len(rows))
        found = np.zeros_like(expected)
        for block in layout.blocks:
            part = found[block.queries, block.keys]
            part += np.tri(len(part), dtype=int) if block.queries == block.keys else 1
        assert (found == expected).all()


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 8, 22, 23])
def test_a_micro_batch_takes_as_many_items_as_fit_with_the_margin(count):
    items = make_items(*distinct_items(23))
    assert len(plans(items, 110 * count)[0].items) == count
    assert len(plans(items, 110 * count + 109)[0].items) == count


def test_shuffled_rollouts_are_regrouped_by_prompt():
    rollouts = [[[prompt] * 100 + [i]] for prompt in range(5) for i in range(4)]
    random.Random(0).shuffle(rollouts)
    assert [plan.children[0].tree.rows for plan in plans(make_items(*rollouts), 120)] == [104] * 5
    assert len(plans(make_items(*rollouts), 120, share_prefixes=False)) == 20


@pytest.mark.parametrize(
    ("limit", "children", "replayed"),
    [(1760, 1, 0), (1320, 2, 0), (1100, 4, 0), (990, 8, 0), (880, 8, 2), (550, 8, 5), (220, 8, 8)],
)
def test_splitting_takes_the_cheapest_plan_that_fits(limit, children, replayed):
    [plan] = plans(make_items(distinct(8)), limit, RowCost(transient=1))
    assert plan.required_bytes <= limit
    assert (len(plan.children), sum(c.replayed for c in plan.children)) == (children, replayed)
    assert plan.split == (children > 1)


def test_an_item_that_cannot_fit_gets_its_smallest_plan():
    [plan] = plans(make_items(distinct(8)), 219, RowCost(transient=1))
    assert plan.required_bytes == 220


def test_a_split_is_cut_between_subtrees():
    item = [[prompt] * 100 + [i] * 5 for prompt, count in ((0, 3), (1, 5)) for i in range(count)]
    [plan] = plans(make_items(item), 10**6, max_child_tokens=200)
    assert sorted(child.tree.rows for child in plan.children) == [115, 125]


def test_the_cap_binds_only_children_with_several_requests():
    items = make_items([[9] * 500, *distinct(4)], *distinct_items(5, first=10))
    found = [[c.tree.rows for c in p.children] for p in plans(items, 10**6, max_child_tokens=250)]
    assert found == [[200, 200, 500], [200], [200], [100]]


def test_room_is_left_for_the_next_item_beside_the_outputs_that_the_loop_holds():
    items = make_items(*distinct_items(8), [[9] * 800])
    assert [len(plan.items) for plan in plans(items, 1000, RowCost(output_bytes=30))] == [7, 2]


def test_padded_items_of_very_different_lengths_go_apart():
    items = make_items(*([[1] * length] for length in (10, 2000, 12, 1900, 11)))
    assert [sorted(p.items) for p in plans(items, 10**6, packed=False)] == [[0, 2, 4], [1, 3]]


def test_empty_items_ride_with_one_that_has_requests():
    assert [p.items for p in plans(make_items(distinct(8), [], []), 300)] == [(1, 2, 0)]


@pytest.mark.parametrize("seed", range(30))
def test_the_longest_request_is_one_block_and_the_forks_bound_the_others(seed):
    [requests] = make_items(random_sequences(random.Random(seed), 14))
    [tree] = PrefixIndex(requests, PackingOptions(packed=True)).trees(requests)
    first, *others = lay_out(tree).blocks
    assert first.queries == first.keys == slice(0, tree.longest)
    for block in others:
        queries, keys = (span.stop - span.start for span in (block.queries, block.keys))
        bounded = any(keys <= d and queries <= n for d, n in tree.branching.forks)
        assert bounded or block.queries == block.keys


def test_a_plan_says_what_kept_it_from_taking_more():
    items = make_items(*distinct_items(3))
    assert [plan.limited_by for plan in plans(items, 220)] == ["memory", "items"]
    assert plans(items, 10**6, max_child_tokens=200)[0].limited_by == "max_child_tokens"
    uneven = make_items([[1] * 10], [[1] * 2000])
    assert plans(uneven, 10**6, packed=False)[0].limited_by == "padding"


def test_replayed_children_are_as_large_as_fit_so_that_a_prompt_is_seldom_computed_again():
    items = make_items([[1] * 100 + [2 + i] * 20 for i in range(16)])
    [plan] = plans(items, 1.1 * 240)
    assert sorted(len(child.tree.requests) for child in plan.children) == [2, 7, 7]


@pytest.mark.parametrize("packed", [True, False])
def test_pieces_keep_every_request_and_stay_under_the_size(packed):
    [requests] = make_items(random_sequences(random.Random(0), 40))
    [tree] = PrefixIndex(requests, PackingOptions(packed)).trees(requests)
    for max_rows in range(1, tree.rows + 1):
        pieces = tree.pieces(max_rows)
        assert [request for piece in pieces for request in piece.requests] == list(tree.requests)
        assert all(piece.rows <= max_rows or len(piece.requests) == 1 for piece in pieces)
    assert len(pieces) == 1


def search(required, limit, guess, cap=None):
    """`required[n]` is for n items, and `cap` is an obstacle that memory does not show."""
    tried = []

    def works(count):
        tried.append(count)
        return required[count] <= limit and count <= (cap or count)

    found = largest_count(
        works, lambda count: int(limit - required[count]), 1, len(required), guess
    )
    fitting = np.searchsorted(required, limit, "right") - 1
    assert found == min(fitting, cap or fitting)
    return found, tried


@pytest.mark.parametrize("guess", [1, 390, 450])
def test_ragged_items_take_few_tries_of_about_the_results_size(guess):
    counts = []
    for seed in range(50):
        required = 5000 + np.random.default_rng(seed).integers(16, 64, 10_000).cumsum()
        found, tried = search(required, 21_000, guess)
        assert max(tried) < 2 * found
        counts.append(len(tried))
    assert np.mean(counts) < (8 if guess == 1 else 6)


@pytest.mark.parametrize(
    "growth", [np.ones_like, np.sqrt, np.square, lambda n: n // 700 * 10**6, lambda n: 1.004**n]
)
def test_any_growth_and_any_other_obstacle_take_logarithmically_many_tries(growth):
    required = 1000 * growth(np.arange(5000.0))
    for last in (1, 2, 77, 2100, 4999):
        for guess, cap in ((1, None), (3000, None), (1, 50), (3000, 1234)):
            assert len(search(required, required[last], guess, cap)[1]) <= 4 * np.log2(5000)
