"""The CUDA hook against `memory_stats`, on a real card."""

import pytest
import torch

from tests.cuda.test_hook import Expected, random_sequence, stat
from tests.gpu.devices import wide_model
from tests.isolated import exit_at_once, run_isolated
from tests.reference import tokens
from trainer_rank import PeakTracker

pytestmark = pytest.mark.gpu


def blocks_and_then_a_training_step(expandable):
    random_sequence(0, cuda_starts_first=False, devices=1)
    model, ids = wide_model("cuda"), tokens(2048, 0)[None].cuda()
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()) == expandable
    with PeakTracker("cuda") as tracker:
        expected = Expected(0)
        model(ids, labels=ids, use_cache=False).loss.backward()
        expected.child_peak = stat("requested", kind="peak") - expected.start["requested"]
        expected.check(tracker)
    assert tracker.peak_bytes > 2048 * model.config.vocab_size * 4
    exit_at_once()


@pytest.mark.parametrize("expandable", [False, True])
def test_the_tracker_equals_memory_stats(expandable):
    setting = f"expandable_segments:{expandable}"
    env = {"PYTORCH_ALLOC_CONF": setting, "PYTORCH_CUDA_ALLOC_CONF": setting}
    run_isolated(blocks_and_then_a_training_step, expandable, env=env)
