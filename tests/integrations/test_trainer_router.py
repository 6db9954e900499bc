"""The router's auxiliary loss is the stock one, although it couples all the tokens of a batch."""

import json

import pytest
import torch
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorWithFlattening,
    Trainer,
    TrainerCallback,
)

from tests.architectures import build
from tests.integrations.test_trainer import packed
from tests.integrations.trainers import (
    BudgetedTrainer,
    assert_matches_stock,
    assert_same_training,
    examples,
    make,
    padding,
    tokenizer,
    train,
)
from tests.reference import with_lora
from trainer_rank import TrainerRankWarning


def experts(name="mixtral"):
    """With so large a coefficient, the router's loss is most of its gradient."""
    return build(name, output_router_logits=True, router_aux_loss_coef=2.0)


def with_a_common_prompt():
    """The third has no label, and the router's loss counts its tokens all the same."""
    rows, [prompt] = examples([40, 55, 32, 60, 47, 38]), examples([25], labelled=False)
    for row in rows:
        row["input_ids"][:25] = prompt["input_ids"]
    rows[2]["labels"] = [-100] * 32
    return rows


@pytest.mark.parametrize(
    ("model", "collator", "arguments"),
    [
        (experts, padding("left"), {}),
        (lambda: experts("qwen3_moe"), DataCollatorWithFlattening(), {}),
        (experts, packed(padding_positions=torch.zeros), {}),
        (
            lambda: with_lora(experts("gpt_oss"), target_modules=["q_proj"]),
            padding(),
            {"gradient_checkpointing": True},
        ),
    ],
    ids=["padded", "flattened", "packed, with padding", "lora, checkpointed"],
)
def test_the_gradient_and_the_loss_are_the_stock_ones(model, collator, arguments):
    assert_matches_stock(model(), collator, with_a_common_prompt(), arguments, budget_fraction=None)


def test_a_batch_that_does_not_fit_is_split_and_replayed(tmp_path):
    arguments = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}
    setup = experts(), padding(), with_a_common_prompt(), arguments
    [whole] = train(make(BudgetedTrainer, *setup)).logs
    budget_mib, log = 0.75 * whole["memory_predicted_mib"], tmp_path / "log.jsonl"
    options = {"memory_budget": budget_mib * 2**20, "rank_options": {"log": log}}
    found = train(make(BudgetedTrainer, *setup, **options))
    assert_same_training(found, train(make(Trainer, *setup)))
    assert found.logs[0]["memory_peak_mib"] <= budget_mib
    assert json.loads(log.read_text())["replayed_count"] > 0


def test_a_coefficient_that_a_callback_changes_is_followed():
    class Annealing(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model.router_aux_loss_coef /= 4

    assert_matches_stock(experts(), callbacks=[Annealing()], budget_fraction=None)


def test_label_smoothing_leaves_it_out_as_the_stock_trainer_does():
    arguments = {"label_smoothing_factor": 0.1}
    with pytest.warns(TrainerRankWarning, match="auxiliary loss is in none"):
        assert_matches_stock(experts(), padding(), None, arguments, budget_fraction=None)


@pytest.mark.parametrize(
    ("collator", "predicts"),
    [
        (padding(), False),
        (DataCollatorForLanguageModeling(tokenizer("left"), mlm=False), False),
        (padding(), True),
        (DataCollatorWithFlattening(), True),
    ],
    ids=["sequences", "rows", "predictions of rows", "predictions of sequences"],
)
def test_evaluation_in_parts_gives_the_stock_loss(collator, predicts):
    def metrics(kind, **options):
        if predicts:
            options["compute_metrics"] = lambda found: {"sum": found.predictions.sum()}
        data = examples(labelled=not hasattr(collator, "mlm"))
        found = make(kind, experts(), collator, **options).evaluate(
            data, ignore_keys=["aux_loss", "router_logits"]
        )
        return found["eval_loss"], found.get("eval_sum", 0)

    assert metrics(BudgetedTrainer, memory_budget="400KiB") == pytest.approx(
        metrics(Trainer), rel=1e-4
    )
