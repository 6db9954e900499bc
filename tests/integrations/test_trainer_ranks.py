"""The mixin against the stock `Trainer`, both under the DDP or FSDP2 that accelerate sets up."""

import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback

from tests.architectures import build
from tests.distributed.world import World
from tests.integrations.test_trainer import edited, zeros
from tests.integrations.test_trainer_evaluation import AT_ONCE, BUDGET, LONG, likeliest_and_margin
from tests.integrations.test_trainer_router import experts
from tests.integrations.trainers import (
    LENGTHS,
    BudgetedTrainer,
    assert_matches_stock,
    assert_same_update,
    clamp_accumulated_gradients,
    clamp_gradients,
    examples,
    make,
    padding,
    step_after_accumulating,
    train,
)
from tests.reference import with_lora
from trainer_rank import PeakTracker, TrainerRankRuntimeSupportError, TrainerRankWarning

DATA = examples([*LENGTHS, 9, 33, 47, 21, 15, 38])


@pytest.fixture(scope="module")
def world():
    world = World(2)  # of its own, because accelerate's state is global
    yield world
    world.stop()


def matches_stock(counted, arguments, lora):
    trainers = []

    def prepare(trainer):
        trainer.model_accepts_loss_kwargs = counted
        trainers.append(trainer)

    model = with_lora(build("llama")) if lora else build("llama")
    setup, budget_fraction = (padding("left"), DATA, arguments), None if arguments else 0.75
    found = assert_matches_stock(model, *setup, prepare=prepare, budget_fraction=budget_fraction)
    assert all(isinstance(trainer.model_wrapped, DistributedDataParallel) for trainer in trainers)
    return found.logs


@pytest.mark.parametrize(
    ("counted", "arguments", "lora"),
    [
        (True, {}, False),
        (True, {"average_tokens_across_devices": False}, False),
        (False, {"gradient_checkpointing": True}, True),
    ],
    ids=["one count", "a count for each rank", "no count"],
)
@pytest.mark.slow
def test_every_rank_gets_the_stock_gradient_and_the_same_figures(world, counted, arguments, lora):
    first, second = world.run(matches_stock, counted, arguments, lora)
    assert first == second


def use_fsdp(trainer, **options):
    """What `fsdp=True` does on GPUs. accelerate passes over it on the CPU."""
    state = trainer.accelerator.state
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        **{"fsdp_version": 2, "auto_wrap_policy": "transformer_based_wrap", **options}
    )
    if state.mixed_precision != "no":
        state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
    trainer.is_fsdp_enabled = True


def matches_stock_under_fsdp2(name, lora, arguments, tolerance, wrapped=False):
    trainers = []

    def prepare(trainer):
        use_fsdp(trainer, activation_checkpointing=wrapped)
        trainers.append(trainer)

    model = with_lora(build(name)) if lora else build(name)
    setup = padding("left"), DATA, arguments
    found = assert_matches_stock(model, *setup, prepare=prepare, tolerance=tolerance)
    assert all(isinstance(trainer.model, FSDPModule) for trainer in trainers)
    assert ("CheckpointWrapper" in repr(trainers[-1].model)) == wrapped
    return found.logs


@pytest.mark.parametrize(
    "case",
    [
        # In bfloat16, the stock gradients and ours are each up to 5% from those in float32.
        ("qwen2", False, {"bf16": True}, 0.1),
        ("llama", True, {"gradient_checkpointing": True}, 1e-4),
        ("llama", False, {}, 1e-4, True),
    ],
    ids=["tied, mixed precision", "lora, checkpointed", "FSDP's own checkpointing"],
)
@pytest.mark.slow
def test_fsdp2_gives_the_stock_gradient(world, case):
    first, second = world.run(matches_stock_under_fsdp2, *case)
    assert first == second


def router_loss_matches(sharded):
    prepare = use_fsdp if sharded else None
    assert_matches_stock(experts(), padding(), DATA, prepare=prepare, budget_fraction=None)


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
@pytest.mark.slow
def test_each_ranks_router_loss_is_that_of_its_own_batch(world, sharded):
    world.run(router_loss_matches, sharded)


