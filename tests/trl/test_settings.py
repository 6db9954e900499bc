"""TRL's other settings give the stock result, and every pass keeps to the budget."""

import os

import datasets
import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import DataCollatorForSeq2Seq

from tests.architectures import build
from tests.integrations.trainers import clamp_gradients
from tests.reference import assert_same_gradients, with_lora
from tests.trl.trainers import (
    ONLINE,
    assert_matches_stock,
    assert_replays_as_stock,
    assert_resumes_as_stock,
    assert_same_logs,
    assert_same_training,
    both,
    dataset,
    load,
    text,
    train,
    words,
)
from trainer_rank import TrainerRankWarning
from trainer_rank.integrations import trl as ours

ACCUMULATING = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize(
    "settings",
    [
        {"packing": True, "max_length": 80, "per_device_train_batch_size": 4},
        {"padding_free": True, "max_length": None, "pad_to_multiple_of": 16},
        {"packing": True, "packing_strategy": "wrapped", "max_length": 32},
    ],
    ids=["packed", "padding-free", "wrapped"],
)
def test_packed_and_padding_free_batches(settings):
    assert_matches_stock("SFT", settings)


@pytest.mark.filterwarnings("ignore:In the stock Trainer, a flattened batch")
def test_packing_on_a_hybrid_gives_each_sequence_as_if_alone():
    """Without its fused kernels, the model's own forward raises or lets the sequences mix."""
    settings = {"max_steps": 1, "per_device_train_batch_size": 16}
    expected = train(both("SFT")[0], settings, "qwen3_5_text")
    found = train(ours.SFTTrainer, settings | {"packing": True, "max_length": 128}, "qwen3_5_text")
    assert_same_gradients(*found.gradients, *expected.gradients)


def test_the_check_of_the_layout_keeps_the_mode_and_sees_through_dropout():
    """Dropout would pass for an effect of GRPO's left padding, and be warned of."""
    model, modes = load(attention_dropout=0.5), set()

    def note(module, args, _):
        if args[0].shape[0] < 8:  # not TRL's sampling
            modes.add(module.training)

    model.model.layers[0].mlp.register_forward_hook(note)
    train(ours.GRPOTrainer, {"max_steps": 1, "beta": 0.0}, model=model)
    assert modes == {True}


def test_a_collator_that_pads_on_the_left_gives_the_result_of_right_padding():
    def run(kind, side):
        rows = [{"text": text(9 + 5 * i % 13, i)} for i in range(8)]
        tokenizer, data = words(), datasets.Dataset.from_list(rows)
        tokenizer.padding_side = side
        settings = ACCUMULATING | {"eval_strategy": "steps", "eval_steps": 2}
        collator = DataCollatorForSeq2Seq(tokenizer)
        return train(kind, settings, train_dataset=data, eval_dataset=data, data_collator=collator)

    with pytest.warns(TrainerRankWarning, match="first token after left padding"):
        found = run(ours.SFTTrainer, "left")
    assert_same_training(found, run(both("SFT")[0], "right"))


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "Reward"])
def test_accumulation_with_lora_and_trls_default_checkpointing(name):
    settings = ACCUMULATING | {"gradient_checkpointing": True}
    data = dataset(name, 12)  # the second step has one batch
    assert_matches_stock(name, settings, peft=True, fraction=None, train_dataset=data)


