"""Ranks with different memory, held to it by real allocation failures.

A refusal on any rank comes before any rank's first gradient, and lists the items to drop.
"""

import json
from unittest import mock

import pytest
import torch.distributed as dist

from tests.distributed.engines import (
    assert_one_process_gradients,
    engines,
    one_process,
    own,
    pair,
    ragged,
    recompute_for,
    recorded_collectives,
    train,
)
from tests.reference import group, request
from trainer_rank import TrainerRank, TrainerRankMemoryError
from trainer_rank.cost import learning
from trainer_rank.profiling.profiler import Profiler
from trainer_rank.testing import cpu_memory_limit

# Weights that matter beside the activations: a unit is 0.3 MB, and the head 0.5 MB.
WIDE = dict(hidden_size=64, intermediate_size=320, num_hidden_layers=3, vocab_size=2001)
GROUP, SMALL = [group(20, [50] * 6, 1)], [group(6, [9, 4], 2)]


def required_bytes(rank, model, items):
    [(_, stats)] = train(rank, items)
    model.zero_grad()
    return stats.estimated_required_bytes


def one_rank_replays(engine, fraction, log, **options):
    model, twin = pair(engine, config=WIDE, **options)
    expected = own([one_process(twin, items) for items in (GROUP, SMALL)])
    rank = TrainerRank(
        model, data="local", oom_retries=0, log=log, recompute=recompute_for(options)
    )
    items = own([GROUP, SMALL])
    limit_bytes = int(required_bytes(rank, model, items) * own([fraction, 1.5]))
    with cpu_memory_limit(limit_bytes), recorded_collectives() as calls:
        [(_, stats)] = train(rank, items)
    assert_one_process_gradients(model, twin)
    with cpu_memory_limit(limit_bytes):
        [(_, again)] = train(rank, items, expected)
    return stats.replayed_count, again.floor_bytes, calls


@pytest.mark.parametrize(
    ("engine", "fraction", "options"),
    [
        ("ddp", 0.35, dict(chunks=False)),
        ("fsdp", 0.45, dict(chunks=False)),
        ("fsdp", 0.45, {}),
        ("fsdp", 0.27, dict(head="tail", lora={})),
        ("fsdp", 0.45, dict(head="own", lora={"target_modules": ["q_proj", "lm_head"]})),
        ("fsdp", 0.9, dict(checkpointing="plain", lora={})),
    ],
    ids=str,
)
def test_only_one_rank_splits_and_both_stay_inside_their_memory(
    two, tmp_path, engine, fraction, options
):
    log = tmp_path / "log.jsonl"
    first, second = two.run(one_rank_replays, engine, fraction, log, **options)
    assert first[1] > 0  # its floor was recorded,
    assert first[2] == second[2]  # and by no collective
    assert first[0] > 0 or "checkpointing" in options
    assert second[:2] == (0, 0)
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert sorted(record["rank"] for record in records) == [0, 0, 0, 1, 1, 1]
    for record in records:
        assert 0.7 < record["peak_bytes"] / record["predicted_bytes"] < 1.03


def tightest(engine, items):
    """The last rank gets what it says that it needs, and nothing more."""
    model, twin = pair(engine, config=WIDE)
    everyone = [SMALL, items]
    rank = TrainerRank(model, data="local", oom_retries=0)
    required_bytes(rank, model, SMALL)
    rank.memory_budget, refusals = own([None, 1000]), []
    while len(refusals) < 3:
        try:
            with cpu_memory_limit(own([2**30, (rank.memory_budget or 0) + 20_000])):
                train(rank, own(everyone))
            break
        except TrainerRankMemoryError as error:
            refusals.append(str(error))
            rank.memory_budget = own([None, error.predicted_peak_bytes])
            model.zero_grad()
    one_process(twin, SMALL + items)
    assert_one_process_gradients(model, twin)
    return refusals[0]


