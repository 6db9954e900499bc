"""A step's batches share their prompts, and rows that the loss treats apart are computed once."""

import datasets
import peft
import pytest
import torch
import transformers
import trl

from tests.integrations.trainers import clamp_gradients
from tests.trl.trainers import (
    OwnLoss,
    assert_matches_stock,
    assert_runs_once_as_stock,
    assert_same_training,
    both,
    dataset,
    load,
    text,
    train,
)
from trainer_rank import TrainerRankMemoryError, TrainerRankRuntimeSupportError, TrainerRankWarning
from trainer_rank.integrations import trl as ours
from trainer_rank.integrations.step_log import LoggedRank
from trainer_rank.integrations.trl.sampling import SamplingTrainer


def batches(size, count, **settings):
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": count, **settings}


def prompts(name, count=8):
    """Long prompts. In DPO, each has four pairs."""
    rows = [{"prompt": text(60, i)} for i in range(count)]
    if name == "DPO":
        pairs = [{"chosen": text(5, 50 + i), "rejected": text(7, 99 + i)} for i in range(2 * 4)]
        rows = [rows[i % 2] | pair for i, pair in enumerate(pairs)]
    return {"train_dataset": datasets.Dataset.from_list(rows)}


def of_step(run, step, figure, name="update"):
    return sum(record[figure] for record in run.passes(name) if record["step"] == step)


def shares_prompts(run, step, name="update"):
    return of_step(run, step, "packed_tokens", name) < 0.45 * of_step(
        run, step, "logical_tokens", name
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GRPO", batches(1, 8)),
        ("GRPO", batches(2, 4, loss_type="bnpo", num_iterations=2, epsilon=0.01)),
        ("GRPO", batches(1, 8, top_entropy_quantile=0.5, entropy_coef=0.1)),
        ("GRPO", batches(2, 8, steps_per_generation=4, max_steps=1)),
        ("RLOO", batches(2, 4, gradient_checkpointing=True)),
        ("DPO", batches(1, 8)),
    ],
    ids=["GRPO", "off policy", "a batch's entropy", "two generations", "RLOO", "DPO"],
)
def test_accumulated_batches_share_their_prompts_and_run_once(name, settings):
    found = assert_runs_once_as_stock(name, settings, peft=True, fraction=0.8, **prompts(name))
    assert shares_prompts(found, 1)
    assert shares_prompts(found, 1, "reference")


@pytest.mark.parametrize(
    ("name", "settings", "architecture"),
    [
        # A group's first tokens have one entropy. Were that the quantile, rounding would decide.
        ("GRPO", {"top_entropy_quantile": 0.4, "use_adaptive_entropy": True}, "llama"),
        ("GRPO", {"router_aux_loss_coef": 0.5, "max_steps": 1, "num_generations": 8}, "qwen3_moe"),
        ("DPO", {"loss_type": "aot"}, "llama"),
    ],
    ids=["entropy", "router", "aot"],
)
def test_a_loss_that_couples_rows_shares_prompts_too(name, settings, architecture):
    found = assert_matches_stock(name, batches(4, 2, **settings), architecture, **prompts(name))
    assert of_step(found, 1, "items") == 1
    assert of_step(found, 1, "packed_tokens") < 0.7 * of_step(found, 1, "logical_tokens")


def test_only_the_first_batchs_rehearsal_switches_the_adapter(monkeypatch):
    switches, switch = [], peft.PeftModel.disable_adapter
    monkeypatch.setattr(
        peft.PeftModel, "disable_adapter", lambda m: switches.append(m) or switch(m)
    )
    train(ours.DPOTrainer, batches(1, 6, max_steps=1), peft=True)
    assert len(switches) == 6 + 2  # the losses, the rehearsal, and the reference's pass


