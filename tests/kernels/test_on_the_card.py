"""Other libraries' kernels on the simulated card, at real widths: launches, waits and memory.

flash-linear-attention's own Python runs, and its Triton kernels are noted and dropped.
"""

import gc
import warnings
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

import simulated_card
from benchmarks.simulated_steps import GIB, MOST_ERROR, SET_UPS, train
from simulated_card.models import qwen3
from tests.cuda.test_steps import step
from tests.isolated import exit_at_once, run_isolated
from trainer_rank import ForwardInput, PeakTracker, TrainerRank, TrainerRankWarning

pytestmark = pytest.mark.kernels

ALONG_A_SEGMENT = "chunk_gated_delta_rule_fwd_kernel_h_blockdim64"  # once in each call of the scan
LAYERS = ["linear_attention", "linear_attention", "full_attention"]


def hybrid(size="3.5-0.8B", **options):
    return qwen3(
        size, num_hidden_layers=len(LAYERS), layer_types=LAYERS, vocab_size=4096, **options
    )


def group(prompt_length, lengths, first=0):
    prompt = np.full(prompt_length, first)
    completions = (np.full(length, 100 + index) for index, length in enumerate(lengths))
    return [ForwardInput.from_completion(prompt, ids) for ids in completions]


def new_trees_compile_nothing_and_do_not_wait(launches):
    rank, rng = TrainerRank(hybrid("3.5-9B", lora=True)), np.random.default_rng(0)
    for no_grad in (False, True):
        step(rank, [group(9, [3, 4])], no_grad=no_grad)
    compiled = set(launches)
    comb = [ForwardInput.from_completion(np.zeros(70 * n, int), [1, 2]) for n in range(1, 7)]
    trees = [(group(rng.integers(2, 600), rng.integers(3, 400, n)), 2) for n in (2, 7, 16)]
    # With 32 heads, a grid takes 2,047 of these branches.
    for item, calls in [*trees, (comb, 6), (group(64, [2] * 2199), 3)]:
        launches.clear()
        with simulated_card.counting() as counts:
            [stats] = step(rank, [item], no_grad=len(item) > 100)
        assert stats.subforward_count == 1
        if len(item) < 100:  # whose backward computes the states again
            assert counts.synchronizations == 0
            calls *= 2
        kernels = Counter(launch.kernel for launch in launches)
        assert kernels[ALONG_A_SEGMENT] == 2 * calls, (len(item), kernels)
        assert set(launches) <= compiled


def short_and_long_branches_are_predicted():
    """By a first call, which has nothing but the probes to go by."""
    model = hybrid(lora=True)
    step(TrainerRank(model), [group(9, [3, 4])])  # libraries make their workspaces

    def required_bytes(item, budget=None):
        gc.collect()
        with PeakTracker("cuda") as tracker:
            [stats] = step(TrainerRank(model, memory_budget=budget), [item])
        error = stats.estimated_required_bytes / 1.1 / tracker.peak_bytes - 1
        assert abs(error) < MOST_ERROR, (len(item), stats, error)
        assert budget is None or stats.recomputed_layers
        return stats.estimated_required_bytes

    required_bytes(group(100, [2, 3, 4] * 100))
    required_bytes(group(512, [2000] * 4))
    middling = group(500, [40] * 64)
    required_bytes(middling, required_bytes(middling) * 4 // 5)


def the_tuners_buffer_is_not_taken_for_the_models():
    """Triton's tuner clears the cache with 256 MiB when it meets a new kernel."""
    original, tuned = modeling.torch_chunk_gated_delta_rule, set()

    def kernel(query, *args, **options):
        if query.shape[1] < 500 and query.shape not in tuned:  # a probe's, and no real child's
            tuned.add(query.shape)
            torch.empty(2**28, dtype=torch.uint8, device="cuda")
        return original(query, *args, **options)

    with mock.patch.object(modeling, "torch_chunk_gated_delta_rule", kernel):
        model = hybrid(lora=True)
        gc.collect()  # an earlier model that was freed during the call would lower its peak
        with PeakTracker("cuda") as tracker:
            [stats] = step(TrainerRank(model), [group(2000, [2000] * 2)])
    assert tuned
    assert stats.estimated_required_bytes / 1.1 == pytest.approx(tracker.peak_bytes, rel=MOST_ERROR)


def a_long_request_runs_in_chunks():
    rank = TrainerRank(hybrid(lora=True), memory_budget=GIB)
    with PeakTracker("cuda") as tracker:
        [stats] = step(rank, [group(10, [30_000])])
    assert stats.chunk_count > 1 and tracker.peak_bytes <= GIB


def a_release_that_refuses_boundaries_is_named():
    original = modeling.torch_chunk_gated_delta_rule

    def kernel(*args, cu_seqlens=None, **options):
        if cu_seqlens is not None:
            raise TypeError("no such keyword")
        return original(*args, **options)

    with (
        mock.patch.object(modeling, "torch_chunk_gated_delta_rule", kernel),
        pytest.warns(TrainerRankWarning, match="slower path.*TypeError: no such keyword") as said,
    ):
        step(TrainerRank(hybrid()), [group(9, [3, 4])])
    assert sum(warning.category is TrainerRankWarning for warning in said) == 1


def grpo_steps():
    """A slower path is an error in them, and the pool's pages must count as free."""
    for set_up in (candidate for candidate in SET_UPS if candidate.sleeping_gib):
        found = train(set_up, steps=2)
        assert found.out_of_memory == 0 and abs(found.error) <= MOST_ERROR, (set_up, found)
        assert found.peak_bytes > (78 - set_up.sleeping_gib) * GIB, (set_up, found)
        gc.collect()


def with_fla():
    from simulated_card.triton_launches import triton_launches

    warnings.simplefilter("error", TrainerRankWarning)
    with triton_launches() as launches:
        new_trees_compile_nothing_and_do_not_wait(launches)
        short_and_long_branches_are_predicted()
        the_tuners_buffer_is_not_taken_for_the_models()
        a_long_request_runs_in_chunks()
        a_release_that_refuses_boundaries_is_named()
    grpo_steps()
    exit_at_once()


def test_hybrids_with_fla_and_steps_beside_a_sleeping_vllm(simulated_h100):
    run_isolated(with_fla, env=simulated_h100)
