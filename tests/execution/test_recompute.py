"""Children that checkpoint a given number of layers: their results, memory and stored keys."""

import functools
import gc
import json
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, pairwise

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, noop_context_fn

from tests.architectures import build
from tests.children import OneChild
from tests.loop.test_floors import GROUP
from tests.loop.test_profile import SAMPLES, edit
from tests.model.test_compiled import Backend
from tests.reference import (
    assert_same_gradients,
    assert_same_outputs,
    coupled_loss,
    group,
    plain_output,
    take_gradients,
    train,
    unchunkable,
    with_lora,
)
from trainer_rank import PeakTracker, TrainerRank, TrainerRankRuntimeSupportError
from trainer_rank.planning.plan import Child
from trainer_rank.utils.device import Download

SHORT, LONG = group(9, [5, 7], 1), group(200, [60, 90], 1)


def llama(**options):
    return build("llama", num_hidden_layers=3, **options)


def flagged(model, **options):
    model.train().gradient_checkpointing_enable({"use_reentrant": False, **options})
    return model


@contextmanager
def layers_run(model):
    """The index of each layer whose body runs, in order."""
    indices = []
    hooks = [
        layer.mlp.register_forward_pre_hook(lambda *_, index=index: indices.append(index))
        for index, layer in enumerate(model.model.layers)
    ]
    yield indices
    for hook in hooks:
        hook.remove()


def assert_exact(model, item, twin=None, **fields):
    expected = [plain_output(twin or model, sequence) for sequence in item]
    coupled_loss(expected).backward()
    gradients = take_gradients(twin or model)
    for pair in zip(OneChild(model, item).train(**fields), expected, strict=True):
        assert_same_outputs(*pair)
    assert_same_gradients(take_gradients(model), gradients)


SET_UPS = {
    "eval mode": lambda model: model,
    "train mode": lambda model: model.train(),
    "flag on": flagged,
    "flag on, in eval mode": lambda model: flagged(model).eval(),
    "reentrant": lambda model: flagged(model, use_reentrant=True),
}


@pytest.mark.parametrize("set_up", SET_UPS)
def test_exactly_the_first_so_many_layers_run_again_whatever_the_flag_says(set_up):
    model = SET_UPS[set_up](llama())
    child = OneChild(model, SHORT)
    before = [dict(vars(module)) for module in model.modules()]
    for layers in range(4):
        loss = coupled_loss(child.forward(recomputed_layers=layers))
        assert [vars(module) for module in model.modules()] == before
        with layers_run(model) as indices:
            loss.backward()
        assert indices[::-1] == list(range(layers))
    assert [vars(module) for module in model.modules()] == before
    model.zero_grad()
    assert_exact(model, SHORT, llama(), recomputed_layers=2)


def test_dropout_stays_off_in_eval_mode_and_is_drawn_again_in_train_mode():
    model = build("gpt2")
    assert_exact(model, SHORT, recomputed_layers=2)
    child, gradients = OneChild(model, SHORT), []
    for layers in (0, 2):
        torch.manual_seed(0)
        model.train()
        loss = coupled_loss(child.forward(recomputed_layers=layers))
        model.eval()
        loss.backward()
        gradients.append(take_gradients(model))
    assert_same_gradients(*gradients, 1e-6)


@pytest.mark.parametrize("replayed", [False, True])
def test_router_logits_keep_their_gradient(replayed):
    item = group(9, [5, 7], 1, router_logits=True)
    assert_exact(build("mixtral"), item, recomputed_layers=1, replayed=replayed)


@pytest.mark.slow
def test_compiled_layers_are_recomputed_from_their_one_graph_and_predicted():
    torch.compiler.reset()
    model, backend = flagged(llama()), Backend()
    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    child = OneChild(model, LONG)
    predicted = child.estimate(recomputed_layers=2).peak_bytes
    backend.runs = 0
    assert predicted == pytest.approx(child.peak_bytes(recomputed_layers=2), rel=0.05)
    assert (backend.runs, backend.frame_count) == (3 + 2, 1)
    assert_exact(model, SHORT, llama(), recomputed_layers=2)


