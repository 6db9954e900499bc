"""Each case of the attention back ends, and each family of models, against the plain model.

Heads have their real widths, and sequences and windows are longer than a kernel's blocks. An
unexpected fall to a slower path warns, and so fails the test.
"""

import copy

import pytest
import torch

from tests.architectures import build
from tests.gpu.devices import (
    float32_dropout_may_take_tiles,
    on_cuda_and_once_on_the_cpu,
    on_each_device,
    scale,
    softcaps_take_tiles,
)
from tests.gpu.test_packing import logprobs_and_gradient
from tests.model.test_architectures import says_if_padded
from tests.reference import group, plain_output, request
from trainer_rank import TrainerRank

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
WINDOW = dict(head_dim=64, sliding_window=150)
LATENT = dict(qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, first_k_dense_replace=2)
ATTENTION = {
    "grouped heads": ("qwen3", dict(head_dim=128)),
    "window": ("mistral", WINDOW),
    "sinks": ("gpt_oss", WINDOW | dict(num_local_experts=2)),  # every token goes to both experts
    "softcap": ("gemma2", WINDOW | dict(query_pre_attn_scalar=64)),
    "head size 256": ("gemma3_text", WINDOW | dict(head_dim=256, query_pre_attn_scalar=256)),
    "head size 512": ("llama", dict(head_dim=512)),
    "unequal widths": ("deepseek_v3", LATENT),
}
EXPERTS = {
    "qwen3_moe": dict(head_dim=64, num_experts=8),
    "gpt_oss": WINDOW,
    "llama4_no_temp": dict(head_dim=64, attention_chunk_size=150),
    "qwen3_next": {},
}
HYBRIDS = ["qwen3_5_text", "falcon_h1", "lfm2"]


def model_on(device, dtype, name, overrides):
    model = build(name, max_position_embeddings=4096, **overrides)
    with torch.no_grad():  # `build` scales the weights for a width of 32
        for weight in (p for p in model.parameters() if p.ndim == 2):
            weight.mul_(min(1, 32 / weight.shape[1]) ** 0.5)
    return model.to(device, dtype)


def forest(**fields):
    """A group, two that fork again after its prompt's start, and a sequence of its own."""
    requests = [*group(290, [2, 9, 140], 1, **fields), *group(70, [30, 1], 1, **fields)]
    return [*requests, request(131, 7, **fields)]


def results(model, name, requests, trained=None):
    """For the logprobs and then the gradient: ours, the plain model's, and its own in float32."""
    with torch.backends.cudnn.flags(allow_tf32=False):
        true = plain = logprobs_and_gradient(
            model, [plain_output(model, asked) for asked in requests]
        )
        if model.dtype != torch.float32:
            twin = copy.deepcopy(model).float()
            true = logprobs_and_gradient(twin, [plain_output(twin, asked) for asked in requests])
        with says_if_padded(name):
            trained = trained or model
            ours = logprobs_and_gradient(trained, TrainerRank(trained).forward(requests))
    return zip(ours, plain, true, strict=True)


def relative_errors(ours, plain, true):
    return [float((found - true).norm() / true.norm()) for found in (ours, plain)]


def assert_as_exact_as_plain(model, name, requests, trained=None):
    """In 16 bits, our error against float32 may exceed the plain model's own by a half."""
    for values in results(model, name, requests, trained):
        error, plain_error = relative_errors(*values)
        assert error <= max(1.5 * plain_error, 1e-4)


@softcaps_take_tiles
@on_cuda_and_once_on_the_cpu("case", ATTENTION, "window")
@DTYPES
def test_attention_over_a_tree(device, dtype, case):
    name, overrides = ATTENTION[case]
    assert_as_exact_as_plain(model_on(device, dtype, name, overrides), name, forest())


@on_cuda_and_once_on_the_cpu("case", ["grouped heads", "sinks"], "sinks")
@DTYPES
def test_a_long_prompt_with_short_completions(device, dtype, case):
    """Its keys are too many to gather for each completion, so attention takes two calls."""
    name, overrides = ATTENTION[case]
    requests = group(130 * scale(device), range(2, 26), 1)
    assert_as_exact_as_plain(model_on(device, dtype, name, overrides), name, requests)


@on_cuda_and_once_on_the_cpu("name", HYBRIDS, "lfm2")
def test_hybrids_in_bfloat16(device, name):
    assert_as_exact_as_plain(model_on(device, torch.bfloat16, name, {}), name, forest())


@on_cuda_and_once_on_the_cpu("name", EXPERTS, "qwen3_moe")
def test_experts_in_bfloat16(device, name):
    """Rounding sends a few tokens to other experts, by chance, and each is a large error. So nine
    tokens in ten are judged, and the gradient has room for the others."""
    model = model_on(device, torch.bfloat16, name, EXPERTS[name])
    requests = [*forest(), *(request(250, seed) for seed in range(20, 24))]
    (ours, plain, true), gradients = results(model, name, requests)
    error, plain_error = (float((found - true).abs().quantile(0.9)) for found in (ours, plain))
    assert error <= 1.5 * plain_error
    error, plain_error = relative_errors(*gradients)
    assert error <= max(2 * plain_error, 0.15)


@pytest.mark.gpu
def test_compiled_layers():
    name, overrides = ATTENTION["grouped heads"]
    model = model_on("cuda", torch.bfloat16, name, overrides)
    compiled = copy.deepcopy(model)
    for layer in compiled.model.layers:
        layer.compile(fullgraph=True)
    assert_as_exact_as_plain(model, name, forest(), compiled)


def with_dropout(device, dtype):
    overrides = dict(head_dim=64, num_hidden_layers=1, attention_dropout=0.4)
    torch.manual_seed(0)
    return model_on(device, dtype, "llama", overrides).train()


@float32_dropout_may_take_tiles
@on_each_device
@DTYPES
def test_dropout_moves_the_outputs_as_far_as_in_the_plain_model(device, dtype):
    @torch.no_grad()
    def hidden(run):
        return torch.cat([output.hidden_states for output in run()]).float()

    def plain():
        return [plain_output(model, asked) for asked in requests]

    model, requests = with_dropout(device, dtype), forest(hidden_states=True)
    rank = TrainerRank(model)
    ours = torch.stack([hidden(lambda: rank.forward(requests)) for _ in range(4)])
    theirs = torch.stack([hidden(plain) for _ in range(4)])
    model.eval()
    distances = [float((found - hidden(plain)).norm(dim=-1).mean()) for found in (ours, theirs)]
    assert distances[0] == pytest.approx(distances[1], rel=0.1)


@float32_dropout_may_take_tiles
@on_each_device
@DTYPES
def test_backward_drops_what_the_forward_dropped(device, dtype):
    """Attention's output is `A @ v`, so the gradient of half its square is `A.T @ A @ v`."""
    model, seen = with_dropout(device, dtype), {}
    attention = model.model.layers[0].self_attn
    attention.v_proj.register_forward_hook(lambda *call: seen.update(v=call[2]))
    attention.o_proj.register_forward_pre_hook(lambda _, args: seen.update(out=args[0]))
    TrainerRank(model).forward(forest())
    square = seen["out"].float().square().sum()
    [gradient] = torch.autograd.grad(square / 2, seen["v"])
    assert (gradient.float() * seen["v"]).sum().item() == pytest.approx(square.item(), rel=0.01)
