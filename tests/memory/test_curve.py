import itertools
import random

import pytest

from trainer_rank.memory.curve import MEMORY, Curve


def test_one_observation_may_be_fixed_or_proportional():
    curve = Curve([(100, 1000)])
    assert [curve.least([size]) for size in (50, 100, 200)] == [500, 1000, 1000]
    assert [curve.most([size]) for size in (50, 100, 200)] == [1000, 1000, 2000]


def test_a_few_observations_tell_the_parts_apart():
    def loss(total, largest):
        return 700 + 2 * total + 5 * largest

    seen = [(100, 10), (400, 10), (400, 400), (20, 20)]
    curve = Curve((*sizes, loss(*sizes)) for sizes in seen)
    assert curve.most((250, 100)) == pytest.approx(loss(250, 100), abs=1)
    for sizes in ((1, 1), (4000, 10), (4000, 4000)):
        assert curve.most(sizes) >= loss(*sizes) - 1


def test_bounds_never_fall_and_cover_what_was_seen():
    rng = random.Random(0)
    seen = [(rng.randint(1, 500), rng.randint(1, 500), rng.randint(0, 10_000)) for _ in range(12)]
    curve = Curve(seen)
    for bound in (curve.least, curve.most):
        for a, b in itertools.product(range(0, 600, 30), repeat=2):
            assert bound((a, b)) <= min(bound((a + 30, b)), bound((a, b + 30)))
        assert all(bound(sizes) >= nbytes for *sizes, nbytes in seen)


def test_a_light_loss_seen_before_does_not_cap_a_heavy_one():
    assert Curve([(1000, 5), (100, 10**6)]).most([1000]) == 10**7


def test_one_heavy_observation_is_forgotten():
    curve = Curve([(100, 10**9)])
    for _ in range(MEMORY):
        assert curve.most([100]) == 10**9
        curve.add([100], 7)
    assert curve.most([100]) == 7
