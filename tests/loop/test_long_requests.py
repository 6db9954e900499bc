"""Requests and trees that fit only in chunks."""

import numpy as np
import pytest
import torch

from tests.architectures import build
from tests.children import AMPLE, OneChild
from tests.reference import (
    assert_matches_plain_model,
    assert_same_outputs,
    coupled_loss,
    group,
    plain_output,
    request,
    take_gradients,
    tokens,
    train,
    warmed,
    with_lora,
)
from trainer_rank import (
    ForwardInput,
    PeakTracker,
    TrainerRank,
    TrainerRankMemoryError,
    TrainerRankWarning,
)
from trainer_rank.loop.admit import Limits, admit
from trainer_rank.planning.batching import Queue
from trainer_rank.planning.chunks import cut_into_chunks
from trainer_rank.planning.item import plan_item
from trainer_rank.planning.plan import Child
from trainer_rank.planning.tree import PackingOptions, PrefixIndex


def within(fraction, model, items, call=None, **options):
    """A rank whose budget is this fraction of what the items take whole."""
    rank = warmed(TrainerRank(model, **options))
    model.zero_grad()
    [stats] = train(rank, items, **call or {})
    model.zero_grad()
    rank.memory_budget = int(fraction * stats.estimated_required_bytes)
    return rank


def llama(**overrides):
    return build("llama", max_position_embeddings=4096, **overrides)


@pytest.mark.parametrize("offload", [False, True])
def test_a_long_request_trains_exactly_in_a_fraction_of_its_peak(offload, tmp_path):
    model, items = with_lora(llama()), [request(1200, 1)]
    rank = within(0.07 if offload else 0.25, model, items, offload=offload and tmp_path)
    [stats] = assert_matches_plain_model(model, rank, items)
    assert stats.chunk_count > 3
    assert bool(stats.offloaded_bytes) == offload
    assert stats.packed_tokens == stats.logical_tokens == 1200
    with PeakTracker("cpu") as tracker:
        [again] = train(rank, items)
    assert 0.85 < tracker.peak_bytes / (again.estimated_required_bytes / 1.1) <= 1.01


def test_a_chunked_plan_has_a_floor():
    model, items = llama(), [request(800, 1)]
    rank = within(0.35, model, items)
    floors = []
    for _ in range(3):
        model.zero_grad()
        floors += [stats.floor_bytes for stats in train(rank, items) if stats.chunk_count]
    assert floors[0] == 0 < floors[2]


def test_a_split_group_computes_its_prompt_once_and_replays_it_once():
    model, items = llama(), [group(400, [40] * 16, 1)]
    rank, rows = within(0.25, model, items), []
    with model.model.embed_tokens.register_forward_hook(lambda _, x, y: rows.append(y.shape[1])):
        train(rank, items)
        rows.clear()
        [stats] = train(rank, items)
    assert stats.chunk_count > 1
    assert sum(rows) < 2 * (400 + 16 * 40)


def test_a_request_without_gradients_is_chunked():
    model, item = llama(), request(1500, 1, no_grad=True)
    rank = within(0.5, model, [item])
    [batch] = rank.forward_micro_batches([item])
    assert batch.stats.chunk_count > 1 > batch.stats.replayed_count
    assert_same_outputs(batch.outputs[0], plain_output(model, item))


def test_the_policy_and_the_reference_of_one_item_are_both_chunked():
    model, sequence = with_lora(llama()), tokens(900, 1)
    fields = {"input_tokens": sequence, "target_tokens": tokens(900, 2)}
    items = [[ForwardInput(**fields), ForwardInput(**fields, adapter=None, no_grad=True)]]
    [stats] = assert_matches_plain_model(model, within(0.22, model, items), items)
    assert stats.chunk_count > stats.replayed_count + 1


def test_chunks_under_autocast_are_as_close_to_float32_as_a_whole_child():
    model, items = llama(), [request(800, 1)]
    coupled_loss(plain_output(model, items[0])).backward()
    expected = torch.cat([grad.flatten() for grad in take_gradients(model).values()])

    def error(rank):
        with torch.autocast("cpu", torch.bfloat16):
            for batch in rank.forward_micro_batches(items):
                coupled_loss(batch.outputs).backward()
        found = torch.cat([grad.flatten() for grad in take_gradients(model).values()])
        return (found - expected).norm(), batch.stats

    whole, stats = error(rank := TrainerRank(model))
    rank.memory_budget = int(0.4 * stats.estimated_required_bytes)
    chunked, stats = error(rank)
    assert stats.chunk_count > 2
    assert chunked < 1.5 * whole


