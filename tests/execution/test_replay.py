"""Replayed children: their results, their memory, and changes that a replay must refuse."""

import gc
import itertools

import pytest
import torch

from tests.architectures import build
from tests.reference import (
    assert_matches_plain_model,
    assert_same_gradients,
    coupled_loss,
    plain_output,
    request,
    take_gradients,
    train,
    unchunkable,
    with_lora,
)
from trainer_rank import (
    PeakTracker,
    TrainerRank,
    TrainerRankMemoryError,
    TrainerRankRuntimeSupportError,
)
from trainer_rank.testing import cpu_memory_limit
from trainer_rank.utils.device import Download

# Of one length, so that children run in one order whether or not they are replayed.
GROUP = [request(130, i) for i in range(8)]


def where_three_fit(model, **options):
    [three] = train(TrainerRank(model), [GROUP[:3]])
    model.zero_grad()
    return TrainerRank(model, memory_budget=three.estimated_required_bytes, **options)


@pytest.mark.parametrize("lora", [False, True])
def test_a_group_of_eight_where_three_graphs_fit(lora):
    model = with_lora(build("llama")) if lora else build("llama")
    rank = where_three_fit(model)
    with PeakTracker("cpu") as tracker:
        train(rank, [GROUP])
    assert tracker.peak_bytes <= rank.memory_budget
    model.zero_grad()
    [stats] = assert_matches_plain_model(model, rank, [GROUP])
    assert 5 / 8 <= stats.replayed_count / stats.subforward_count <= 6 / 8


@pytest.mark.parametrize("autocast", [False, True])
def test_a_replay_restores_dropout_train_mode_and_autocast_and_then_the_callers(autocast):
    model = with_lora(build("llama", attention_dropout=0.2), lora_dropout=0.3).train()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        ranks = TrainerRank(model, max_child_tokens=1), where_three_fit(model, max_child_tokens=1)
    results = []
    for rank in ranks:
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            batch = next(rank.forward_micro_batches([GROUP]))
        model.eval()
        random_state = torch.get_rng_state()
        coupled_loss(batch.outputs).backward()
        assert torch.equal(random_state, torch.get_rng_state())
        assert not any(module.training for module in model.modules())
        results.append(take_gradients(model.train()))
    assert batch.stats.replayed_count > 0
    assert_same_gradients(*results, 1e-6)


def test_retain_graph_and_autograd_grad():
    model = build("llama")
    coupled_loss(TrainerRank(model).forward(GROUP)).backward()
    expected = take_gradients(model)
    loss = coupled_loss(where_three_fit(model).forward(GROUP))
    found = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    assert_same_gradients(dict(zip(expected, found, strict=True)), expected)
    loss.backward()
    assert_same_gradients(take_gradients(model), expected)


def test_weights_changed_before_a_replay_raise():
    model = build("llama")
    outputs = where_three_fit(model).forward(GROUP)
    with torch.no_grad():
        model.model.embed_tokens.weight.add_(1)
    with pytest.raises(RuntimeError, match=r"embed_tokens\.weight changed"):
        coupled_loss(outputs).backward()


def test_a_fused_optimizers_step_before_a_replay_raises():
    model = with_lora(build("llama"))
    rank = where_three_fit(model)
    train(rank, GROUP[:1])
    outputs = rank.forward(GROUP)
    torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True).step()
    with pytest.raises(RuntimeError, match="changed between a replayed child's forward"):
        coupled_loss(outputs[0]).backward()


def test_switching_adapters_before_backward_does_not_reach_the_replay():
    model = with_lora(with_lora(build("llama")), "other", seed=1)
    model.set_adapter("default")
    coupled_loss(TrainerRank(model).forward(GROUP)).backward()
    expected = take_gradients(model)
    outputs = where_three_fit(model).forward(GROUP)
    model.set_adapter("other")
    for name in expected:  # which PEFT has just frozen
        model.get_parameter(name).requires_grad_(True)
    coupled_loss(outputs).backward()
    assert model.active_adapters == ["other"]
    assert_same_gradients(take_gradients(model), expected)


