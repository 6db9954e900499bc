"""Compiled layers stay compiled, give the plain model's results, and serve any length or tree."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.architectures import build
from tests.execution.test_replay import GROUP, where_three_fit
from tests.reference import (
    assert_matches_plain_model,
    assert_same_gradients,
    coupled_loss,
    group,
    plain_output,
    request,
    take_gradients,
    train,
    with_lora,
)
from trainer_rank import PeakTracker, TrainerRank, TrainerRankWarning

TREES = [group(9, [5, 7], 1), group(20, [3, 11, 30], 2), [request(32, 3), request(2, 4)]]


class Backend(CompileCounterWithBackend):
    """Counts the graphs that it is given, and how often they run."""

    def __init__(self, backend="eager"):
        super().__init__(backend)
        self.runs = 0

    def __call__(self, graph, inputs):
        compiled = super().__call__(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()


def layers_of(model):
    return getattr(model, "get_base_model", lambda: model)().model.layers


def in_place(model, **options):
    for layer in layers_of(model):
        layer.compile(**options)
    return model


def wrapped(model, **options):
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = torch.compile(layer, **options)
    return model


def forwards(model, **options):
    for layer in model.model.layers:
        layer.forward = torch.compile(layer.forward, **options)
    return model


def around_checkpoint_wrappers(model, **options):
    model.gradient_checkpointing_disable()
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = torch.compile(checkpoint_wrapper(layer), **options)
    return model


def inside_one_another(model, **options):
    layer = model.model.layers[0]
    layer.mlp.compile(backend=lambda *_: pytest.fail("the outer compiler decides"))
    model.lm_head = torch.compile(model.lm_head, **options)
    model.model.compile(backend=lambda *_: pytest.fail("a backbone is not compiled"))
    return in_place(model, **options)


@pytest.mark.parametrize(
    "compile_", [in_place, wrapped, forwards, around_checkpoint_wrappers, inside_one_another]
)
def test_one_graph_serves_every_layer_and_tree_and_recomputation(compile_):
    model, plain, backend = build("llama").train(), build("llama"), Backend()
    model.gradient_checkpointing_enable()
    rank = TrainerRank(
        compile_(model, backend=backend, fullgraph=True, dynamic=False), recompute="model"
    )
    rank.forward(TREES[0])
    for item in TREES:
        backend.runs = 0
        coupled_loss(rank.forward(item)).backward()
        assert backend.runs == 4  # two layers, each of them twice
        coupled_loss([plain_output(plain, sequence) for sequence in item]).backward()
        expected = take_gradients(plain)
        found = dict(zip(expected, take_gradients(model).values(), strict=True))
        assert_same_gradients(found, expected)
    assert backend.frame_count == 1


def test_a_model_that_is_compiled_as_a_whole_runs_uncompiled_and_says_so():
    model, backend = build("llama"), Backend()
    with pytest.warns(TrainerRankWarning, match="uncompiled.*each of its layers"):
        assert_matches_plain_model(model, TrainerRank(torch.compile(model, backend=backend)), TREES)
    assert backend.frame_count == 0


def test_adapters_that_change_between_replayed_children():
    def adapted():
        options = {"target_modules": ["q_proj"]}
        model = with_lora(with_lora(build("llama"), **options), "other", seed=1, **options)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("lora_" in name)
        return model

    backend = Backend()
    model = in_place(adapted(), backend=backend, fullgraph=True)
    item = [request(130, i, adapter=["default", "other"][i % 2]) for i in range(8)]
    item.append(request(9, 0, adapter=None, no_grad=True))
    rank = where_three_fit(model, max_child_tokens=1)
    [stats] = assert_matches_plain_model(model, rank, [item], twin=adapted())
    assert stats.replayed_count
    graphs = backend.frame_count
    assert_matches_plain_model(model, rank, [item[::-2], item[1::2]], twin=adapted())
    assert backend.frame_count == graphs


def test_windows_sinks_and_router_logits():
    backend = Backend()
    model = in_place(build("gpt_oss"), backend=backend, fullgraph=True)
    items = [group(20, [5, 7], 1, router_logits=True), group(9, [3, 30], 2, router_logits=True)]
    assert_matches_plain_model(model, TrainerRank(model), items, twin=build("gpt_oss"))
    assert backend.frame_count == 2  # the probes ask for no router logits


def test_padded_rows_of_any_length():
    backend = Backend()
    model = build("bloom")
    for layer in model.transformer.h:
        layer.compile(backend=backend)
    rank = TrainerRank(model)
    with pytest.warns(TrainerRankWarning, match="padded rows"):
        assert_matches_plain_model(model, rank, TREES, twin=build("bloom"))
    assert backend.frame_count == 2  # for one sequence, and for several


@pytest.mark.slow
def test_a_hook_that_is_added_later_runs_though_it_breaks_the_graph():
    def halve(_module, _args, out):
        torch._dynamo.graph_break()
        return out / 2

    backend = Backend()
    model, plain = in_place(build("llama"), backend=backend), build("llama")
    rank = TrainerRank(model)
    assert_matches_plain_model(model, rank, TREES[:1], twin=plain)
    for hooked in (model, plain):
        hooked.model.layers[1].self_attn.o_proj.register_forward_hook(halve)
    assert_matches_plain_model(model, rank, TREES, twin=plain)


@pytest.mark.slow
def test_the_users_wrapper_around_a_compiled_forward_stays():
    def halved(forward):
        return functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs) / 2)

    model, plain = build("llama", num_hidden_layers=1), build("llama", num_hidden_layers=1)
    [layer], [plain_layer] = model.model.layers, plain.model.layers
    layer.forward = halved(torch.compile(layer.forward, backend="eager", dynamic=True))
    plain_layer.forward = halved(plain_layer.forward)
    [stats] = assert_matches_plain_model(model, TrainerRank(model), TREES[:1], twin=plain)
    assert stats.packed_tokens < stats.logical_tokens


def test_dropout_is_drawn_again_in_a_replay_under_hooks_that_copy_what_is_saved():
    model = in_place(build("llama", attention_dropout=0.2).train(), backend="aot_eager")
    results = []
    for rank in TrainerRank(model, max_child_tokens=1), where_three_fit(model, max_child_tokens=1):
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            outputs = rank.forward(GROUP)
        coupled_loss(outputs).backward()
        results.append(take_gradients(model))
    assert_same_gradients(*results, 1e-6)


@pytest.mark.slow
def test_inductors_layers_are_exact_and_predicted_anew():
    model, item = build("llama"), group(300, [250, 100, 30], 1)
    rank, peaks = TrainerRank(model), []
    for compiled in (False, True):
        if compiled:
            in_place(model, fullgraph=True)
        assert_matches_plain_model(model, rank, [item], twin=build("llama"))
        with PeakTracker("cpu") as tracker:
            [stats] = train(rank, [item])
        model.zero_grad()
        assert stats.estimated_required_bytes / 1.1 == pytest.approx(tracker.peak_bytes, rel=0.03)
        peaks.append(tracker.peak_bytes)
    assert peaks[1] < 0.9 * peaks[0]


def test_a_request_that_needs_chunks_runs_them_uncompiled():
    backend, plain, long = Backend(), build("llama"), [request(600, 1)]
    model = in_place(build("llama"), backend=backend, fullgraph=True)
    [whole] = train(TrainerRank(plain), [long])
    plain.zero_grad()
    budget = whole.estimated_required_bytes // 4
    rank = TrainerRank(model, memory_budget=budget)
    [stats] = assert_matches_plain_model(model, rank, [long], twin=plain)
    assert stats.chunk_count > 1

    backend.runs = 0
    with PeakTracker("cpu") as tracker:
        [stats] = train(rank, [long])
    assert tracker.peak_bytes <= stats.estimated_required_bytes <= budget
    assert not backend.runs
    train(rank, [TREES[0]])
    assert backend.runs
