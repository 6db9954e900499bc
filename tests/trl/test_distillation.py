"""Distillation gives the stock gradients and metrics, with its teacher and loss in the budget."""

import copy

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from trl.kernels import chunked_divergence

from tests.architectures import VOCAB, build, randomize
from tests.reference import tokens
from tests.trl.test_tools import END, add, byte_tokenizer
from tests.trl.trainers import (
    OwnLoss,
    assert_same_training,
    both,
    dataset,
    load,
    make,
    train,
)
from trainer_rank import PeakTracker, TrainerRankRuntimeSupportError
from trainer_rank.integrations import trl as ours
from trainer_rank.integrations.trl.divergence import Divergence

NAME = "Distillation"
ONE_STEP = {"max_steps": 1, "pad_to_multiple_of": None}
WIDER = dict(hidden_size=48, seed=1)


class GivenCompletions:
    """Saves the time of sampling, and gives equal prompts equal completions."""

    def _generate_single_turn(self, prompt_ids, *_, **__):
        return [[*tokens(3 + sum(ids) % 17, sum(ids)).tolist(), 2] for ids in prompt_ids]


def assert_distils_as_stock(
    settings=None, *, extend=None, tolerance=1e-4, fraction=None, **options
):
    """Trains with no budget, and with a `fraction` of what that took. Returns both runs."""

    def run(kind, **budget):
        return train(kind, ONE_STEP | (settings or {}), **copy.deepcopy(options), **budget)

    stock, budgeted = both(NAME, extend)
    expected, loose = run(stock), run(budgeted)
    assert_same_training(loose, expected, tolerance)
    if fraction is None:
        return loose, None
    budget_mib = fraction * loose.highest("memory_peak_mib")
    tight = run(budgeted, memory_budget=budget_mib * 2**20, turns=expected.turns)
    assert_same_training(tight, expected, tolerance)
    assert tight.highest("memory_peak_mib") <= budget_mib
    return loose, tight


class WithToolResults(GivenCompletions):
    """As if a tool had written the middle of each completion, and the whole of one."""

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        batch["tool_mask"] = mask = torch.ones_like(batch["completion_mask"])
        mask[:, 1:3] = mask[0] = 0
        return batch | {"num_items_in_batch": (mask * batch["completion_mask"]).sum()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("beta", "student", "teacher", "peft"),
    [(0.0, "qwen2", "granite", False), (1.0, "gemma2", "llama", True), (0.3, "phi", "phi", False)],
    ids=["forward KL, tied and scaled", "reverse KL, softcap and LoRA", "JSD, with biases"],
)
def test_each_divergence_from_a_wider_teacher(beta, student, teacher, peft):
    models = dict(model=build(student), teacher_model=build(teacher, **WIDER))
    settings = {"beta": beta, "per_device_train_batch_size": 4, "max_completion_length": 10}
    loose, tight = assert_distils_as_stock(settings, peft=peft, fraction=0.5, **models)
    assert tight.highest("micro_batches") > loose.highest("micro_batches")
    assert tight.passes("sampling") and tight.passes("teacher")


@pytest.mark.slow
def test_a_subclass_that_couples_the_rows_runs_them_as_one_item():
    extend = type("Coupled", (OwnLoss, GivenCompletions), {})
    _, tight = assert_distils_as_stock(
        {"per_device_train_batch_size": 4}, extend=extend, fraction=0.4
    )
    assert tight.highest("micro_batches") == 1 and tight.computed_twice


def test_several_teachers_with_tool_results_and_accumulation():
    rows = dataset(NAME, 6).add_column("teacher_id", ["a", "b", "b"] * 2)
    loose, _ = assert_distils_as_stock(
        {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2},
        extend=WithToolResults,
        train_dataset=rows,
        teacher_model={"a": build("cohere", **WIDER), "b": load(seed=1)},
    )
    assert loose.logs[0]["teacher/a/jsd"] > 0 and loose.passes("teacher b")


class CallsATool:
    """A random model calls no tool, so the first turn is given. The next is sampled."""

    def _generate_single_turn(self, prompt_ids, *args, **kwargs):
        if "<tool_response>" in self._tokenizer.decode(prompt_ids[0]):
            return super()._generate_single_turn(prompt_ids, *args, **kwargs)
        call = '<tool_call>\n{"name": "add", "arguments": {"a": 7, "b": 2}}\n</tool_call>'
        return [self._tokenizer.encode(call + END) for _ in prompt_ids]


def test_the_turn_after_a_tools_result_is_sampled_and_trained_on_as_stock():
    settings = {"per_device_train_batch_size": 2, "max_completion_length": 200}
    sizes = dict(max_position_embeddings=2048, num_hidden_layers=1, attention="sdpa")
    found, _ = assert_distils_as_stock(
        settings | {"generation_kwargs": {"max_new_tokens": 5}},
        extend=CallsATool,
        model=build("llama", **sizes),
        teacher_model=build("llama", seed=1, **sizes),
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": "sum"}]}] * 2),
        processing_class=byte_tokenizer(),
        tools=[add],
    )
    assert found.logs[0]["tools/call_frequency"] == 1
    assert [record["items"] for record in found.passes("sampling")] == [2]