def one_rank_has_a_bad_batch(sharded):
    def collate(rows):
        batch = padding()(rows)
        return {**batch, "labels": batch["input_ids"]} if dist.get_rank() else batch

    trainer = make(BudgetedTrainer, build("llama"), collate)
    if sharded:
        use_fsdp(trainer, fsdp_version=1)
        with pytest.raises(TrainerRankRuntimeSupportError, match="not support FSDP1"):
            trainer.training_step(trainer.model, {})
        use_fsdp(trainer)
    with pytest.raises(TrainerRankRuntimeSupportError, match="predicted from padding"):
        train(trainer)


@pytest.mark.parametrize("sharded", [False, True])
def test_one_ranks_refusal_is_raised_on_all(world, sharded):
    world.run(one_rank_has_a_bad_batch, sharded)


def hooks_match_under_ddp():
    def clamp_on_one_rank(trainer):
        if dist.get_rank() == 0:
            clamp_gradients(trainer)

    def clamp_the_head(trainer):
        clamp_accumulated_gradients(SimpleNamespace(model=trainer.model.lm_head))

    assert_same_update(build("llama"), clamp_on_one_rank, DATA)
    assert_same_update(build("llama"), clamp_the_head, DATA)


def hooks_match_under_fsdp2():
    def prepare(trainer):
        class HookTheShards(TrainerCallback):
            def on_train_begin(self, *_, **__):
                step_after_accumulating(trainer)

        use_fsdp(trainer)
        trainer.add_callback(HookTheShards())

    assert_same_update(build("llama"), prepare, DATA)


@pytest.mark.parametrize("case", [hooks_match_under_ddp, hooks_match_under_fsdp2])
@pytest.mark.slow
def test_gradient_hooks_give_the_stock_update(world, case):
    world.run(case)


def evaluation_matches(sharded):
    """In the second batch, one rank has labels on padding, which only padded rows can score."""
    odd_length = 46
    held_out = examples([*LENGTHS, 9, 33, odd_length, 21, 15, 38])

    def collate(rows):
        batch = padding()(rows)
        if any(len(row["input_ids"]) == odd_length for row in rows):
            batch["labels"] = batch["input_ids"]
        return batch

    def eval_losses(kind):
        arguments = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 3}
        trainer = make(kind, build("llama"), collate, DATA, arguments, eval_dataset=held_out)
        if sharded:
            use_fsdp(trainer)
        trainer.train()
        return [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log]

    expected = eval_losses(Trainer)
    assert len(expected) == 2
    assert eval_losses(BudgetedTrainer) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("sharded", [False, True])
def test_evaluation_gives_the_stock_loss_when_one_rank_needs_padded_rows(world, sharded):
    world.run(evaluation_matches, sharded)


def predictions_match(sharded, flattened, refused_on=None):
    """The ranks' batches have different widths, and their budgets give different cuts."""
    budget = BUDGET * (1 + dist.get_rank())
    collator = DataCollatorWithFlattening() if flattened else padding()
    if dist.get_rank() == refused_on:
        collator = edited(collator, weights=zeros)
    data = examples([*LONG, *(length - 9 for length in LONG[:13])])

    def run(kind, **options):
        trainer = make(
            kind,
            build("llama", vocab_size=4096),
            collator,
            DATA[:6],
            AT_ONCE,
            preprocess_logits_for_metrics=likeliest_and_margin,
            **options,
        )
        if sharded:
            use_fsdp(trainer)
            trainer.train()
        with PeakTracker("cpu") as tracker:
            output = trainer.predict(data)
        loss = output.metrics["test_loss"]
        return (output.predictions, output.label_ids, loss), tracker.peak_bytes

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        found, peak_bytes = run(BudgetedTrainer, memory_budget=budget)
    torch.testing.assert_close(found, run(Trainer)[0], atol=1e-4, rtol=1e-4)
    return peak_bytes <= budget, sum(warning.category is TrainerRankWarning for warning in said)


@pytest.mark.parametrize("flattened", [False, True], ids=["padded", "flattened"])
@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_predictions_are_the_stock_ones_within_each_ranks_budget(world, sharded, flattened):
    assert world.run(predictions_match, sharded, flattened) == [(True, 0)] * 2


def test_predictions_are_the_stock_ones_when_one_rank_falls_back(world):
    assert [said for _, said in world.run(predictions_match, False, False, 1)] == [0, 1]
