"""Statistics, supports and a float32 head through `TrainerRank`, against the plain model."""

import copy

import pytest
import torch

from tests.architectures import VOCAB, build
from tests.head.test_details import assert_details, expected_details, support
from tests.reference import (
    assert_same_gradients,
    group,
    request,
    take_gradients,
    train,
    with_lora,
)
from trainer_rank import PeakTracker, TrainerRank
from trainer_rank.head.module import is_plain_linear, project_in_float32, tile_rows
from trainer_rank.inputs import DetailedInput
from trainer_rank.requests import STATISTICS

GIB = 2**30
MODELS = {
    "plain head": lambda: build("llama"),
    "softcap": lambda: build("gemma2"),
    "adapter on the head": lambda: with_lora(
        build("llama", tie_word_embeddings=False), target_modules=["q_proj", "lm_head"]
    ),
}


def with_everything(asked):
    ids = support(len(asked.input_tokens), vocabulary=VOCAB)
    return DetailedInput(**vars(asked), statistics=STATISTICS, support_tokens=ids)


@pytest.mark.parametrize("replayed", [False, True], ids=["loose", "replayed"])
@pytest.mark.parametrize("name", MODELS)
def test_a_group_that_shares_its_prompt(name, replayed):
    model = MODELS[name]()
    item = list(map(with_everything, group(20, [100, 110, 120, 130], 0, temperature=0.8)))
    expected = [
        expected_details(model(asked.input_tokens[None]).logits[0], asked) for asked in item
    ]
    sum(wanted["target_logprobs"].sum() for wanted in expected).square().backward()
    gradients = take_gradients(model)

    budget = None
    if replayed:
        [whole] = train(TrainerRank(model), [item])
        budget = whole.estimated_required_bytes * 7 // 10
        model.zero_grad()
    with PeakTracker("cpu") as tracker:
        for batch in TrainerRank(model, memory_budget=budget).forward_micro_batches([item]):
            sum(output.target_logprobs.sum() for output in batch.outputs[0]).square().backward()
    for output, wanted in zip(batch.outputs[0], expected, strict=True):
        assert_details(output, wanted, STATISTICS, 1e-4)
    assert_same_gradients(take_gradients(model), gradients)
    assert (batch.stats.replayed_count > 0) == replayed
    assert budget is None or tracker.peak_bytes <= budget


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["autocast", "16 bits"])
def test_a_float32_head_is_fused_and_ignores_autocast(dtype):
    model = build("llama", tie_word_embeddings=False).to(dtype)
    project_in_float32(model.lm_head.float())
    model = copy.deepcopy(model)
    assert is_plain_linear(model.lm_head)
    asked, rank = request(40, 0, hidden_states=True, logits=True), TrainerRank(model)
    with torch.autocast("cpu", torch.bfloat16):
        output = rank.forward(asked)
        mapped = rank.map_logits(lambda logits: logits, output.hidden_states)
        called = model.lm_head(output.hidden_states)
    weight = model.lm_head.weight
    logits = output.hidden_states.detach().float() @ weight.T
    for found in (output.logits, mapped, called):
        torch.testing.assert_close(found, logits)
    expected = logits.log_softmax(1).gather(1, asked.target_tokens[:, None]).sum()
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, weight) for loss in (output.target_logprobs.sum(), expected))
    )


def test_only_a_linear_layer_can_be_a_float32_head():
    with pytest.raises(TypeError, match=r"plain nn\.Linear; found Identity"):
        project_in_float32(torch.nn.Identity())


@pytest.mark.parametrize(
    ("device", "limit_gib", "rows"),
    [("cuda", 77, 1024), ("cuda", 40, 512), ("cuda", 20, 256), ("cuda", 2, 110), ("cpu", 77, 13)],
)
def test_a_module_heads_tile_follows_the_limit_on_a_gpu(device, limit_gib, rows):
    assert tile_rows(151_936, torch.device(device), limit_gib * GIB) == rows