def test_the_reference_scores_a_whole_generation_batch_at_once():
    found = assert_matches_stock("GRPO", {"steps_per_generation": 2}, peft=True, fraction=None)
    [old_policy], [reference] = found.passes("old policy"), found.passes("reference")
    assert old_policy["packed_tokens"] == reference["packed_tokens"]
    assert reference["packed_tokens"] < 0.5 * reference["logical_tokens"]
    assert len(found.records) == 2


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DPO", {"use_weighting": True, "ld_alpha": 0.5, "loss_type": ["sigmoid", "sft"]}),
        ("DPO", {"precompute_ref_log_probs": True}),
        ("KTO", {"precompute_ref_log_probs": True}),
        ("GRPO", {"top_entropy_quantile": 0.5, "entropy_coef": 0.1}),
        ("GRPO", {"mask_truncated_completions": True, "importance_sampling_level": "sequence"}),
        ("Reward", {"center_rewards_coefficient": 0.1}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_options_of_the_losses(name, settings):
    def prepare(trainer):  # or the next trainer would read what this one has precomputed
        for file in trainer.train_dataset.cache_files:
            os.remove(file["filename"])

    data = dataset(name)
    if name == "Reward":
        data = data.add_column("margin", [row / 10 for row in range(len(data))])
    assert_matches_stock(name, settings, train_dataset=data, prepare=prepare, fraction=0.75)


def test_an_adapter_that_is_trained_further_has_its_first_state_as_the_reference():
    expected, found = (train(kind, model=with_lora(load()), ref_model=None) for kind in both("DPO"))
    assert "ref" in found.trainer.model.peft_config
    assert_same_training(found, expected)


class TruncatedSampler:
    """Reports each token's candidates, as vLLM does under top-k or top-p."""

    def _generate_single_turn(self, *args, **kwargs):
        completions, logprobs, _ = super()._generate_single_turn(*args, **kwargs)
        candidates = [[[id_, *range(3, 4 + id_ % 9)] for id_ in ids] for ids in completions]
        return completions, logprobs, candidates


def test_log_probs_are_normalised_over_the_samplers_candidates():
    found = assert_matches_stock("GRPO", extend=TruncatedSampler)
    whole = train(ours.GRPOTrainer)
    assert found.logs[0]["grad_norm"] != pytest.approx(whole.logs[0]["grad_norm"], rel=1e-3)


class ScoresOtherTokens:
    """Uses the rest of the fused call: scored ids, shifted labels, its loss, and a second call."""

    def compute_loss(self, model, inputs, **_):
        labels = inputs["labels"]
        ids = torch.stack([labels.roll(1), labels % 7 - 1], -1).clamp(min=-1)
        first = model(**inputs, score_ids=ids, fused_lm_head=True)
        shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
        second = model(**inputs, shift_labels=shifted, score_ids=ids, fused_lm_head=True)
        weights = torch.arange(labels.shape[1]).sin()[:, None]
        scores = (first.score_log_probs * weights[1:]).mean()
        return first.loss + scores + (second.score_log_probs * weights).mean()


def test_a_subclass_may_use_all_that_the_fused_call_offers():
    assert_matches_stock("SFT", extend=ScoresOtherTokens, fraction=None)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SFT", {}),
        ("SFT", {"packing": True, "max_length": 80, "per_device_train_batch_size": 4}),
        ("DPO", {}),
        ("KTO", {}),
        ("GRPO", {"mask_truncated_completions": True}),
        ("RLOO", {}),
    ],
    ids=["SFT", "packed SFT", "DPO", "KTO", "GRPO", "RLOO"],
)
def test_the_routers_loss_is_exact_with_shared_prefixes_and_replay(name, settings):
    settings = settings | {"router_aux_loss_coef": 0.5, "max_steps": 1}
    fraction = 0.4 if name in ONLINE else 0.5
    found = assert_replays_as_stock(name, settings, "qwen3_moe", fraction=fraction)
    assert found.logs[0]["aux_loss"] > 1


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_long_pairs_run_in_chunks_that_share_the_prompt(architecture):
    pair = {"prompt": text(300, 0), "chosen": text(90, 1), "rejected": text(60, 2)}
    settings = {"per_device_train_batch_size": 1, "max_steps": 1}
    options = {"train_dataset": datasets.Dataset.from_list([pair]), "peft": True}
    found = assert_matches_stock("DPO", settings, architecture, fraction=0.5, **options)
    assert found.total("chunk_count") > 1
    assert found.total("packed_tokens") < 0.7 * found.total("logical_tokens")


@pytest.mark.slow
def test_a_reference_that_fits_only_in_small_chunks_is_not_refused():
    def run(kind, **budget):
        model = build("llama", hidden_size=128, intermediate_size=384, num_hidden_layers=4)
        pair = {"prompt": text(600, 0), "chosen": text(400, 1), "rejected": text(300, 2)}
        options = {"train_dataset": datasets.Dataset.from_list([pair]), "peft": True}
        return train(kind, {"max_steps": 1}, model=model, **options, **budget)

    found = run(ours.DPOTrainer, memory_budget="7MiB")
    assert_same_training(found, run(both("DPO")[0]))
    assert found.highest("memory_peak_mib") <= 7


