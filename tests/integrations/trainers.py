"""The stock `Trainer` and one with the mixin, on the same data, and what each of them did."""

import copy
import tempfile
from typing import NamedTuple

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models
from transformers import Trainer, TrainerCallback, TrainingArguments

from tests.architectures import VOCAB
from tests.reference import assert_same_gradients, tokens
from trainer_rank.integrations import TrainerRankMixin

LENGTHS = [31, 7, 52, 18, 40, 12, 25, 60]


class BudgetedTrainer(TrainerRankMixin, Trainer):
    pass


class Trained(NamedTuple):
    gradients: list  # at each step of the optimizer
    logs: list


class KeepGradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, *_, model, **__):
        named = [(name, p.grad) for name, p in model.named_parameters() if p.grad is not None]
        self.steps.append({n: getattr(g, "full_tensor", g.clone)() for n, g in named})


def tokenizer(padding_side="right"):
    words = {word: i for i, word in enumerate(["<pad>", "<s>", "</s>", *map(str, range(3, VOCAB))])}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(words, "<s>")),
        pad_token="<pad>",
        eos_token="</s>",
        padding_side=padding_side,
        model_input_names=["input_ids", "attention_mask"],
    )


def examples(lengths=LENGTHS, labelled=True):
    """Labels leave out a prompt of a third of each example."""
    rows = [{"input_ids": tokens(length, seed).tolist()} for seed, length in enumerate(lengths)]
    for row in rows if labelled else ():
        prompt = len(row["input_ids"]) // 3
        row["labels"] = [-100] * prompt + row["input_ids"][prompt:]
    return rows


def padding(side="right", **options):
    return transformers.DataCollatorForSeq2Seq(tokenizer(side), **options)


def make(kind, model, collator=None, data=None, arguments=None, **options):
    """Two steps, of which the second has one short batch."""
    arguments = {
        "output_dir": tempfile.gettempdir(),  # nothing is saved
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.05,
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    } | (arguments or {})
    return kind(
        model=copy.deepcopy(model),
        args=TrainingArguments(**arguments),
        data_collator=collator or padding(),
        train_dataset=examples() if data is None else data,
        **options,
    )


def train(trainer):
    trainer.add_callback(kept := KeepGradients())
    trainer.train()
    return Trained(kept.steps, [log for log in trainer.state.log_history if "loss" in log])


def assert_same_training(found, expected, tolerance=1e-4):
    assert expected.gradients
    for pair in zip(found.gradients, expected.gradients, strict=True):
        assert_same_gradients(*pair, tolerance)
    losses = [[log["loss"] for log in trained.logs] for trained in (found, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=tolerance / 10)


def assert_matches_stock(
    model, *setup, tolerance=1e-4, budget_fraction=0.75, prepare=None, rank_options=None, **options
):
    """Trains without a budget, then with a fraction of what that needed. Returns the last run."""

    def run(kind, **budget):
        if rank_options is not None and kind is BudgetedTrainer:
            budget["rank_options"] = rank_options
        trainer = make(kind, model, *setup, **options, **budget)
        if prepare is not None:
            prepare(trainer)
        return train(trainer)

    expected, found = run(Trainer), run(BudgetedTrainer)
    assert_same_training(found, expected, tolerance)
    if budget_fraction is not None:
        budget_mib = budget_fraction * max(log["memory_predicted_mib"] for log in found.logs)
        found = run(BudgetedTrainer, memory_budget=budget_mib * 2**20)
        assert_same_training(found, expected, tolerance)
        assert max(log["micro_batches"] for log in found.logs) > 1
        assert max(log["memory_peak_mib"] for log in found.logs) <= budget_mib
    return found


def assert_same_update(model, prepare, data=None):
    """Compares what training adds to the weights, with one sequence in each micro-batch."""

    def update(kind, **options):
        trainer = make(kind, model, data=data, **options)
        prepare(trainer)
        trainer.train()
        before, after = model.state_dict(), trainer.model.state_dict()
        return {n: getattr(p, "full_tensor", p.clone)() - before[n] for n, p in after.items()}

    found = update(BudgetedTrainer, rank_options={"max_child_tokens": 1})
    assert_same_gradients(found, update(Trainer), tolerance=1e-3)


def step_after_accumulating(trainer):
    """As the layer-wise GaLore and APOLLO optimizers do."""
    for parameter in trainer.model.parameters():
        optimizer = torch.optim.Adam([parameter], lr=0.01, eps=1e-4)
        parameter.register_post_accumulate_grad_hook(
            lambda _, optimizer=optimizer: optimizer.step() or optimizer.zero_grad()
        )


def clamp_gradients(trainer):
    for parameter in trainer.model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


def clamp_accumulated_gradients(trainer):
    def clamp(parameter):
        parameter.grad.clamp_(-0.01, 0.01)

    for parameter in trainer.model.parameters():
        parameter.register_post_accumulate_grad_hook(clamp)
