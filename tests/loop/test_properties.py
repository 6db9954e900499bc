"""Whatever the model, the items, the loss, its backward and the budget, a call gives the plain
model's results and stays within its budget. `tests/random_calls.py` draws and checks the calls."""

import pytest

from tests.random_calls import Scenario

pytestmark = pytest.mark.filterwarnings("ignore")

SLOW_SEEDS = 0, *range(2, 8), 5116, 13032, 15091, 17031, 21061
SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)]


@pytest.mark.parametrize("seed", SEEDS)
def test_calls_are_exact_and_within_budget_from_loose_to_the_smallest_admitted(seed):
    calls = list(Scenario(seed).calls())
    assert [call for call in calls if call.wrong or call.is_over_budget] == []
    # Only calls that were compared to their end count.
    records = [one for call in calls if not call.refusal for one in call.records]
    assert any(one["replayed_count"] or one["recomputed_layers"] for one in records)
