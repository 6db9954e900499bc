"""`map_logits` with a device's matmuls and its allocator."""

import pytest
import torch

from tests.gpu.devices import on_each_device, scale, wide_model
from tests.logit_map.test_values import kl, sample
from trainer_rank import PeakTracker, TrainerRank


@on_each_device
def test_a_kl_has_the_gradients_of_full_logits_in_a_quarter_of_their_memory(device):
    model = wide_model(device)
    head, shape = model.lm_head, (200 * scale(device), model.config.hidden_size)
    hidden, taught = (sample(*shape, seed=seed).to(device) for seed in (0, 1))

    def against_the_teacher(logits, taught):
        return kl(logits, taught @ head.weight.detach().T)

    def results(run):
        with PeakTracker(device) as tracker:
            values = run(hidden.requires_grad_())
            gradients = torch.autograd.grad(values.sum(), (hidden, head.weight))
        return (values.detach(), *gradients), tracker.peak_bytes

    expected, full_bytes = results(lambda rows: against_the_teacher(head(rows), taught))
    rank = TrainerRank(model, memory_budget=full_bytes // 4)
    found, peak_bytes = results(lambda rows: rank.map_logits(against_the_teacher, rows, taught))
    assert peak_bytes <= rank.memory_budget
    for ours, plain in zip(found, expected, strict=True):
        assert float((ours - plain).norm() / plain.norm()) == pytest.approx(0, abs=1e-4)
