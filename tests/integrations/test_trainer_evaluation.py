"""Evaluation gives the stock result: within the budget, or after saying once why not."""

import numpy as np
import pytest
import torch
from transformers import DataCollatorForLanguageModeling, DataCollatorWithFlattening, Trainer

from tests.architectures import build
from tests.integrations.trainers import BudgetedTrainer, examples, make, padding, tokenizer
from tests.reference import with_lora
from trainer_rank import PeakTracker, TrainerRankWarning
from trainer_rank.integrations import TrainerRankMixin

IN_THREES = {"per_device_eval_batch_size": 3}


@pytest.fixture(scope="module")
def llama():
    return build("llama", attention="sdpa")


def eval_loss(kind, model, collator=None, data=None, arguments=None, **options):
    trainer = make(kind, model, collator, arguments=IN_THREES | (arguments or {}), **options)
    return trainer.evaluate(examples() if data is None else data)["eval_loss"]


def assert_warns_once(match, function, *args, **kwargs):
    with pytest.warns(TrainerRankWarning, match=f"memory_budget does not.*{match}") as said:
        result = function(*args, **kwargs)
    assert [one.filename for one in said if one.category is TrainerRankWarning] == [__file__]
    return result


@pytest.mark.parametrize(
    ("collator", "arguments", "tolerance"),
    [
        (padding("left"), {}, 1e-5),
        (DataCollatorWithFlattening(), {}, 1e-5),
        (padding(), {"label_smoothing_factor": 0.2}, 1e-5),
        (padding(), {"bf16": True}, 1e-3),
    ],
    ids=["left padding", "flattened", "smoothed", "mixed precision"],
)
def test_the_loss_is_the_stock_one(llama, collator, arguments, tolerance):
    data = examples()
    for row in data[:3]:  # a whole batch without targets
        row["labels"] = [-100] * len(row["labels"])
    setup = llama, collator, data, arguments | {"logging_nan_inf_filter": True}
    expected = pytest.approx(eval_loss(Trainer, *setup), rel=tolerance, nan_ok=True)
    assert eval_loss(BudgetedTrainer, *setup) == expected


def test_evaluation_during_training_changes_neither_result():
    def losses(kind):
        arguments = IN_THREES | {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True}
        trainer = make(kind, model, arguments=arguments, eval_dataset=examples())
        trainer.train()
        logs = trainer.state.log_history
        return [log[key] for log in logs for key in ("loss", "eval_loss") if key in log]

    model = with_lora(build("llama"))
    expected = losses(Trainer)
    assert len(expected) == 5
    assert losses(BudgetedTrainer) == pytest.approx(expected, rel=1e-5)


def test_the_batchs_logits_are_never_made():
    model, data = build("llama", vocab_size=8192), examples([100] * 8)
    logits_bytes = 8 * 100 * 8192 * torch.float32.itemsize
    trainer = make(BudgetedTrainer, model, memory_budget=logits_bytes // 4)
    with PeakTracker("cpu") as tracker:
        found = trainer.evaluate(data)["eval_loss"]
    assert tracker.peak_bytes <= logits_bytes // 4
    assert found == pytest.approx(make(Trainer, model).evaluate(data)["eval_loss"], rel=1e-5)


def test_predictions_and_metrics_are_the_stock_ones(llama):
    def run(kind):
        trainer = make(
            kind,
            llama,
            arguments=IN_THREES,
            preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
            compute_metrics=lambda found: {"sum": found.predictions.sum()},
        )
        return trainer.evaluate(examples())["eval_sum"], trainer.predict(examples()).predictions

    found = assert_warns_once("prediction_loss_only=True", run, BudgetedTrainer)
    np.testing.assert_equal(found, run(Trainer))
    arguments = {"prediction_loss_only": True}
    assert eval_loss(BudgetedTrainer, llama, arguments=arguments, compute_metrics=lambda _: {}) > 0


@pytest.mark.parametrize(
    ("model", "collator", "options", "reason"),
    [
        (
            lambda: build("llama"),
            DataCollatorForLanguageModeling(tokenizer("left"), mlm=False),
            {},
            "predicted from padding",
        ),
        (lambda: build("gpt2"), padding("left"), {}, "left padding changes"),
        (lambda: build("mixtral", output_router_logits=True), padding(), {}, "router's auxiliary"),
        (lambda: build("llama"), padding(), {"memory_budget": 1000}, ""),
    ],
    ids=["a label after padding", "learned positions", "another loss", "no sequence fits"],
)
def test_what_cannot_be_reproduced_is_left_to_the_stock_code(model, collator, options, reason):
    setup = model(), collator, examples(labelled=not hasattr(collator, "mlm"))
    found = assert_warns_once(reason, eval_loss, BudgetedTrainer, *setup, **options)
    assert found == pytest.approx(eval_loss(Trainer, *setup), rel=1e-5)


def test_a_base_classs_own_prediction_step_still_runs(llama):
    class Doubled(Trainer):
        def prediction_step(self, *args, **kwargs):
            loss, *others = super().prediction_step(*args, **kwargs)
            return 2 * loss, *others

    mixed = type("Mixed", (TrainerRankMixin, Doubled), {})
    assert assert_warns_once("Doubled has", eval_loss, mixed, llama) == eval_loss(Doubled, llama)
