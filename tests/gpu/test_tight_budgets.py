"""Recomputed layers and chunks, as the default settings choose them when memory is short."""

import copy

import pytest
import torch

from tests.gpu.devices import on_each_device, scale, wide_model
from tests.gpu.test_admission import warm_rank
from tests.gpu.test_models import relative_errors
from tests.gpu.test_packing import logprobs_and_gradient
from tests.reference import group, plain_output, train
from trainer_rank import PeakTracker

# The completions' lengths, the share of the whole peak that they get, and what that should cause.
CASES = {
    "recomputed_layers": ([100, 120], 0.8),
    "chunk_count": ([300], 0.25),
}


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("way", CASES)
def test_the_result_is_the_plain_models_and_the_budget_is_kept(device, dtype, way):
    """In 16 bits, our error against float32 may exceed the plain model's own by a half."""
    lengths, share = CASES[way]
    overrides = dict(num_hidden_layers=4) if scale(device) == 1 else {}
    model = wide_model(device, dtype, lora=True, **overrides)
    item = group(100 * scale(device), [length * scale(device) for length in lengths], 1)
    plain, true = (
        logprobs_and_gradient(twin, [plain_output(twin, request) for request in item])
        for twin in (model, copy.deepcopy(model).float())
    )
    rank = warm_rank(model)
    with PeakTracker(device) as whole:
        train(rank, [item])
    rank.memory_budget = int(share * whole.peak_bytes)
    with PeakTracker(device) as tight:
        [stats] = train(rank, [item])
    assert getattr(stats, way) and tight.peak_bytes <= rank.memory_budget, stats

    model.zero_grad()
    ours = logprobs_and_gradient(model, rank.forward(item))
    for values in zip(ours, plain, true, strict=True):
        error, plain_error = relative_errors(*values)
        assert error <= max(1.5 * plain_error, 1e-4)
