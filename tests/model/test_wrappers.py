"""Models that are wrapped, offloaded or merged: exact, or refused for the real cause."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers import AutoModelForCausalLM, PreTrainedModel

from tests.architectures import build
from tests.reference import (
    assert_matches_plain_model,
    group,
    plain_output,
    train,
    with_lora,
)
from trainer_rank import TrainerRank, TrainerRankRuntimeSupportError, TrainerRankWarning

ITEM = group(9, [5, 7], 1)


class WithValueHead(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.v_head = nn.Sequential(nn.Dropout(), nn.Linear(32, 1))
        self.pretrained_model = policy

    def forward(self, input_ids, **options):
        output = self.pretrained_model(input_ids, output_hidden_states=True, **options)
        return output.logits, self.v_head(output.hidden_states[-1])


class Delegating(WithValueHead):
    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("pretrained_model"), name)


class Narrow(Delegating):
    def forward(self, input_ids):
        return self.pretrained_model(input_ids)


@pytest.mark.parametrize("wrapper", [WithValueHead, Delegating, Narrow])
def test_a_wrapper_with_a_value_head_is_refused_with_a_cure_that_works(wrapper):
    model = wrapper(with_lora(build("llama")))
    with pytest.raises(TrainerRankRuntimeSupportError, match="Pass its pretrained_model instead"):
        TrainerRank(model).forward(ITEM)
    policy = model.pretrained_model
    assert_matches_plain_model(policy, TrainerRank(policy), [ITEM])


def test_a_model_that_keeps_its_head_in_a_causal_lm_inside_it():
    class Omni(PreTrainedModel):
        def __init__(self, inner):
            super().__init__(inner.config)
            self.language_model = inner

        def get_input_embeddings(self):
            return self.language_model.get_input_embeddings()

        def forward(self, input_ids, **options):
            return self.language_model(input_ids, **options)

    model = Omni(build("granite"))
    assert model.get_output_embeddings() is None
    assert_matches_plain_model(model, TrainerRank(model), [ITEM], plain=inner_output)


def inner_output(model, sample):
    return plain_output(model.language_model, sample)


def test_an_offloading_device_map_is_named_as_the_cause(tmp_path):
    build("llama").save_pretrained(tmp_path)
    places = {"model": "cpu", "lm_head": "disk"}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offloaded"
    )
    with pytest.raises(TrainerRankRuntimeSupportError, match="device_map offloads weights"):
        TrainerRank(model)
    with pytest.raises(TrainerRankRuntimeSupportError, match="load the weights first"):
        TrainerRank(build("llama").to("meta"))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_lazy_and_scripted_modules_are_refused_by_name():
    model = build("llama")
    model.extra = nn.LazyLinear(3)
    with pytest.raises(TrainerRankRuntimeSupportError, match=r"extra\.weight is a lazy parameter"):
        TrainerRank(model)
    model.extra = torch.jit._script.script(nn.Linear(3, 3))  # public before torch 2.16
    with pytest.raises(TrainerRankRuntimeSupportError, match="TorchScript"):
        TrainerRank(model)


def test_a_model_works_after_merge_and_unload():
    adapted = with_lora(build("llama"))
    made_before = TrainerRank(adapted)
    train(made_before, [ITEM])
    adapted.zero_grad()
    merged = adapted.merge_and_unload().requires_grad_()
    for rank in (TrainerRank(merged), made_before):
        assert_matches_plain_model(merged, rank, [ITEM])
    with pytest.raises(ValueError, match="adapter 'default' is unknown"):
        made_before.forward(ITEM, adapter="default")


def test_adaloras_penalty_is_said_to_be_left_out():
    from peft import AdaLoraConfig, get_peft_model

    config = AdaLoraConfig(target_modules=["q_proj"], total_step=10, init_r=4, target_r=2)
    model = get_peft_model(build("llama"), config)
    rank = TrainerRank(model)
    with pytest.warns(TrainerRankWarning, match="orthogonality penalty") as caught:
        train(rank, [ITEM])
    train(rank, [ITEM])
    assert len(caught) == 1
    model.peft_config["default"].orth_reg_weight = 0
    train(TrainerRank(model), [ITEM])  # a warning would be an error


def saving_with_a_partial(operator):
    return functools.partial(create_selective_checkpoint_contexts, [operator])


def saving_with_a_closure(operator):
    calls = []
    return lambda: calls.append(None) or create_selective_checkpoint_contexts([operator])


@pytest.mark.parametrize("saving", [saving_with_a_partial, saving_with_a_closure])
def test_a_context_fn_has_one_key_for_each_policy(saving, tmp_path):
    def starts_cold(operator):
        model = build("llama").train()
        models.append(model)  # so that no address is used twice
        model.gradient_checkpointing_enable(
            {"use_reentrant": False, "context_fn": saving(operator)}
        )
        [stats] = train(TrainerRank(model, profile=tmp_path / "profile.json"), [ITEM])
        return stats.cold_start

    models, aten = [], torch.ops.aten
    operators = aten.mm.default, aten.mm.default, aten.silu.default
    assert list(map(starts_cold, operators)) == [True, False, True]
