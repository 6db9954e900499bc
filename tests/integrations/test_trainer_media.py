"""The mixin trains on a collator's audio and images, and evaluates them, as the `Trainer` does."""

import pytest
import torch
from transformers import Trainer

from tests.integrations.trainers import BudgetedTrainer, assert_matches_stock, make, padding, train
from tests.media.families import FAMILIES, PLACEHOLDER, build, prompt, text
from trainer_rank import PeakTracker, TrainerRankRuntimeSupportError, TrainerRankWarning

WHOLE = {"remove_unused_columns": False, "per_device_train_batch_size": 6}
NOT_LOGITS = ["cache", "image_outputs", "video_outputs", "audio_outputs"]
NOT_LOGITS += ["past_key_values", "rope_deltas"]  # in transformers 5.17


def examples(family):
    """Two rows have the same media, and one has none."""
    rows = [prompt(family, seed, 1 + seed % 2, 30 + 3 * seed) for seed in (0, 1, 2, 0, 3)]
    return [*rows[:2], {"input_ids": text(20, 5)[None]}, *rows[2:]]


def collator(family, side="right"):
    def collate(rows):
        ids = [row["input_ids"][0] for row in rows]
        labels = [row.masked_fill(row == PLACEHOLDER, -100).tolist() for row in ids]
        pairs = zip(ids, labels, strict=True)
        batch = padding(side)(
            [{"input_ids": i.tolist(), "labels": [-100, *k[1:]]} for i, k in pairs]
        )
        if name := FAMILIES[family].per_token:
            batch[name] = (batch["input_ids"] == PLACEHOLDER).long()
        for key in {key for row in rows for key in row} - batch.keys():
            batch[key] = torch.cat([row[key] for row in rows if key in row])
        return batch

    return collate


def test_training_on_audio_is_the_stock_one():
    family = "qwen2_audio"
    assert_matches_stock(build(family), collator(family), examples(family), WHOLE)


def test_an_encoder_whose_rows_have_no_label_gets_the_stock_zeros():
    def collate(rows):
        batch = collator("llava")(rows)
        batch["labels"][(batch["input_ids"] == PLACEHOLDER).any(1)] = -100
        return batch

    setup = build("llava"), collate, examples("llava"), WHOLE
    [found], [expected] = (train(make(k, *setup)).gradients for k in (BudgetedTrainer, Trainer))
    assert any("vision" in name for name in expected)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_predictions_for_images_are_the_stock_ones_and_keep_to_the_budget():
    model, data = build("qwen3_vl"), examples("qwen3_vl")

    def predict(kind, **budget):
        trainer = make(
            kind,
            model,
            collator("qwen3_vl", "left"),
            arguments=WHOLE,
            preprocess_logits_for_metrics=lambda logits, _: logits[..., 0],
            **budget,
        )
        with PeakTracker("cpu") as tracker:
            found = trainer.predict(data, ignore_keys=NOT_LOGITS)
        return (found.predictions, found.metrics["test_loss"]), tracker.peak_bytes

    expected, stock_bytes = predict(Trainer)
    found, peak_bytes = predict(BudgetedTrainer, memory_budget=0.6 * stock_bytes)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert peak_bytes < 0.75 * stock_bytes  # which has the collator's batch too


def test_predictions_that_have_the_encoders_outputs_too_are_left_to_the_stock_step():
    def first_and_count(found, _):
        return found[0][..., 0] + len(found)

    def predict(kind):
        options = dict(arguments=WHOLE, preprocess_logits_for_metrics=first_and_count)
        trainer = make(kind, build("gemma3"), collator("gemma3"), **options)
        return trainer.predict(
            examples("gemma3"), ignore_keys=["cache", "past_key_values"]
        ).predictions

    with pytest.warns(TrainerRankWarning, match="more than its logits.*image_"):
        torch.testing.assert_close(predict(BudgetedTrainer), predict(Trainer))


def test_a_model_that_training_refuses_is_evaluated_by_its_own_forward():
    setup = build("paligemma"), collator("paligemma")
    data = [prompt("paligemma", seed) for seed in range(3)]
    found, expected = (
        make(kind, *setup, arguments=WHOLE).evaluate(data)["eval_loss"]
        for kind in (BudgetedTrainer, Trainer)
    )
    assert found == pytest.approx(expected, rel=1e-4)


def test_positions_of_the_collators_own_are_refused_with_media():
    def collate(rows):
        batch = collator("qwen2_vl")(rows)
        return {**batch, "position_ids": torch.arange(batch["input_ids"].shape[1])[None]}

    trainer = make(BudgetedTrainer, build("qwen2_vl"), collate, examples("qwen2_vl"), WHOLE)
    with pytest.raises(TrainerRankRuntimeSupportError, match="both position_ids and image_grid"):
        trainer.train()