def test_rows_whose_prompt_needs_chunks_still_compute_it_once():
    data = datasets.Dataset.from_list([{"prompt": text(400, 0)}])
    settings, options = batches(1, 4, max_steps=1, beta=0.0), {"train_dataset": data, "peft": True}
    found = assert_matches_stock("GRPO", settings, fraction=0.4, **options)
    assert found.total("chunk_count") > 1
    assert shares_prompts(found, 1)


def test_coupled_batches_without_a_prompt_in_common_run_one_by_one():
    found = assert_matches_stock("DPO", batches(4, 2, loss_type="aot"), fraction=None)
    assert of_step(found, 1, "items") == 2


def test_coupled_batches_whose_outputs_do_not_fit_together_run_one_by_one(monkeypatch):
    loop = LoggedRank.forward_micro_batches

    def refusing(rank, items, **options):
        if len(items[0]) > 8:
            raise TrainerRankMemoryError(
                "", predicted_peak_bytes=2, usable_limit_bytes=1, suggestion=""
            )
        yield from loop(rank, items, **options)

    monkeypatch.setattr(LoggedRank, "forward_micro_batches", refusing)
    settings = batches(4, 2, loss_type="aot")
    found = assert_matches_stock("DPO", settings, fraction=None, **prompts("DPO"))
    assert [of_step(found, step, "items") for step in (1, 2)] == [2, 2]
    first, second = (of_step(found, step, "logical_tokens", "reference") for step in (1, 2))
    assert first > second  # only the first step tries, and scores its second batch again


def test_a_subclass_runs_once_for_each_batch_and_is_trusted_after_a_step():
    calls = []

    class Counts:
        def compute_loss(self, *args, **kwargs):
            calls.append(type(self).__mro__[2].__module__.partition(".")[0])
            return super().compute_loss(*args, **kwargs)

    options = {"extend": Counts, "peft": True, "fraction": 0.6, **prompts("GRPO")}
    found = assert_matches_stock("GRPO", batches(2, 4), **options)
    assert calls.count("trainer_rank") == 2 * calls.count("trl") == 16
    assert [of_step(found, step, "items") for step in (1, 2)] == [4, 8]
    assert shares_prompts(found, 2)
    assert not of_step(found, 2, "replayed_count")


def test_a_subclass_with_another_gradient_shares_prompts_as_one_item():
    found = assert_matches_stock("GRPO", batches(2, 4), extend=OwnLoss, **prompts("GRPO"))
    assert [of_step(found, step, "items") for step in (1, 2)] == [4, 1]


class MasksInPlace:
    def compute_loss(self, model, inputs, **options):
        key, ignored = ("labels", -100) if "labels" in inputs else ("completion_mask", 0)
        inputs[key].data[:, ::2] = ignored
        return super().compute_loss(model, inputs, **options)


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_a_subclass_may_edit_its_batch_in_place(name):
    """The first batch is rehearsed after its edit, and the later ones before theirs."""
    stock, budgeted = both(name, MasksInPlace)
    found = train(budgeted, batches(2, 2), rank_options={"max_child_tokens": 100})
    assert_same_training(found, train(stock, batches(2, 2)))


class ChangesLater:
    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        return loss.square() if self.state.global_step else loss


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_a_gradient_that_differs_from_the_rehearsed_one_is_mended(name):
    settings = batches(4, 2, max_steps=3, learning_rate=0.001)
    expected = train(both(name, ChangesLater)[0], settings)
    found = train(both(name, ChangesLater)[1], settings, rank_options={"max_child_tokens": 150})
    assert_same_training(found, expected)
    assert "returned" in {r["outcome"] for r in found.records if r["step"] == 2}
    assert {r["outcome"] for r in found.records if r["step"] == 3} == {"completed"}


