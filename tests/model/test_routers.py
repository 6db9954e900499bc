"""`router_logits=True`, against transformers' own router logits and its auxiliary loss."""

import pickle
from dataclasses import replace

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tests.architectures import build
from tests.model.test_architectures import awkward_tree, says_if_padded
from tests.reference import (
    assert_matches_plain_model,
    assert_same_gradients,
    coupled_loss,
    group,
    plain_output,
    request,
    take_gradients,
    tokens,
    train,
    unchunkable,
    with_lora,
)
from trainer_rank import ForwardInput, PeakTracker, TrainerRank, TrainerRankRuntimeSupportError
from trainer_rank.integrations import from_padded, to_padded
from trainer_rank.model.routers import has_routers

FAMILIES = ["mixtral", "qwen3_moe", "gpt_oss", "qwen3_next"]


def halved(model, items):
    """A rank with half of the memory that `items` would take."""
    [stats] = train(TrainerRank(model), items)
    model.zero_grad()
    return TrainerRank(model, memory_budget=stats.estimated_required_bytes // 2)


@pytest.mark.parametrize("name", FAMILIES)
def test_router_logits_and_their_gradients_match(name):
    model = build(name)
    item = [replace(sample, router_logits=i != 1) for i, sample in enumerate(awkward_tree())]
    item.append(request(9, 7, router_logits=True, output_mask=torch.arange(9) % 3 == 1))
    with says_if_padded(name):
        assert_matches_plain_model(model, TrainerRank(model), [item])


@pytest.mark.parametrize("replay", [False, True], ids=["live", "replayed"])
def test_the_routers_loss_alone_is_that_of_the_padded_batch(replay):
    model, prompt = build("mixtral"), tokens(40, 0)
    ids = torch.stack([torch.cat([prompt, tokens(90, i + 1)]) for i in range(6)])
    mask = torch.arange(130) < torch.tensor([130, 45, 120, 130, 110, 125])[:, None]
    expected = model(ids, attention_mask=mask, output_router_logits=True).aux_loss
    expected.backward()
    gradients = take_gradients(model)

    requests = from_padded(ids, mask, router_logits=True)
    rank = halved(model, [requests]) if replay else TrainerRank(model)
    for batch in rank.forward_micro_batches([requests]):
        layers = to_padded(batch.outputs[0], mask).router_logits.flatten(0, 1).unbind(1)
        found = load_balancing_loss_func(layers, 4, 2, mask)
        found.backward()
    stats = batch.stats
    assert stats.replayed_count if replay else stats.packed_tokens < stats.logical_tokens
    torch.testing.assert_close(found, expected)
    assert_same_gradients(take_gradients(model), gradients)


@pytest.mark.parametrize("wrapped", [False, True], ids=["transformers", "checkpoint_wrapper"])
@pytest.mark.parametrize("reentrant", [False, True], ids=["not reentrant", "reentrant"])
def test_checkpointed_layers_that_are_replayed_give_the_routers_gradient(reentrant, wrapped):
    model, item = build("mixtral"), group(20, [110] * 6, 1, router_logits=True)
    coupled_loss([plain_output(model, sample) for sample in item]).backward()
    expected = take_gradients(model)
    if wrapped:
        kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
        for index, layer in enumerate(model.model.layers):
            model.model.layers[index] = checkpoint_wrapper(layer, kind)
    else:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    [finest] = train(TrainerRank(model, max_child_tokens=1, recompute="model"), [item])
    model.zero_grad()
    rank = TrainerRank(
        model, memory_budget=0.9 * finest.estimated_required_bytes, recompute="model"
    )
    for batch in rank.forward_micro_batches([item]):
        coupled_loss(batch.outputs).backward()
    assert batch.stats.replayed_count
    found = take_gradients(model).items()
    unwrapped = {name.replace("_checkpoint_wrapped_module.", ""): grad for name, grad in found}
    assert_same_gradients(unwrapped, expected)


@pytest.mark.parametrize(
    "on_router", [{"target_parameters": ["gate.weight"]}, {"modules_to_save": ["gate"]}], ids=str
)
def test_a_router_with_an_adapter_gives_each_requests_own_logits(on_router):
    model = with_lora(build("qwen3_moe"), target_modules=["q_proj"], **on_router)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter *= 1.5 if "modules_to_save" in name else 1
    item = group(9, [5, 7], 1, router_logits=True)
    item.append(replace(item[0], adapter=None, no_grad=True))
    assert_matches_plain_model(model, TrainerRank(model), [item])


@pytest.mark.parametrize("mode", ["kept", "replayed", "chunked", "no_grad"])
def test_router_logits_that_outweigh_the_model_are_predicted(mode):
    model = with_lora(build("mixtral", num_local_experts=128), target_modules=["q_proj"])
    fields = {"router_logits": True, "no_grad": mode == "no_grad"}
    is_tight = mode in ("replayed", "chunked")
    item = group(30, [120] * 8, 1, **fields) if is_tight else group(200, [9] * 8, 1, **fields)
    recompute = "model" if is_tight else "auto"  # or one recomputed layer would do
    rank = TrainerRank(unchunkable(model) if mode == "replayed" else model, recompute=recompute)
    [stats] = train(rank, [item])
    if is_tight:
        rank.reset_profile()
        rank.memory_budget = 0.6 * stats.estimated_required_bytes
        train(rank, [request(9, 0, **fields)])
    with PeakTracker("cpu") as tracker:
        for batch in rank.forward_micro_batches([item]):
            outputs = [output.router_logits for output in batch.outputs[0]]
            if mode != "no_grad":
                sum((2 * logits).sum() for logits in outputs).backward()
    assert bool(batch.stats.replayed_count) == is_tight
    assert bool(batch.stats.chunk_count) == (mode == "chunked")
    assert sum(logits.nbytes for logits in outputs) > tracker.peak_bytes / 8
    assert 0.75 <= tracker.peak_bytes / batch.stats.estimated_required_bytes <= 0.95


def test_no_hook_is_left_on_the_model_and_no_warning_is_given():
    model = build("mixtral")
    TrainerRank(model).forward(request(9, 0, router_logits=True))
    assert pickle.dumps(model)  # transformers' own hooks cannot be pickled
    model.config.output_router_logits = True
    assert TrainerRank(model).forward(request(9, 0, router_logits=True)).router_logits.shape == (
        9,
        2,
        4,
    )


def test_a_model_without_routers_is_refused_at_the_call():
    dense = build("qwen3_moe", mlp_only_layers=[0, 1])
    assert has_routers(with_lora(build("qwen3_moe"), target_modules=["q_proj"]))
    for model in (build("llama"), dense):
        assert not has_routers(model)
        with pytest.raises(ValueError, match=r"inputs\[1\].*has no router"):
            TrainerRank(model).forward_micro_batches(
                [request(5, 0), request(5, 1, router_logits=True)]
            )
    with pytest.raises(TypeError, match="router_logits must be True or False"):
        TrainerRank(dense).forward(ForwardInput(input_tokens=[1], router_logits=1))


def test_routers_that_would_get_no_gradient_are_refused():
    model = build("mixtral")
    mlp = model.model.layers[0].mlp
    mlp.forward = torch.no_grad()(mlp.forward)
    with pytest.raises(TrainerRankRuntimeSupportError, match="run without gradients"):
        TrainerRank(model).forward(request(9, 0, router_logits=True))
