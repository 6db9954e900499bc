"""The mixin against the stock `Trainer`, both under the DDP that accelerate sets up."""

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.architectures import build
from tests.distributed.world import World
from tests.integrations.trainers import (
    LENGTHS,
    BudgetedTrainer,
    assert_matches_stock,
    examples,
    make,
    padding,
    train,
)
from tests.reference import with_lora
from trainer_rank import TrainerRankRuntimeSupportError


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
    data = examples([*LENGTHS, 9, 33, 47, 21, 15, 38])
    found = assert_matches_stock(model, padding("left"), data, arguments, prepare=prepare)
    assert all(isinstance(one.model_wrapped, DistributedDataParallel) for one in trainers)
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
def test_every_rank_gets_the_stock_gradient_and_the_same_figures(world, counted, arguments, lora):
    first, second = world.run(matches_stock, counted, arguments, lora)
    assert first == second


def one_rank_has_a_bad_batch():
    def collate(rows):
        batch = padding()(rows)
        return {**batch, "labels": batch["input_ids"]} if dist.get_rank() else batch

    with pytest.raises(TrainerRankRuntimeSupportError, match="predicted from padding"):
        train(make(BudgetedTrainer, build("llama"), collate))


def test_one_ranks_refusal_is_raised_on_all(world):
    world.run(one_rank_has_a_bad_batch)
