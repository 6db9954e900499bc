import random

from trainer_rank.memory.curve import MEMORY, Curve


def test_one_observation_may_be_fixed_or_proportional():
    curve = Curve()
    curve.add(100, 1000)
    assert [curve.least(size) for size in (50, 100, 200)] == [500, 1000, 1000]
    assert [curve.most(size) for size in (50, 100, 200)] == [1000, 1000, 2000]


def test_bounds_never_fall_and_cover_what_was_seen():
    rng = random.Random(0)
    curve = Curve()
    seen = [(rng.randint(1, 500), rng.randint(0, 10_000)) for _ in range(12)]
    for observation in seen:
        curve.add(*observation)
    for bound in (curve.least, curve.most):
        values = [bound(size) for size in range(600)]
        assert values == sorted(values)
        assert all(values[size] >= nbytes for size, nbytes in seen)


def test_one_heavy_observation_is_forgotten():
    curve = Curve()
    curve.add(100, 10**9)
    for _ in range(MEMORY):
        assert curve.most(100) == 10**9
        curve.add(100, 7)
    assert curve.most(100) == 7