def test_probes_leave_gradients_hooks_buffers_and_random_state_alone():
    model = build("qwen2", attention_dropout=0.5).train()
    model.register_buffer("calls", torch.zeros(()))
    model.register_buffer("history", torch.zeros(100_000))

    def count(module, _):
        module.calls = module.calls + 1
        module.history.add_(1)

    model.register_forward_pre_hook(count)
    fired = []
    for parameter in model.parameters():
        parameter.register_hook(fired.append)
    rank = TrainerRank(model)
    outputs = []
    for _ in ("cold", "warm"):
        torch.manual_seed(0)
        outputs.append(rank.forward(GROUP[0]).target_logprobs)
    assert torch.equal(*outputs)
    assert model.calls == model.history[-1] == 2
    assert not fired
    assert not take_gradients(model)


def with_the_smallest_plan(model, item):
    """A rank that replays whole requests with their heads. Chunks would take less, so this takes
    them from the model. If the model has checkpointing of its own, that stays in force."""
    unchunkable(model)
    recompute = "model" if model.get_decoder().gradient_checkpointing else "auto"
    gc.collect()
    with pytest.raises(TrainerRankMemoryError, match="does not fit") as caught:
        TrainerRank(model, memory_budget=400_000, recompute=recompute).forward(item)
    return TrainerRank(model, memory_budget=caught.value.predicted_peak_bytes, recompute=recompute)


def scores(outputs):
    return torch.stack([output.target_logprobs.mean() for output in outputs])


def contrastive(outputs):
    pooled = torch.stack([output.hidden_states.mean(0) for output in outputs])
    return (pooled[:4] @ pooled[4:].T).log_softmax(1).diag().sum()


LOSSES = {
    "dpo": lambda outputs: torch.nn.functional.logsigmoid(scores(outputs).diff()[::2]).sum(),
    "listwise": lambda outputs: scores(outputs).logcumsumexp(0).sum(),
    "contrastive": contrastive,
    "ignores most": lambda outputs: scores(outputs[::7]).prod(),
}


@pytest.mark.parametrize(
    ("name", "checkpointing"),
    [
        *((name, None) for name in LOSSES),
        *zip(LOSSES, ["reentrant", "not reentrant"] * 2, strict=True),
    ],
)
def test_coupled_losses_are_exact_in_the_smallest_plan(name, checkpointing):
    model, loss = with_lora(build("qwen2")).train(), LOSSES[name]
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    item = [request(200, i, hidden_states=True, top_k=20) for i in range(8)]
    loss([plain_output(model, sequence) for sequence in item]).backward()
    expected = take_gradients(model)
    rank = with_the_smallest_plan(model, item)
    budget, rank.memory_budget = rank.memory_budget, None
    with cpu_memory_limit(budget), PeakTracker("cpu") as tracker:
        for batch in rank.forward_micro_batches([item]):
            assert tracker.current_bytes < 1.4 * 8 * 200 * (4 + 4 * 32 + 12 * 20)  # the outputs
            loss(batch.outputs[0]).backward()
    assert batch.stats.replayed_count >= 7
    assert_same_gradients(take_gradients(model), expected)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_in_the_smallest_plan_a_child_keeps_nothing_but_its_outputs(checkpointing):
    model = with_lora(build("llama")).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    retained = []
    for count in (16, 32):  # the last child is kept either way
        item = [request(130, i) for i in range(count)]
        rank = with_the_smallest_plan(model, item)
        with PeakTracker("cpu") as tracker:
            outputs = rank.forward(item)
        retained.append(tracker.current_bytes)
        del outputs
    assert 1 <= (retained[1] - retained[0]) / (16 * 130 * 4) < 1.3


def twice(outputs):
    coupled_loss(outputs).backward(retain_graph=True)
    coupled_loss(outputs).backward()


UNTIDY = {
    "one backward for each": lambda outputs: [
        output.target_logprobs.sum().backward() for output in outputs
    ],
    "retains its graph": twice,
}


@pytest.mark.parametrize("body", UNTIDY.values(), ids=UNTIDY)
def test_a_replay_has_its_room_though_backward_has_not_freed_the_other_children(body):
    model = with_lora(build("llama"))
    body([plain_output(model, sequence) for sequence in GROUP])
    expected = take_gradients(model)
    rank = where_three_fit(model, max_child_tokens=1)
    with cpu_memory_limit(rank.memory_budget):
        for batch in rank.forward_micro_batches([GROUP]):
            body(batch.outputs[0])
    assert batch.stats.replayed_count == 5
    assert_same_gradients(take_gradients(model), expected)


