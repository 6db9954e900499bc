"""On the simulated H100, nothing around a model's layers waits for the device in a child."""

import ctypes
import warnings
from unittest import mock

import pytest
import torch

import simulated_card
from tests.architectures import build
from tests.isolated import exit_at_once, run_isolated
from tests.reference import group, request, train, with_lora
from trainer_rank import TrainerRank, TrainerRankWarning
from trainer_rank.attention.layout import pad
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.packing import PackingCheck

pytestmark = pytest.mark.cuda_build


def on_card(name):
    return build(name, attention="sdpa").to("cuda", torch.bfloat16).train()


def waits_in(work):
    with simulated_card.counting() as counts:
        work()
    assert counts.launches
    return counts.synchronizations


def padded_rows():
    # Without values, the self-check cannot see that a model mixes rows.
    why = "it mixes rows"
    item = group(20, [5, 7], 1)
    with mock.patch.object(PackingCheck, "why_not_packed", return_value=why):
        for name in ("qwen3_next", "lfm2", "gpt2"):
            rank = TrainerRank(on_card(name))
            with pytest.warns(TrainerRankWarning, match="padded rows"):
                train(rank, [item])
            assert waits_in(lambda: train(rank, [item])) == 0, name  # noqa: B023


def recurrent_layers():
    item = group(70, [5, 70, 9], 1)
    for name in ("qwen3_5_text", "falcon_h1"):
        rank = TrainerRank(on_card(name))
        train(rank, [item])
        assert waits_in(lambda: train(rank, [item])) == 0, name  # noqa: B023


def chunked_attention():
    rank, item = TrainerRank(on_card("llama4_no_temp")), group(20, [5, 7], 1)
    train(rank, [item])
    assert waits_in(lambda: train(rank, [item])) == 0


def a_softcap_that_changes():
    model = CausalLM(on_card("gemma3_text"))
    transforms, patches = model.logit_transforms(), model.repeatable(packed=False)

    def find(softcap):
        model.config.final_logit_softcapping = softcap
        with torch.no_grad():
            found = transforms.of(model.forward(pad([[3, 4, 5]]), patches)[1])
        assert (found.scale, found.softcap) == pytest.approx((1, softcap))

    assert waits_in(lambda: [find(30.0), find(2.0)]) == 0


def replayed_children():
    model, item = with_lora(on_card("llama")).train(), [request(2000, i) for i in range(8)]
    rank = TrainerRank(model)
    [three] = train(rank, [item[:3]])
    rank = TrainerRank(model, memory_budget=three.estimated_required_bytes, max_child_tokens=1)
    assert train(rank, [item])[0].replayed_count > 1
    assert waits_in(lambda: train(rank, [item])) == 0

    # A device that is behind is waited for only after the last gradient has been queued.
    loss = sum(output.target_logprobs.sum() for output in rank.forward(item))
    before, waits = simulated_card.counts_so_far().synchronizations, []
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_hook(
                lambda _: waits.append(simulated_card.counts_so_far().synchronizations - before)
            )
    ctypes.CDLL(None).simulated_set_streams_busy(1)
    assert waits_in(loss.backward) > 0
    assert set(waits) == {0}


def every_case():
    warnings.simplefilter("error", TrainerRankWarning)
    from simulated_card.triton_launches import triton_launches  # only a CUDA torch has Triton

    with triton_launches():
        padded_rows()
        recurrent_layers()
    chunked_attention()
    a_softcap_that_changes()
    replayed_children()
    exit_at_once()


def test_masks_a_changed_transform_and_replays_do_not_wait(simulated_h100):
    run_isolated(every_case, env=simulated_h100)
