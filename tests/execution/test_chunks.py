"""Chunks, run by the `Runner` at sizes that the test chooses."""

import gc
from dataclasses import replace

import pytest
import torch

from tests.architectures import build
from tests.children import OneChild
from tests.reference import (
    assert_same_gradients,
    assert_same_outputs,
    coupled_loss,
    group,
    plain_output,
    request,
    take_gradients,
    tokens,
    with_lora,
)
from trainer_rank import ForwardInput, PeakTracker
from trainer_rank.carry.offload import Offload
from trainer_rank.cost.bounds import Bound
from trainer_rank.planning.chunks import cut_into_chunks
from trainer_rank.planning.plan import Child


class Chunked(OneChild):
    def __init__(self, model, inputs, rows, *, heads=False, keep=False, folder=None, layers=0):
        super().__init__(model, inputs)
        self.runner = replace(self.runner, offload=Offload.parse(folder or False))
        self.children = []
        for chunk in cut_into_chunks(self.tree, rows):
            replayed = self.requests[0].grad and not (keep and chunk.is_last)
            self.children.append(
                Child(chunk.pieces, replayed, replayed and heads, layers, chunk, bool(folder))
            )

    def run(self):
        return self.run_children(self.children)

    def estimate(self):
        return replace(self.memory_model(), bound=Bound.LOWER).estimate(self.children)


def conversation(**fields):
    """Several forks, a one-token branch, a duplicate, a prefix and an unrelated request."""
    main = tokens(34, 1)
    sequences = [torch.cat([main[:depth], tokens(n, depth)]) for depth, n in ((5, 9), (21, 1))]
    inputs = [
        ForwardInput(input_tokens=sequence, target_tokens=tokens(len(sequence), 7), **fields)
        for sequence in (main, main, main[:15], tokens(12, 3), *sequences)
    ]
    return inputs + group(13, [4, 6], 1, **fields)


def assert_exact(model, inputs, rows, loss=coupled_loss, **options):
    expected = [plain_output(model, sequence) for sequence in inputs]
    loss(expected).backward()
    gradients = take_gradients(model)
    found = Chunked(model, inputs, rows, **options).run()
    loss(found).backward()
    for pair in zip(found, expected, strict=True):
        assert_same_outputs(*pair)
    assert_same_gradients(take_gradients(model), gradients)


@pytest.mark.parametrize(
    "name", ["llama", "qwen3_moe", "gemma2", "gpt2", "gpt_oss", "deepseek_v3", "llama4_no_temp"]
)
def test_chunks_match_the_plain_model(name):
    assert_exact(build(name), conversation(), 11, keep=True)


@pytest.mark.parametrize("heads", [False, True])
def test_every_kind_of_output_is_joined(heads, tmp_path):
    inputs = conversation(top_k=3, entropy=True, hidden_states=True, router_logits=True)
    mask = torch.arange(30) % 7 == 6
    inputs += [request(30, 5, logits=True, output_mask=mask), request(20, 6, logits=True)]
    assert_exact(with_lora(build("mixtral")), inputs, 9, heads=heads, folder=tmp_path)


@pytest.mark.parametrize("layers", [1, 2])
def test_a_loss_on_one_branch_reaches_the_chunks_that_it_ignores(layers):
    model = build("llama", num_hidden_layers=layers)
    assert_exact(model, conversation(), 4, lambda outputs: outputs[0].target_logprobs[-1])


def test_chunks_may_recompute_layers_too():
    assert_exact(build("gemma2"), conversation(), 11, keep=True, layers=2)


def test_frozen_lower_layers_get_no_gradient():
    model = build("llama", num_hidden_layers=3).requires_grad_(False)
    model.model.layers[1].self_attn.v_proj.requires_grad_(True)
    assert_exact(model, conversation(), 8)


def test_a_chunk_that_uses_no_trained_weight_still_trains_those_of_its_ancestors():
    model = build("llama").requires_grad_(False)
    model.steer = torch.nn.Parameter(torch.linspace(-1, 1, 32))

    def steer_one_token(_module, args, embedded):
        chosen = (args[0] == 1)[..., None]
        return embedded + chosen * model.steer if chosen.any() else None

    model.model.embed_tokens.register_forward_hook(steer_one_token)
    sequence = torch.cat([torch.tensor([1]), tokens(29, 1)])
    assert_exact(model, [ForwardInput(input_tokens=sequence, target_tokens=tokens(30, 2))], 10)


