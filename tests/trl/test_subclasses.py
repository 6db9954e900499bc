"""Whatever a subclass does inside TRL's loss, the gradient is the stock one."""

import copy

import pytest
import torch
import trl

from tests.trl.trainers import (
    assert_matches_stock,
    assert_replays_as_stock,
    assert_same_training,
    both,
    load,
    train,
)
from trainer_rank import TrainerRankWarning
from trainer_rank.integrations import trl as ours

ONE_STEP = {"max_steps": 1}


class FirstTokens:
    def _compute_loss(self, model, inputs, return_outputs):
        narrowed = {
            key: mask * (mask.cumsum(1) <= 3) for key, mask in inputs.items() if "completion" in key
        }
        return super()._compute_loss(model, {**inputs, **narrowed}, return_outputs)


class OwnPrecomputation:
    """TRL's loss does not call this method."""

    def compute_ref_log_probs(self, *args):
        return [2 * logprobs for logprobs in super().compute_ref_log_probs(*args)]


class ShorterKL:
    """TRL's loss calls this for the policy and for the reference."""

    def _compute_kl_logps(self, model, batch):
        mask = batch["KL_completion_mask"]
        narrowed = {"KL_completion_mask": mask * (mask.cumsum(1) <= 2)}
        return super()._compute_kl_logps(model, {**batch, **narrowed})


class HooksTheKL:
    """Makes TRL's own call, of a policy that it has changed."""

    def _compute_kl_logps(self, model, batch):
        with self.model.model.norm.register_forward_hook(lambda _, args, output: output / 4):
            return super()._compute_kl_logps(model, batch)


@pytest.mark.parametrize(
    ("name", "extend", "peft"),
    [
        ("DPO", FirstTokens, False),
        ("KTO", FirstTokens, True),
        ("DPO", OwnPrecomputation, True),
        ("KTO", ShorterKL, False),
        ("KTO", HooksTheKL, False),
    ],
)
def test_the_reference_sees_what_a_subclass_gives_it(name, extend, peft):
    assert_matches_stock(name, ONE_STEP, extend=extend, peft=peft, fraction=None)


def test_a_class_that_comes_between_ours_and_trls():
    theirs = type("Theirs", (FirstTokens, trl.DPOTrainer), {})
    budgeted = type("Budgeted", (ours.DPOTrainer, theirs), {})
    assert_same_training(train(budgeted, ONE_STEP), train(theirs, ONE_STEP))


@pytest.mark.parametrize(
    ("name", "passes"),
    [("DPO", ["reference", "update"]), ("KTO", ["policy", "reference", "reference", "update"])],
)
def test_the_reference_scores_each_batch_once_and_has_the_whole_budget(name, passes):
    budget = 4 * 2**20
    found = train(both(name)[1], ONE_STEP, peft=True, memory_budget=budget)
    assert [record["pass"] for record in found.all_records] == passes
    assert found.highest("memory_peak_mib") > 1
    assert all(record["available_bytes"] > 0.9 * budget for record in found.all_records)


class ChangesTheReference:
    """Writes a loss of its own, and changes the reference after the policy's call."""

    def _compute_loss(self, model, inputs, return_outputs):
        batch = {key: inputs[key] for key in ("input_ids", "attention_mask")}
        batch["labels"] = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, -100)
        policy = model(**batch, fused_lm_head=True).log_probs
        norm = self.ref_model.model.norm
        with torch.no_grad(), norm.register_forward_hook(lambda _, args, output: 2 * output):
            reference = self.ref_model(**batch, fused_lm_head=True).log_probs
        return (policy - reference).square().mean()


def test_a_loss_that_calls_the_policy_and_then_the_reference_keeps_to_one_budget():
    assert_matches_stock("DPO", extend=ChangesTheReference, fraction=0.5)


class LearnsFromATeacher:
    """Has a further model, for which it needs nothing but a name."""

    def __init__(self, *args, **kwargs):
        self.teacher = load(seed=1)
        trl.trainer.utils.add_fused_lm_head(self.teacher)
        super().__init__(*args, **kwargs)

    def _other_models(self):
        return {**super()._other_models(), "teacher": self.teacher}

    def compute_loss(self, model, inputs, **_):
        with torch.no_grad():
            taught = self.teacher(**inputs, fused_lm_head=True).log_probs
        return (model(**inputs, fused_lm_head=True).log_probs - taught).square().mean()


def test_a_further_model_gets_a_rank_of_its_own_and_its_name_in_the_log():
    found = assert_matches_stock("SFT", ONE_STEP, extend=LearnsFromATeacher, fraction=None)
    assert found.trainer._roles["teacher"].model is found.trainer.teacher
    assert [record["pass"] for record in found.all_records] == ["teacher", "update"]


class WeighsByItsGradient:
    def compute_loss(self, model, inputs, **options):
        loss = super().compute_loss(model, inputs, **options)
        weight = self.model.model.layers[0].mlp.up_proj.weight
        return loss * torch.autograd.grad(loss, weight, retain_graph=True)[0].norm()


def test_a_loss_may_run_a_backward_that_replays():
    assert_replays_as_stock("SFT", ONE_STEP, extend=WeighsByItsGradient, fraction=0.7)


class CallsTheBackbone:
    def compute_loss(self, model, inputs, **_):
        return model.model(inputs["input_ids"]).last_hidden_state[..., 0].mean()


def test_a_loss_that_goes_around_the_model_is_the_stock_one_and_is_told_so():
    stock, budgeted = both("SFT", CallsTheBackbone)
    with pytest.warns(TrainerRankWarning, match="without a call of the policy"):
        assert_same_training(train(budgeted, ONE_STEP), train(stock, ONE_STEP))


@pytest.mark.parametrize("copied", ["ref_model", "model"])
def test_a_deep_copy_of_a_model_that_a_trainer_has_patched_runs_its_own_weights(copied):
    def run(kind, **options):
        original = train(both("SFT")[kind is ours.DPOTrainer], ONE_STEP).trainer.model
        duplicate = copy.deepcopy(original)
        # With equal weights, rounding would decide which completion has the higher reward.
        duplicate.model.norm.weight.data *= 1.5
        models = {"model": original, "ref_model": original, copied: duplicate}
        return train(kind, {"loss_type": "aot"}, **models, **options)

    found = run(ours.DPOTrainer, memory_budget="2MB")
    assert found.total("replayed_count")
    assert_same_training(found, run(trl.DPOTrainer))


def test_the_autocast_of_an_earlier_trainer_has_no_effect_as_in_the_stock_trainer():
    def run(kind):
        model = load()
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        return train(kind, ONE_STEP, model=model)

    assert_same_training(*map(run, reversed(both("SFT"))))
