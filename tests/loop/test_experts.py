"""Experts that run one at a time take the most memory when all the rows go to the same ones."""

import pytest
import torch

from tests.architectures import build
from tests.reference import train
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
