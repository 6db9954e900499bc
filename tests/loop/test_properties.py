"""Whatever the prefix tree, nesting, outputs, adapters and budget, results are the plain model's.

Each case draws one call from its seed, and runs it under ever tighter budgets until it is refused.
Then it runs under the budget that the refusal asks for, which takes the smallest plans.
"""

import itertools
import json
import random
import re
from collections import namedtuple

import pytest
import torch

from tests.architectures import VOCAB, build
from tests.reference import (
    assert_same_gradients,
    assert_same_outputs,
    coupled_loss,
    flatten,
    plain_output,
    take_gradients,
    with_lora,
)
from trainer_rank import ForwardInput, ForwardOutput, TrainerRank, TrainerRankMemoryError, Unset
from trainer_rank.outputs import floating_tensors

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*runs as padded rows",
    "ignore:fan_in_fan_out",
    "ignore:.*every parameter of the base model is frozen",
)

# Plain attention, windows with softcaps, learned positions, and experts with sinks, each with and
# without adapters. Then convolutions, and padded rows.
ARCHITECTURES = ["llama", "gemma2", "gpt2", "gpt_oss", "lfm2"]
ARCHITECTURES += [*ARCHITECTURES[:4], "bloom"]
ADAPTERS = [Unset, "default", "other", None]
LONGEST = 70
SHRINK = 0.55

Pair = namedtuple("Pair", "chosen rejected")


def draw_tokens(rng, count):
    return [rng.randrange(3, VOCAB) for _ in range(count)]


def draw_sequences(rng, count):
    """Grows a prefix tree. Growing from the newest sequence makes it deep."""
    sequences = [draw_tokens(rng, rng.randint(20, 40))]
    shapes = itertools.cycle(["branch", "longer", "one token", "branch", "same", "prefix", "root"])
    for shape in itertools.islice(shapes, count - 1):
        parent = sequences[-1] if rng.random() < 0.6 else rng.choice(sequences)
        stem = parent[: rng.randint(1, len(parent))]
        grown = {
            "branch": stem + draw_tokens(rng, rng.randint(10, 40)),
            "longer": parent + draw_tokens(rng, rng.randint(1, 20)),
            "one token": parent[:-1] + draw_tokens(rng, 1),
            "same": parent,
            "prefix": stem,
            "root": draw_tokens(rng, rng.choice([1, 30, 60])),
        }
        sequences.append(grown[shape][:LONGEST])
    return sequences


def draw_request(rng, ids, adapters):
    def some_positions():
        density = rng.choice([0.0, 0.3, 0.8, 1.0, 1.0])
        return torch.tensor([rng.random() < density for _ in ids])

    targets = torch.tensor([draw_tokens(rng, len(ids)) for _ in range(3)]).T
    for column in targets.T:
        column[~some_positions()] = -100
    targets = rng.choice([targets[:, 0], targets[:, 0], targets, None])
    return ForwardInput(
        input_tokens=torch.tensor(ids),
        target_tokens=targets,
        top_k=rng.choice([None, None, 1, 5]),
        logits=rng.random() < 0.15,
        hidden_states=rng.random() < 0.3,
        entropy=targets is None or rng.random() < 0.3,
        temperature=rng.choice([1.0, 1.0, 0.7, 1.6]),
        output_mask=some_positions() if rng.random() < 0.5 else None,
        no_grad=rng.choice([None, None, None, None, False, True]),
        adapter=rng.choice(adapters),
    )


def draw_nesting(rng, requests):
    if len(requests) == 1 and rng.random() < 0.8:
        return requests[0]
    if len(requests) <= 1:
        return requests
    cut = rng.randint(0, len(requests))
    halves = draw_nesting(rng, requests[:cut]), draw_nesting(rng, requests[cut:])
    return rng.choice([list, tuple, Pair._make])(halves)


def draw_items(rng, adapters):
    """One large group, so that something has to be split, and several small items."""
    requests = [draw_request(rng, ids, adapters) for ids in draw_sequences(rng, 22)]
    rng.shuffle(requests)
    groups = [requests[:15], requests[15:18], requests[18:20], [], *([r] for r in requests[20:])]
    groups.append([rng.choice(requests)] * 2)  # the same object in several places
    rng.shuffle(groups)
    return [draw_nesting(rng, group) for group in groups]


def skeleton(nested):
    if isinstance(nested, ForwardInput | ForwardOutput):
        return None
    return type(nested), [skeleton(part) for part in nested]


def backward(item_outputs):
    loss = sum(map(coupled_loss, item_outputs), torch.zeros(()))
    if loss.requires_grad:
        loss.backward()


def assert_outputs_match(batch, items, expected):
    """It is a function, so that its variables keep no output alive in the next micro-batch."""
    assert skeleton(batch.outputs) == skeleton(batch.inputs) == skeleton(batch.select(items))
    wanted = flatten(batch.select(expected))
    for one, found, plain in zip(
        flatten(batch.inputs), flatten(batch.outputs), wanted, strict=True
    ):
        assert_same_outputs(found, plain)
        assert not (one.no_grad and any(t.requires_grad for t in floating_tensors(found)))


def assert_call_matches(model, rank, items, expected, gradients):
    model.zero_grad()
    indices = []
    for batch in rank.forward_micro_batches(items):
        backward(batch.outputs)
        assert_outputs_match(batch, items, expected)
        indices += batch.indices
    assert sorted(indices) == list(range(len(items)))
    assert_same_gradients(take_gradients(model), gradients)


@pytest.mark.parametrize("seed", range(len(ARCHITECTURES)))
def test_outputs_and_gradients_are_the_plain_models_from_loose_to_replayed(seed, tmp_path):
    rng = random.Random(seed)
    model, adapters = build(ARCHITECTURES[seed], seed), [Unset]
    if seed % 2 == 0:
        model, adapters = with_lora(with_lora(model), "other", seed=1), ADAPTERS
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("lora_" in name)
    items = draw_items(rng, adapters)
    expected = [[plain_output(model, one) for one in flatten(item)] for item in items]
    backward(expected)
    reference = items, expected, take_gradients(model)

    log = tmp_path / "log.jsonl"

    def records():
        return [json.loads(line) for line in log.read_text().splitlines()]

    rank = TrainerRank(model, log=log, max_child_tokens=rng.choice([None, None, None, 150]))
    assert_call_matches(model, rank, *reference)
    assert not any(one["replayed_count"] for one in records())
    rank.memory_budget = max(one["estimated_required_bytes"] for one in records())

    def tighten_until_refused():
        while True:
            rank.memory_budget *= SHRINK
            assert_call_matches(model, rank, *reference)

    with pytest.raises(TrainerRankMemoryError) as caught:
        tighten_until_refused()
    refused_call = records()[-1]["call"]
    rank.memory_budget = re.search(r"raise memory_budget to (\S+ \w+)", str(caught.value))[1]
    assert_call_matches(model, rank, *reference)

    # Only calls that were compared to their end count.
    compared = [one for one in records() if one["call"] != refused_call]
    assert any(one["split"] and one["subforward_count"] > 1 for one in compared)
    assert any(one["replayed_count"] for one in compared)
    assert any(one["recomputed_layers"] for one in compared)
