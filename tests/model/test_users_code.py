"""A model that is not a pure function of each sequence gets a plan that is right, or is refused."""

import copy
import gc
import random
import warnings
import weakref

import pytest
import torch
from torch import nn

from tests.architectures import build
from tests.reference import assert_matches_plain_model, group, request, train, warmed
from trainer_rank import (
    PeakTracker,
    TrainerRank,
    TrainerRankMemoryError,
    TrainerRankRuntimeSupportError,
    TrainerRankWarning,
)

SHARING = [group(20, [5, 7], 1)]
STEERING = torch.linspace(-1, 1, 32)


def shares(stats):
    return any(step.packed_tokens < step.logical_tokens for step in stats)


def on_a_layer(model, change):
    return model.model.layers[0].register_forward_hook(lambda _m, _a, out: change(out))


class Stretching(nn.Module):
    """Dynamic NTK as remote code has it, with no `rope_type`."""

    def __init__(self, by_rows=False):
        super().__init__()
        self.by_rows = by_rows

    def forward(self, x, position_ids):
        length = x.shape[1] if self.by_rows else int(position_ids.max()) + 1
        base = 1e4 * max(1.0, length / 16 - 3) ** (4 / 3)
        angles = (position_ids[..., None] * base ** (-torch.arange(0, 8, 2) / 8)).repeat(1, 1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def stretching(**options):
    model = build("llama")
    model.model.rotary_emb = Stretching(**options)
    return model


def test_a_rope_that_follows_the_longest_position_keeps_long_requests_apart():
    model = stretching()
    rank = TrainerRank(model)
    assert shares(assert_matches_plain_model(model, rank, SHARING))
    with pytest.warns(TrainerRankWarning, match="more than 64 tokens whole"):
        assert_matches_plain_model(model, rank, [[request(40, 0), request(300, 1)]])
    assert shares(assert_matches_plain_model(model, rank, SHARING))


def test_a_rope_that_follows_the_rows_is_found_though_every_request_is_short():
    model = stretching(by_rows=True)
    with pytest.warns(TrainerRankWarning, match="padded rows"):
        assert_matches_plain_model(model, TrainerRank(model), [[request(30, i) for i in range(4)]])


@pytest.mark.parametrize("budget", [300_000, 1_500_000])
def test_such_a_rope_is_not_chunked_even_if_the_request_is_too_long_to_try(budget):
    model = stretching()
    with (
        pytest.warns(TrainerRankWarning, match="tokens whole"),
        PeakTracker("cpu") as tracker,
        pytest.raises(TrainerRankMemoryError),
    ):
        train(TrainerRank(model, memory_budget=budget), [request(2000, 0)])
    assert tracker.peak_bytes <= budget


def steer_rows(rows):
    def change(out):
        out = out.clone()
        out[:, rows(out.shape[1])] += STEERING.to(out.dtype)
        return out

    return change


BY_ROW = {
    "the first 16": steer_rows(lambda length: slice(min(16, length))),
    "from 50 on": steer_rows(lambda length: slice(50, None)),
    "the last": steer_rows(lambda length: -1 if length > 12 else slice(0)),
    "past 100 rows": lambda out: out * 1.1 if out.shape[1] > 100 else out,
    "across the batch": lambda out: out + 0.3 * out.mean(0) * (out.shape[:2].numel() > 20),
}


@pytest.mark.parametrize("late", [False, True], ids=["at once", "after a call"])
@pytest.mark.parametrize("change", BY_ROW)
def test_a_hook_that_goes_by_rows_gets_a_plan_that_is_right(change, late):
    model, items = build("llama"), [group(30, [10, 30], 1), [request(40, 2), request(70, 3)]]
    rank = TrainerRank(model)
    if late:
        assert shares(assert_matches_plain_model(model, rank, items))
    with on_a_layer(model, BY_ROW[change]), pytest.warns(TrainerRankWarning, match="because"):
        assert_matches_plain_model(model, rank, items)
    assert shares(assert_matches_plain_model(model, rank, items))


def test_steering_the_last_position_is_found_among_requests_of_one_length():
    model = build("llama")
    on_a_layer(model, steer_rows(lambda _: -1))
    with pytest.warns(TrainerRankWarning, match="because"):
        assert_matches_plain_model(model, TrainerRank(model), [[request(30, i) for i in range(3)]])


@pytest.mark.parametrize("in_the_model", [False, True])
def test_a_steering_vector_that_starts_at_zero_is_found_before_it_has_moved(in_the_model):
    model, vector = build("llama"), nn.Parameter(torch.zeros(32))
    if in_the_model:
        model.steering = vector

    def steer(out):
        return torch.cat([out[:, :16] + vector, out[:, 16:]], 1)

    on_a_layer(model, steer)
    with pytest.warns(TrainerRankWarning, match="padded rows"):
        assert_matches_plain_model(model, TrainerRank(model), [[request(40, 0), request(30, 1)]])


@pytest.mark.parametrize(
    "change",
    [lambda out: out * max(1, out.size(1) / 1500), steer_rows(lambda _: slice(1500, None))],
    ids=["compares the rows", "slices past them"],
)
def test_a_threshold_past_what_the_memory_can_check_is_not_chunked(change):
    model = build("llama")
    on_a_layer(model, change)
    with (
        pytest.warns(TrainerRankWarning, match="too little memory to check that on 2,000"),
        pytest.raises(TrainerRankMemoryError),
    ):
        train(TrainerRank(model, memory_budget=2_000_000), [request(2000, 0)])


def test_a_hook_that_only_reshapes_by_the_rows_is_chunked_all_the_same():
    def by_head(out):
        batch, rows, _ = out.shape
        return (out.reshape(batch * rows, 4, 8) + STEERING[:8]).view(batch, rows, -1)

    model = build("llama")
    on_a_layer(model, by_head)
    rank = TrainerRank(model, memory_budget=2_000_000)
    [stats] = assert_matches_plain_model(model, rank, [request(2000, 0)])
    assert stats.chunk_count > 1


@pytest.mark.parametrize(
    "noise",
    [
        lambda out: nn.functional.normalize(torch.randn_like(out), dim=-1, eps=0),
        lambda out: torch.normal(0.0, 0.1, out.shape),
        lambda out: torch.normal(out, 0.1),
        lambda out: torch.randint(-1, 2, out.shape),
        lambda out: nn.functional.gumbel_softmax(out),
    ],
)
def test_noise_for_each_token_costs_no_feature(noise):
    model = build("llama").train()
    on_a_layer(model, lambda out: out + noise(out))
    assert shares(train(TrainerRank(model), SHARING))


def test_a_few_steered_rows_show_in_sixteen_bits():
    model = build("llama", num_hidden_layers=8).bfloat16()
    on_a_layer(model, steer_rows(lambda length: slice(200, 204)))
    with pytest.warns(TrainerRankWarning, match="padded rows"):
        train(TrainerRank(model), [[request(300, 0), request(40, 1)]])


def test_a_hook_that_acts_only_in_train_mode_is_found_when_the_mode_changes():
    model = build("llama")
    on_a_layer(model, lambda out: BY_ROW["the first 16"](out) if model.training else out)
    rank = TrainerRank(model)
    assert shares(assert_matches_plain_model(model, rank, SHARING))
    with pytest.warns(TrainerRankWarning, match="padded rows"):
        assert_matches_plain_model(model.train(), rank, SHARING)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "qwen3_5_text", "gemma3_text"])
