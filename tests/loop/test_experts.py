"""Experts that run one at a time take the most memory when all the rows go to the same ones."""

import pytest
import torch

from tests.architectures import build
from tests.children import OneChild
from tests.random_calls import Scenario
from tests.reference import request, train
from trainer_rank import ForwardInput, PeakTracker, TrainerRank


@pytest.mark.parametrize("no_grad", [True, False])
@pytest.mark.parametrize(
    ("name", "sizes"), [("qwen3_moe", {"moe_intermediate_size": 96}), ("gpt_oss", {})]
)
def test_the_most_uneven_routing_is_predicted(name, sizes, no_grad):
    model, ids = build(name, **sizes), torch.full((40,), 7)
    model.set_experts_implementation("eager")
    item = ForwardInput(input_tokens=ids, target_tokens=ids, no_grad=no_grad)
    rank = TrainerRank(model)
    rank.forward(ForwardInput(input_tokens=ids[:2], target_tokens=ids[:2], no_grad=no_grad))
    with PeakTracker("cpu") as tracker:
        [stats] = train(rank, [item])
    assert 0.85 <= tracker.peak_bytes / (stats.estimated_required_bytes / 1.1) <= 1.03


def test_what_the_later_layers_keep_is_predicted_when_the_first_are_recomputed():
    """With these weights, the probe on varied tokens takes some experts' blocks for fixed ones."""
    child = OneChild(Scenario(12108).model, [request(60, seed) for seed in range(3)])
    for layers in (2, 3):
        predicted_bytes = child.estimate(recomputed_layers=layers).peak_bytes
        assert 0.8 <= child.peak_bytes(recomputed_layers=layers) / predicted_bytes <= 1.05
