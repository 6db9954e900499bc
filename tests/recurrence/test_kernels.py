"""The self-check finds a recurrent kernel that would give wrong numbers along a tree."""

import inspect
import json
import threading
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
from transformers.models.lfm2 import modeling_lfm2
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.architectures import build
from tests.recurrence.models import build_recurrent
from tests.reference import assert_matches_plain_model, group, tokens, train
from trainer_rank import TrainerRank, TrainerRankWarning
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.packing import MIXES_ROWS
from trainer_rank.model.checks.self_check import self_check

SCAN = "torch_chunk_gated_delta_rule"
FAULTS = {
    "none": (lambda state: state, lambda state: state),
    "ignores the initial state": (torch.zeros_like, lambda state: state),
    "gives it no gradient": (torch.Tensor.detach, lambda state: state),
    "takes none for the final state": (lambda state: state, torch.Tensor.detach),
}


@pytest.mark.parametrize("frozen_bfloat16", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_loses_state_or_its_gradient(monkeypatch, fault, frozen_bfloat16):
    original, (on_initial, on_final) = getattr(modeling_qwen3_5, SCAN), FAULTS[fault]

    def kernel(*args, initial_state=None, **options):
        if initial_state is None:
            return original(*args, **options)
        outputs, final = original(*args, initial_state=on_initial(initial_state), **options)
        return outputs, on_final(final)

    monkeypatch.setattr(modeling_qwen3_5, SCAN, kernel)
    model = build("qwen3_5_text")
    if frozen_bfloat16:
        model.bfloat16().requires_grad_(False)
    with torch.inference_mode() if frozen_bfloat16 else nullcontext():
        why = self_check(CausalLM(model)).why_not_packed
    assert why is None if fault == "none" else why.startswith("its recurrent kernel")


def test_the_warning_has_the_kernels_own_error(monkeypatch):
    original = getattr(modeling_qwen3_5, SCAN)

    def refuse(_gradient):
        raise NotImplementedError("no backward for the initial state\nand more advice")

    def kernel(*args, initial_state=None, **options):
        if initial_state is not None and initial_state.requires_grad:
            initial_state.register_hook(refuse)
        return original(*args, initial_state=initial_state, **options)

    monkeypatch.setattr(modeling_qwen3_5, SCAN, kernel)
    model = build("qwen3_5_text")
    with pytest.warns(TrainerRankWarning, match=r"NotImplementedError: no backward .* state\)"):
        assert_matches_plain_model(model, TrainerRank(model), [group(6, [1, 3], 1)])


def with_boundaries(fault):
    """transformers' own scan as a kernel that takes `cu_seqlens`, and the list of its launches."""
    original, launches = inspect.unwrap(getattr(modeling_qwen3_5, SCAN)), []

    def kernel(*vectors, g, beta, initial_state=None, cu_seqlens=None, **options):
        launches.append(cu_seqlens)
        if cu_seqlens is None:
            return original(*vectors, g, beta, initial_state=initial_state, **options)
        outputs, finals = [], []
        for index, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
            state = initial_state[index : index + 1]
            if fault == "runs on into the next segment" and finals:
                state = finals[-1]
            elif fault == "starts each segment from zero":
                state = state * 0
            rows = (operand[:, start:stop] for operand in (*vectors, g, beta))
            output, final = original(*rows, initial_state=state, **options)
            outputs.append(output)
            finals.append(final)
        return torch.cat(outputs, 1), torch.cat(finals)

    return kernel, launches


@pytest.mark.parametrize(
    "fault", [None, "runs on into the next segment", "starts each segment from zero"]
)
def test_only_a_kernel_that_honours_boundaries_is_given_them(monkeypatch, fault):
    kernel, launches = with_boundaries(fault)
    monkeypatch.setattr(modeling_qwen3_5, SCAN, kernel)
    model = build("qwen3_5_text")
    [stats] = assert_matches_plain_model(model, TrainerRank(model), [group(70, [2, 9, 70], 1)])
    assert stats.packed_tokens < stats.logical_tokens
    assert (launches[-1] is None) == bool(fault)


def test_a_profile_from_batched_scans_starts_warm_and_its_floor_gates(monkeypatch, tmp_path):
    model, path = build("qwen3_5_text"), tmp_path / "profile.json"

    def first_call():
        model.zero_grad()
        [stats] = train(TrainerRank(model, profile=path, max_child_tokens=1), [group(9, [5, 7], 1)])
        probes = json.loads(path.read_text())["learned"]["models"].values()
        return stats, sorted(probe.get("varlen", False) for probe in probes)

    assert first_call()[1] == [False]
    monkeypatch.setattr(modeling_qwen3_5, SCAN, with_boundaries(None)[0])
    stats, varlen = first_call()
    assert varlen == [False, True]
    assert stats.floor_bytes and not stats.cold_start


def test_a_scan_that_takes_no_state_stays_padded():
    model = build_recurrent("mamba")
    with pytest.warns(TrainerRankWarning, match="mixes neighbouring rows"):
        assert_matches_plain_model(model, TrainerRank(model), [group(6, [1, 3], 1)])


def test_a_kernel_for_training_alone_is_checked_too():
    model = build("lfm2")
    mixer = model.model.layers[0].conv
    mixer.register_forward_hook(lambda _m, _a, out: out.cumsum(1) if mixer.training else None)
    assert self_check(CausalLM(model)).why_not_packed is None
    assert self_check(CausalLM(model.train())).why_not_packed == MIXES_ROWS


def test_another_threads_model_of_the_same_architecture_is_left_alone():
    model, other, ids = build("lfm2"), build("lfm2"), tokens(9, 0)[None]
    original, expected, found = modeling_lfm2.causal_conv1d_fn, other(ids).logits, []

    def meanwhile(*_):
        thread = threading.Thread(target=lambda: found.append(other(ids).logits))
        thread.start()
        thread.join()

    rank = TrainerRank(model)
    rank.forward(group(5, [3, 4], 1))
    model.model.layers[0].conv.in_proj.register_forward_hook(meanwhile)
    rank.forward(group(5, [3, 4], 1))
    assert torch.equal(found[-1], expected)
    assert modeling_lfm2.causal_conv1d_fn is original