def test_a_harmless_hook_costs_no_feature_and_is_checked_once(name, dtype):
    model, calls = build(name).to(dtype).train(), []

    def hook(_module, _args, out):
        calls.append(None)
        return out + STEERING.to(dtype)

    rank, items = TrainerRank(model), [group(150, [20, 40, 9], 1)]
    for _ in range(2):
        calls.clear()
        with model.model.layers[0].register_forward_hook(hook):
            assert shares(train(rank, items))
    assert len(calls) == 1


def test_a_hook_that_has_been_removed_is_not_kept_alive():
    model, vector = build("llama"), torch.ones(32)
    rank, alive = TrainerRank(model), weakref.ref(vector)
    with on_a_layer(model, lambda out, vector=vector: out + vector):
        train(rank, SHARING)
    del vector
    gc.collect()
    assert alive() is None


def test_randomness_that_cannot_be_held_still_runs_each_request_by_itself():
    model, noise = build("llama").train(), random.Random(0)
    on_a_layer(model, lambda out: out + noise.random())
    with pytest.warns(TrainerRankWarning, match="forward of its own.*other results each time"):
        [stats] = train(TrainerRank(model), SHARING)
    assert stats.subforward_count == 2


# A backward that is not linear


class Inject(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y, penalty: y.view_as(y))
    backward = staticmethod(lambda ctx, grad: (grad, grad.new_ones(())))


def inject_a_loss(model):
    on_a_layer(model, lambda out: Inject.apply(out, 1e-4 * out.square().mean()))


def on_a_gradient(change):
    def attach(model):
        def watch(out):
            if out.requires_grad:
                out.register_hook(change)

        on_a_layer(model, watch)

    return attach


def clamp_in_the_heads_hook(model):
    model.lm_head.register_full_backward_hook(lambda _m, into, _out: (into[0].clamp(-1, 1),))


