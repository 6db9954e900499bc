"""Sampling on the simulated H100, at the widths of real models."""

import gc

import pytest

import simulated_card
from benchmarks.simulated_sampling import GIB, sample
from simulated_card.models import qwen3
from tests.isolated import exit_at_once, run_isolated

pytestmark = pytest.mark.cuda_build


def a_third_of_an_8b():
    """The benchmark has all 36 layers, 20 GiB and 1,024 new tokens."""
    model = qwen3("8B", num_hidden_layers=12)
    for prompts, new_tokens in ((8, 100), (64, 4)):
        gc.collect()
        simulated_card.set_free_bytes(8 * GIB)
        found = sample(model, prompts, 64, 5120 - new_tokens, new_tokens)
        assert found.shape == (64, 5120) and found.counts.out_of_memory == 0
        assert 3 <= len(found.waves) <= 4 and found.peak_bytes > 5 * GIB, found
        assert all(
            0.98 < wave["predicted_bytes"] / wave["peak_bytes"] < 1.1 for wave in found.waves
        )
        # Concatenating would take new segments for the whole cache, each time that it outgrew them.
        assert prompts == 64 or found.counts.retries == 0
    exit_at_once()


def test_rows_that_need_twice_the_card_fill_it_in_waves_and_never_run_out(simulated_h100):
    run_isolated(a_third_of_an_8b, env=simulated_h100)