def with_a_side_channel(model):
    """Each layer adds what the one before left in a dict, and then overwrites it."""
    channel = {}

    def forward(own, hidden, *, channel, **keywords):
        hidden = own(hidden + channel.get("left", 0), **keywords)
        channel["left"] = hidden.sin()
        return hidden

    def hand_over(layer, args, keywords):
        nonlocal channel
        channel = {} if layer is model.model.layers[0] else channel
        return args, keywords | {"channel": channel}

    for layer in model.model.layers:
        layer.forward = functools.partial(forward, layer.forward)
        layer.register_forward_pre_hook(hand_over, with_kwargs=True)
    return model


@pytest.mark.parametrize("layers", [1, 3])
def test_a_layer_reads_again_what_an_earlier_one_had_left_for_it(layers):
    assert_exact(with_a_side_channel(llama()), SHORT, recomputed_layers=layers)


def test_a_hook_that_keeps_state_is_refused_and_no_plan_counts_on_its_layers():
    model, calls = llama().train(), count(1)

    def drifting(module, _args, output):
        return output * next(calls) if module.training else output

    model.model.layers[0].self_attn.o_proj.register_forward_hook(drifting)
    child = OneChild(model, SHORT)
    with pytest.raises(TrainerRankRuntimeSupportError, match="did not repeat its forward"):
        child.train(recomputed_layers=1)
    assert child.estimate(recomputed_layers=3) == child.estimate()
    assert "No layer of LlamaForCausalLM is recomputed" in child.warnings[-1]
    assert child.memory_model().recomputable_layers == 0


def test_a_hook_that_is_removed_before_backward_is_refused():
    model = llama()
    child = OneChild(model, SHORT)
    with model.model.layers[0].self_attn.o_proj.register_forward_hook(lambda _m, _x, y: y + 1):
        loss = coupled_loss(child.forward(recomputed_layers=1))
    with pytest.raises(TrainerRankRuntimeSupportError, match="did not repeat its forward"):
        loss.backward()


def test_an_adapter_that_is_scaled_before_backward_is_refused():
    model = with_lora(llama())
    loss = coupled_loss(OneChild(model, SHORT).forward(recomputed_layers=2))
    for module in model.modules():
        if hasattr(module, "scale_layer"):
            module.scale_layer(0.5)
    with pytest.raises(TrainerRankRuntimeSupportError, match="did not repeat its forward"):
        loss.backward()


@pytest.mark.parametrize("layer", range(3))
@pytest.mark.parametrize("change", ["attribute", "data"])
def test_a_change_to_any_one_recomputed_layer_is_refused(layer, change):
    model = llama()
    loss = coupled_loss(OneChild(model, SHORT).forward(recomputed_layers=3))
    if change == "attribute":
        model.model.layers[layer].post_attention_layernorm.variance_epsilon = 1e-2
    else:
        model.model.layers[layer].mlp.down_proj.weight.data.mul_(1.01)
    with pytest.raises(TrainerRankRuntimeSupportError, match="did not repeat its forward"):
        loss.backward()


def test_a_device_that_lags_is_waited_for_only_when_backward_ends(monkeypatch):
    model, events, arrays = llama(), [], Download.arrays
    loss = coupled_loss(OneChild(model, SHORT).forward(recomputed_layers=3))
    monkeypatch.setattr(Download, "has_arrived", lambda _: False)
    monkeypatch.setattr(Download, "arrays", lambda self: events.append("wait") or arrays(self))
    model.model.embed_tokens.weight.register_hook(lambda _: events.append("last gradient"))
    model.model.layers[1].input_layernorm.variance_epsilon = 1e-2
    with pytest.raises(TrainerRankRuntimeSupportError, match="did not repeat its forward"):
        loss.backward()
    assert events[:2] == ["last gradient", "wait"]


