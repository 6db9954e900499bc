"""Whatever the plan, each output belongs to its request and the gradient is the plain model's."""

import random
from collections import namedtuple

import pytest
import torch

from tests.architectures import build
from tests.reference import (
    assert_matches_plain_model,
    assert_same_gradients,
    assert_same_outputs,
    coupled_loss,
    flatten,
    group,
    plain_output,
    request,
    take_gradients,
    tokens,
    train,
    warmed,
    with_lora,
)
from trainer_rank import ForwardInput, ForwardOutput, TrainerRank, count_targets

Pair = namedtuple("Pair", "chosen rejected")


def random_request(rng):
    ids = torch.cat(
        [tokens(rng.choice([0, 20, 45]), 1), tokens(rng.randint(1, 60), rng.randrange(4))]
    )
    length = len(ids)
    targets = tokens(length * 2, rng.randrange(99)).view(length, 2)
    targets[[rng.random() < 0.4 for _ in range(length)]] = -100
    return ForwardInput(
        input_tokens=ids,
        target_tokens=rng.choice([targets, targets[:, 0]]) if rng.random() < 0.8 else None,
        top_k=rng.choice([None, 1, 4]),
        logits=rng.random() < 0.3,
        hidden_states=rng.random() < 0.4,
        entropy=True,
        temperature=rng.choice([1.0, 0.6]),
        output_mask=rng.choice([None, [rng.random() < 0.5 for _ in range(length)]]),
    )


def shuffled_items(seed):
    rng = random.Random(seed)
    r = [random_request(rng) for _ in range(22)]
    items = [
        *r[:6],
        r[0],
        [],
        r[6:14],
        (r[14], [r[15], (r[16], r[14])], []),
        Pair(*r[17:19]),
        r[19:],
    ]
    rng.shuffle(items)
    return items


@pytest.mark.parametrize(("seed", "lora"), [(0, False), (1, True), (2, False)])
def test_loose_tight_and_forced_to_split(seed, lora):
    model = with_lora(build("qwen2")) if lora else build("qwen2")
    items = shuffled_items(seed)
    rank = TrainerRank(model)
    assert_matches_plain_model(model, rank, items)  # from cold, it measures the loss first
    [loose] = assert_matches_plain_model(model, rank, items)
    assert loose.subforward_count == 1
    assert loose.logical_tokens == sum(len(given.input_tokens) for given in flatten(items))

    rank = TrainerRank(model, memory_budget=0.4 * loose.estimated_required_bytes)
    tight = assert_matches_plain_model(model, rank, items)
    assert len(tight) > 2
    assert all(s.estimated_required_bytes <= s.available_bytes for s in tight)

    split = assert_matches_plain_model(model, TrainerRank(model, max_child_tokens=70), items)
    assert max(s.subforward_count for s in split) > 2

    [unshared] = assert_matches_plain_model(
        model, TrainerRank(model, share_prefixes=False), [items]
    )
    assert loose.packed_tokens < unshared.packed_tokens == unshared.logical_tokens


def test_outputs_are_nested_as_inputs_are():
    model = build("llama")
    rank, (a, b, c) = warmed(TrainerRank(model)), (request(n, n) for n in (9, 4, 7))
    items = [a, Pair(b, [c, ()]), []]
    [batch] = rank.forward_micro_batches(items)
    assert all(found is given for found, given in zip(batch.inputs, items, strict=True))
    for outputs in (batch.outputs, rank.forward(items)):
        assert_same_outputs(outputs[1].rejected[0], plain_output(model, c))
        assert (outputs[1].rejected[1], outputs[2]) == ((), [])
    assert isinstance(rank.forward(a), ForwardOutput)
    assert isinstance(rank.forward((a, b)), tuple)
    assert rank.forward([]) == []


def test_select_follows_the_indices():
    rank = TrainerRank(build("llama"), max_child_tokens=20)
    values = torch.arange(10).view(5, 2)
    for batch in rank.forward_micro_batches([request(9, i) for i in range(5)]):
        assert batch.select(values).tolist() == [[2 * i, 2 * i + 1] for i in batch.indices]
        assert batch.select(list("abcde")) == ["abcde"[i] for i in batch.indices]
    with pytest.raises(ValueError, match="call's 5 items; found 10"):
        batch.select(values.flatten())


