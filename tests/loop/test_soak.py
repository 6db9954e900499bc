"""Many random calls: each is exact and within its budget, and a long run grows nothing."""

import gc
import json
import os
import random
import sys
import types
from typing import NamedTuple

import pytest

from tests.architectures import build
from tests.random_calls import Scenario
from tests.reference import request, train
from trainer_rank import PeakTracker, TrainerRank, TrainerRankMemoryError

CALLS, SETTLED = 2000, 1500
CHILD_TOKENS = 48


class Sizes(NamedTuple):
    entries: int  # of every table and object that the TrainerRank reaches, the model apart
    objects: int  # in the whole process
    profile_bytes: int
    open_files: int


def count_entries(rank, model):
    shared = (type, types.ModuleType, types.FunctionType)
    seen, pending, total = {id(model)}, [rank], 0
    while pending:
        entry = pending.pop()
        total += 1
        if id(entry) not in seen and not isinstance(entry, shared):
            seen.add(id(entry))
            pending += gc.get_referents(entry)
            if isinstance(entry, str | bytes) or hasattr(entry, "__array__"):
                total += sys.getsizeof(entry) // 64
    return total


def one_call(rank, number, draw):
    def requests(count, shortest, spread):
        """No two share a first token, so their lengths alone decide their floor."""
        made = [request(shortest + draw.randrange(spread), number) for _ in range(count)]
        for first_token, given in enumerate(made):
            given.input_tokens[0] = first_token
        return made

    kind, rank.memory_budget = number % 20, None
    if kind == 0:  # replayed
        rank.memory_budget = 400_000
        train(rank, [requests(4, CHILD_TOKENS, 1)])
    elif kind == 1:
        rank.memory_budget = 1000
        with pytest.raises(TrainerRankMemoryError):
            train(rank, requests(2, 2, 200))
    elif kind == 2:
        rank.forward(requests(1, 2, 200))[0].target_logprobs.sum().backward()
    elif kind == 3:  # abandoned
        next(rank.forward_micro_batches(requests(2, 2, 200)))
    elif kind < 7:
        train(rank, requests(3, 1, CHILD_TOKENS // 3), no_grad=True)
    elif kind < 12:
        train(rank, [requests(2, CHILD_TOKENS // 2 + 1, 4)])
    else:
        train(rank, requests(3, 1, CHILD_TOKENS // 3))


@pytest.mark.lengthy
def test_2000_calls_with_changing_lengths_grow_nothing(tmp_path):
    """Each save rewrites the profile, so a full table of floors would triple this test's time. The
    items that are split therefore recur, and all others are new. test_floors.py has its bound."""
    model, draw = build("llama", num_hidden_layers=1), random.Random(0)
    profile, log = tmp_path / "profile.json", tmp_path / "log.jsonl"
    rank = TrainerRank(model, profile=profile, log=log, max_child_tokens=CHILD_TOKENS)

    def run(numbers):
        for number in numbers:
            one_call(rank, number, draw)
            model.zero_grad()
            assert tracker.current_bytes == 0, number
        gc.collect()
        files = len(os.listdir("/proc/self/fd"))
        return Sizes(
            count_entries(rank, model), len(gc.get_objects()), profile.stat().st_size, files
        )

    gc.collect()
    with PeakTracker("cpu") as tracker:
        settled, last = run(range(SETTLED)), run(range(SETTLED, CALLS))
    # The rarest kind of call ran 25 times in between: one entry left by each would show.
    assert last.entries - settled.entries < 20
    assert last.objects - settled.objects < 20
    assert last.profile_bytes - settled.profile_bytes < 200  # numbers differ in their digits
    assert last.open_files == settled.open_files

    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert len({record["call"] for record in records}) == CALLS
    assert len({record["logical_tokens"] for record in records}) > 100
    assert {r["outcome"] for r in records} == {"completed", "refused", "returned", "abandoned"}
    assert sum(record["floor_bytes"] > 0 for record in records) > 500
    assert sum(record["replayed_count"] > 0 for record in records) >= 100


SLOW_SEEDS = 0, *range(2, 8), 5116, 13032, 15091, 17031, 21061
SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_calls_are_exact_and_within_budget_from_loose_to_the_smallest_admitted(seed):
    """`tests/random_calls.py` draws the model, the items, the loss, its backward and the budget."""
    calls = list(Scenario(seed).calls())
    assert [call for call in calls if call.wrong or call.is_over_budget] == []
    # Only calls that were compared to their end count.
    records = [record for call in calls if not call.refusal for record in call.records]
    assert any(record["replayed_count"] or record["recomputed_layers"] for record in records)
