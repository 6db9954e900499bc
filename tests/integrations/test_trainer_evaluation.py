"""Evaluation gives the stock result: within the budget, or after saying once why not."""

import pytest
import torch
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorWithFlattening,
    DataCollatorWithPadding,
    Trainer,
)
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling as PackingCollator

from tests.architectures import VOCAB, build
from tests.integrations.test_trainer import edited, with_a_z_loss, zeros
from tests.integrations.trainers import LENGTHS, BudgetedTrainer, examples, make, padding, tokenizer
from tests.reference import with_lora
from trainer_rank import PeakTracker, TrainerRankWarning
from trainer_rank.integrations import TrainerRankMixin

IN_THREES = {"per_device_eval_batch_size": 3}
AT_ONCE = {"per_device_eval_batch_size": 16}
LONG = [60 - 2 * i for i in range(16)]
BUDGET = 6 * 2**20  # the logits of those in `wide` take 15 MiB, or 11 MiB without padding


@pytest.fixture(scope="module")
def llama():
    return build("llama", attention="sdpa")


@pytest.fixture(scope="module")
def wide():
    return build("llama", attention="sdpa", vocab_size=4096)


def eval_loss(kind, model, collator=None, data=None, arguments=None, **options):
    trainer = make(kind, model, collator, arguments=IN_THREES | (arguments or {}), **options)
    return trainer.evaluate(examples() if data is None else data)["eval_loss"]


def assert_warns_once(match, function, *args, **kwargs):
    with pytest.warns(TrainerRankWarning, match=f"memory_budget does not.*{match}") as said:
        result = function(*args, **kwargs)
    files = [warning.filename for warning in said if warning.category is TrainerRankWarning]
    assert files == [__file__]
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