def test_a_request_past_a_length_dependent_rope_is_never_chunked():
    model, items = build("phi3_longrope"), [request(500, 1)]
    with pytest.raises(TrainerRankMemoryError, match="1 child"):
        train(within(0.4, model, items), items)


def test_a_model_that_runs_one_layer_twice_is_never_chunked():
    model, items = llama(), [request(800, 1)]
    model.model.layers[1] = model.model.layers[0]
    with (
        pytest.warns(TrainerRankWarning, match="no request in chunks.*one layer several times"),
        pytest.raises(TrainerRankMemoryError, match="1 child"),
    ):
        train(within(0.4, model, items), items)


def test_chunks_that_cannot_keep_to_an_aim_are_not_the_very_smallest():
    child = OneChild(llama(), [request(3000, 1)])
    memory, prefixes = child.memory_model(), PrefixIndex(child.requests, PackingOptions(True))
    smallest = plan_item(0, child.requests, prefixes, memory, 1)
    plan = admit(Queue([0], [child.requests], prefixes), memory, Limits(AMPLE, aim_bytes=1)).plan
    assert len(plan.children) < len(smallest.children) / 2
    assert plan.required_bytes <= 1.125 * smallest.required_bytes


def test_max_child_tokens_does_not_cap_the_chunks_of_a_lone_request():
    model, items = llama(), [request(800, 1)]
    [stats] = train(within(0.35, model, items, max_child_tokens=8), items)
    assert 1 < stats.chunk_count < 800 / 16


@pytest.mark.parametrize(
    ("name", "options"), [("llama", {}), ("mistral", {"sliding_window": 40}), ("qwen3_next", {})]
)
def test_chunks_that_are_alike_are_counted_once_and_as_each_would_be(name, options):
    item = group(150, [70, 33, 20, 20, 5], 1) + group(61, [50], 1, top_k=3)
    item.append(request(90, 2, logits=True, output_mask=torch.arange(90) % 11 < 3))
    child = OneChild(build(name, **options), item)
    memory = child.memory_model().plan_memory
    for offloaded in False, True:
        chunks = [chunk for rows in (7, 16) for chunk in cut_into_chunks(child.tree, rows)]
        children = [Child(c.pieces, True, chunk=c, offloaded=offloaded) for c in chunks]
        costs = list(map(memory.child, children))
        assert costs == [child.memory_model().plan_memory.child(each) for each in children]
        assert len(set(map(id, costs))) < 0.8 * len(costs)


HALVINGS = [1024, 512, 256, 128, 64, 32]


@pytest.fixture(scope="module")
def wide_model():
    sizes = {"hidden_size": 128, "intermediate_size": 384, "max_position_embeddings": 1024}
    return build("llama", num_hidden_layers=4, **sizes)


def pair(no_grad):
    return group(600, [400, 300], 1, no_grad=no_grad)


def required_at_each_halving(child, memory_model):
    def required_bytes(rows):
        grad = child.tree.grad
        fields = {"replayed": grad, "head_replayed": grad, "recomputed_layers": 4 * grad}
        chunks = cut_into_chunks(child.tree, rows)
        children = [Child(chunk.pieces, chunk=chunk, **fields) for chunk in chunks]
        return memory_model.estimate(children).required_bytes

    return list(map(required_bytes, HALVINGS))


@pytest.mark.parametrize("no_grad", [True, False])
def test_every_limit_from_the_smallest_chunks_up_is_admitted(wide_model, no_grad):
    """That is so although a plan's memory does not always fall with its chunks' size."""
    child = OneChild(wide_model, pair(no_grad))
    memory_model = child.memory_model()
    required = required_at_each_halving(child, memory_model)
    prefixes = PrefixIndex(child.requests, PackingOptions(packed=True))
    for limit in map(int, np.linspace(min(required), max(required), 12)):
        plan = plan_item(0, child.requests, prefixes, memory_model, limit, first_fit_wins=True)
        assert plan.required_bytes <= limit
    assert plan_item(0, child.requests, prefixes, memory_model, 0).required_bytes <= 1.02 * min(
        required
    )


def test_a_pass_runs_where_its_first_halving_gains_nothing(wide_model):
    child = OneChild(wide_model, item := pair(no_grad=True))
    first, second, *_ = required_at_each_halving(child, child.memory_model())
    assert first <= second
    with PeakTracker("cpu") as tracker:
        outputs = TrainerRank(wide_model, memory_budget=0.8 * first).forward(item)
    assert tracker.peak_bytes <= 0.8 * first
    assert_same_outputs(outputs[1], plain_output(wide_model, item[1]), 1e-3)
