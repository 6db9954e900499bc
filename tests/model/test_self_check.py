"""The self-check tells a leak from rounding, a guard against NaN and an error of the user's."""

import functools

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.debug_utils import DebugUnderflowOverflow
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tests.architectures import build
from tests.recurrence.models import build_recurrent
from tests.reference import assert_matches_plain_model, group, train
from trainer_rank import TrainerRank, TrainerRankWarning
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.packing import DEPENDS_ON_ROW
from trainer_rank.model.checks.self_check import self_check

SHARING = [group(20, [5, 7], 1)]


def test_hooks_that_watch_never_see_the_self_checks_nans():
    model, finite = build("llama"), []
    mlp = model.model.layers[1].mlp
    mlp.register_forward_pre_hook(lambda _, args: finite.append(bool(args[0].isfinite().all())))
    mlp.register_forward_hook(lambda _m, _a, out: finite.append(bool(out.isfinite().all())) or out)
    DebugUnderflowOverflow(model)
    [stats] = assert_matches_plain_model(model, TrainerRank(model), SHARING)
    assert stats.packed_tokens < stats.logical_tokens
    assert all(finite)


def reject_nan_inside(module):
    forward = module.forward

    def guarded(x):
        if x.isnan().any():
            raise FloatingPointError
        return forward(x)

    module.forward = guarded


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_guard_inside_a_forward_neither_stops_sharing_nor_hides_a_leak(dtype):
    model = build("mixtral").to(dtype)
    reject_nan_inside(model.model.norm)
    [stats] = train(TrainerRank(model), SHARING)
    assert stats.packed_tokens < stats.logical_tokens

    model = build_recurrent("mamba").to(dtype)
    reject_nan_inside(model.backbone.norm_f)
    with pytest.warns(TrainerRankWarning, match="mixes neighbouring rows"):
        train(TrainerRank(model), SHARING)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_mixes_rows_is_found_though_its_weight_is_zero(in_place):
    def shift(_module, _args, out):
        previous = 0 * nn.functional.pad(out, (0, 0, 1, -1))
        return out.add_(previous) if in_place else out + previous

    model = build("llama")
    model.model.layers[0].mlp.register_forward_hook(shift)
    with pytest.warns(TrainerRankWarning, match="mixes neighbouring rows"):
        train(TrainerRank(model), SHARING)


@pytest.mark.parametrize("once", [False, True], ids=["from then on", "once"])
@pytest.mark.parametrize("failing_call", [1, 2, 3])
def test_the_users_own_error_passes_through_the_self_check(failing_call, once):
    model, calls = build("llama"), []

    def fail(*_):
        calls.append(None)
        if len(calls) == failing_call or (len(calls) > failing_call and not once):
            raise OSError("the user's own")

    rank = TrainerRank(model)
    with model.model.norm.register_forward_hook(fail), pytest.raises(OSError, match="user's own"):
        train(rank, SHARING)
    [stats] = train(rank, SHARING)
    assert stats.packed_tokens < stats.logical_tokens


def test_a_softcap_that_sdpa_ignores_is_named_as_the_cause_of_padded_rows(monkeypatch):
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def ignoring_the_softcap(*args, softcap=None, **options):
        return sdpa(*args, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", ignoring_the_softcap)
    model = build("gemma2")
    model.config._attn_implementation = "sdpa"
    with pytest.warns(TrainerRankWarning, match="padded rows.*leaves out the softcap"):
        assert_matches_plain_model(model, TrainerRank(model), SHARING)


def six_layers_of_experts(name, seed):
    experts = "n_routed_experts" if name == "deepseek_v3" else "num_local_experts"
    return build(name, seed, num_hidden_layers=6, **{experts: 16}).bfloat16()


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
def test_rounding_that_swaps_two_experts_does_not_turn_packing_off(name):
    for seed in range(8):  # in about half of these, rounding would swap a pair
        assert self_check(CausalLM(six_layers_of_experts(name, seed))).why_not_packed is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_router_whose_choice_depends_on_the_row_is_still_found(dtype):
    model = six_layers_of_experts("deepseek_v3", 0).to(dtype)
    gate = model.model.layers[1].mlp.gate
    bias = torch.randn(64, 16, generator=torch.Generator().manual_seed(0)) / 4

    def bias_by_row(_gate, args):  # this bias changes which experts are chosen, and nothing else
        gate.e_score_correction_bias = bias[: args[0].shape[:-1].numel()]

    gate.register_forward_pre_hook(bias_by_row)
    assert self_check(CausalLM(model)).why_not_packed == DEPENDS_ON_ROW


def with_sums_that_depend_on_the_rows(model):
    """As cuBLAS may, it splits each sum into a number of parts that depends on the shape."""

    def forward(parts, x):
        weights = parts[x.shape[:-1].numel() % len(parts)]
        return sum(map(nn.functional.linear, x.chunk(len(weights), -1), weights))

    for layer in model.model.modules():
        if isinstance(layer, nn.Linear):
            splits = (layer.weight.detach().chunk(count, 1) for count in (1, 2, 4))
            parts = [[weight.contiguous() for weight in split] for split in splits]
            layer.forward = functools.partial(forward, parts)
    return model


def shifts_that_lose_a_feature(shifts):
    """Each shift of the vocabulary gives the self-check other tokens."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    embeddings = with_sums_that_depend_on_the_rows(model).get_input_embeddings().weight
    original, failed = embeddings.data, []
    for shift in shifts:
        embeddings.data = original.roll(shift, 0)
        if list(self_check(CausalLM(model)).downgrades()):
            failed.append(shift)
    return failed


@pytest.mark.pretrained
def test_rounding_costs_smollm2_no_feature():
    assert shifts_that_lose_a_feature(range(9, 96, 24)) == []


def deep_and_chaotic():
    model = build("llama", num_hidden_layers=48)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.q_proj.weight *= 3
    return with_sums_that_depend_on_the_rows(model.bfloat16())


def test_rounding_that_grows_with_depth_costs_no_feature():
    model, tokens = deep_and_chaotic(), torch.arange(10, 18)[None]
    with torch.no_grad():
        short, long = (model(tokens[:, :count]).logits[0, :7].float() for count in (7, 8))
    assert (short - long).norm() > 0.1 * long.norm()  # two right forwards
    assert list(self_check(CausalLM(model)).downgrades()) == []


@pytest.mark.parametrize("layer", [0, 47])
def test_a_leak_that_is_smaller_than_that_rounding_is_found(layer):
    def by_row(_module, _args, out):
        out = out.clone()
        out[:, 1::3] *= 1.2
        return out

    model = deep_and_chaotic()
    model.model.layers[layer].self_attn.o_proj.register_forward_hook(by_row)
    assert not self_check(CausalLM(model)).packed