def test_a_scale_before_the_head_is_applied_once():
    def minicpm(seed):
        sizes = dict(hidden_size=32, intermediate_size=32, kv_lora_rank=8, q_lora_rank=8)
        sizes |= dict(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2)
        config = transformers.MiniCPM3Config(vocab_size=VOCAB, dim_model_base=8, **sizes)
        return randomize(transformers.MiniCPM3ForCausalLM(config), seed)

    settings = {"per_device_train_batch_size": 2}
    assert_distils_as_stock(
        settings, extend=GivenCompletions, model=minicpm(0), teacher_model=minicpm(1)
    )


def test_a_prompt_is_computed_once_in_each_model_and_padding_never():
    rows = dataset(NAME, 1).select([0] * 4)
    found = train(
        both(NAME, GivenCompletions)[1],
        {"max_steps": 2, "per_device_train_batch_size": 4, "pad_to_multiple_of": 64},
        train_dataset=rows,
    )
    length = found.logs[0]["num_tokens"] / 4
    for name in ("teacher", "update"):  # the first step begins with one row, to measure the loss
        [record] = (record for record in found.passes(name) if record["step"] == 2)
        assert 0 < record["packed_tokens"] <= length


@pytest.mark.slow
def test_a_large_vocabulary_keeps_to_a_budget_that_trls_tiles_pass_many_times():
    budget_bytes = 8 * 2**20

    def run(kind, **budget):
        models = [build("llama", vocab_size=8000, **other) for other in ({}, WIDER)]
        settings = ONE_STEP | {
            "eval_strategy": "steps",
            "eval_steps": 1,
            "max_completion_length": 10,
        }
        options = dict(model=models[0], teacher_model=models[1], eval_dataset=dataset(NAME, 8))
        with PeakTracker("cpu") as tracker:
            return train(kind, settings, **options, **budget), tracker.peak_bytes

    stock, budgeted = both(NAME)
    expected, stock_peak = run(stock)
    found, peak = run(budgeted, memory_budget=budget_bytes, turns=expected.turns)
    assert_same_training(found, expected)
    assert found.logs[1]["eval_loss"] > 0
    assert peak <= budget_bytes < stock_peak / 5


def test_images_for_a_text_model_are_refused_by_name():
    trainer = make(both(NAME, GivenCompletions)[1], ONE_STEP)
    stock, images = trainer._prepare_inputs, {"pixel_values": torch.ones(8, 3)}
    trainer._prepare_inputs = lambda batch: stock(batch) | images | {"images": [None] * 8}
    trainer._get_image_inputs = lambda *_: images
    with pytest.raises(TrainerRankRuntimeSupportError, match="passes pixel_values to the model"):
        trainer.train()


def test_a_missing_teacher_is_refused_in_the_constructor():
    with pytest.raises(ValueError, match="needs a teacher_model"):
        make(ours.DistillationTrainer, teacher_model=None)


class ReadsHiddenStates(GivenCompletions):
    def _compute_loss(self, student, inputs, _count):
        return self._get_last_hidden_state(student, inputs["prompt_ids"], inputs["prompt_mask"], 1)


class RunsTheBackbone(GivenCompletions):
    def _compute_loss(self, student, inputs, _count):
        return student.model(inputs["prompt_ids"]).last_hidden_state.sum()


class MakesHiddenStates:
    def _get_last_hidden_state(self, *args, **kwargs):
        return 2 * super()._get_last_hidden_state(*args, **kwargs)


@pytest.mark.parametrize(
    ("extend", "found"),
    [
        (ReadsHiddenStates, "calls _get_last_hidden_state"),
        (RunsTheBackbone, "its own _compute_loss"),
        (MakesHiddenStates, "overrides _get_last_hidden_state"),
    ],
)
def test_a_subclass_that_runs_the_models_itself_is_refused(extend, found):
    with pytest.raises(TrainerRankRuntimeSupportError, match=found):
        train(both(NAME, extend)[1], ONE_STEP)


def test_a_release_without_the_size_of_its_tiles_is_refused_by_name(monkeypatch):
    monkeypatch.delattr(chunked_divergence, "VOCAB_CHUNK_SIZE")
    with pytest.raises(TrainerRankRuntimeSupportError, match="VOCAB_CHUNK_SIZE"):
        make(ours.DistillationTrainer)


def test_a_release_whose_divergence_has_a_new_setting_is_refused_by_name():
    with pytest.raises(TrainerRankRuntimeSupportError, match="passes top_k"):
        Divergence({"beta": 0.5, "top_k": 5})


def test_a_release_whose_loss_is_more_than_the_divergence_is_refused(monkeypatch):
    stock = trl.DistillationTrainer.compute_loss
    monkeypatch.setattr(trl.DistillationTrainer, "compute_loss", lambda *a, **k: 2 * stock(*a, **k))
    with pytest.raises(TrainerRankRuntimeSupportError, match="its divergence alone"):
        train(both(NAME, GivenCompletions)[1], ONE_STEP | {"per_device_train_batch_size": 1})


def test_a_trained_heads_gradient_is_not_added_to_the_models_backward():
    sizes = dict(vocab_size=4096, hidden_size=64, tie_word_embeddings=True)
    model, teacher = (build("llama", seed=seed, **sizes) for seed in (0, 1))
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters())
    budget_bytes = gradient_bytes + 2.9 * model.lm_head.weight.nbytes
    found = train(
        both(NAME, GivenCompletions)[1],
        {"max_steps": 2, "per_device_train_batch_size": 3},
        model=model,
        teacher_model=teacher,
        memory_budget=budget_bytes,
    )
    assert found.highest("memory_peak_mib") * 2**20 <= budget_bytes
