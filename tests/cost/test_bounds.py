import itertools
import random

import pytest

from trainer_rank.cost.bounds import MEMORY, Bounds


def test_one_observation_may_be_fixed_or_proportional():
    bounds = Bounds([(100, 1000)])
    assert [bounds.lower([size]) for size in (50, 100, 200)] == [500, 1000, 1000]
    assert [bounds.upper([size]) for size in (50, 100, 200)] == [1000, 1000, 2000]


def test_a_few_observations_tell_the_parts_apart():
    def loss(total, largest):
        return 700 + 2 * total + 5 * largest

    seen = [(100, 10), (400, 10), (400, 400), (20, 20)]
    bounds = Bounds((*sizes, loss(*sizes)) for sizes in seen)
    assert bounds.upper((250, 100)) == pytest.approx(loss(250, 100), abs=1)
    for sizes in ((1, 1), (4000, 10), (4000, 4000)):
        assert bounds.upper(sizes) >= loss(*sizes) - 1


def test_bounds_never_fall_and_cover_what_was_seen():
    rng = random.Random(0)
    seen = [(rng.randint(1, 500), rng.randint(1, 500), rng.randint(0, 10_000)) for _ in range(12)]
    bounds = Bounds(seen)
    for bound in (bounds.lower, bounds.upper):
        for a, b in itertools.product(range(0, 600, 30), repeat=2):
            assert bound((a, b)) <= min(bound((a + 30, b)), bound((a, b + 30)))
        assert all(bound(sizes) >= nbytes for *sizes, nbytes in seen)


def test_a_light_loss_seen_before_does_not_cap_a_heavy_one():
    assert Bounds([(1000, 5), (100, 10**6)]).upper([1000]) == 10**7


def test_one_heavy_observation_is_forgotten():
    bounds = Bounds([(100, 10**9)])
    for _ in range(MEMORY):
        assert bounds.upper([100]) == 10**9
        bounds.add([100], 7)
    assert bounds.upper([100]) == 7
