"""Whole steps on the simulated H100, at the sizes of real models: memory, and waits."""

import gc
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, FalconConfig

import simulated_card
from benchmarks.simulated_steps import (
    GIB,
    MOST_ERROR,
    SET_UPS,
    SetUp,
    ragged_step,
    train,
    with_images,
)
from simulated_card.integers import integer_values
from simulated_card.models import qwen3, qwen3_vl
from tests.isolated import exit_at_once, run_isolated
from trainer_rank import (
    ForwardInput,
    PeakTracker,
    TrainerRank,
    TrainerRankMemoryError,
    TrainerRankWarning,
)
from trainer_rank.model.checks.packing import PackingCheck
from trainer_rank.planning.plan import MARGIN_PERCENT

pytestmark = pytest.mark.cuda_build


def step(rank, items, **options):
    stats = []
    for batch in rank.forward_micro_batches(items, **options):
        loss = torch.cat([out.target_logprobs for item in batch.outputs for out in item]).sum()
        if loss.requires_grad:
            loss.backward()
        stats.append(batch.stats)
    return stats


def ragged_steps(steps_by_name):
    set_ups = {set_up.name: set_up for set_up in SET_UPS}
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    for name, steps in steps_by_name.items():
        found = train(set_ups[name], steps)
        assert found.out_of_memory == 0 and abs(found.error) <= MOST_ERROR, (name, found)
        assert found.fill > 0.75 and found.releases <= found.micro_batches / 3, (name, found)
        gc.collect()
    assert torch.cuda.memory._snapshot()["allocator_settings"] == settings
    exit_at_once()


@pytest.mark.parametrize(
    ("allocator", "steps_by_name"),
    [
        ("", {"0.6B-lora-77": 4, "8B-full-77": 3}),
        ("expandable_segments:True", {"0.6B-full-20": 4}),
    ],
    ids=["default", "expandable"],
)
def test_ragged_steps_fill_the_card_and_never_run_out(simulated_h100, allocator, steps_by_name):
    env = simulated_h100 | {"PYTORCH_CUDA_ALLOC_CONF": allocator}
    run_isolated(ragged_steps, steps_by_name, env=env)


def prediction_error(model, length, *, no_grad):
    """Of a first call, which has nothing but the probes to go by."""
    tokens = np.arange(length) % 900
    items = [[ForwardInput(input_tokens=tokens + i, target_tokens=tokens) for i in range(2)]]
    step(TrainerRank(model), items, no_grad=no_grad)  # libraries make their workspaces
    gc.collect()  # an earlier model that was freed during the call would lower its peak
    with PeakTracker("cuda") as tracker:
        [stats] = step(TrainerRank(model), items, no_grad=no_grad)
    return stats.estimated_required_bytes / (1 + MARGIN_PERCENT / 100) / tracker.peak_bytes - 1


def weights_that_only_a_long_forward_dequantises():
    model = qwen3("8B", lora=True, four_bits=True, num_hidden_layers=2)
    for no_grad in (True, False):
        assert abs(prediction_error(model, 10_000, no_grad=no_grad)) < MOST_ERROR


def a_padded_models_own_attention():
    """CUDA's kernel takes an aligned copy of a mask, and ALiBi's has a square for each head."""
    why = "it mixes rows"
    sizes = dict(hidden_size=1024, num_attention_heads=16, num_hidden_layers=2, vocab_size=1000)
    with torch.device("cuda"):
        alibi = AutoModelForCausalLM.from_config(
            FalconConfig(alibi=True, max_position_embeddings=4096, **sizes), dtype=torch.bfloat16
        )
    window = dict(use_sliding_window=True, sliding_window=128, max_window_layers=0)
    with mock.patch.object(PackingCheck, "why_not_packed", return_value=why):
        for model in (alibi, qwen3("0.6B", **sizes), qwen3("0.6B", **sizes, **window)):
            for no_grad in (True, False):
                with pytest.warns(TrainerRankWarning, match="padded rows"):
                    error = prediction_error(model, 4001, no_grad=no_grad)
                assert abs(error) < MOST_ERROR, (type(model), no_grad, error)


