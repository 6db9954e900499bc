"""Hybrid models share prefixes, and give the plain model's results."""

from unittest import mock

import pytest
import torch

from tests.architectures import build
from tests.children import OneChild
from tests.execution.test_chunks import Chunked, assert_exact, conversation
from tests.model.test_architectures import awkward_tree
from tests.recurrence.models import build_recurrent
from tests.reference import (
    assert_matches_plain_model,
    assert_same_gradients,
    coupled_loss,
    group,
    request,
    take_gradients,
    tokens,
    train,
    warmed,
    with_lora,
)
from trainer_rank import ForwardInput, PeakTracker, TrainerRank, TrainerRankWarning
from trainer_rank.model.checks.packing import PackingCheck

HYBRIDS = ["qwen3_next", "qwen3_5_text", "falcon_h1", "lfm2", "mamba2", "nemotron_h"]


def forest():
    """Forks whose state is needed, at two levels and after prompts of different lengths. The
    last fork is too near its root to pay."""
    prompt, middle = tokens(70, 1), tokens(18, 2)
    tails = [[tokens(1, 3)], [middle, tokens(48, 4)], [middle, tokens(50, 5)]]
    sequences = [torch.cat([prompt, *tail]) for tail in tails]
    deep = [ForwardInput(input_tokens=ids, target_tokens=tokens(len(ids), 9)) for ids in sequences]
    return [*deep, *group(60, [2, 9, 12], 6), *group(3, [2, 5], 7), request(1, 8)]


@pytest.mark.parametrize("name", HYBRIDS)
def test_trees_match_the_plain_model_under_loose_and_tight_budgets(name):
    model = build_recurrent(name)
    [loose] = assert_matches_plain_model(model, TrainerRank(model), [forest()])
    assert loose.packed_tokens == (70 + 1 + 18 + 48 + 50) + (60 + 1 + 8 + 11) + (3 + 1 + 4) + 1

    rank = TrainerRank(model, memory_budget=loose.estimated_required_bytes * 2 // 3)
    [tight] = assert_matches_plain_model(model, rank, [forest()])
    assert tight.replayed_count or tight.recomputed_layers
    assert tight.packed_tokens < tight.logical_tokens


@pytest.mark.parametrize("reentrant", [False, True])
def test_adapters_and_checkpointing(reentrant):
    model = with_lora(build("qwen3_5_text")).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_matches_plain_model(model, TrainerRank(model, recompute="model"), [forest()])


def test_dropout_is_drawn_again_alike_when_a_child_is_replayed():
    model = with_lora(build("qwen3_5_text"), lora_dropout=0.3).train()
    gradients = []
    for replayed in (False, True):
        torch.manual_seed(0)
        OneChild(model, forest()).train(replayed=replayed, recomputed_layers=2 * replayed)
        gradients.append(take_gradients(model))
    assert_same_gradients(*gradients)


@pytest.mark.parametrize(
    ("name", "rows"), [("qwen3_5_text", 11), ("falcon_h1", 17), ("lfm2", 5), ("mamba2", 23)]
)
def test_chunks_carry_the_state(name, rows):
    assert_exact(build(name), conversation(), rows, keep=True)


def test_chunks_that_are_shorter_than_the_convolution():
    assert_exact(build("lfm2"), group(4, [2, 3], 1), 1)


def test_a_long_requests_chunks_are_predicted():
    chunked = Chunked(build("qwen3_5_text"), [request(600, 1)], 150)
    predicted = chunked.estimate().peak_bytes
    with PeakTracker("cpu") as tracker:
        coupled_loss(chunked.run()).backward()
    assert predicted == pytest.approx(tracker.peak_bytes, rel=0.1)


def test_the_blocks_that_short_branches_are_padded_to_are_predicted():
    rank = warmed(TrainerRank(build("qwen3_5_text")))
    with PeakTracker("cpu") as tracker:
        [stats] = train(rank, [group(100, [1, 2, 3] * 6, 1)])
    assert stats.estimated_required_bytes / 1.1 == pytest.approx(tracker.peak_bytes, rel=0.05)


def test_a_profile_from_padded_rows_starts_warm(tmp_path):
    model, path = build("lfm2"), tmp_path / "profile.json"
    why = "an earlier release did so"
    with (
        mock.patch.object(PackingCheck, "why_not_packed", return_value=why),
        pytest.warns(TrainerRankWarning, match="padded rows"),
    ):
        train(TrainerRank(model, profile=path), [group(9, [5, 7], 1)])
    [stats] = train(TrainerRank(model, profile=path), [group(9, [5, 7], 1)] * 3)
    assert not stats.cold_start
    assert stats.packed_tokens < stats.logical_tokens


def test_compiled_layers_keep_all_but_their_mixer_compiled():
    torch.compiler.reset()
    graphs, model = [], build("lfm2")
    for layer in model.model.layers:
        layer.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    [stats] = assert_matches_plain_model(
        model, TrainerRank(model), [awkward_tree()], twin=build("lfm2")
    )
    assert graphs
    assert stats.packed_tokens < stats.logical_tokens
