"""What a model does after its head is found in every forward, and never taken as constant."""

import pytest
import torch
from torch import nn

from tests.architectures import VOCAB, build
from tests.execution.test_replay import GROUP, where_three_fit
from tests.reference import (
    assert_matches_plain_model,
    assert_same_gradients,
    assert_same_outputs,
    group,
    plain_output,
    request,
    take_gradients,
    tokens,
    train,
    with_lora,
)
from trainer_rank import PeakTracker, TrainerRank, TrainerRankRuntimeSupportError

ITEMS = [[*group(9, [5, 7], 1), request(8, 2, logits=True, entropy=True, top_k=3)]]


def after_head(model, change):
    """Makes the model return `change(logits)`."""
    return model.register_forward_hook(
        lambda _m, _a, out: setattr(out, "logits", change(out.logits))
    )


@pytest.mark.parametrize(
    ("name", "option", "values"),
    [
        ("gemma2", "final_logit_softcapping", [30.0, 1.0, None, 0.05]),
        ("granite", "logits_scaling", [8.0, 0.5, 1.0]),
    ],
)
def test_a_transform_that_changes_between_micro_batches(name, option, values):
    model = build(name)
    items = [request(130, 0)] * len(values)
    expected = []
    for value in values:
        setattr(model.config, option, value)
        expected.append(plain_output(model, items[0]))
    [first] = train(TrainerRank(model), items[:1])
    rank = TrainerRank(
        model, memory_budget=1.1 * first.estimated_required_bytes, share_prefixes=False
    )
    batches = rank.forward_micro_batches(items)
    for value, wanted in zip(values, expected, strict=True):
        setattr(model.config, option, value)
        [found] = next(batches).outputs
        assert_same_outputs(found, wanted)
        found.target_logprobs.sum().backward()


def test_a_hook_that_is_added_later_and_works_in_place():
    model = build("llama")
    rank = TrainerRank(model)
    assert_matches_plain_model(model, rank, ITEMS)
    with after_head(model, lambda logits: logits.div_(3)):
        assert_matches_plain_model(model, rank, ITEMS)
    assert_matches_plain_model(model, rank, ITEMS)
    with (
        after_head(model, torch.relu),
        pytest.raises(TrainerRankRuntimeSupportError, match="more to its head's output"),
    ):
        rank.forward(ITEMS)


@pytest.mark.parametrize("scale", [0.5, torch.tensor(0.5)], ids=["number", "tensor"])
def test_a_transform_that_only_train_mode_has(scale):
    model = build("llama").train()
    after_head(model, lambda logits: logits * scale if model.training else logits)
    rank = TrainerRank(model)
    assert_matches_plain_model(model, rank, [[*ITEMS[0], request(5, 3, no_grad=True)]])
    assert_matches_plain_model(model.eval(), rank, ITEMS)


def test_a_transform_that_depends_on_the_adapter():
    model = with_lora(build("llama"))
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    after_head(model, lambda logits: logits if layer.disable_adapters else logits * 2)
    item = [request(9, 0), request(9, 1, adapter=None, no_grad=True)]
    assert_matches_plain_model(model, TrainerRank(model), [item])


@pytest.mark.parametrize("as_number", [False, True])
def test_a_temperature_buffer_that_is_written_through_data(as_number):
    model = build("llama")
    model.register_buffer("temperature", torch.tensor(1.0))
    after_head(model, lambda x: x / (model.temperature.item() if as_number else model.temperature))
    rank = TrainerRank(model)
    for value in (1.0, 0.4):
        model.temperature.data.fill_(value)
        assert_matches_plain_model(model, rank, ITEMS)


def divide_in_place(logits, weight):
    logits /= weight
    return logits


TRAINED = {
    "scale": ((), lambda logits, weight: logits * weight),
    "log scale": ((), lambda logits, weight: weight.exp() * logits.float()),
    "in place": ((1,), divide_in_place),
    "softcap": ((), lambda logits, weight: torch.tanh(logits / weight) * weight),
    "for each token": ((VOCAB,), lambda logits, weight: logits * weight + (weight - 1)),
}


@pytest.mark.parametrize(("shape", "change"), TRAINED.values(), ids=TRAINED)
def test_a_trained_transform_gets_its_gradient(shape, change):
    model = build("llama")
    model.weight = nn.Parameter(torch.ones(shape))
    after_head(model, lambda logits: change(logits, model.weight))
    rank = TrainerRank(model)
    for _ in range(2):
        assert_matches_plain_model(model, rank, ITEMS)
        model.weight.data.mul_(1.5)