def test_sequences_with_3_and_100_targets_give_one_gradient_under_three_budgets():
    model = build("llama")
    items = [given for seed in range(4) for given in group(10, [3, 100], seed)]
    total = count_targets(items)
    assert total == 412
    sum(plain_output(model, given).target_logprobs.sum() / total for given in items).backward()
    expected = take_gradients(model)
    needed = train(warmed(TrainerRank(model)), items)[0].estimated_required_bytes
    counts = set()
    for budget in (2 * needed, 0.7 * needed, 0.4 * needed):
        model.zero_grad()
        batches = TrainerRank(model, memory_budget=budget).forward_micro_batches(items)
        for count, batch in enumerate(batches, 1):  # noqa: B007
            (sum(o.target_logprobs.sum() for o in batch.outputs) / total).backward()
        counts.add(count)
        assert_same_gradients(take_gradients(model), expected)
    assert len(counts) == 3


@pytest.mark.parametrize("cap", [None, 1])
def test_every_target_ignored_in_a_request_or_in_the_call(cap):
    model = build("llama")
    rank = TrainerRank(model, max_child_tokens=cap)
    ignored = request(9, 0, target_tokens=[-100] * 9, entropy=True)
    assert_matches_plain_model(model, rank, [[ignored, request(12, 1)]])
    for batch in rank.forward_micro_batches([[ignored, ignored]]):
        assert batch.outputs[0][0].target_logprobs.tolist() == [0] * 9
        coupled_loss(batch.outputs).backward()
    gradients = take_gradients(model)
    assert gradients
    assert not any(gradient.any() for gradient in gradients.values())


def test_gradient_modes_mix_in_one_item():
    model = build("llama")
    item = [request(20, 0), request(20, 0, no_grad=True), request(9, 1, no_grad=False)]
    [stats] = assert_matches_plain_model(model, TrainerRank(model), [item])
    assert stats.subforward_count == 2
    with torch.autocast("cpu", torch.bfloat16):
        coupled_loss(TrainerRank(model).forward(item)).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_call_takes_the_gradient_mode_and_the_body_keeps_the_callers(mode):
    rank = TrainerRank(build("llama"))
    item = [request(9, 0), request(9, 1, no_grad=False)]

    def differentiable(outputs):
        return [output.target_logprobs.requires_grad for output in outputs]

    made_outside = rank.forward_micro_batches([item])
    with mode():
        made_inside = rank.forward_micro_batches([item])
        for batch in made_outside:
            assert not torch.is_grad_enabled()
            assert differentiable(batch.outputs[0]) == [True, True]
        assert differentiable(rank.forward(item)) == [False, True]
        assert differentiable(rank.forward(item, no_grad=False)) == [True, True]
    coupled_loss(batch.outputs).backward()
    for batch in made_inside:
        assert torch.is_grad_enabled()
        assert differentiable(batch.outputs[0]) == [False, True]
    assert differentiable(rank.forward(item, no_grad=True)) == [False, True]


def test_an_output_may_be_changed_in_place():
    model = build("llama")
    first, second = TrainerRank(model).forward([request(9, 0, hidden_states=True)] * 2)
    first.target_logprobs.mul_(2)
    first.hidden_states.zero_()
    first.target_logprobs.sum().backward()
    assert_same_outputs(second, plain_output(model, request(9, 0, hidden_states=True)))


def test_the_model_works_as_usual_in_the_body(tmp_path):
    model = build("llama", attention="sdpa")
    prompt = tokens(6, 0)[None]
    expected = model.generate(prompt, max_new_tokens=4, do_sample=False)
    model.save_pretrained(tmp_path / "before")
    for _ in TrainerRank(model).forward_micro_batches([request(9, 0)]):
        assert torch.equal(model.generate(prompt, max_new_tokens=4, do_sample=False), expected)
        model.save_pretrained(tmp_path / "during")
    for saved in (tmp_path / "before").iterdir():
        assert saved.read_bytes() == (tmp_path / "during" / saved.name).read_bytes()
