"""Backwards that free less than a plain one: they skip nodes, or retain the graph."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from tests.architectures import build
from tests.children import OneChild
from tests.execution.test_recompute import flagged, layers_run
from tests.random_calls import with_shared_keys
from tests.reference import (
    assert_same_gradients,
    plain_output,
    request,
    take_gradients,
    tokens,
    train,
    unchunkable,
    with_lora,
)
from trainer_rank import ForwardInput, PeakTracker, TrainerRank
from trainer_rank.planning.chunks import cut_into_chunks
from trainer_rank.planning.plan import Child

FIRST_TURN = request(300, 0)
TWO_TURNS = [FIRST_TURN, ForwardInput.from_completion(FIRST_TURN.input_tokens, tokens(8, 1))]


def llama(**options):
    return build("llama", num_hidden_layers=4, **options)


def total(output):
    return output.target_logprobs.sum()


def required_bytes(model, item, **options):
    [stats] = train(TrainerRank(model, **options), [item])
    model.zero_grad()
    return stats.estimated_required_bytes


def assert_exact_within_budget(model, rank, item, body):
    body([plain_output(model, sequence) for sequence in item])
    expected = take_gradients(model)
    with PeakTracker("cpu") as tracker:
        for batch in rank.forward_micro_batches([item]):
            body(batch.outputs[0])
    assert tracker.peak_bytes <= rank.memory_budget
    assert_same_gradients(take_gradients(model), expected)
    return batch.stats


@pytest.mark.parametrize(
    ("make", "recompute", "share"),
    [
        (llama, "auto", 0.14),
        pytest.param(with_shared_keys, "auto", 0.1, marks=pytest.mark.slow),
        (lambda: flagged(llama()), "model", 0.4),
    ],
    ids=["ours", "shared keys", "the model's own"],
)
def test_recomputed_chunks_whose_outputs_the_loss_ignores(make, recompute, share, tmp_path):
    model = make()
    budget = share * required_bytes(model, TWO_TURNS, recompute=recompute)
    rank = TrainerRank(model, memory_budget=budget, recompute=recompute, offload=tmp_path)
    stats = assert_exact_within_budget(model, rank, TWO_TURNS, lambda out: total(out[1]).backward())
    assert stats.chunk_count > 2
    assert stats.recomputed_layers or recompute == "model"


def once(outputs):
    total(outputs[0]).backward(retain_graph=True)


def twice(outputs):
    once(outputs)
    total(outputs[0]).backward()


@pytest.mark.parametrize("body", [once, twice])
@pytest.mark.parametrize(("share", "recomputes"), [(1, False), (0.75, True)])
def test_retain_graph_costs_no_memory_though_the_gradients_are_new(body, share, recomputes):
    model, item = unchunkable(llama(intermediate_size=256)), [request(80, 0)]
    rank = TrainerRank(model, memory_budget=share * required_bytes(model, item))
    stats = assert_exact_within_budget(model, rank, item, body)
    assert bool(stats.recomputed_layers) == recomputes


def test_the_models_own_checkpointing_leaves_room_for_a_second_backward():
    model, item = flagged(llama(intermediate_size=256)), [request(80, 0)]
    budget = required_bytes(model, item, recompute="model") * 0.9
    rank = TrainerRank(model, memory_budget=budget, recompute="model")
    assert_exact_within_budget(model, rank, item, twice)


@pytest.mark.parametrize("body", [once, twice])
def test_a_restart_knows_what_the_loops_backward_leaves_alive(body, tmp_path):
    model, item = flagged(llama(intermediate_size=256)), [request(80, 0)]
    options = {"recompute": "model", "profile": tmp_path / "profile.json"}
    required = []
    for _ in range(2):
        rank = TrainerRank(model, memory_budget="100MB", **options)
        for _ in range(2):
            stats = assert_exact_within_budget(model, rank, item, body)
            required.append(stats.estimated_required_bytes)
    assert required[1] == required[2]


def test_shared_keys_keep_no_graph_of_the_models_own_recomputation():
    model = flagged(with_shared_keys())
    child = OneChild(model, [request(80, 0)], recompute="model")
    with PeakTracker("cpu") as tracker:
        outputs = child.forward()
        before = tracker.current_bytes
        once(outputs)
        model.zero_grad()
    assert tracker.current_bytes <= before


@pytest.mark.parametrize("cause", ["a steering vector", "enable_input_require_grads"])
def test_a_frozen_model_that_builds_a_graph_keeps_to_the_budget(cause):
    model, vector = llama().requires_grad_(False), torch.zeros(32, requires_grad=True)
    if cause == "a steering vector":
        model.model.layers[0].register_forward_hook(lambda _, __, out: out + vector)
    else:
        model.enable_input_require_grads()
    item = [request(100, seed) for seed in range(4)]
    rank = TrainerRank(model, memory_budget=1_200_000)
    with warnings.catch_warnings(action="ignore"), PeakTracker("cpu") as tracker:
        for batch in rank.forward_micro_batches([item]):
            sum(map(total, batch.outputs[0])).backward()
    assert tracker.peak_bytes <= rank.memory_budget


def test_the_replay_for_a_second_backward_is_not_learned_as_the_loop_bodys_memory():
    model, item = unchunkable(with_lora(llama())), [request(80, 0)]
    rank = TrainerRank(model, memory_budget=required_bytes(model, item))
    assert_exact_within_budget(model, rank, item, twice)
    rank.memory_budget *= 0.5
    assert assert_exact_within_budget(model, rank, item, twice).recomputed_layers


def test_with_memory_to_spare_a_second_backward_replays_nothing():
    model = llama()
    outputs = TrainerRank(model).forward([FIRST_TURN])
    with layers_run(model) as indices:
        twice(outputs)
    assert indices == []


@pytest.mark.parametrize("name", ["llama", "mixtral", "qwen3_next"])
def test_an_ordinary_backward_never_finds_that_it_has_freed_too_much(name):
    model = build(name)
    [output] = OneChild(model, [request(30, 0)]).forward(recomputed_layers=1, replay_parts=1)
    with layers_run(model) as indices:
        total(output).backward()
    assert indices == [0]


def chunks_of(child, **fields):
    chunks = cut_into_chunks(child.tree, 100)
    return [Child(chunk.pieces, replayed=True, chunk=chunk, **fields) for chunk in chunks]


@pytest.mark.parametrize("layers", [0, 4])
def test_a_backward_that_comes_back_to_what_it_has_passed_is_exact(layers):
    """A new thread numbers its nodes from 0, so backward takes its part of the loss last."""
    model = llama()
    sum(total(plain_output(model, sequence)) for sequence in TWO_TURNS).backward()
    expected = take_gradients(model)
    child = OneChild(model, TWO_TURNS)
    first, second = child.run_children(chunks_of(child, recomputed_layers=layers, replay_parts=1))
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(total, first).result()
    (late + total(second)).backward()
    assert_same_gradients(take_gradients(model), expected)


def test_selective_checkpointing_is_exact_in_replayed_chunks():
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model = flagged(with_lora(llama()), context_fn=policy)
    total(plain_output(model, TWO_TURNS[1])).backward()
    expected = take_gradients(model)
    child = OneChild(model, TWO_TURNS)
    total(child.run_children(chunks_of(child))[1]).backward()
    assert_same_gradients(take_gradients(model), expected)
