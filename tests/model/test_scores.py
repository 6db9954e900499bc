"""`scores=True`, on classification models."""

from dataclasses import replace

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from tests.architectures import ARCHITECTURES, build
from tests.model.test_architectures import awkward_tree, says_if_padded
from tests.reference import (
    assert_matches_plain_model,
    assert_same_gradients,
    request,
    take_gradients,
    tokens,
    train,
    with_lora,
)
from trainer_rank import ForwardInput, PeakTracker, TrainerRank, TrainerRankRuntimeSupportError
from trainer_rank.integrations import from_padded, to_padded

SEQUENCE, TOKEN = AutoModelForSequenceClassification, AutoModelForTokenClassification


def classifier(name="llama", auto=SEQUENCE, num_labels=1, **config):
    return build(name, auto=auto, num_labels=num_labels, **config)


def scored(prompt_length, completion_lengths, **fields):
    prompt = tokens(prompt_length, 0)
    sequences = (torch.cat([prompt, tokens(n, i + 1)]) for i, n in enumerate(completion_lengths))
    return [ForwardInput(input_tokens=ids, scores=True, **fields) for ids in sequences]


@pytest.mark.parametrize(
    ("name", "auto", "config"),
    [
        ("llama", SEQUENCE, {}),
        ("llama", TOKEN, {"num_labels": 3}),
        ("gemma2", SEQUENCE, {"num_labels": 2}),  # whose softcap is only the vocabulary's
        ("gpt2", TOKEN, {}),
        ("gpt2", SEQUENCE, {"pad_token_id": None}),
        ("bloom", SEQUENCE, {"pad_token_id": None}),  # padded rows, which transformers would refuse
        ("mixtral", SEQUENCE, {}),
    ],
)
def test_scores_and_their_gradients_match(name, auto, config):
    model = classifier(name, auto, **config)
    pad_token_id, fields = model.config.pad_token_id, {"router_logits": name == "mixtral"}
    item = [
        ForwardInput(input_tokens=sample.input_tokens, scores=i != 1, hidden_states=i < 2, **fields)
        for i, sample in enumerate(awkward_tree())
    ]
    item.append(replace(item[0], output_mask=torch.arange(13) == 12))
    with says_if_padded(name):
        [stats] = assert_matches_plain_model(model, TrainerRank(model), [item])
    assert (stats.packed_tokens < stats.logical_tokens) == (name != "bloom")
    assert model.config.pad_token_id == pad_token_id


def test_a_reward_models_loss_is_that_of_the_padded_batch():
    model, ids = classifier(), torch.stack([sample.input_tokens for sample in scored(20, [9, 9])])
    ids[1, -4:] = model.config.pad_token_id
    mask = ids != model.config.pad_token_id
    chosen, rejected = model(ids, attention_mask=mask).logits
    (chosen - rejected).sigmoid().log().backward()
    expected = take_gradients(model)

    outputs = TrainerRank(model).forward(from_padded(ids, mask, scores=True))
    padded = to_padded(outputs, mask).scores
    (padded[0, -1] - padded[1, -5]).sigmoid().log().backward()
    torch.testing.assert_close([output.scores[-1] for output in outputs], [chosen, rejected])
    assert padded.shape == (2, 29, 1) and not padded[1, -4:].any()
    assert_same_gradients(take_gradients(model), expected)


def with_own_head(model, task_type="SEQ_CLS"):
    model = with_lora(model, task_type=task_type, target_modules=["q_proj", "up_proj"])
    with torch.no_grad():
        model.score.modules_to_save["default"].weight.mul_(-1.5)
    return model


@pytest.mark.parametrize(("auto", "task_type"), [(SEQUENCE, "SEQ_CLS"), (TOKEN, "TOKEN_CLS")])
def test_pefts_own_copy_of_the_head_is_trained_through_replays(auto, task_type):
    model, item = with_own_head(classifier(auto=auto), task_type), scored(20, [110] * 6)
    item.append(replace(item[0], adapter=None, no_grad=True))
    [stats] = train(TrainerRank(model), [item])
    model.zero_grad()
    rank = TrainerRank(model, memory_budget=stats.estimated_required_bytes // 2)
    [stats] = assert_matches_plain_model(model, rank, [item])
    assert stats.replayed_count


@pytest.mark.parametrize("no_grad", [False, True])
@pytest.mark.parametrize(("labels", "peft"), [(1, False), (1, True), (600, False)])
def test_scores_are_predicted(labels, peft, no_grad):
    model = classifier(num_labels=labels)
    rank = TrainerRank(with_own_head(model) if peft else model)
    train(rank, scored(9, [1], no_grad=no_grad))
    with PeakTracker("cpu") as tracker:
        for batch in rank.forward_micro_batches([scored(300, [20] * 8, no_grad=no_grad)]):
            if not no_grad:
                sum((2 * output.scores).sum() for output in batch.outputs[0]).backward()
    assert 0.7 <= tracker.peak_bytes / batch.stats.estimated_required_bytes <= 0.95


@pytest.mark.parametrize(
    "field", [{"target_tokens": [5, 6]}, {"top_k": 3}, {"logits": True}, {"entropy": True}], ids=str
)
def test_a_classification_model_refuses_the_vocabularys_outputs(field):
    with pytest.raises(ValueError, match=f"{next(iter(field))} needs a vocabulary head"):
        TrainerRank(classifier()).forward(ForwardInput(input_tokens=[3, 4], **field))


def test_a_causal_lm_refuses_scores():
    with pytest.raises(ValueError, match="Load it with AutoModelForSequenceClassification"):
        TrainerRank(build("llama")).forward(request(5, 0, scores=True))


def test_map_logits_refuses_a_classification_model():
    with pytest.raises(ValueError, match="needs a vocabulary head"):
        TrainerRank(classifier()).map_logits(lambda logits: logits.sum(1), torch.zeros(3, 32))


@pytest.mark.parametrize(
    ("model_type", "auto", "message"),
    [
        ("bert", SEQUENCE, "bidirectional encoder"),
        ("roberta", SEQUENCE, "bidirectional encoder"),
        ("bert", TOKEN, "is not causal"),
    ],
)
def test_an_encoder_is_refused(model_type, auto, message):
    model = auto.from_config(AutoConfig.for_model(model_type, **ARCHITECTURES["gpt_neox"][1]))
    with pytest.raises(TrainerRankRuntimeSupportError, match=message):
        TrainerRank(model).forward(scored(5, [2]))


@pytest.mark.parametrize(
    "change", [torch.relu, lambda scores: scores.mean(1)], ids=["relu", "mean"]
)
def test_a_model_that_changes_its_scores_after_the_head_is_refused(change):
    model = classifier(auto=TOKEN)
    model.register_forward_hook(lambda _m, _a, out: out.__setitem__("logits", change(out.logits)))
    with pytest.raises(TrainerRankRuntimeSupportError, match="more to its head's output"):
        TrainerRank(model).forward(scored(5, [2]))