def test_a_kept_child_still_notices_a_weight_that_changed_in_place():
    model = build("llama")
    outputs = where_three_fit(model).forward(GROUP)
    with torch.no_grad():
        model.model.norm.weight.add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        coupled_loss(outputs).backward()


def test_a_forward_that_does_not_repeat_itself_raises():
    model = build("llama")
    outputs = where_three_fit(model).forward(GROUP)
    with (
        model.model.norm.register_forward_hook(lambda _m, _a, out: out.tanh()),
        pytest.raises(TrainerRankRuntimeSupportError, match="did not repeat its forward"),
    ):
        coupled_loss(outputs).backward()


def test_an_adapter_that_is_a_parametrization_is_not_taken_for_a_changed_weight():
    model = with_lora(build("qwen3_moe"), target_parameters=["mlp.experts.down_proj"])
    [stats] = assert_matches_plain_model(model, where_three_fit(model), [GROUP])
    assert stats.replayed_count


def test_the_callers_saved_tensor_hooks_also_hold_what_a_replay_saves():
    model = with_lora(build("llama"))
    coupled_loss(TrainerRank(model).forward(GROUP)).backward()
    expected, packed = take_gradients(model), []
    rank = where_three_fit(model)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: packed.append(1) or [tensor.detach()], lambda box: box[0]
    ):
        outputs = rank.forward(GROUP)
    in_forward = len(packed)
    coupled_loss(outputs).backward()
    assert len(packed) > in_forward
    assert_same_gradients(take_gradients(model), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_draws_its_dropout_again(reentrant):
    model = with_lora(build("llama", attention_dropout=0.2), lora_dropout=0.3).train()
    results = []
    for _ in ("plain", "checkpointed"):
        torch.manual_seed(0)
        loss = coupled_loss(TrainerRank(model, recompute="model").forward(GROUP))
        random_state = torch.get_rng_state()
        loss.backward()
        assert torch.equal(random_state, torch.get_rng_state())
        results.append(take_gradients(model))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(*results, 1e-6)


def write_one_embedding(model):
    model.get_input_embeddings().weight.data[GROUP[0].input_tokens[5]] *= -1


def scale_a_frozen_matrix(model):
    model.get_base_model().model.layers[1].mlp.down_proj.weight.data.mul_(1.01)


def write_a_buffer(model):
    model.get_base_model().model.rotary_emb.inv_freq.mul_(2)


def change_an_attribute(model):
    model.get_base_model().model.layers[0].mlp.up_proj.scaling["default"] *= 2


@pytest.mark.parametrize(
    "change", [write_one_embedding, scale_a_frozen_matrix, write_a_buffer, change_an_attribute]
)
def test_a_change_that_no_counter_sees_raises_in_the_replay(change):
    model = with_lora(build("llama"))
    outputs = where_three_fit(model).forward(GROUP)
    change(model)
    with pytest.raises(RuntimeError, match="changed between the forward and its backward"):
        coupled_loss(outputs).backward()


def test_a_frozen_head_written_through_data_raises_when_the_head_is_replayed():
    model = with_lora(build("llama"))
    item = [request(200, i, top_k=20) for i in range(8)]
    rank = with_the_smallest_plan(model, item)
    outputs = rank.forward(item)
    model.get_output_embeddings().weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="changed between the forward and its backward"):
        coupled_loss(outputs).backward()


def step_a_fused_optimizer(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    for parameter in trained:
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(trained, lr=1e-7, fused=True).step()  # too little for a checksum to show


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [(step_a_fused_optimizer, r"lora_A\.default\.weight changed"), (write_a_buffer, "differ")],
)
def test_a_device_that_lags_is_waited_for_only_when_backward_ends(
    monkeypatch, change, message, reentrant
):
    model = with_lora(build("llama")).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    item = [request(200, i, top_k=20) for i in range(8)]
    rank = with_the_smallest_plan(model, item)
    events, arrays = [], Download.arrays
    monkeypatch.setattr(Download, "has_arrived", lambda _: False)
    monkeypatch.setattr(Download, "arrays", lambda self: events.append("wait") or arrays(self))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda _: events.append("gradient"))
    coupled_loss(rank.forward(item)).backward()
    assert [event for event, _ in itertools.groupby(events)] == ["gradient", "wait"]

    outputs = rank.forward(item)
    change(model)
    with pytest.raises(RuntimeError, match=message):
        coupled_loss(outputs).backward()
