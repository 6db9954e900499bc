"""Trees, padded rows and replays against the plain model, with the device's own kernels."""

import copy

import pytest
import torch

from tests.architectures import ARCHITECTURES, build
from tests.gpu.devices import (
    float32_dropout_may_take_tiles,
    on_cuda_and_once_on_the_cpu,
    on_each_device,
    scale,
    softcaps_take_tiles,
    wide_model,
)
from tests.model.test_architectures import awkward_tree, says_if_padded, with_fresh_rope
from tests.reference import (
    assert_matches_plain_model,
    assert_same_gradients,
    group,
    plain_output,
    request,
    take_gradients,
    train,
)
from trainer_rank import TrainerRank


@softcaps_take_tiles
@on_cuda_and_once_on_the_cpu("name", ARCHITECTURES, "qwen2")
def test_every_architecture_matches(device, name):
    model = build(name).to(device)
    items = [awkward_tree(), request(25, 7, top_k=3, logits=True, hidden_states=True)]
    plain = with_fresh_rope if name == "llama_dynamic_rope" else plain_output
    with says_if_padded(name), torch.backends.cudnn.flags(allow_tf32=False):
        assert_matches_plain_model(model, TrainerRank(model), items, plain=plain)


def logprobs_and_gradient(model, outputs):
    logprobs = torch.cat([output.target_logprobs for output in outputs])
    logprobs.mean().backward()
    gradient = torch.cat([part.flatten().float() for part in take_gradients(model).values()])
    return logprobs.detach().float(), gradient


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_in_16_bits_a_tree_errs_little_more_than_the_plain_model(device, dtype):
    model = wide_model(device, dtype)
    twin = copy.deepcopy(model).float()
    requests = group(37 * scale(device), [1, 9, 30 * scale(device), 77], 1)
    true = logprobs_and_gradient(twin, [plain_output(twin, asked) for asked in requests])
    plain = logprobs_and_gradient(model, [plain_output(model, asked) for asked in requests])
    ours = logprobs_and_gradient(model, TrainerRank(model).forward(requests))
    for found, peer, expected in zip(ours, plain, true, strict=True):
        assert (found - expected).norm() <= 1.5 * (peer - expected).norm()


def assert_a_replay_draws_the_forwards_dropout(device, dtype, tolerance):
    model = wide_model(device, dtype, lora=True, attention_dropout=0.2).train()
    requests = [request(60 * scale(device), seed) for seed in range(6)]
    rank = TrainerRank(model, max_child_tokens=1, recompute="model")
    torch.manual_seed(0)
    [kept] = train(rank, [requests])
    expected = take_gradients(model)

    rank.memory_budget = kept.estimated_required_bytes * 2 // 3
    torch.manual_seed(0)
    [replayed] = train(rank, [requests])
    assert replayed.replayed_count > 0 == kept.replayed_count
    assert_same_gradients(take_gradients(model), expected, tolerance)


@float32_dropout_may_take_tiles
@on_each_device
def test_a_replay_draws_the_forwards_dropout(device):
    assert_a_replay_draws_the_forwards_dropout(device, torch.float32, 1e-4)


@on_each_device
def test_a_replay_draws_flash_attentions_dropout(device):
    """Its backward adds in no fixed order, so two runs round differently."""
    assert_a_replay_draws_the_forwards_dropout(device, torch.bfloat16, 0.03)
