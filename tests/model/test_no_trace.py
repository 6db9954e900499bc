"""What is run to measure a model leaves its state, its mode and the user's tensors alone."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.nn.functional import normalize

from tests.architectures import VOCAB, build
from tests.reference import (
    assert_matches,
    assert_matches_plain_model,
    coupled_loss,
    group,
    plain_results,
    request,
    train,
    with_lora,
)
from trainer_rank import TrainerRank

ITEMS = [group(20, [5, 7], 1), request(30, 2)]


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


def steer(model, vector):
    model.model.layers[0].mlp.register_forward_hook(lambda _m, _a, out: out + vector)


def steer_by_a_function(model, vector):
    class Add(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, v: x + v)
        backward = staticmethod(lambda ctx, grad: (grad, grad.sum((0, 1))))

    model.model.layers[1].register_forward_hook(lambda _m, _a, out: Add.apply(out, vector))


def temper(model, vector):
    model.lm_head.register_forward_hook(lambda _m, _a, logits: logits / vector[0].exp())


def steer_inside_a_reentrant_checkpoint(model, vector):
    steer(model, vector)
    wrap = functools.partial(checkpoint_wrapper, checkpoint_impl=CheckpointImpl.REENTRANT)
    model.model.layers[0] = wrap(model.model.layers[0])


@pytest.mark.parametrize(
    "attach", [steer, steer_by_a_function, temper, steer_inside_a_reentrant_checkpoint]
)
def test_a_trained_tensor_outside_the_model_gets_only_its_own_gradient(attach):
    model, vector, calls = build("llama"), nn.Parameter(torch.linspace(-0.3, 0.2, 32)), []
    attach(model, vector)
    expected = plain_results(model, ITEMS)
    wanted = vector.grad.clone()
    vector.register_hook(calls.append)
    stats = assert_matches(model, TrainerRank(model), ITEMS, *expected)
    torch.testing.assert_close(vector.grad, 2 * wanted, atol=1e-5, rtol=1e-4)
    assert len(calls) == len(stats)


def test_the_probe_of_recomputed_layers_does_not_reach_it_either():
    model, vector = build("llama", num_hidden_layers=6), nn.Parameter(torch.linspace(-1, 1, 32))
    steer(model, vector)
    rank, items = TrainerRank(model), [request(200, 0)]
    [whole] = train(rank, items)
    wanted, vector.grad = vector.grad, None
    rank.memory_budget = whole.estimated_required_bytes // 2
    [tight] = train(rank, items)
    assert tight.recomputed_layers or tight.chunk_count
    torch.testing.assert_close(vector.grad, wanted, atol=1e-4, rtol=1e-4)


def test_a_graph_that_the_user_made_before_the_call_is_still_whole():
    model, source = build("llama"), nn.Parameter(torch.linspace(-1, 1, 32))
    vectors = []
    model.model.layers[0].register_forward_hook(lambda _m, _a, out: out + vectors[-1])
    vectors.append(source.tanh() * source)
    expected = plain_results(model, [request(30, 0)])
    wanted, source.grad = source.grad, None
    vectors.append(source.tanh() * source)
    assert_matches(model, TrainerRank(model), [request(30, 0)], *expected)
    torch.testing.assert_close(source.grad, wanted)


def test_a_steering_vector_trains_in_a_frozen_model():
    model, vector = build("llama").requires_grad_(False), nn.Parameter(torch.zeros(32))
    steer(model, vector)
    plain_results(model, ITEMS)
    wanted, vector.grad = vector.grad, None
    rank = TrainerRank(model)
    for batch in rank.forward_micro_batches(ITEMS):
        sum(map(coupled_loss, batch.outputs)).backward()
    torch.testing.assert_close(vector.grad, wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "llama_dynamic_rope"])
def test_every_forward_is_in_the_users_train_mode_and_gradient_mode(name, training):
    model, seen = build(name).train(training), set()
    for module in model.model.layers[1].mlp.up_proj, model.model.norm:
        module.register_forward_pre_hook(lambda m, x: seen.add((m.training, x[0].requires_grad)))
    rank = TrainerRank(model)
    for batch in rank.forward_micro_batches([request(20, 0, hidden_states=True)]):
        rank.map_logits(lambda x: x.logsumexp(-1), batch.outputs[0].hidden_states).sum().backward()
    assert seen == {(training, True)}


def test_dropout_and_noise_neither_stop_sharing_nor_use_up_random_numbers():
    model = with_lora(build("mixtral", attention_dropout=0.3, router_jitter_noise=0.1))
    model.train().get_input_embeddings().register_forward_hook(
        lambda _m, _a, out: nn.functional.dropout(out, 0.2) + 0.1 * torch.randn_like(out)
    )
    rank, gradients = TrainerRank(model), []
    for _ in range(2):  # the first is with the self-check and the probes
        torch.manual_seed(0)
        [stats] = train(rank, ITEMS[:1])
        assert stats.packed_tokens < stats.logical_tokens
        gradients.append([p.grad for p in model.parameters() if p.grad is not None])
        model.zero_grad()
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("training", [True, False])
def test_four_bit_weights_are_not_repacked_for_inference(training, tmp_path):
    """bitsandbytes does that, for good, on a CPU with AVX512-BF16. They then have no backward."""
    from bitsandbytes.nn import Linear4bit
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    build("llama", hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)

    def load():
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, device_map="cpu", dtype=torch.float32
        )
        model.enable_input_require_grads()
        for layer in model.modules():
            if isinstance(layer, Linear4bit):
                layer.support_avx512bf16_for_cpu = True  # whatever this machine has
        return with_lora(model).train(training)

    model = load()
    assert_matches_plain_model(model, TrainerRank(model), ITEMS, twin=load())
    states = [m.weight.quant_state for m in model.modules() if isinstance(m, Linear4bit)]
    assert states and not any(getattr(state, "packing_format_for_cpu", False) for state in states)