@pytest.mark.parametrize(
    ("engine", "items", "text"),
    [
        ("ddp", [], "The other ranks' gradients need"),
        ("fsdp", [], "Joining the other ranks' forwards needs"),
        ("fsdp", [request(3, 1)], "Item 0 does not fit"),
    ],
    ids=["ddp without items", "fsdp without items", "fsdp"],
)
def test_gathered_weights_and_the_others_gradients_are_admitted_too(two, engine, items, text):
    assert two.run(tightest, engine, items)[1].startswith(text)


def unequal_budgets(engine):
    model, twin = pair(engine, config=WIDE)
    items = [request(120, seed) for seed in range(8)]
    rank = TrainerRank(model, oom_retries=0)
    train(rank, items)  # the first call starts small, to measure the loss
    rank.memory_budget = own([None, int(0.45 * required_bytes(rank, model, items))])
    seen = train(rank, items, one_process(twin, items))
    assert_one_process_gradients(model, twin)
    return len(seen)


@engines
def test_a_rank_with_less_memory_takes_more_micro_batches(two, engine):
    roomy, tight = two.run(unequal_budgets, engine)
    assert roomy == 1 < tight


def one_rank_probes(engine, folder):
    model, twin = pair(engine)
    profile = folder / f"{dist.get_rank()}.json"
    train(TrainerRank(model, data="local", profile=profile), SMALL)
    model.zero_grad()
    rank = TrainerRank(model, data="local", profile=profile)
    if dist.get_rank() == 1:
        rank.reset_profile()
    with recorded_collectives() as calls:
        [(_, stats)] = train(rank, SMALL)
    one_process(twin, SMALL * 2)
    assert_one_process_gradients(model, twin)
    return stats.cold_start, calls


@engines
def test_one_rank_may_probe_while_another_has_its_profile(two, tmp_path, engine):
    (first_cold, first), (second_cold, second) = two.run(one_rank_probes, engine, tmp_path)
    assert (first_cold, second_cold) == (False, True)
    assert first == second


def one_rank_replaces_its_probes():
    (model, twin), items = pair("fsdp"), ragged(6)
    with (
        mock.patch.object(learning, "doubts_the_probes", return_value=True),
        mock.patch.object(Profiler, "reprobe", return_value=own([True, False])) as reprobe,
    ):
        train(TrainerRank(model), items, one_process(twin, items))
    assert reprobe.called
    assert_one_process_gradients(model, twin)


def test_a_rank_that_plans_again_by_itself_stays_in_step_under_fsdp2(two):
    two.run(one_rank_replaces_its_probes)


SHORT, LONG = 9, 900


def refuse_then_drop(engine, data, calls):
    model, twin = pair(engine, chunks=False)
    options = dict(memory_budget="2MB", max_child_tokens=SHORT)
    rank, found = TrainerRank(model, data=data, **options), []
    for lengths in calls:
        everyone = [[request(n, seed) for seed, n in enumerate(theirs)] for theirs in lengths]
        items = everyone[dist.get_rank() % len(everyone)]
        with pytest.raises(TrainerRankMemoryError) as caught:
            next(rank.forward_micro_batches(items))  # so no rank's loop body has run
        assert caught.value.completed_indices == ()
        assert all(parameter.grad is None for parameter in model.parameters())
        refused = caught.value.refused_indices
        train(rank, [item for index, item in enumerate(items) if index not in refused])
        one_process(twin, [i for theirs in everyone for i in theirs if len(i.input_tokens) < LONG])
        assert_one_process_gradients(model, twin)
        found.append(refused)
    return found


@engines
def test_with_replicated_inputs_every_rank_gets_all_the_refused_indices(two, engine):
    calls = [[[SHORT, LONG, SHORT, LONG, SHORT]], [[SHORT, SHORT, LONG]]]
    assert two.run(refuse_then_drop, engine, "replicated", calls) == [[(1, 3), (2,)]] * 2


@engines
def test_with_local_inputs_each_rank_gets_its_own_refused_indices(two, engine):
    calls = [
        [[SHORT, SHORT], [SHORT, SHORT, LONG]],
        [[LONG, SHORT], [SHORT, LONG]],
        [[], [SHORT, LONG]],
    ]
    first, second = two.run(refuse_then_drop, engine, "local", calls)
    assert first == [(), (0,), ()]
    assert second == [(2,), (1,), (1,)]
