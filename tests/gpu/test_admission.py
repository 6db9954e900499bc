"""Predictions and floors against a real backward on the device."""

import pytest
import torch

from tests.architectures import build
from tests.gpu.devices import on_each_device, scale, wide_model
from tests.reference import allocate, group, request, train
from trainer_rank import PeakTracker, TrainerRank


def warm_rank(model, **options):
    """Probed, with gradients and cuBLAS's workspaces in place."""
    rank = TrainerRank(model, oom_retries=0, **options)
    train(rank, [request(5, 0)])
    return rank


@on_each_device
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_first_prediction_is_within_5_percent(device, dtype, lora):
    rank = warm_rank(wide_model(device, dtype, lora=lora))
    with PeakTracker(device) as tracker:
        [stats] = train(rank, [group(100 * scale(device), [100 * scale(device)] * 8, 1)])
    assert stats.estimated_required_bytes / 1.1 == pytest.approx(tracker.peak_bytes, rel=0.05)


@on_each_device
def test_experts_without_gradients_are_predicted_as_they_run_at_length(device):
    model = build("mixtral", intermediate_size=2048).to(device)
    rank = TrainerRank(model, oom_retries=0)
    train(rank, [request(5, 0)], no_grad=True)
    with PeakTracker(device) as tracker:
        [stats] = train(rank, [group(50, [50] * 20 * scale(device), 1)], no_grad=True)
    assert stats.estimated_required_bytes / 1.1 == pytest.approx(tracker.peak_bytes, rel=0.25)


@on_each_device
def test_a_floor_is_the_peak_through_backward(device):
    rank = warm_rank(wide_model(device), max_child_tokens=1)
    item, spike_bytes = group(20, [50 * scale(device)] * 4, 1), 10**7 * scale(device) ** 2

    def spike(_gradient):
        allocate(spike_bytes, device)

    with PeakTracker(device) as tracker:
        [first] = train(
            rank, [item], lambda batch: batch.outputs[0][0].target_logprobs.register_hook(spike)
        )
    assert (first.subforward_count, first.floor_bytes) == (4, 0)
    [second] = train(rank, [item])
    assert second.floor_bytes == tracker.peak_bytes > spike_bytes


@on_each_device
def test_a_group_trains_in_a_quarter_of_its_memory(device):
    rank = warm_rank(wide_model(device, torch.bfloat16, lora=True), recompute="model")
    item = group(8, [100 * scale(device)] * 16, 1)
    with PeakTracker(device) as whole:
        train(rank, [item])
    rank.memory_budget = whole.peak_bytes // 4
    with PeakTracker(device) as quarter:
        [stats] = train(rank, [item])
    assert stats.replayed_count > 0
    assert quarter.peak_bytes <= rank.memory_budget
