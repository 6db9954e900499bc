"""`rank.generate` against the model's own, with a device's kernels and its allocator."""

import pytest
import torch

from tests.architectures import build
from tests.gpu.devices import on_cuda_and_once_on_the_cpu, scale
from tests.sampling.prompts import GREEDY, SAMPLING, prompts
from trainer_rank import PeakTracker, TrainerRank


@on_cuda_and_once_on_the_cpu("name", ["qwen3", "mistral", "qwen3_moe", "lfm2"], "qwen3")
@pytest.mark.parametrize("options", [SAMPLING, GREEDY], ids=["in one wave", "in several"])
def test_the_tokens_are_the_models_own(device, name, options):
    model = build(name, attention="sdpa", num_hidden_layers=2).to(device)
    lengths = [length * scale(device) for length in (150, 100, 145)]
    ids, mask = (tensor.to(device) for tensor in prompts(lengths))

    def generate(sampler):
        torch.manual_seed(0)
        with PeakTracker(device) as tracker:
            return sampler.generate(ids, attention_mask=mask, **options), tracker.peak_bytes

    generate(model)  # libraries make their workspaces
    expected, stock_bytes = generate(model)
    budget = None if options["do_sample"] else stock_bytes // 8
    found, peak_bytes = generate(TrainerRank(model, memory_budget=budget))
    assert torch.equal(found, expected) and peak_bytes <= (budget or stock_bytes)