def test_a_trained_scale_in_replayed_children_beside_a_hook_that_only_reads():
    model = build("llama")
    model.log_scale = nn.Parameter(torch.tensor(0.3))
    after_head(model, lambda logits: logits * model.log_scale.exp())
    accuracies = []
    model.register_forward_hook(
        lambda _m, _a, out: accuracies.append(
            (out.logits.argmax(-1) == torch.tensor(3)).sum().item()
        )
    )
    rank = where_three_fit(model)
    rank.memory_budget //= 2  # or one recomputed layer would do
    [stats] = assert_matches_plain_model(model, rank, [GROUP])
    assert stats.replayed_count


def test_a_transform_that_cannot_be_repeated_on_chunks_is_refused():
    model = build("llama")
    model.mixer = nn.Parameter(torch.eye(VOCAB))
    with (
        after_head(model, lambda logits: logits @ model.mixer),
        pytest.raises(TrainerRankRuntimeSupportError, match="would get no gradient"),
    ):
        TrainerRank(model).forward(ITEMS)

    pooled = []
    model.model.norm.register_forward_hook(lambda _m, _a, out: pooled.append(out.mean()))
    after_head(model, lambda logits: logits * pooled.pop())
    with pytest.raises(TrainerRankRuntimeSupportError, match="differs from one input to the next"):
        TrainerRank(model).forward(ITEMS)


KEPT = VOCAB - 52  # the period of the ramp, so a cut at the other end gives the same values


def within_the_cut(length, seed, **fields):
    return request(length, seed, target_tokens=tokens(length, seed + 1, KEPT), **fields)


@pytest.mark.parametrize(
    "head",
    [
        lambda model: model,
        with_lora,
        lambda model: with_lora(model, target_modules=["q_proj", "lm_head"]),
    ],
    ids=["trained", "frozen", "adapted"],
)
@pytest.mark.parametrize("name", ["gemma2", "phi"], ids=["softcap", "bias"])
def test_logits_that_are_cut_to_an_unpadded_vocabulary(name, head):
    model = build(name, tie_word_embeddings=False)
    after_head(model, lambda logits: logits[..., :KEPT])
    model = head(model)
    rank = TrainerRank(model)
    item = [within_the_cut(9, 0), within_the_cut(8, 2, logits=True, entropy=True, top_k=KEPT)]
    assert_matches_plain_model(model, rank, [item, item[:1]])

    sample = within_the_cut(6, 3, hidden_states=True, logits=True)
    expected = plain_output(model, sample).logits.logsumexp(-1)
    found = rank.map_logits(lambda logits: logits.logsumexp(-1), rank.forward(sample).hidden_states)
    torch.testing.assert_close(found, expected)
    found.sum().backward()
    gradients = take_gradients(model)
    expected.sum().backward()
    assert_same_gradients(gradients, take_gradients(model))
    for fields in ({"target_tokens": [0, KEPT]}, {"target_tokens": None, "top_k": KEPT + 1}):
        with pytest.raises(ValueError, match=f"need {KEPT + 1} logits, but the model cuts"):
            rank.forward(request(2, 0, **fields))


@pytest.mark.parametrize("adapted", [False, True])
def test_a_wide_head_that_is_cut_is_predicted(adapted):
    model = build("llama", vocab_size=20_000, tie_word_embeddings=False)
    after_head(model, lambda logits: logits[..., :19_000])
    if adapted:
        model = with_lora(model, target_modules=["q_proj", "lm_head"])
    rank = TrainerRank(model)
    with PeakTracker("cpu") as tracker:
        [stats] = train(rank, [request(210, 0, entropy=True)])
    predicted_bytes = stats.estimated_required_bytes / 1.1
    assert 0.7 * predicted_bytes < tracker.peak_bytes < 1.02 * predicted_bytes


@pytest.mark.parametrize("part", [slice(VOCAB - KEPT, None), slice(None, None, 2)])
def test_any_other_choice_of_logits_is_refused(part):
    model = build("llama")
    after_head(model, lambda logits: logits[..., part])
    with pytest.raises(TrainerRankRuntimeSupportError, match="more to its head's output"):
        TrainerRank(model).forward(within_the_cut(5, 0))


def test_an_unchanged_transform_is_not_read_from_the_device_again():
    class Reads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += func is torch.Tensor.tolist and args[0].shape == (VOCAB,)
            return func(*args, **(kwargs or {}))

    model = build("gemma2")
    rank = TrainerRank(model)
    rank.forward(ITEMS)
    with Reads() as reads:
        rank.forward(ITEMS)
        assert reads.count == 0
        model.config.final_logit_softcapping = 2.0
        rank.forward(ITEMS)
        rank.forward(ITEMS)
    assert reads.count == 1
