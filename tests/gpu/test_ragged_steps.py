"""Steps of changing lengths, each cut to fill the device. Nothing else may use the GPU meanwhile.

Every micro-batch has other sizes than the one before, which is what fragments an allocator's cache.
"""

import gc
import json
import math
import random
import time
import warnings

import pytest
import torch

from simulated_card.models import qwen3
from tests.gpu.devices import wide_model
from tests.gpu.test_full_card import only
from tests.isolated import exit_at_once, run_isolated
from trainer_rank import ForwardInput, PeakTracker, TrainerRank, TrainerRankWarning, count_targets
from trainer_rank.memory.cuda import RESERVE_BYTES

GIB = 2**30
STEPS = 8
# About what a token of Qwen3-0.6B keeps for backward. It only sizes the workload.
TOKEN_BYTES = 2 * 2**20


def ragged_groups(rng, rows, longest, vocabulary):
    """GRPO's groups of eight, with log-uniform lengths, until they have this many rows."""

    def tokens():
        return torch.randint(3, vocabulary, (round(longest / 16 ** rng.random()),))

    groups = []
    while rows > 0:
        prompt, completions = tokens(), [tokens() for _ in range(8)]
        groups.append([ForwardInput.from_completion(prompt, ids) for ids in completions])
        rows -= len(prompt) + sum(map(len, completions))
    return groups


def run_steps(model, free_bytes, rows, longest):
    """Without retries, so that running out of memory anywhere raises. Returns the figures."""
    rng, rank, device = random.Random(0), TrainerRank(model, oom_retries=0), model.device.type
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-6)
    losses, micro_batches, start = [], 0, time.monotonic()
    with only(free_bytes, device), PeakTracker(device) as tracker:
        for _ in range(STEPS):
            groups = ragged_groups(rng, rows, longest, model.config.vocab_size)
            total = count_targets(groups)
            for batch in rank.forward_micro_batches(groups):
                sums = [output.target_logprobs.sum() for item in batch.outputs for output in item]
                loss = -torch.stack(sums).sum() / total
                loss.backward()
                losses.append(loss.detach())
                micro_batches += 1
            optimizer.step()
            optimizer.zero_grad()
        mean_loss = torch.stack(losses).sum().item() / STEPS
    return {
        "free GiB": free_bytes / GIB,
        "peak GiB": tracker.peak_bytes / GIB,
        "micro-batches a step": micro_batches / STEPS,
        "seconds a step": (time.monotonic() - start) / STEPS,
        "loss over a uniform guess's": mean_loss / math.log(model.config.vocab_size),
    }


def assert_filled(figures):
    assert figures["peak GiB"] >= 0.6 * figures["free GiB"]
    assert figures["micro-batches a step"] >= 2
    assert 0.9 < figures["loss over a uniform guess's"] < 1.3


def test_ragged_steps_stay_inside_a_limit_on_the_cpu():
    assert_filled(run_steps(wide_model("cpu", lora=True), 6 * 2**20, rows=1500, longest=64))


def steps_on_the_card(path):
    warnings.simplefilter("error", TrainerRankWarning)
    figures = {}
    for name, lora, most_bytes in (("LoRA", True, math.inf), ("full training", False, 20 * GIB)):
        model = qwen3("0.6B", lora=lora)
        gc.collect()
        torch.cuda.empty_cache()
        free_bytes = min(most_bytes, torch.cuda.mem_get_info()[0] - RESERVE_BYTES - 2**26)
        retries = torch.cuda.memory_stats()["num_alloc_retries"]
        figures[name] = run_steps(model, free_bytes, 1.5 * free_bytes // TOKEN_BYTES, 1024)
        figures[name]["retries"] = torch.cuda.memory_stats()["num_alloc_retries"] - retries
    with open(path, "w") as file:
        json.dump(figures, file)
    exit_at_once()


@pytest.mark.gpu
@pytest.mark.parametrize("expandable", [False, True])
def test_ragged_steps_fill_the_card_and_never_run_out(expandable, tmp_path, record_property):
    setting, path = f"expandable_segments:{expandable}", tmp_path / "figures.json"
    env = {"PYTORCH_ALLOC_CONF": setting, "PYTORCH_CUDA_ALLOC_CONF": setting}
    run_isolated(steps_on_the_card, str(path), env=env)
    runs = json.loads(path.read_text())
    for name, figures in runs.items():
        text = ", ".join(f"{key} {value:.3g}" for key, value in figures.items())
        record_property(f"Qwen3-0.6B's sizes, {name}, {setting}", text)
    for figures in runs.values():
        assert_filled(figures)