def test_backward_frees_the_state_of_the_chunks_that_it_never_reached():
    model = build("llama")
    chunked = Chunked(model, [request(200, 1), request(200, 2)], 50)
    coupled_loss(chunked.run()).backward()
    with PeakTracker("cpu") as tracker:
        outputs = chunked.run()
        after_forward = tracker.current_bytes
        outputs[0].target_logprobs.sum().backward()
        state_bytes = 2 * 150 * 2 * 128  # requests, rows, layers, and one row's keys and values
        assert tracker.current_bytes <= after_forward - state_bytes - 200 * 128  # and one head's


def test_autograd_grad_and_retain_graph_are_exact():
    model, inputs = build("llama"), conversation()
    coupled_loss([plain_output(model, sequence) for sequence in inputs]).backward()
    expected = take_gradients(model)
    loss = coupled_loss(Chunked(model, inputs, 8, keep=True).run())
    for name in ("model.layers.1.self_attn.k_proj.weight", "model.embed_tokens.weight"):
        [found] = torch.autograd.grad(loss, model.get_parameter(name), retain_graph=True)
        assert_same_gradients({name: found}, {name: expected[name]})
    for retain in (True, False):
        loss.backward(retain_graph=retain)
        assert_same_gradients(take_gradients(model), expected)


def test_a_second_backward_through_freed_state_is_an_error():
    outputs = Chunked(build("llama"), group(20, [10, 10], 1), 10).run()
    outputs[0].target_logprobs.sum().backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        outputs[1].target_logprobs.sum().backward()


def test_a_replay_repeats_the_dropout():
    model = build("gpt2").train()

    def gradients(replayed):
        chunked = Chunked(model, conversation(), 10)
        chunked.children = [Child(c.tree, replayed, chunk=c.chunk) for c in chunked.children]
        torch.manual_seed(0)
        coupled_loss(chunked.run()).backward()
        return take_gradients(model)

    assert_same_gradients(gradients(True), gradients(False))


@pytest.mark.parametrize("backward", [False, True])
def test_the_carried_state_is_freed_without_the_garbage_collector(backward):
    model = build("llama")
    chunked = Chunked(model, [request(200, 1)], 50, keep=True)
    coupled_loss(chunked.run()).backward()
    gc.disable()
    try:
        with PeakTracker("cpu") as tracker:
            [output] = chunked.run()
            if backward:
                output.target_logprobs.sum().backward()
            else:
                del output
            left_bytes = tracker.current_bytes
    finally:
        gc.enable()
    assert left_bytes < 50 * 128  # one layer's keys and values for one chunk


WORKLOADS = {
    "long": lambda **fields: [request(1500, 1, **fields)],
    "group": lambda **fields: group(500, [130] * 8, 1, **fields),
    "logits": lambda **fields: [request(900, 1, logits=True, **fields)],
}


@pytest.mark.parametrize(
    ("name", "workload", "options"),
    [
        ("llama", "long", {"keep": True}),
        ("llama", "long", {"heads": True, "folder": True}),
        ("llama", "long", {"no_grad": True}),
        ("llama", "group", {"keep": True}),
        ("llama", "logits", {}),
        ("mistral", "long", {"heads": True}),
        ("mistral", "long", {"no_grad": True}),
    ],
)
def test_the_peak_of_chunks_is_predicted(name, workload, options, tmp_path):
    options = dict(options, folder=tmp_path if options.get("folder") else None)
    no_grad = options.pop("no_grad", None)
    model = build(name, num_hidden_layers=4, max_position_embeddings=2048)
    chunked = Chunked(model, WORKLOADS[workload](no_grad=no_grad), 200, **options)
    predicted = chunked.estimate()
    with PeakTracker("cpu") as tracker:
        tensors = [t for o in chunked.run() for t in (o.target_logprobs, o.logits) if t is not None]
        if not no_grad:
            torch.autograd.backward(tensors, [torch.ones_like(tensor) for tensor in tensors])
    assert 0.99 < predicted.peak_bytes / tracker.peak_bytes < 1.1
