"""A model in `reward_funcs` gives the stock rewards, and keeps to the budget."""

import pytest
import torch
import transformers
from transformers import AutoModelForSequenceClassification

from tests.architectures import VOCAB, build, randomize
from tests.trl.trainers import assert_same_training, both, make, scratch, text, train, words
from trainer_rank import PeakTracker, TrainerRankWarning

CLASSIFIER = {"auto": AutoModelForSequenceClassification, "num_labels": 1}
ROWS = 24


def encoder(kind="bert"):
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCAB, num_labels=1, **sizes)
    return randomize(AutoModelForSequenceClassification.from_config(config)).eval()


class ScoresItsLastToken(transformers.LlamaForSequenceClassification):
    """It goes by the mask, where transformers looks for the last token that is not padding."""

    def forward(self, input_ids, attention_mask, **options):
        scores = self.score(self.model(input_ids, attention_mask, **options).last_hidden_state)
        last = -1 if attention_mask is None else attention_mask.sum(1) - 1
        pooled = scores[torch.arange(len(scores)), last]
        return transformers.modeling_outputs.SequenceClassifierOutput(logits=pooled)


def own_pooling():
    return randomize(ScoresItsLastToken(build("llama", **CLASSIFIER).config)).eval()


def rewards(kind, model, length=60, rows=ROWS, prepare=None, settings=(), **options):
    """TRL's rewards for ragged groups of four, and the peak. Padding is EOS, as is usual."""
    tokenizer = words()
    tokenizer.pad_token = tokenizer.eos_token
    trainer = make(
        kind,
        {"beta": 0.0, **dict(settings)},
        reward_funcs=model,
        reward_processing_classes=tokenizer,
        **options,
    )
    if prepare is not None:
        prepare(trainer)
    prompts = [text(length, row // 4) for row in range(rows)]
    completions = [text(3 + 5 * row % 11, 50 + row) + " </s>" for row in range(rows)]
    with PeakTracker("cpu") as tracker:
        found = trainer._calculate_rewards([{}] * rows, prompts, completions, None)
    return found, tracker.peak_bytes


@pytest.mark.parametrize(
    "new_model",
    [
        lambda: build("llama", **CLASSIFIER),
        lambda: build("phi3_longrope", **CLASSIFIER),
        encoder,
        own_pooling,
    ],
    ids=["causal", "RoPE that follows the width", "encoder", "pooling of its own"],
)
def test_the_rewards_are_the_stock_ones_in_a_quarter_of_the_memory(new_model):
    stock, budgeted = both("GRPO")
    length = 24 if "longrope" in str(new_model().config) else 60
    expected, stock_peak = rewards(stock, new_model(), length)
    found, peak = rewards(budgeted, new_model(), length, memory_budget=stock_peak // 4)
    assert expected.std() > 1e-2
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert peak <= stock_peak // 4


def test_a_row_that_does_not_fit_is_chunked_if_the_model_is_causal_and_else_warned_of():
    def run(model):
        stock, budgeted = both("GRPO")
        expected, stock_peak = rewards(stock, model, 400, rows=2)
        found, peak = rewards(budgeted, model, 400, rows=2, memory_budget=stock_peak // 5)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        return peak / stock_peak

    assert run(build("llama", **CLASSIFIER)) <= 1 / 5
    with pytest.warns(TrainerRankWarning, match="reward model BertFor.* as few rows as it could"):
        assert run(encoder()) < 0.6


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_training_with_several_reward_models_is_stock_and_logs_them(name):
    folder = scratch() / "reward"
    build("llama", **CLASSIFIER).save_pretrained(folder)

    def run(kind):
        functions = {"reward_funcs": [str(folder), encoder()]}
        functions["reward_processing_classes"] = [words(), words()]
        return train(kind, {"max_steps": 1, "beta": 0.0}, **functions)

    expected, found = map(run, both(name))
    assert_same_training(found, expected)
    causal, by_rows = found.passes("reward")
    assert causal["packed_tokens"] < 0.6 * causal["logical_tokens"]
    assert by_rows["peak_bytes"] == pytest.approx(by_rows["predicted_bytes"], rel=0.1)
    assert by_rows.keys() == causal.keys()


def test_a_hook_that_is_added_between_batches_is_followed():
    def clamp(_model, _args, output):
        output.logits = output.logits.clamp(max=limit)

    def add_hook(trainer):
        trainer._calculate_rewards([{}], [text(5, 0)], [text(3, 1)], None)
        trainer.reward_funcs[0].register_forward_hook(clamp)

    stock, budgeted = both("GRPO")
    limit = rewards(stock, build("llama", **CLASSIFIER))[0].median().item()
    expected, found = (
        rewards(kind, build("llama", **CLASSIFIER), prepare=add_hook)[0]
        for kind in (stock, budgeted)
    )
    assert expected.min() < expected.max() == limit
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_forward_that_is_set_on_the_model_is_followed(bf16):
    def with_length_penalty():
        model = build("llama", **CLASSIFIER)
        usual = model.forward

        def forward(input_ids, attention_mask=None, **options):
            output = usual(input_ids, attention_mask, **options)
            if attention_mask is not None and attention_mask.ndim == 2:
                excess = (attention_mask.sum(1, keepdim=True) - 65).clamp(min=0)
                output.logits = output.logits - excess
            return output

        model.forward = forward
        return model

    expected, found = (
        rewards(kind, with_length_penalty(), settings={"bf16": bf16})[0] for kind in both("GRPO")
    )
    assert expected.min() < -5
    torch.testing.assert_close(found, expected, rtol=0, atol=0.1 if bf16 else 1e-4)


def test_a_reward_function_gets_the_whole_output_of_a_reward_model():
    def run(kind):
        model = build("llama", output_hidden_states=True, **CLASSIFIER)

        @torch.inference_mode()
        def novelty(completion_ids, **_):
            outputs = (model(input_ids=torch.tensor([ids])) for ids in completion_ids)
            return [output.hidden_states[-1].mean().item() for output in outputs]

        functions = {"reward_funcs": [model, novelty], "reward_processing_classes": [words(), None]}
        settings = {"max_steps": 1, "beta": 0.0, "max_completion_length": 4}
        return train(kind, settings, **functions)

    expected, found = map(run, both("GRPO"))
    assert_same_training(found, expected)
    assert len(found.passes("reward")) == 1


def test_a_long_batch_does_not_change_how_the_next_is_cut():
    def score_a_long_batch(trainer):
        trainer._calculate_rewards([{}] * 2, [text(200, 0)] * 2, [text(3, 1)] * 2, None)

    budgeted, options = both("GRPO")[1], {"length": 10, "memory_budget": "4MiB"}
    _, first = rewards(budgeted, encoder(), **options)
    _, later = rewards(budgeted, encoder(), prepare=score_a_long_batch, **options)
    assert later == pytest.approx(first, rel=0.05)