@pytest.mark.parametrize("adapter", ["default", "other"])
def test_a_step_before_backward_is_refused_only_for_weights_that_the_layer_uses(adapter):
    model = with_lora(with_lora(llama()), "other")
    model.set_adapter("default")
    loss = coupled_loss(OneChild(model, SHORT).forward(recomputed_layers=3))
    with torch.no_grad():
        model.base_model.model.model.layers[0].mlp.up_proj.lora_A[adapter].weight.add_(1)
    if adapter == "other":
        loss.backward()
    else:
        with pytest.raises(RuntimeError, match="weight changed between a recomputed layer's"):
            loss.backward()


def wrapped(model):
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    return model


def with_its_own_function(model):
    own = lambda *args, **options: checkpoint(*args, use_reentrant=False, **options)  # noqa: E731
    model.train()._set_gradient_checkpointing(True, own)
    return model


def unsupported(model):
    model.__class__ = type("Own", (type(model),), {"supports_gradient_checkpointing": False})
    return model


@pytest.mark.parametrize(
    ("set_up", "recompute", "again"),
    [
        (flagged, "model", [2, 1, 0]),
        (lambda model: model, "model", []),
        (wrapped, "auto", [0]),
        (with_its_own_function, "auto", [2, 1, 0]),
        (lambda model: flagged(model, context_fn=noop_context_fn), "auto", [2, 1, 0]),
        (unsupported, "auto", []),
    ],
    ids=["model, on", "model, off", "wrapper", "own function", "own context", "unsupported"],
)
def test_checkpointing_that_is_not_ours_to_choose_stays_as_it_was_set(set_up, recompute, again):
    model = set_up(llama())
    assert OneChild(model, SHORT, recompute=recompute).memory_model().recomputable_layers == 0
    loss = coupled_loss(TrainerRank(model, recompute=recompute).forward(SHORT))
    with layers_run(model) as indices:
        loss.backward()
    assert indices == again


@pytest.mark.parametrize(
    ("set_up", "recompute", "can_chunk"),
    [
        (SET_UPS["reentrant"], "auto", True),
        (SET_UPS["reentrant"], "model", False),
        (lambda model: flagged(model, use_reentrant=True).eval(), "model", True),
        (flagged, "model", True),
        (wrapped, "auto", True),
        (with_its_own_function, "auto", False),
    ],
)
def test_chunks_need_checkpoints_that_keep_the_graph(set_up, recompute, can_chunk):
    runner = OneChild(set_up(build("llama")), SHORT, recompute=recompute).runner
    assert (runner.carried_sizes is not None) == can_chunk


@pytest.mark.parametrize("value", [True, None, "all"])
def test_other_values_of_the_option_are_refused(value):
    with pytest.raises(ValueError, match="recompute must be 'auto' or 'model'"):
        TrainerRank(llama(), recompute=value)


HYBRID = ["linear_attention", "full_attention", "linear_attention"]
MODELS = {
    "lora, flag on": lambda: flagged(with_lora(llama())),
    "frozen below": lambda: with_lora(
        llama(), layers_to_transform=[1, 2], target_modules=["v_proj"]
    ),
    "dense, then experts": lambda: build("deepseek_v3", num_hidden_layers=3),
    "hybrid": lambda: build("qwen3_5_text", num_hidden_layers=3, layer_types=HYBRID),
    "padded": lambda: build("bloom", n_layer=3),
    "autocast": llama,
}


