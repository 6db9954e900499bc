"""The self-check and the probes leave the model alone, and do not mistake the user's errors."""

import pytest
import torch
from torch import nn
from torch.nn.functional import normalize
from transformers.debug_utils import DebugUnderflowOverflow

from tests.architectures import VOCAB, build
from tests.recurrence.models import build_recurrent
from tests.reference import assert_matches_plain_model, group, request, train
from trainer_rank import TrainerRank, TrainerRankWarning
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.packing import Obstacle
from trainer_rank.model.checks.self_check import self_check

SHARING = [group(20, [5, 7], 1)]


def rebind(head):
    head.weight = nn.Parameter(normalize(head.weight))


def swap_data(head):
    head.weight.data = normalize(head.weight)


def overwrite(head):
    head.weight.data.copy_(normalize(head.weight))


def freeze(head):
    head.weight.requires_grad_(False)


@pytest.mark.parametrize("change", [rebind, swap_data, overwrite, freeze])
def test_a_head_that_changes_its_weight_in_eval_mode_keeps_it(change):
    class UnitRows(nn.Linear):
        def forward(self, x):
            if not self.training:
                change(self)
            return x @ normalize(self.weight).T

    model = build("llama")
    model.lm_head = UnitRows(32, VOCAB, bias=False)
    weight = model.train().lm_head.weight
    before = weight.detach().clone()
    train(TrainerRank(model), [request(30, 0)])
    assert model.lm_head.weight is weight
    assert torch.equal(weight, before)
    assert weight.grad is not None


def test_only_the_real_forward_leaves_counters_caches_and_lazy_state():
    def remember(mlp, args):
        rows = args[0].shape[1]
        mlp.calls += 1
        mlp.config.calls += 1
        mlp.total.add_(1)
        mlp.history["rows"].append(rows)
        if not hasattr(mlp, "gain"):
            mlp.gain = nn.Parameter(torch.randn(rows))
            mlp.register_buffer("table", torch.ones(rows))
            mlp.extra = nn.Linear(rows, 1)

    model = build("llama")
    mlp = model.model.layers[0].mlp
    mlp.calls = mlp.config.calls = 0
    mlp.total, mlp.history = torch.zeros(()), {"rows": []}
    mlp.register_forward_pre_hook(remember)
    torch.manual_seed(0)
    train(TrainerRank(model), [request(23, 0)])
    assert mlp.calls == mlp.config.calls == mlp.total == 1
    assert mlp.history == {"rows": [23]}
    assert len(mlp.table) == mlp.extra.in_features == 23
    torch.manual_seed(0)
    assert torch.equal(mlp.gain, torch.randn(23))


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
    assert self_check(CausalLM(model)).why_not_packed.obstacle is Obstacle.DEPENDS_ON_ROW