def clip_in_a_modules_hook(model):
    clip = lambda _m, into, _out: (into[0] / into[0].norm().clamp(min=1),)  # noqa: E731
    model.model.layers[1].mlp.register_full_backward_hook(clip)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("attach", "place"),
    [
        (inject_a_loss, "zeros gives model."),
        (on_a_gradient(lambda g: g.clamp(-1, 1)), "gradient of model."),
        (clip_in_a_modules_hook, "hook on model.layers.1.mlp is"),
        (clamp_in_the_heads_hook, "hook on lm_head is"),
    ],
    ids=["injected", "clamped", "clipped", "in the head"],
)
def test_a_backward_that_is_not_linear_is_refused_before_any_gradient(attach, place, dtype):
    model = build("llama").to(dtype)
    rank = warmed(TrainerRank(model))
    model.zero_grad()
    attach(model)
    with pytest.raises(TrainerRankRuntimeSupportError, match=f"not linear.*{place}"):
        train(rank, SHARING)
    assert all(p.grad is None for p in model.parameters())
    assert shares(train(rank, SHARING, no_grad=True))


@pytest.mark.parametrize(
    "change",
    [
        lambda g: g * (torch.arange(g.shape[1]) >= 16)[:, None],
        lambda g: g - g.mean(1, keepdim=True),
        lambda g: g * (torch.arange(g.shape[1]) < 100)[:, None],
        lambda g: g * (torch.arange(g.shape[1]) >= g.shape[1] - 16)[:, None],
    ],
    ids=["masked by row", "centred", "cut from 100 on", "truncated"],
)
def test_a_linear_backward_that_goes_by_rows_gets_a_plan_that_is_right(change):
    model = build("llama")
    on_a_gradient(change)(model)
    with pytest.warns(TrainerRankWarning, match="other gradients beside another"):
        assert_matches_plain_model(model, TrainerRank(model), [group(20, [5, 70, 60], 1)])


def test_a_clamp_is_found_when_its_layer_is_unfrozen():
    model = build("llama").requires_grad_(False)
    model.lm_head.requires_grad_()
    on_a_gradient(lambda g: g.clamp(-1, 1))(model)
    rank = warmed(TrainerRank(model))
    model.requires_grad_()
    with pytest.raises(TrainerRankRuntimeSupportError, match="not linear"):
        train(rank, SHARING)


@pytest.mark.parametrize("hooked", ["layers.1", "layers.1.self_attn", "layers.0"])
def test_a_modules_backward_hook_acts_on_what_returns_through_carried_keys(hooked):
    model = build("llama")
    module = model.model.get_submodule(hooked)
    module.register_full_backward_hook(lambda _m, into, _out: tuple(0.1 * grad for grad in into))
    [long] = group(400, [9], 1)
    [stats] = assert_matches_plain_model(model, TrainerRank(model, memory_budget=750_000), [long])
    assert stats.chunk_count > 1


def test_so_does_a_global_backward_hook():
    model = build("llama")

    def scale(module, into, _out):
        return (0.1 * into[0],) if module is model.model.layers[1] else None

    rank = TrainerRank(model, memory_budget=750_000)
    with nn.modules.module.register_module_full_backward_hook(scale):
        [stats] = assert_matches_plain_model(model, rank, group(400, [9], 1))
    assert stats.chunk_count > 1


# A forward that writes state


def counting(name="deepseek_v3", as_buffer=True, **overrides):
    """It counts how often each token id is embedded, and each expert is chosen."""
    model = build(name, **overrides).train()
    owner = model.get_input_embeddings()
    if as_buffer:
        owner.register_buffer("load", torch.zeros(257), persistent=False)
    else:
        owner.load = torch.zeros(257)

    def count_ids(module, args):
        module.load = module.load + torch.bincount(args[0].flatten(), minlength=257)

    def count_experts(gate, _args, out):
        gate.load += torch.bincount(out[-1].flatten(), minlength=4)

    owner.register_forward_pre_hook(count_ids)
    if name == "deepseek_v3":
        gate = model.model.layers[1].mlp.gate
        gate.register_buffer("load", torch.zeros(4))
        gate.register_forward_hook(count_experts)
    return model


def loads(model):
    return [module.load for module in model.modules() if hasattr(module, "load")]


@pytest.mark.parametrize("as_buffer", [True, False])
@pytest.mark.parametrize("share", [1, 0.6, 0.3])
def test_each_token_counts_once_under_any_plan(share, as_buffer):
    model, items = counting(as_buffer=as_buffer), [group(150, [20, 40, 9], 1)]
    twin, rank = copy.deepcopy(model), TrainerRank(model)
    with pytest.warns(TrainerRankWarning, match="shares no prefixes.*counts each token in"):
        [whole] = assert_matches_plain_model(model, rank, items, twin=twin)
    rank.memory_budget = int(share * whole.estimated_required_bytes * 1.05)
    [stats] = assert_matches_plain_model(model, rank, items, twin=twin)
    assert bool(stats.replayed_count or stats.recomputed_layers) == (share < 1)
    torch.testing.assert_close(loads(model), loads(twin))


