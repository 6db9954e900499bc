import pytest
import torch

from tests.architectures import build
from tests.reference import (
    assert_matches_plain_model,
    assert_same_gradients,
    coupled_loss,
    request,
    take_gradients,
    train,
    with_lora,
)
from trainer_rank import PeakTracker, TrainerRank

# Longest first, so that children run in one order whether or not they are replayed.
GROUP = [request(130 - i, i) for i in range(8)]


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
    assert 5 <= stats.replayed_count < 8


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
    model.register_forward_pre_hook(lambda m, _: m.calls.add_(m.training).is_meta or None)
    fired = []
    for parameter in model.parameters():
        parameter.register_hook(fired.append)
    rank = TrainerRank(model)
    outputs = []
    for _ in ("cold", "warm"):
        torch.manual_seed(0)
        outputs.append(rank.forward(GROUP[0]).target_logprobs)
    assert torch.equal(*outputs)
    assert model.calls == 2
    assert not fired
    assert not take_gradients(model)
