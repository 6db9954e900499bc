"""Data sets with images give the stock gradients and metrics, and each image is encoded once."""

import datasets
import pytest
import torch
import trl
from PIL import Image
from trl.data_utils import prepare_multimodal_messages

from tests.media.families import PLACEHOLDER
from tests.trl.images import arguments, dataset, said
from tests.trl.test_distillation import assert_distils_as_stock
from tests.trl.trainers import assert_matches_stock, assert_same_training, both, make, train

ONE_STEP = {"max_steps": 1}
NO_PLACEHOLDER = {"generation_kwargs": {"suppress_tokens": [PLACEHOLDER]}}  # for TRL 1.15
SHORT = NO_PLACEHOLDER | {"max_completion_length": 6}
WITH_OLD_POLICY = {"num_iterations": 2, "max_steps": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "peft", "settings"),
    [
        ("SFT", "qwen2_5_vl", False, {"gradient_accumulation_steps": 2}),
        ("KTO", "gemma3", True, {"gradient_checkpointing": True}),
        ("RLOO", "idefics3", False, {}),
    ],
)
def test_training_is_the_stock_one_under_a_loose_budget_and_a_tight_one(
    name, family, peft, settings
):
    found = assert_matches_stock(name, ONE_STEP | settings, **arguments(name, family, peft))
    if name == "KTO":  # the batch and its mismatched pairs, each scored once and ahead of the rest
        passes = [record["pass"] for record in found.all_records]
        assert passes[:3] == ["policy", "reference", "reference"]
        assert len(found.passes("reference")) == 2


def test_distillation_is_the_stock_one():
    assert_distils_as_stock(SHORT, **arguments("Distillation", "gemma3"))


class CountingPixels:
    """Counts the values that reach any model's tower in the last step."""

    def train(self, *args, **kwargs):
        self.encoded = 0

        def count(module, inputs):
            is_last = self.state.global_step == self.args.max_steps - 1
            if is_last and isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
                self.encoded += inputs[0].numel()

        with torch.nn.modules.module.register_module_forward_pre_hook(count):
            return super().train(*args, **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "settings", "copies"),
    [("DPO", "idefics3", {}, 2), ("GRPO", "qwen2_5_vl", SHORT | WITH_OLD_POLICY, 4)],
)
def test_every_pass_encodes_an_image_and_computes_its_prompt_once(name, family, settings, copies):
    """The last step has the first one's images, so nothing is measured in it."""
    given = arguments(name, family, train_dataset=dataset(name, rows=2))
    expected, found = (train(kind, settings, **given) for kind in both(name, CountingPixels))
    assert_same_training(found, expected)
    assert found.trainer.encoded * copies == expected.trainer.encoded > 0

    def prompt_length(row):
        messages = prepare_multimodal_messages(row["prompt"], row["images"])
        return len(given["processing_class"].apply_chat_template(messages, tokenize=True)[0])

    spared = (copies - 1) * sum(map(prompt_length, given["train_dataset"]))
    for one_pass in (
        ("reference", "update", "old policy") if name == "GRPO" else ("reference", "update")
    ):
        records = found.passes(one_pass)
        assert min(r["logical_tokens"] - r["packed_tokens"] for r in records) >= spared


@pytest.mark.slow
def test_a_group_whose_encoder_is_replayed_is_still_one_micro_batch():
    given = arguments("GRPO", "idefics3", train_dataset=dataset("GRPO", rows=2))
    found = assert_matches_stock("GRPO", ONE_STEP | SHORT, fraction=0.35, **given)
    assert all(record["split"] and record["items"] == 4 for record in found.records)


def test_a_groups_image_is_processed_once_and_one_with_another_palette_is_not_taken_for_it():
    images = [Image.new("P", (16, 16)) for _ in range(2)]
    for image, colour in zip(images, ([255, 0, 0], [0, 0, 255]), strict=True):
        image.putpalette(colour)
    rows = [{"prompt": said("user", 4, 0), "image": image} for image in images]
    given = arguments("GRPO", "gemma3", train_dataset=datasets.Dataset.from_list(rows))
    processor, counts = given["processing_class"].image_processor, []
    process = processor._preprocess
    processor._preprocess = lambda images, **kw: counts.append(len(images)) or process(images, **kw)
    train(both("GRPO")[1], ONE_STEP | SHORT, **given)
    processes_every_row = trl.__version__.startswith("1.15.")
    assert set(counts[-3:]) == {8 if processes_every_row else 2}  # sampling, reference and update


@pytest.mark.filterwarnings("ignore:`return_outputs=True`:FutureWarning")
def test_evaluation_with_predictions_is_the_stock_one():
    def evaluate(kind, **budget):
        trainer = make(
            kind,
            compute_metrics=lambda found: {"sum": found.predictions.sum()},
            preprocess_logits_for_metrics=lambda logits, _: logits.amax(-1),
            eval_dataset=dataset("SFT"),
            **arguments("SFT", "idefics3", **budget),
        )
        metrics = trainer.evaluate()
        return [metrics[f"eval_{name}"] for name in ("loss", "sum", "entropy")]

    stock, ours = both("SFT")
    assert evaluate(ours, memory_budget="1MiB") == pytest.approx(evaluate(stock), rel=1e-4)


@pytest.mark.parametrize(("max_length", "counts"), [(8, (1, 2, 0, 1)), (16, (1,))])
def test_an_image_that_max_length_cuts_is_named_though_its_row_has_no_label(max_length, counts):
    given = arguments("SFT", "qwen2_5_vl", train_dataset=dataset("SFT", counts, rows=4))
    with pytest.raises(ValueError, match=r"max_length|cut inside"):
        train(both("SFT")[1], {"max_length": max_length}, **given)