def test_a_mended_gradient_has_the_dropout_of_its_forward():
    """With the loss's sign changed, the two backwards must give exactly the opposite gradient."""

    def gradient(sign):
        class Turns:
            def compute_loss(self, *args, **kwargs):
                return super().compute_loss(*args, **kwargs) * sign**self.state.global_step

        options = {"model": load(attention_dropout=0.3), "rank_options": {"max_child_tokens": 100}}
        return train(both("SFT", Turns)[1], **options).gradients[1]

    plain, turned = gradient(1), gradient(-1)
    for name, values in plain.items():
        torch.testing.assert_close(-turned[name], values, rtol=1e-3, atol=1e-5)


def scaling_a_norm(first_step):
    class ScalesANorm:
        def compute_loss(self, *args, **kwargs):
            if self.state.global_step >= first_step:
                self.model.model.norm.weight.data *= 1.1
            return super().compute_loss(*args, **kwargs)

    return ScalesANorm


def test_a_subclass_that_changes_the_model_between_batches_gets_them_one_by_one():
    found = assert_matches_stock("SFT", batches(4, 2), extend=scaling_a_norm(0), fraction=None)
    assert len(found.records) == 4


def test_one_that_begins_to_do_so_later_is_refused():
    with pytest.raises(TrainerRankRuntimeSupportError, match="changes a model between the batches"):
        train(both("SFT", scaling_a_norm(1))[1], batches(4, 2))


class ClampsEachBatch:
    def training_step(self, *args, **kwargs):
        loss = super().training_step(*args, **kwargs)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        return loss


def clamp_between_batches(trainer):
    class Clamps(transformers.TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    trainer.add_callback(Clamps())


@pytest.mark.parametrize(
    "options",
    [{"extend": ClampsEachBatch}, {"prepare": clamp_between_batches}, {"prepare": clamp_gradients}],
    ids=["training_step", "callback", "hooks"],
)
def test_code_that_sees_the_gradient_between_batches_sees_the_stock_one(options):
    assert_matches_stock("SFT", batches(4, 2), fraction=None, **options)


def test_a_release_whose_loss_couples_rows_only_at_real_values_is_still_exact(monkeypatch):
    stock = trl.SFTTrainer.compute_loss

    def later(*args, **kwargs):
        loss = stock(*args, **kwargs)
        return torch.where(loss > 1, loss.square(), loss)

    monkeypatch.setattr(trl.SFTTrainer, "compute_loss", later)
    settings = {"learning_rate": 0.001}
    found = train(ours.SFTTrainer, settings, rank_options={"max_child_tokens": 100})
    assert_same_training(found, train(trl.SFTTrainer, settings))
    assert of_step(found, 2, "items") == 1


def test_a_release_that_cannot_be_rehearsed_is_exact_and_says_so(monkeypatch):
    stock = trl.SFTTrainer.compute_loss

    def later(self, model, inputs, **kwargs):
        return stock(self, model, dict(inputs), **kwargs) + stock(self, model, inputs, **kwargs)

    monkeypatch.setattr(trl.SFTTrainer, "compute_loss", later)
    with pytest.warns(TrainerRankWarning, match="could not be rehearsed .*2 calls with gradients"):
        found = train(ours.SFTTrainer, batches(4, 2))
    assert_same_training(found, train(trl.SFTTrainer, batches(4, 2)))


def test_a_release_that_counts_its_batches_elsewhere_is_exact_and_says_so(monkeypatch):
    def moved(self, batches):
        return self._renamed_buffer

    monkeypatch.setattr(SamplingTrainer, "_prepared_batches", moved)
    with pytest.warns(TrainerRankWarning, match="could not be rehearsed .*_renamed_buffer"):
        found = train(ours.GRPOTrainer, batches(2, 2, max_steps=1))
    assert_same_training(found, train(trl.GRPOTrainer, batches(2, 2, max_steps=1)))


def test_a_last_step_with_fewer_batches_and_a_second_epoch():
    settings = batches(2, 4, max_steps=3)
    found = assert_matches_stock("KTO", settings, train_dataset=dataset("KTO", 12), peft=True)
    assert [of_step(found, step, "items") for step in (1, 2, 3)] == [8, 4, 8]
