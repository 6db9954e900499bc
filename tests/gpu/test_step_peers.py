"""The loops that `benchmarks/step.py` times beside ours compute the same gradient."""

from importlib import import_module

import pytest
import torch

from tests.gpu.devices import on_each_device, scale, wide_model
from tests.isolated import ROOT
from tests.reference import assert_same_gradients, group, plain_output, take_gradients
from trainer_rank import count_targets


@on_each_device
@pytest.mark.parametrize(
    ("loop", "batching"), [("padding_free", "by_packing"), ("padded", "by_token_budget")]
)
def test_a_peer_gives_the_plain_models_gradient(monkeypatch, device, loop, batching):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    peers = import_module("step_peers")
    dtype, tolerance = (torch.bfloat16, 0.1) if device == "cuda" else (torch.float32, 1e-4)
    model, stretch = wide_model(device, dtype, lora=True), scale(device)
    requests = [group(n * stretch, [5 * stretch], n)[0] for n in (3, 20, 9, 14, 6, 30)]
    for request in requests:
        (-plain_output(model, request).target_logprobs.sum() / count_targets(requests)).backward()
    expected = take_gradients(model)

    batches = getattr(peers, batching)(requests, 60 * stretch)
    assert 1 < len(batches) < len(requests)
    getattr(peers, loop)(model, batches)
    assert_same_gradients(take_gradients(model), expected, tolerance)
