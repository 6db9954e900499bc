import itertools
import random

import numpy as np
import pytest

from trainer_rank.cost.bounds import MAX_OBSERVATIONS, UNKNOWN, Bounds, Observation, cheapest_cover


def bounds_of(*rows):
    bounds = Bounds()
    for *sizes, nbytes in rows:
        bounds.add(Observation(tuple(sizes), nbytes))
    return bounds


def test_one_observation_may_be_fixed_or_proportional():
    bounds = bounds_of((100, 1000))
    assert [bounds.lower([size]) for size in (50, 100, 200)] == [500, 1000, 1000]
    assert [bounds.upper([size]) for size in (50, 100, 200)] == [1000, 1000, 2000]


def test_a_few_observations_tell_the_parts_apart():
    def loss(total, largest):
        return 700 + 2 * total + 5 * largest

    seen = [(100, 10), (400, 10), (400, 400), (20, 20)]
    bounds = bounds_of(*((*sizes, loss(*sizes)) for sizes in seen))
    assert bounds.upper((250, 100)) == pytest.approx(loss(250, 100), abs=1)
    for sizes in ((1, 1), (4000, 10), (4000, 4000)):
        assert bounds.lower(sizes) <= loss(*sizes) <= bounds.upper(sizes) + 1


def test_bounds_never_fall_and_cover_what_is_kept():
    rng = random.Random(0)
    rows = [(rng.randint(1, 500), rng.randint(1, 500), rng.randint(0, 10_000)) for _ in range(12)]
    bounds = bounds_of(*rows)
    for bound in (bounds.lower, bounds.upper):
        for a, b in itertools.product(range(1, 600, 60), repeat=2):
            assert bound((a, b)) <= min(bound((a + 30, b)), bound((a, b + 30)))
    assert all(bounds.upper(sizes) >= nbytes for *sizes, nbytes in rows)


def test_a_lighter_micro_batch_that_is_as_large_ends_refusals_at_once():
    assert bounds_of((100, 10**6), (50, 7)).lower([100]) == 10**6
    bounds = bounds_of((100, 10**6), (100, 7))
    assert (bounds.lower([100]), bounds.upper([100])) == (7, 10**6)


def test_a_light_loss_seen_before_does_not_cap_a_heavy_one():
    assert bounds_of((1000, 5), (100, 10**6)).upper([1000]) == 10**7


def test_a_heavy_observation_gives_way_to_a_table_full_of_lighter_ones():
    bounds = bounds_of((100, 10**9))
    for _ in range(MAX_OBSERVATIONS):
        assert bounds.upper([100]) == 10**9
        bounds.add(Observation((100,), 7))
    assert bounds.upper([100]) == 7


def test_an_observation_that_nothing_contradicts_is_kept():
    bounds = bounds_of((1000, 9000), *[(10, 100)] * 5 * MAX_OBSERVATIONS)
    assert len(bounds.seen) == MAX_OBSERVATIONS
    assert bounds.lower([1000]) == bounds.upper([1000]) == 9000


def test_a_size_that_an_older_profile_lacks_is_left_out_until_it_has_been_seen():
    bounds = bounds_of((100, UNKNOWN, 1000))
    assert (bounds.lower((100, 3)), bounds.upper((200, 10**6))) == (1000, 2000)
    bounds.add(Observation((100, 10), 1000))
    assert bounds.upper((100, 50)) == 5000


@pytest.mark.parametrize("seed", range(20))
def test_the_cheapest_cover_is_the_best_corner_of_the_dual_problem(seed):
    rng = np.random.default_rng(seed)
    rows, wanted = 10 ** rng.uniform(0, 7, (7, 4)), 10 ** rng.uniform(0, 8, 4)
    costs = 10 ** rng.uniform(2, 9, 7)
    planes, limits = np.vstack([rows / costs[:, None], -np.eye(4)]), np.repeat([1.0, 0], [7, 4])
    choices = map(list, itertools.combinations(range(11), 4))
    corners = [np.linalg.solve(planes[some], limits[some]).clip(min=0) for some in choices]
    best = max(corner @ wanted / (planes[:7] @ corner).max() for corner in corners if corner.any())
    assert cheapest_cover(rows, costs, wanted) == pytest.approx(best, rel=1e-4)
