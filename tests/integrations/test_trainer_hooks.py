"""Hooks that act on each backward see one for each batch, as under the stock `Trainer`."""

import gc

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from transformers import Trainer

from tests.architectures import build
from tests.integrations.trainers import (
    BudgetedTrainer,
    assert_same_update,
    clamp_accumulated_gradients,
    clamp_gradients,
    make,
    step_after_accumulating,
)
from trainer_rank import PeakTracker, TrainerRankRuntimeSupportError

ONE_AT_A_TIME = {"rank_options": {"max_child_tokens": 1}}


@pytest.fixture(scope="module")
def llama():
    return build("llama", attention="sdpa")


def step_by_hand_and_clear(trainer):
    def step(parameter):
        parameter.data -= 0.3 * parameter.grad / parameter.grad.norm()
        parameter.grad = None

    for parameter in trainer.model.parameters():
        parameter.register_post_accumulate_grad_hook(step)


def step_on_the_accumulating_node(trainer):
    """As `torch.distributed.optim` and older fused optimizers do."""
    trainer.nodes = []  # a node lives only while it is referred to
    for parameter in trainer.model.parameters():
        optimizer = torch.optim.SGD([parameter], lr=0.1, momentum=0.9)
        trainer.nodes.append(node := get_gradient_edge(parameter).node)
        node.register_prehook(lambda gradients: (gradients[0].clamp(-0.01, 0.01),))
        node.register_hook(lambda *_, own=optimizer: own.step() or own.zero_grad())


def step_everything_at_the_first_layer(trainer):
    optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.1, momentum=0.9)
    first = trainer.model.get_input_embeddings().weight
    first.register_post_accumulate_grad_hook(lambda _: optimizer.step() or optimizer.zero_grad())
    clamp_gradients(trainer)


def scale_and_mask(trainer):
    trainer.model.lm_head.weight.register_hook(lambda gradient: 3 * gradient.tril())
    layer = trainer.model.model.layers[0].mlp
    layer.register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],))


@pytest.mark.parametrize(
    "prepare",
    [
        step_after_accumulating,
        step_by_hand_and_clear,
        step_on_the_accumulating_node,
        step_everything_at_the_first_layer,
        clamp_gradients,
        clamp_accumulated_gradients,
        scale_and_mask,
    ],
)
def test_hooks_give_the_stock_update(llama, prepare):
    assert_same_update(llama, prepare)


def test_a_logging_hook_sees_each_batchs_gradient_once(llama):
    def logged(kind, **options):
        trainer, norms = make(kind, llama, **options), []
        trainer.model.lm_head.weight.register_hook(lambda g: norms.append(g.norm().item()))
        trainer.train()
        return norms

    assert logged(BudgetedTrainer, **ONE_AT_A_TIME) == pytest.approx(logged(Trainer), rel=1e-4)


def test_hooks_take_no_second_copy_of_the_gradients():
    def peak_bytes(hooked):
        model = build("llama", intermediate_size=4096)
        trainer = make(BudgetedTrainer, model, **ONE_AT_A_TIME)
        batch = trainer.data_collator([{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 2)
        for parameter in trainer.model.parameters() if hooked else ():
            parameter.register_hook(lambda _: None)
        trainer.training_step(trainer.model, batch, 4)  # its probes take more than a step does
        trainer.model.zero_grad()
        gc.collect()
        with PeakTracker("cpu") as tracker:
            trainer.training_step(trainer.model, batch, 4)
        return tracker.peak_bytes

    assert peak_bytes(hooked=True) <= 1.01 * peak_bytes(hooked=False)


def test_a_failed_batch_leaves_the_hooks_and_the_earlier_gradients(llama):
    trainer, calls = make(BudgetedTrainer, llama, **ONE_AT_A_TIME), []
    batch, weight = trainer.data_collator(trainer.train_dataset[:3]), trainer.model.lm_head.weight
    weight.register_hook(lambda _: calls.append(None))
    trainer.training_step(trainer.model, batch, 10)
    before, backward = weight.grad.clone(), trainer.accelerator.backward

    def interrupted(loss):
        backward(loss)
        raise KeyboardInterrupt

    trainer.accelerator.backward = interrupted
    with pytest.raises(KeyboardInterrupt):
        trainer.training_step(trainer.model, batch, 10)
    assert torch.equal(weight.grad, before)
    weight.sum().backward()
    assert len(calls) == 2


def test_an_optimizer_in_a_modules_hook_is_refused_before_it_steps(llama):
    trainer = make(BudgetedTrainer, llama)
    optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.1)
    trainer.model.model.layers[0].mlp.register_full_backward_hook(lambda *_: optimizer.step())
    with pytest.raises(TrainerRankRuntimeSupportError, match="SGD was about to step"):
        trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), llama.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("register", "limit"),
    [
        ("register_full_backward_hook", lambda gradient: gradient.clamp(-1e-4, 1e-4)),
        ("register_full_backward_pre_hook", lambda gradient: gradient / gradient.norm()),
    ],
)
def test_a_modules_hook_that_is_not_linear_is_refused_before_any_update(llama, register, limit):
    trainer = make(BudgetedTrainer, llama)
    getattr(trainer.model.model.layers[1].mlp, register)(lambda _, found, *__: (limit(found[0]),))
    with pytest.raises(TrainerRankRuntimeSupportError, match=r"is not linear.*layers\.1\."):
        trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), llama.state_dict(), rtol=0, atol=0)


def test_a_step_by_hand_in_a_modules_hook_is_not_passed_over(llama):
    trainer = make(BudgetedTrainer, llama, **ONE_AT_A_TIME)
    weight = trainer.model.model.norm.weight

    def step(*_):
        if weight.grad is not None:
            weight.data -= weight.grad

    trainer.model.model.layers[0].mlp.register_full_backward_hook(step)
    with pytest.raises(TrainerRankRuntimeSupportError, match=r"norm\.weight was changed"):
        trainer.train()
