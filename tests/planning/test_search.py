import numpy as np
import pytest

from trainer_rank.planning.batching import largest_count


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