@pytest.mark.parametrize("name", ["DPO", "Reward"])
def test_layers_are_recomputed_where_memory_is_short(name):
    settings = {"gradient_checkpointing": True, "max_steps": 1}
    found = assert_matches_stock(name, settings, peft=name == "DPO", fraction=0.15)
    assert found.total("recomputed_layers") > 0


@pytest.fixture
def bf16():
    yield {"bf16": True}
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("name", ["SFT", "Reward"])
def test_mixed_precision(name, bf16):
    """In bfloat16, the stock gradients and ours are each several percent from those in float32."""
    assert_matches_stock(name, bf16 | {"max_steps": 1}, tolerance=0.1, fraction=None)


@pytest.mark.parametrize("name", ["SFT", "DPO", "Reward"])
def test_float16_weights_under_trls_default_bfloat16(name, bf16):
    def halve(trainer):
        trainer.model.half()

    settings = bf16 | {"max_steps": 1}
    assert_matches_stock(name, settings, prepare=halve, tolerance=0.1, fraction=None)


def test_a_head_that_is_cast_to_float32_is_exact_under_mixed_precision(bf16):
    def only_the_head(trainer):
        """Layers that add zero leave no rounding but the head's."""
        for name, parameter in trainer.model.named_parameters():
            parameter.requires_grad_("layers" not in name)
            if "layers" in name:
                parameter.zero_()

    settings = bf16 | {"cast_lm_head_to_fp32": True, "beta": 0.0}
    found = assert_matches_stock("GRPO", settings, prepare=only_the_head, fraction=0.75)
    assert found.trainer.model.lm_head.forward.__module__.startswith("trl.")


def test_a_reward_model_whose_padding_is_its_eos_scores_the_token_before_it():
    tokenizer = words()
    tokenizer.pad_token = tokenizer.eos_token
    assert_matches_stock("Reward", processing_class=tokenizer, fraction=None)


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_neftune_has_the_stock_scale(name, monkeypatch):
    def uniform_(tensor, low=0, high=1, **options):
        if tensor.ndim < 3:  # a weight
            return stock(tensor, low, high, **options)
        return tensor.copy_(high * torch.arange(tensor.shape[-1]).sin())

    stock = torch.Tensor.uniform_
    monkeypatch.setattr(torch.Tensor, "uniform_", uniform_)
    found = assert_matches_stock(name, {"neftune_noise_alpha": 5.0, "max_steps": 1})
    quiet = train(both(name)[0], {"max_steps": 1})
    assert found.logs[0]["grad_norm"] != pytest.approx(quiet.logs[0]["grad_norm"], rel=1e-3)


@pytest.mark.parametrize("name", ["SFT", "GRPO"])
def test_resuming_from_a_checkpoint(name, tmp_path):
    assert_resumes_as_stock(name, tmp_path)


@pytest.mark.slow
def test_a_large_batch_with_checkpointing_fits_and_each_step_learns_from_the_last():
    settings = {"per_device_train_batch_size": 64, "gradient_checkpointing": True, "max_steps": 2}
    settings |= {"train_sampling_strategy": "sequential", "loss_type": "aot"}
    stock, budgeted = both("DPO")
    expected = train(stock, settings, train_dataset=dataset("DPO", 64))
    found = train(budgeted, settings, train_dataset=dataset("DPO", 64), memory_budget="2.125MiB")
    assert_same_training(found, expected)
    assert found.highest("memory_peak_mib") <= 2.125
    assert all(record["replayed_count"] for record in found.records)
    assert [record["cold_start"] for record in found.records] == [True, False]
    assert found.records[-1]["floor_bytes"] > 0


def test_a_batch_without_a_label_gives_gradients_of_zero():
    rows = [{"input_ids": [5, 6, 7, 8], "labels": [-100] * 4}] * 8
    settings = {"dataset_kwargs": {"skip_prepare_dataset": True}}
    data = datasets.Dataset.from_list(rows)
    expected, found = (train(kind, settings, train_dataset=data) for kind in both("SFT"))
    assert found.gradients[0].keys() == expected.gradients[0].keys()
    assert not any(gradient.any() for gradient in found.gradients[0].values())
    assert_same_logs(found.logs, expected.logs)


def test_gradient_hooks_see_the_whole_batchs_gradient():
    assert_matches_stock("SFT", prepare=clamp_gradients)