def children_do_not_wait():
    """Kept, recomputed and replayed, with the fused head and with an adapter on it."""
    items = list(ragged_step(np.random.default_rng(0), 2))
    for adapted in (["q_proj"], ["q_proj", "lm_head"]):
        model = qwen3("8B", num_hidden_layers=4)
        model = get_peft_model(model, LoraConfig(target_modules=adapted)).train()
        whole = step(TrainerRank(model), items)[0].estimated_required_bytes
        for budget, recompute, way in (
            (None, "auto", None),
            (whole * 2 // 3, "auto", "recomputed_layers"),
            (whole * 2 // 3, "model", "replayed_count"),
        ):
            rank = TrainerRank(model, memory_budget=budget, recompute=recompute)
            step(rank, items)
            with simulated_card.counting() as counts:
                stats = step(rank, items)
            assert any(s.replayed_count or s.recomputed_layers for s in stats) == bool(way)
            assert way is None or any(getattr(s, way) for s in stats), (adapted, way)
            assert (counts.synchronizations, counts.frees) == (0, 0), (adapted, way)


@mock.patch("trainer_rank.model.checks.self_check.carried_sizes", return_value="the test says so")
def replays_that_nearly_fill_the_card(_):
    """Each child is one request, and backward reaches a longer one than the last each time."""
    warnings.filterwarnings("ignore", ".*the test says so")
    model = qwen3("0.6B", lora=True, num_hidden_layers=8)
    simulated_card.set_free_bytes(10 * GIB)
    rank = TrainerRank(model, recompute="model")  # or recomputed layers would spare the replays

    def item(longest):
        lengths = (int(longest * fraction) for fraction in (1, 0.93, 0.7))
        return [ForwardInput.from_completion([i], np.arange(n)) for i, n in enumerate(lengths)]

    [small] = step(rank, [item(3000)[:1]])
    longest = 3000 * small.available_bytes / small.estimated_required_bytes
    with simulated_card.counting() as counts:
        [stats] = step(rank, [item(longest)])
    assert stats.replayed_count and stats.estimated_required_bytes > 0.9 * stats.available_bytes
    assert counts.out_of_memory == 0


def ragged_steps_with_images():
    set_up = SetUp("VL-8B", "tower", 9, 1)
    found = train(set_up, 2, num_hidden_layers=3, tower_layers=3)
    assert found.out_of_memory == 0 and abs(found.error) <= set_up.most_error, found


@integer_values()
def a_long_request_with_an_image():
    """Each chunk runs the front end for the whole request, and that sets the peak."""
    media = with_images(np.random.default_rng(1))
    asked = ForwardInput.from_completion(media["input_ids"], np.arange(30_000), media=media)
    rank = TrainerRank(qwen3_vl(num_hidden_layers=1, tower_layers=1), memory_budget="1GiB")
    with pytest.raises(TrainerRankMemoryError) as refusal:
        step(rank, [[asked]], no_grad=True)
    rank.memory_budget = round(1.02 * refusal.value.predicted_peak_bytes)
    with PeakTracker("cuda") as tracker:
        [stats] = step(rank, [[asked]], no_grad=True)
    assert stats.chunk_count and 0.6 < tracker.peak_bytes / rank.memory_budget <= 1, tracker


def smaller_cases():
    warnings.simplefilter("error", TrainerRankWarning)
    weights_that_only_a_long_forward_dequantises()
    a_padded_models_own_attention()
    children_do_not_wait()
    gc.collect()
    replays_that_nearly_fill_the_card()
    gc.collect()
    ragged_steps_with_images()
    gc.collect()
    a_long_request_with_an_image()
    exit_at_once()


def test_children_are_predicted_and_do_not_wait(simulated_h100):
    run_isolated(smaller_cases, env=simulated_h100)


def misses():
    model = qwen3("0.6B", num_hidden_layers=8)
    simulated_card.set_free_bytes(10 * GIB)
    rng, failures = np.random.default_rng(0), []
    for _ in range(6):
        # What was learned belongs to the device, so it serves a new TrainerRank too.
        with simulated_card.counting() as counts, warnings.catch_warnings(action="ignore"):
            try:
                step(TrainerRank(model), list(ragged_step(rng, 8)))
            except torch.OutOfMemoryError:
                model.zero_grad()
        failures.append(counts.out_of_memory)
    assert 1 <= sum(failures) <= 2, failures
    exit_at_once()


def test_a_miss_that_was_the_allocators_is_not_repeated(simulated_h100):
    """This setting rounds each tensor up by as much as half, which no prediction knows of."""
    settings = "expandable_segments:True,roundup_power2_divisions:2"
    run_isolated(misses, env=simulated_h100 | {"PYTORCH_CUDA_ALLOC_CONF": settings})
