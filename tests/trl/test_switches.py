"""`torch_compile` and `use_liger_kernel` have their effect, and give the plain model's result."""

import os
from unittest import mock

import datasets
import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import OpenAIGPTConfig, OpenAIGPTLMHeadModel, Trainer

from tests.architectures import VOCAB, build
from tests.integrations import trainers as mixin
from tests.kernels.interpreter import run_interpreted
from tests.model.test_compiled import Backend
from tests.trl.trainers import OwnLoss, assert_same_training, both, text, train
from trainer_rank import TrainerRankWarning

COMPILED = {"torch_compile": True, "torch_compile_backend": "eager"}
# The interpreter is slow, and `tests/kernels` has the other layers.
LIGER = {"use_liger_kernel": True, "liger_kernel_config": {"rope": False, "rms_norm": False}}
ONE_STEP = {"max_steps": 1}


@pytest.fixture
def backend():
    """Takes the place of the back end that the arguments name."""
    counting, compile_ = Backend(), torch.compile
    torch.compiler.reset()
    with (
        mock.patch.dict(os.environ),
        mock.patch("torch.compile", lambda *a, **k: compile_(*a, **k | {"backend": counting})),
    ):
        yield counting
    AcceleratorState._reset_state(reset_partial_state=True)


def assert_layers_are_uncompiled(model):
    assert not any("forward" in vars(layer) for layer in model.model.layers)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "budget", "twice"),
    [("DPO", "1.2MB", "replayed_count"), ("GRPO", "700kB", "recomputed_layers")],
)
def test_torch_compile_compiles_the_layers_in_trls_trainers(backend, name, budget, twice):
    stock, budgeted = both(name, OwnLoss)
    expected = train(stock, ONE_STEP)
    AcceleratorState._reset_state(reset_partial_state=True)
    found = train(budgeted, ONE_STEP | COMPILED, memory_budget=budget)
    assert_same_training(found, expected)
    assert found.total(twice)
    assert 0 < backend.frame_count <= 6 < backend.runs
    assert_layers_are_uncompiled(found.trainer.model)


@pytest.mark.slow
def test_torch_compile_compiles_the_layers_in_the_mixin(backend):
    os.environ["ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"] = "true"  # which would copy the model
    model = build("llama")
    stock = mixin.make(Trainer, model)
    loss, expected = stock.evaluate(mixin.examples())["eval_loss"], mixin.train(stock)
    AcceleratorState._reset_state(reset_partial_state=True)
    trainer = mixin.make(mixin.BudgetedTrainer, model, arguments=COMPILED)
    assert trainer.evaluate(mixin.examples())["eval_loss"] == pytest.approx(loss, rel=1e-5)
    runs_of_evaluation = backend.runs
    mixin.assert_same_training(mixin.train(trainer), expected)
    assert 0 < runs_of_evaluation < backend.runs
    assert backend.frame_count <= 4
    assert_layers_are_uncompiled(trainer.model)


def test_torch_compile_says_if_it_finds_no_layers(backend):
    model = OpenAIGPTLMHeadModel(OpenAIGPTConfig(vocab_size=VOCAB, n_embd=8, n_layer=1, n_head=1))
    trainer = mixin.make(mixin.BudgetedTrainer, model, arguments=COMPILED)
    with pytest.warns(TrainerRankWarning) as said:
        trainer.evaluate(mixin.examples([5]))
    assert sum("runs uncompiled" in str(warning.message) for warning in said) == 1
    assert not backend.runs


def train_with_liger():
    """The plain runs come first, because Liger also patches transformers' modules."""

    def run_trl(kind, **settings):
        row = {"prompt": text(4, 0), "chosen": text(3, 1), "rejected": text(2, 2)}
        models = {"model": one_layer(), "ref_model": one_layer(seed=1)}
        data = datasets.Dataset.from_list([row])
        return train(kind, ONE_STEP | settings, train_dataset=data, **models)

    def run_mixin(kind, **arguments):
        trainer = mixin.make(kind, one_layer(), data=mixin.examples([7, 4]), arguments=arguments)
        return trainer, mixin.train(trainer)

    def one_layer(seed=0):
        return build("llama", seed=seed, num_hidden_layers=1)

    stock, budgeted = both("DPO")
    expected, (_, expected_of_mixin) = run_trl(stock), run_mixin(Trainer)

    found = run_trl(budgeted, **LIGER)
    assert_same_training(found, expected)
    assert found.trainer.model.model.layers[0].mlp.forward.__module__.startswith("liger_kernel")
    assert found.total("packed_tokens") < found.total("logical_tokens")

    trainer, found = run_mixin(mixin.BudgetedTrainer, **LIGER)
    mixin.assert_same_training(found, expected_of_mixin)
    assert trainer.model.forward.__module__.startswith("liger_kernel")  # with its fused loss


@pytest.mark.kernels
def test_use_liger_kernel_gives_the_plain_models_gradient():
    run_interpreted(train_with_liger)
