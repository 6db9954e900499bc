import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.planning.test_planning import distinct, distinct_items, make_items
from trainer_rank.planning import balance
from trainer_rank.planning.balance import align_forwards, outline
from trainer_rank.planning.plan import Child, TimeModel
from trainer_rank.planning.tree import PackingOptions, PrefixIndex
from trainer_rank.requests import Media, MediaContent

assign_to_ranks = partial(balance.assign_to_ranks, time=TimeModel())


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 50])
def test_every_item_goes_to_one_rank(ranks):
    rng = random.Random(ranks)
    lengths = [[rng.randint(1, 9) for _ in range(rng.randrange(3))] for _ in range(30)]
    items = make_items(*([rng.choices([0, 1], k=n) for n in item] for item in lengths))
    assignment = assign_to_ranks(items, ranks, True)
    assert len(assignment) == ranks
    assert sorted(item for share in assignment for item in share) == list(range(30))


def test_assignment_are_even_in_work_and_not_in_items():
    items = make_items([[0] * 400], *distinct_items(4, first=1))
    assert assign_to_ranks(items, 2, True) == [[0], [1, 2, 3, 4]]


def test_a_request_without_gradients_is_a_third_of_the_work():
    items = make_items(*distinct_items(3), grad=False) + make_items([[9] * 100])
    assert sorted(assign_to_ranks(items, 2, True)) == [[0, 1, 2], [3]]


def test_items_with_a_common_prompt_stay_together():
    items = make_items(*([[i % 4] * 100 + [i] * 20] for i in range(16)))
    assert sorted(assign_to_ranks(items, 4, True)) == [list(range(i, 16, 4)) for i in range(4)]


def test_items_with_the_same_image_stay_together_however_few_its_rows():
    def with_image(request, number):
        content = MediaContent({}, (), b"", bytes([number]))
        return replace(request, media=Media(content, request.tokens, {}, np.array([0])))

    items = make_items(*([[0] + [i + 1] * 100] for i in range(8)))
    items = [[with_image(request, i % 2)] for i, [request] in enumerate(items)]
    assert sorted(assign_to_ranks(items, 2, True)) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_one_prompt_is_not_kept_together_at_the_price_of_idle_ranks():
    items = make_items(*([[0] * 100 + [i + 1] * 50] for i in range(16)))
    assert [len(share) for share in assign_to_ranks(items, 4, True)] == [4] * 4


def test_a_swap_mends_what_assigning_the_largest_first_leaves_uneven():
    items = make_items(*([[i] * n] for i, n in enumerate([30, 30, 20, 20, 20])))
    assert sorted(assign_to_ranks(items, 2, True)) == [[0, 1], [2, 3, 4]]


def test_empty_items_go_to_a_rank_that_has_a_loss_to_take():
    assert assign_to_ranks(make_items([], [[1]], []), 3, True) == [[0, 1, 2], [], []]
    assert assign_to_ranks(make_items([], []), 2, True) == [[0, 1], []]


def test_children_are_aligned_by_key_with_dummies_first():
    [requests] = make_items(distinct(2))
    prefixes = PrefixIndex(requests, PackingOptions(packed=True))
    own = [Child(prefixes.trees([request])[0]) for request in requests]
    other = [("", False, False), *[("", True, True)] * 2, ("", True, False), ("a", True, False)]
    aligned = align_forwards(own, [outline(own), other], requests[0].tokens[:2], True)
    assert [forward.child.key for forward in aligned] == [(name, grad) for name, grad, _ in other]
    assert [forward.own for forward in aligned] == [None, None, *own, None]
    assert [forward.replayed_somewhere for forward in aligned] == [False, True, True, False, False]
