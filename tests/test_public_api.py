"""What a user meets in a notebook or at an upgrade: names, help, reprs and pickles."""

import dataclasses
import inspect
import pickle
import pkgutil
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import trainer_rank
from tests.architectures import build
from tests.isolated import ROOT
from tests.reference import request
from trainer_rank import (
    ForwardInput,
    ForwardOutput,
    MicroBatch,
    MicroBatchStats,
    TopK,
    TrainerRank,
    TrainerRankPartialExecutionError,
    TrainerRankRuntimeSupportError,
    TrainerRankWarning,
    Unset,
    integrations,
)

RELEASED = {
    "trainer_rank": """
        ForwardInput ForwardInput.from_completion ForwardInput.target_mask ForwardOutput TopK
        MicroBatch MicroBatch.select MicroBatchStats PeakTracker PeakTracker.reset_child
        TrainerRank TrainerRank.forward TrainerRank.forward_micro_batches TrainerRank.memory_budget
        TrainerRank.reduce TrainerRank.reset_profile TrainerRankMemoryError TrainerRankWarning
        TrainerRankPartialExecutionError TrainerRankRuntimeSupportError Unset count_targets
        project_head testing.cpu_memory_limit
    """,
    "trainer_rank.testing": "cpu_memory_limit",
    "trainer_rank.integrations": "TrainerRankMixin from_padded to_padded",
    "trainer_rank.integrations.cupy": "use_torch_allocator",
    "trainer_rank.head.kernels": "status",
    "trainer_rank.cli.main": "main",  # installed `trainer-rank` scripts import it
}


@pytest.mark.parametrize("module", RELEASED)
def test_every_name_that_the_first_release_documented_can_be_imported(module):
    for name in RELEASED[module].split():
        assert pkgutil.resolve_name(f"{module}:{name}") is not None


def test_the_api_page_has_every_exported_name_and_describes_no_other():
    page = (ROOT / "docs/api.md").read_text()
    code = " ".join(re.findall(r"`([^`\n]+)`", page))
    exported = {*trainer_rank.__all__, *integrations.__all__}
    assert exported - set(re.findall(r"\w+", code)) == set()

    headings = " ".join(re.findall(r"^## .*", page, re.MULTILINE))
    described = re.findall(r"`(?:trainer_rank\.)?(\w+)[^`]*`", headings)
    described += re.findall(r"\bTrainerRank\w*(?:Error|Warning)\b", code)
    assert set(described) - exported == set()


def test_the_package_is_built_with_the_version_that_it_reports():
    without_torch = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path('setup.py')"
    printed = subprocess.check_output([sys.executable, "-c", without_torch, "--version"], cwd=ROOT)
    assert printed.decode().strip() == trainer_rank.__version__


@pytest.mark.parametrize("kind", [ForwardInput, ForwardOutput, TopK, MicroBatch, MicroBatchStats])
def test_help_describes_every_field(kind):
    names = [name for name in inspect.signature(kind).parameters if not name.startswith("_")]
    assert names
    assert [name for name in names if f"\n    {name}: " not in inspect.getdoc(kind)] == []


def test_a_batch_and_its_parts_print_shapes_in_one_line_each():
    items = [request(20, seed, top_k=3, logits=True) for seed in range(32)]
    rank = TrainerRank(build("llama"), memory_budget="1GiB")
    assert repr(rank) == "TrainerRank(LlamaForCausalLM, memory_budget='1.0 GiB', data='replicated')"
    output = rank.forward(items[0])
    assert repr(output) == (
        "ForwardOutput(target_logprobs=<float32[20] requires_grad>, "
        "top_k=TopK(logprobs=<float32[20, 3] requires_grad>, tokens=<int64[20, 3]>), "
        "logits=<float32[20, 257] requires_grad>)"
    )
    batch = next(rank.forward_micro_batches(items))
    batch = dataclasses.replace(batch, inputs=items, outputs=[output] * 32, indices=[*range(32)])
    assert repr(batch).startswith(
        "MicroBatch(32 of 32 items, indices=[0, 1, 2, 3, 4, 5, 6, 7, ...]"
    )
    assert len(repr(batch)) < 120


def test_a_request_prints_only_what_was_set_and_reads_no_values():
    unread = ForwardInput(
        input_tokens=torch.empty(5000, dtype=torch.long, device="meta"),
        target_tokens=[1] * 5000,
        output_mask=np.ones(5000, bool),
        temperature=0.5,
        no_grad=False,
        adapter=None,
    )
    assert repr(unread) == (
        "ForwardInput(input_tokens=<int64[5000] meta>, target_tokens=<list of 5000>, "
        "temperature=0.5, no_grad=False, adapter=None, output_mask=<numpy bool[5000]>)"
    )


def test_pickles_from_the_first_release_load():
    pickled = (ROOT / "tests/samples/objects.pkl").read_bytes()
    loaded, memory, support, warning = pickle.loads(pickled)
    assert (type(loaded), loaded.adapter, loaded.top_k) == (ForwardInput, Unset, 2)
    assert loaded.target_mask.tolist() == [False, True, True]
    assert type(memory) is TrainerRankPartialExecutionError
    assert (str(memory), memory.completed_indices) == ("No room. Use less.", (1, 2))
    assert (type(support), type(warning)) == (TrainerRankRuntimeSupportError, TrainerRankWarning)