def test_a_label_after_left_padding_is_scored_within_the_budget(wide):
    setup = wide, DataCollatorForLanguageModeling(tokenizer("left"), mlm=False), None, AT_ONCE
    data = examples(LONG, labelled=False)
    with PeakTracker("cpu") as tracker:
        found = make(BudgetedTrainer, *setup, memory_budget=BUDGET).evaluate(data)
    assert tracker.peak_bytes <= BUDGET
    expected = make(Trainer, *setup).evaluate(data)
    assert found["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)


def likeliest_and_margin(logits, labels):
    best = logits.float().log_softmax(-1).topk(2)
    return {"hit": best.indices[..., 0] == labels, "both": (best.indices, best.values.diff())}


def predicted(kind, model, collator, data, arguments=None, **options):
    """What `predict()` returns and `compute_metrics` is given, and the peak."""
    seen = []
    trainer = make(
        kind,
        model,
        collator,
        arguments=AT_ONCE | (arguments or {}),
        compute_metrics=lambda found: seen.append(found.predictions) or {},
        **options,
    )
    with PeakTracker("cpu") as tracker:
        output = trainer.predict(data)
    loss = output.metrics.get("test_loss")
    return (output.predictions, output.label_ids, loss, seen), tracker.peak_bytes


def assert_predicts_as_stock(*setup, budget=BUDGET, tolerance=1e-4, **options):
    expected, stock_bytes = predicted(Trainer, *setup, **options)
    found, peak_bytes = predicted(BudgetedTrainer, *setup, memory_budget=budget, **options)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    assert budget is None or peak_bytes <= budget < stock_bytes / 2


@pytest.mark.parametrize(
    ("collator", "arguments", "preprocess"),
    [
        (padding(), {}, lambda logits, _: logits.argmax(-1)),
        (padding("left"), {"label_smoothing_factor": 0.2}, likeliest_and_margin),
        (padding(), {}, lambda logits, _: logits[:, -1]),
        (padding(), {"per_device_eval_batch_size": 9}, None),
        (DataCollatorWithFlattening(return_flash_attn_kwargs=True), {}, likeliest_and_margin),
        (DataCollatorWithFlattening(), {}, None),
    ],
    ids=["argmax", "nested", "a view", "logits", "flattened", "flattened logits"],
)
def test_predictions_are_the_stock_ones_within_the_budget(wide, collator, arguments, preprocess):
    setup = wide, collator, examples(LONG), arguments
    assert_predicts_as_stock(*setup, preprocess_logits_for_metrics=preprocess)


def packed(lengths=LONG):
    """Rows of two sequences, whose boundaries count through all the rows."""
    rows = examples(lengths, labelled=False)
    for row, length in zip(rows, lengths, strict=True):
        row["seq_lengths"] = [length // 3, length - length // 3]
    return PackingCollator(pad_token_id=0), rows, {"remove_unused_columns": False}


@pytest.mark.parametrize(
    ("leaks", "preprocess"),
    [
        (False, likeliest_and_margin),
        (False, lambda logits, labels: logits[:, :-1].argmax(-1) == labels[:, 1:]),
        (True, likeliest_and_margin),
    ],
    ids=["by sequences", "sequences joined into rows", "by the model's own forward"],
)
def test_packed_rows_are_predicted_within_the_budget(leaks, preprocess):
    model = build("llama", attention="sdpa", vocab_size=4096)
    if leaks:
        model.model.layers[0].register_forward_hook(lambda _, args, out: out.cumsum(1))
    assert_predicts_as_stock(model, *packed(), preprocess_logits_for_metrics=preprocess)


def test_predictions_need_no_labels(wide):
    setup = wide, DataCollatorWithPadding(tokenizer()), examples(LONG, labelled=False)
    assert_predicts_as_stock(*setup, preprocess_logits_for_metrics=lambda x, _: x.amax(-1))


@pytest.mark.parametrize("collator", [padding(), DataCollatorWithFlattening()])
def test_under_mixed_precision_the_logits_have_the_stock_type(llama, collator):
    setup = llama, collator, examples(), {"bf16": True}
    assert_predicts_as_stock(*setup, budget=None, tolerance=0.1)


def test_the_logits_follow_a_change_of_the_models_type(llama):
    trainer = make(BudgetedTrainer, llama)
    trainer.model.half()
    assert trainer.predict(examples()).predictions.dtype == "float16"
    trainer.model.float()
    assert trainer.predict(examples()).predictions.dtype == "float32"


def test_a_function_is_called_once_on_logits_that_fit(llama):
    shapes = []
    options = {"preprocess_logits_for_metrics": lambda x, _: shapes.append(x.shape) or x.sum()}
    assert_predicts_as_stock(llama, padding(), examples(), budget=None, **options)
    assert shapes == [(len(LENGTHS), max(LENGTHS), VOCAB)] * 2


@pytest.mark.parametrize(
    ("collator", "preprocess"),
    [
        (padding(), lambda logits, _: logits.amax(-1) - logits.amax(-1).mean()),
        (DataCollatorWithFlattening(), lambda x, labels: x[:, :-1].argmax(-1) == labels[:, 1:]),
    ],
    ids=["couples rows", "shifts columns"],
)
def test_a_function_that_needs_the_whole_batch_gets_it(wide, collator, preprocess):
    setup, options = (wide, collator, examples(LONG)), {"preprocess_logits_for_metrics": preprocess}
    found, _ = assert_warns_once(
        "treats rows apart", predicted, BudgetedTrainer, *setup, memory_budget=BUDGET, **options
    )
    expected, _ = predicted(Trainer, *setup, **options)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def masks_padding_only_in_batches():
    """As some recurrent models do."""

    def drop_mask(_, args, kwargs):
        return args, kwargs if len(kwargs["input_ids"]) > 1 else kwargs | {"attention_mask": None}

    model = build("llama", vocab_size=4096)
    model.register_forward_pre_hook(drop_mask, with_kwargs=True)
    return model


def test_a_model_that_treats_one_row_otherwise_gets_at_least_two():
    setup = masks_padding_only_in_batches(), padding("left"), examples(LONG)
    assert_predicts_as_stock(*setup, preprocess_logits_for_metrics=lambda x, _: x.amax(-1))


def test_a_layout_that_training_refuses_is_evaluated_by_rows():
    setup = build("gpt2"), padding("left")
    assert eval_loss(BudgetedTrainer, *setup) == pytest.approx(eval_loss(Trainer, *setup), rel=1e-5)


def test_the_trainer_is_left_as_it_was(llama):
    for preprocess in (None, lambda logits, _: logits.argmax(-1)):
        trainer = make(BudgetedTrainer, llama, preprocess_logits_for_metrics=preprocess)
        trainer.predict(examples())
        assert trainer.preprocess_logits_for_metrics is preprocess
        assert trainer.args.eval_accumulation_steps is None


def test_a_subclasss_step_gets_plain_logits(llama):
    class Negated:
        def prediction_step(self, *args, **kwargs):
            loss, logits, labels = super().prediction_step(*args, **kwargs)
            return loss, -logits, labels

    options = {"preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
    found, expected = (
        predicted(type("Mine", (Negated, base), {}), llama, padding(), examples(), **options)[0]
        for base in (BudgetedTrainer, Trainer)
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "collator", "options", "reason"),
    [
        (with_a_z_loss, padding(), {}, "not the plain cross-entropy"),
        (lambda: build("llama"), edited(padding(), weights=zeros), {}, "weights cannot be cut"),
        (
            lambda: build("llama", output_hidden_states=True),
            padding(),
            {"compute_metrics": lambda _: {}},
            "pass ignore_keys=.*hidden_states",
        ),
        (lambda: build("llama"), padding(), {"memory_budget": 1000}, "as few rows as it could"),
    ],
    ids=["another loss", "another input", "other outputs", "no sequence fits"],
)
def test_what_cannot_keep_to_the_budget_says_so(model, collator, options, reason):
    setup = model(), collator, examples()
    found = assert_warns_once(reason, eval_loss, BudgetedTrainer, *setup, **options)
    assert found == pytest.approx(eval_loss(Trainer, *setup), rel=1e-5)


def test_a_base_classs_own_prediction_step_still_runs(llama):
    class Doubled(Trainer):
        def prediction_step(self, *args, **kwargs):
            loss, *others = super().prediction_step(*args, **kwargs)
            return 2 * loss, *others

    mixed = type("Mixed", (TrainerRankMixin, Doubled), {})
    assert assert_warns_once("Doubled has", eval_loss, mixed, llama) == eval_loss(Doubled, llama)