@pytest.mark.parametrize("name", MODELS)
def test_every_count_is_predicted_from_two_probes(name):
    with torch.autocast("cpu", torch.bfloat16, enabled=name == "autocast"):
        # A recurrent layer scans a tree level by level, which takes less than any probe shows.
        child = OneChild(MODELS[name](), LONG[1:] if name == "hybrid" else LONG)
        memory_model = child.memory_model()
        for replayed in (False, True):
            plans = [{"replayed": replayed, "recomputed_layers": layers} for layers in range(4)]
            estimates = [memory_model.estimate([Child(child.tree, **plan)]) for plan in plans]
            predicted = [estimate.peak_bytes for estimate in estimates]
            for plan, nbytes in zip(plans, predicted, strict=True):
                assert 0.98 <= nbytes / child.peak_bytes(**plan) <= 1.08, plan
            assert all(more >= less for more, less in pairwise(predicted))
            assert predicted[-1] < 0.8 * predicted[0]
    assert len(child.store.profile.models) == 2


def test_a_call_recomputes_only_what_it_must_and_that_plan_has_a_floor():
    model, item = flagged(unchunkable(build("llama", num_hidden_layers=6))), LONG[:1]
    rank = TrainerRank(model, oom_retries=0)
    train(rank, [item])
    [loose] = train(rank, [item])
    assert (loose.recomputed_layers, loose.floor_bytes) == (0, 0)
    rank.memory_budget = 0.75 * loose.estimated_required_bytes
    with PeakTracker("cpu") as tracker:
        [first] = train(rank, [item])
    [second] = train(rank, [item])
    assert (first.recomputed_layers, first.subforward_count, first.floor_bytes) == (2, 1, 0)
    assert second.floor_bytes == pytest.approx(tracker.peak_bytes, rel=0.01)
    rank.memory_budget = 0.6 * loose.estimated_required_bytes
    [tighter] = train(rank, [item])
    assert (tighter.recomputed_layers, tighter.floor_bytes) == (3, 0)


def test_the_second_probe_waits_until_a_plan_recomputes():
    child = OneChild(llama(), SHORT)
    assert child.memory_model().recomputable_layers == 3
    child.estimate()
    assert len(child.store.profile.models) == 1


def test_a_dropped_child_frees_everything_without_the_garbage_collector():
    child = OneChild(with_lora(llama()), SHORT)
    gc.disable()
    try:
        with PeakTracker("cpu") as tracker:
            child.forward(recomputed_layers=2)
            assert tracker.current_bytes == 0
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("sample", "set_up", "own_layers"),
    [("profile-v3.json", lambda model: model, 0), ("profile-v3-checkpointed.json", flagged, 2)],
    ids=["flag off", "flag on"],
)
def test_a_released_profile_is_warm_and_its_floor_gates_the_plan_that_it_was_recorded_for(
    tmp_path, sample, set_up, own_layers
):
    """The samples have a floor for four children. Only their key is replaced."""
    path, model = tmp_path / "profile.json", set_up(build("llama"))
    released, fresh = (SAMPLES / sample).read_bytes(), OneChild(model, GROUP)
    path.write_bytes(edit(key=fresh.model.identity())(released))
    [(*_, floor_bytes, _)] = json.loads(released)["learned"]["floors"]

    for restart in range(2):  # the second reads what the first has added to the file
        child = OneChild(model, GROUP, path)
        memory_model = child.memory_model()
        children = [Child(tree) for tree in child.tree.pieces(1)]
        assert not memory_model.is_cold(children)
        for layers in range(3):
            plan = [replace(part, recomputed_layers=layers) for part in children]
            expected = floor_bytes if layers == own_layers else 0
            assert memory_model.estimate(plan).floor_bytes == expected, restart
        one_layer = Child(child.tree, recomputed_layers=1)
        expected = fresh.memory_model().plan_memory.child(replace(one_layer, tree=fresh.tree))
        assert memory_model.plan_memory.child(one_layer).retained == pytest.approx(
            expected.retained, rel=0.01
        )
        child.store.save()
        stored = json.loads(path.read_text())["learned"]["models"].values()
        assert ["retained_from_layers" in entry for entry in stored] == [True, True]
