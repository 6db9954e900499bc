"""Sampling gives the stock completions, and the budget and the figures cover the whole step."""

import gc
import json

import datasets
import pytest
import torch
import transformers

from tests.architectures import build
from tests.trl.test_reward_models import encoder
from tests.trl.trainers import (
    assert_same_training,
    both,
    dataset,
    load,
    make,
    reward,
    text,
    train,
    words,
)
from trainer_rank import PeakTracker, TrainerRankWarning

ONE_STEP = {"max_steps": 1}


@pytest.mark.parametrize(
    "architecture",
    ["llama", "qwen3_moe", "gemma3_text", "qwen3_5_text"],
    ids=["dense", "experts", "window and softcap", "hybrid"],
)
def test_with_room_to_spare_completions_gradients_and_metrics_are_the_stock_ones(architecture):
    steps = 2 if architecture == "llama" else 1
    settings = {"max_steps": steps, "eval_strategy": "steps" if steps > 1 else "no"}
    settings["eval_steps"] = 2
    expected, found = (
        train(
            kind,
            settings,
            model=load(architecture, attn_implementation="eager"),
            eval_dataset=dataset("GRPO", 2),
        )
        for kind in both("GRPO")
    )
    assert_same_training(found, expected)
    assert len({len(ids) for ids in expected.completions[0]}) > 2
    passes = [(record["step"], record["pass"]) for record in found.all_records]
    names = ("sampling", "reference", "update")
    assert passes == [(step + 1, name) for step in range(steps) for name in names]
    assert found.total("packed_tokens") < 0.6 * found.total("logical_tokens")


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_continuous_batching_gives_way_to_the_budget(name):
    stock, budgeted = both(name)
    settings = ONE_STEP | {"beta": 0.0}
    with pytest.warns(TrainerRankWarning, match="use_transformers_continuous_batching is left off"):
        found = train(budgeted, settings | {"use_transformers_continuous_batching": True})
    assert_same_training(found, train(stock, settings))
    assert found.passes("sampling")


def peak_of_training(trainer):
    trainer.remove_callback(transformers.PrinterCallback)
    gc.collect()  # or the Trainer would free earlier garbage, which would hide a part of the peak
    with PeakTracker("cpu") as tracker:
        trainer.train()
    return tracker.peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GRPO", {"per_device_train_batch_size": 32}),
        # The second batch samples beside the gradients of the first.
        ("RLOO", {"gradient_accumulation_steps": 2, "steps_per_generation": 1, "max_steps": 1}),
    ],
)
def test_a_whole_step_fits_in_a_fifth_of_stock_samplings_peak(name, settings, tmp_path):
    def new_trainer(kind, **options):
        prompts = [{"prompt": text(100 + 3 * i, i)} for i in range(8)]
        return make(
            kind,
            {"per_device_train_batch_size": 32, "num_generations": 8} | settings,
            train_dataset=datasets.Dataset.from_list(prompts),
            reward_funcs=[reward, encoder()],
            reward_processing_classes=[None, words()],
            **options,
        )

    stock, budgeted = both(name)
    trainer = new_trainer(stock)
    with PeakTracker("cpu") as tracker:
        trainer._generate([row for row in trainer.train_dataset["prompt"][:4] for _ in range(8)])
    budget, log = tracker.peak_bytes // 5, tmp_path / "log.jsonl"

    trainer = new_trainer(budgeted, memory_budget=budget, rank_options={"log": log})
    peak = peak_of_training(trainer)
    assert peak <= budget
    logged = max(row.get("memory_peak_mib", 0) for row in trainer.state.log_history) * 2**20
    assert logged == pytest.approx(peak, rel=0.01)
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert max(record["step_peak_bytes"] for record in records) == pytest.approx(logged)
    assert {record["pass"] for record in records} >= {"sampling", "reward", "reference", "update"}
    assert len({record["writer"] for record in records}) == 1


def test_a_first_step_with_a_large_vocabulary_keeps_to_a_small_budget():
    budget = 1.6 * 2**20  # 26 rows of logits
    settings = ONE_STEP | {"max_completion_length": 4, "per_device_train_batch_size": 4}
    model = build("llama", vocab_size=16000)
    trainer = make(both("GRPO")[1], settings, peft=True, model=model, memory_budget=budget)
    assert peak_of_training(trainer) <= budget


def test_the_gradients_of_earlier_batches_are_inside_the_budget():
    model = build("llama", hidden_size=128, intermediate_size=256)
    budget = 3 * sum(parameter.nbytes for parameter in model.parameters())
    settings = ONE_STEP | {"per_device_train_batch_size": 24, "gradient_accumulation_steps": 2}
    options = {"model": model, "train_dataset": dataset("SFT", 48), "memory_budget": budget}
    trainer = make(both("SFT")[1], settings, **options)
    assert 0.7 * budget < peak_of_training(trainer) <= budget
    figures = trainer.state.log_history[0]
    assert figures["memory_peak_mib"] <= figures["memory_predicted_mib"] <= budget / 2**20


def test_what_a_reward_function_allocates_is_in_the_logged_peak_and_is_warned_of():
    def heavy(**columns):
        torch.empty(9 * 2**20, dtype=torch.uint8)
        return reward(**columns)

    with pytest.warns(TrainerRankWarning, match="A training step peaked at 9.0 MiB"):
        found = train(both("GRPO")[1], ONE_STEP, reward_funcs=heavy, memory_budget="8MiB")
    assert found.highest("memory_peak_mib") >= 9 > 8 >= found.highest("memory_predicted_mib")