def test_each_token_counts_once_under_the_models_own_checkpointing():
    model = counting()
    twin = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    with pytest.warns(TrainerRankWarning, match="counts each token"):
        assert_matches_plain_model(model, TrainerRank(model, recompute="model"), SHARING, twin=twin)
    torch.testing.assert_close(loads(model), loads(twin))


@pytest.mark.parametrize("start", [0, nn.Parameter(torch.zeros(()), requires_grad=False)], ids=type)
def test_tokens_count_once_in_a_number_or_a_frozen_parameter(start):
    def count(module, args):
        module.load += args[0].shape[1]

    model = build("llama")
    model.model.norm.load = copy.deepcopy(start)
    model.model.norm.register_forward_pre_hook(count)
    with pytest.warns(TrainerRankWarning, match="counts each token in model.norm.load"):
        train(TrainerRank(model), SHARING)
    assert model.model.norm.load == sum(len(sample.input_tokens) for sample in SHARING[0])


def test_a_hook_that_notes_statistics_costs_no_feature():
    def note(module, _args, out):
        module.mean, module.size = out.detach().abs().mean(), float(out.detach().norm())
        module.largest = torch.maximum(module.largest, out.detach().amax((0, 1)))

    model = build("llama")
    for layer in model.model.layers:
        layer.mlp.register_buffer("largest", torch.zeros(32))
        layer.mlp.register_forward_hook(note)
    assert shares(assert_matches_plain_model(model, TrainerRank(model), SHARING))


def test_padding_does_not_count():
    model = counting("bloom")
    twin = copy.deepcopy(model)
    with pytest.warns(TrainerRankWarning, match="padded rows"):
        assert_matches_plain_model(model, TrainerRank(model), SHARING, twin=twin)
    torch.testing.assert_close(loads(model), loads(twin))


def test_a_forward_that_ran_out_of_memory_does_not_count():
    model, items, failed = counting(), [request(30, i) for i in range(4)], []
    twin, rank = copy.deepcopy(model), TrainerRank(model)

    def fail_once(_module, args):
        if failed == [False]:
            failed[0] = True
            raise torch.OutOfMemoryError("made up")

    model.model.norm.register_forward_pre_hook(fail_once)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TrainerRankWarning)
        assert_matches_plain_model(model, rank, items, twin=twin)
        failed.append(False)
        assert_matches_plain_model(model, rank, items, twin=twin)
    assert failed == [True]
    torch.testing.assert_close(loads(model), loads(twin))


@pytest.mark.parametrize(
    "write",
    [
        lambda old, x: 0.9 * old + 0.1 * x.mean(),
        lambda old, x: x.sum(),
        lambda old, x: old + (x.mean((0, 1)) - x.mean()).sign(),
    ],
    ids=["moving average", "latest", "a step for each forward"],
)
def test_a_buffer_that_is_no_sum_over_the_tokens_is_refused_by_name(write):
    model = build("llama")
    mlp = model.model.layers[1].mlp
    mlp.register_buffer("seen", torch.zeros(32))
    mlp.register_forward_pre_hook(
        lambda m, x: setattr(m, "seen", write(m.seen, x[0].detach().abs()).expand(32).clone())
    )
    with pytest.raises(TrainerRankRuntimeSupportError, match=r"buffer model\.layers\.1\.mlp\.seen"):
        train(TrainerRank(model), SHARING)
    assert not mlp.seen.any()


# Draws for a whole sequence


def test_layerdrop_is_never_chunked_and_keeps_to_its_budget():
    model = build("opt", num_hidden_layers=4, layerdrop=0.5).train()
    rank, items = TrainerRank(model), [request(480, 0)]
    with pytest.warns(TrainerRankWarning, match="no request in chunks.*LayerDrop"):
        [whole] = train(rank, items)
    rank.memory_budget = whole.estimated_required_bytes * 3 // 4
    for seed in range(8):
        torch.manual_seed(seed)
        [stats] = train(rank, items)  # a peak over the budget would warn
        assert stats.recomputed_layers and not stats.chunk_count


def test_a_layerdrop_of_zero_costs_no_chunks():
    model = build("opt", dropout=0.0).train()
    rank = TrainerRank(model, memory_budget=850_000)
    [stats] = assert_matches_plain_model(model, rank, [request(480, 0)])
    assert stats.chunk_count > 1
