"""The simulated card itself: its script, its counters, and the seam that tells it from a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import simulated_card
from tests.isolated import ROOT, run_isolated
from trainer_rank.utils.device import has_values, upload

pytestmark = pytest.mark.cuda_build

CUDA = torch.device("cuda")


def test_the_script_passes_on_arguments_output_and_status(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, torch, simulated_card\n"
        "print(torch.cuda.get_device_name(), sys.argv[1:])\n"
        "sys.exit(7)\n"
    )
    result = subprocess.run(
        [ROOT / "scripts/simulate-gpu", "script.py", "two words", "--help"],
        cwd=tmp_path,
        env=os.environ | {"VENV": sys.prefix},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (7, "simulated H100 ['two words', '--help']\n")


def counters():
    def launches_and_waits(work):
        with simulated_card.counting() as counts:
            work()
        return counts.launches, counts.synchronizations

    assert not has_values(CUDA) and has_values(torch.device("cpu"))
    there, here = torch.ones(8, 8, device=CUDA), torch.ones(8)
    assert launches_and_waits(lambda: there @ there + 1) == (2, 0)
    assert launches_and_waits(lambda: upload(np.arange(8), CUDA)) == (1, 0)
    assert launches_and_waits(lambda: there.to("cpu", non_blocking=True)) == (1, 0)
    assert launches_and_waits(lambda: here.to(CUDA, non_blocking=True)) == (1, 1)  # it is pageable
    assert launches_and_waits(lambda: here.to(CUDA)) == (1, 1)
    assert launches_and_waits(there[0, 0].item) == (1, 1)
    assert launches_and_waits(torch.cuda.Stream().record_event().synchronize) == (0, 1)
    assert here.to(CUDA).tolist() == [0] * 8
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        there @ there[:3]

    simulated_card.set_free_bytes(2**30)
    assert torch.cuda.mem_get_info()[0] == 2**30
    with simulated_card.counting() as counts, pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**30 + 1, dtype=torch.uint8, device=CUDA)
    assert counts.out_of_memory == 1
    with pytest.raises(ValueError, match="cannot have"):
        simulated_card.set_free_bytes(2**40)


def test_launches_waits_and_failures_are_counted(simulated_h100):
    run_isolated(counters, env=simulated_h100)


def values_are_checked():
    assert has_values(CUDA)
    assert torch.arange(3).to(CUDA).tolist() == [0, 1, 2]


def test_only_a_runtime_that_drops_kernels_answers_the_checks(simulated_runtime):
    assert has_values(CUDA)
    run_isolated(values_are_checked, env=simulated_runtime)
