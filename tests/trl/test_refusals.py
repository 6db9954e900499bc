"""What the trainers cannot reproduce is refused by name, and what differs from TRL is said."""

import re

import pytest
import torch
import trl
from peft import PromptTuningConfig

from tests.trl.trainers import assert_matches_stock, both, load, make, train
from trainer_rank import TrainerRankMemoryError, TrainerRankRuntimeSupportError, TrainerRankWarning
from trainer_rank.integrations import TrainerRankMixin
from trainer_rank.integrations import trl as ours


def adding(**extra):
    def prepare(trainer):
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: {**collate(rows), **extra}

    return prepare


@pytest.mark.parametrize("name", ["SFT", "DPO", "Reward"])
@pytest.mark.parametrize("key", ["steering", "pixel_values"])
def test_a_keyword_that_the_model_does_not_take_is_refused_by_name(name, key):
    with pytest.raises(TrainerRankRuntimeSupportError, match=f"passes {key} to the model"):
        train(both(name)[1], prepare=adding(**{key: torch.ones(8, 3)}))


def test_the_trainers_are_subclasses_and_the_configs_are_trls_own():
    for name in ours.__all__:
        found, stock = getattr(ours, name), getattr(trl, name)
        assert found is stock if name.endswith("Config") else stock in found.__bases__


def test_the_plain_mixin_points_to_these_trainers():
    class Mixed(TrainerRankMixin, trl.SFTTrainer):
        pass

    cure = re.escape("from trainer_rank.integrations.trl import SFTTrainer")
    with pytest.raises(TrainerRankRuntimeSupportError, match=cure):
        make(Mixed)


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_prompt_tuning_is_refused_at_once(name):
    tuning = PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    with pytest.raises(TrainerRankRuntimeSupportError, match="prompt learning"):
        make(both(name)[1], peft_config=tuning, **{"ref_model": None} if name == "DPO" else {})


def test_a_loss_on_a_whole_batchs_logits_is_refused_and_the_model_is_left_as_it_was():
    class OnLogits(ours.SFTTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["input_ids"]).logits.mean()

    model = load()
    trainer = make(OnLogits, model=model)
    with pytest.raises(TrainerRankRuntimeSupportError, match="without fused_lm_head=True"):
        trainer.train()
    assert "backward" not in vars(trainer.accelerator)
    assert model(torch.tensor([[3, 4]])).logits.requires_grad


def test_an_output_that_the_head_does_not_compute_is_refused():
    def prepare(trainer):
        trl.trainer.utils.add_fused_lm_head(trainer.model, outputs=("log_probs", "kurtosis"))

    with pytest.raises(TrainerRankRuntimeSupportError, match="kurtosis"):
        train(ours.SFTTrainer, prepare=prepare)


def test_a_reward_models_left_padding_is_refused():
    def prepare(trainer):
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: {k: v.flip(1) for k, v in collate(rows).items()}

    with pytest.raises(TrainerRankRuntimeSupportError, match="Pad on the right"):
        train(ours.RewardTrainer, prepare=prepare)


def test_a_sequence_that_cannot_fit_is_refused_before_any_gradient():
    trainer = make(ours.DPOTrainer, memory_budget="150kB")
    with pytest.raises(TrainerRankMemoryError, match="shorten the longest examples"):
        trainer.train()
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


def test_it_is_said_when_left_padding_changes_the_stock_result():
    """GPT-2's positions count the padding in TRL's update, and not in its sampling."""
    with pytest.warns(TrainerRankWarning, match="left padding.*differ from the stock"):
        train(ours.GRPOTrainer, {"max_steps": 1}, "gpt2")


def test_a_subclass_gets_plain_logits_and_is_told_once_that_they_pass_the_budget():
    class WeighsByLogits:
        def compute_loss(self, model, inputs, **options):
            with torch.no_grad():
                weight = model(inputs["input_ids"]).logits.std()
            return weight * super().compute_loss(model, inputs, **options)

    with pytest.warns(TrainerRankWarning, match="memory_budget does not") as said:
        assert_matches_stock("SFT", extend=WeighsByLogits, fraction=None)
    assert sum(warning.category is TrainerRankWarning for warning in said) == 1
