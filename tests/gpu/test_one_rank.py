"""FSDP2 and DDP in a world of one, which is all that NCCL allows on a single card.

The engines' own hooks, streams and buffers are real there, though nothing crosses between cards.
"""

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

from tests.distributed import engines
from tests.distributed import test_gradients as gradients
from tests.distributed.world import World
from tests.reference import assert_same_gradients, group, take_gradients
from trainer_rank import PeakTracker, TrainerRank

each_engine = pytest.mark.parametrize("engine", ["fsdp", "ddp"])


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def world(request):
    started = World(1, request.param)
    yield started
    started.stop()


@each_engine
def test_the_gradient_is_the_plain_models(world, engine):
    [indices] = world.run(gradients.replicated, engine)
    assert sorted(indices) == list(range(9))


@pytest.mark.parametrize(
    "options",
    [
        dict(head="tail", config={"tie_word_embeddings": True}, checkpointing="plain"),
        dict(head="own", lora={}),
    ],
    ids=["tied and checkpointed", "lora"],
)
def test_fsdp2_with_the_head_in_another_unit(world, options):
    [(micro_batches, _)] = world.run(gradients.local, "fsdp", (3,), **options)
    assert micro_batches == 3


def in_half_the_memory():
    model, twin = engines.pair("fsdp")
    rank, items = TrainerRank(model, recompute="model"), [group(20, [150] * 8, 1)]
    for _ in range(2):  # a library may make its workspace in the first
        [(_, stats)] = engines.train(rank, items)
    rank.memory_budget = stats.estimated_required_bytes // 2
    model.zero_grad()
    [(_, stats)] = engines.train(rank, items, engines.one_process(twin, items))
    engines.assert_one_process_gradients(model, twin)
    return stats.replayed_count


def test_fsdp2_replays(world):
    [replayed] = world.run(in_half_the_memory)
    assert replayed > 0


@each_engine
def test_two_calls_add_up(world, engine):
    world.run(gradients.two_calls, engine)


def mixed_precision():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model, twin = engines.pair("fsdp", config={"head_dim": 64}, mp_policy=policy)
    rank, items = TrainerRank(model), [group(300, [200] * 8, 1)]
    engines.train(rank, engines.ragged(1))  # a library may make its workspace in the first call
    model.zero_grad()
    with PeakTracker(engines.device()) as tracker:
        [(_, stats)] = engines.train(rank, items)
    engines.one_process(twin, items)
    assert_same_gradients(engines.whole_gradients(model), take_gradients(twin), tolerance=0.15)
    return tracker.peak_bytes, stats.estimated_required_bytes


def test_fsdp2_in_mixed_precision_is_near_float32_and_inside_its_prediction(world):
    [(peak_bytes, required_bytes)] = world.run(mixed_precision)
    assert 0.7 * required_bytes <= peak_bytes <= required_bytes
