"""Our trainers against TRL's, on two Gloo ranks under the DDP or FSDP2 that accelerate sets up."""

import functools
import gc
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.world import World
from tests.integrations.test_trainer_ranks import use_fsdp
from tests.trl.test_refusals import adding
from tests.trl.trainers import (
    SCRATCH,
    assert_matches_stock,
    assert_resumes_as_stock,
    both,
    dataset,
    saved,
    scratch,
    train,
)
from trainer_rank import TrainerRankRuntimeSupportError, TrainerRankWarning

ACCUMULATING = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}
ONE_STEP = {"max_steps": 1}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}


@pytest.fixture(scope="module")
def on_two_ranks():
    world = World(2)  # of its own, because accelerate's state is global
    for seed in (0, 1):
        saved("llama", seed)
    yield functools.partial(world.run, afresh, str(scratch()))
    world.stop()


def afresh(folder, case, *args, **kwargs):
    os.environ[SCRATCH] = folder
    AcceleratorState._reset_state(reset_partial_state=True)
    gc.freeze()  # as in conftest.py
    return case(*args, **kwargs)


class Sharded:
    """Sets FSDP2 up as early as on a GPU, so that TRL shards a separate reference model too."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        use_fsdp(self)


def matches_stock(name, settings, peft, sharded):
    warnings.filterwarnings("ignore", "TRL shuffles completions", TrainerRankWarning)
    found = assert_matches_stock(
        name,
        settings,
        peft=peft,
        extend=Sharded if sharded else None,
        train_dataset=dataset(name, 36),
        eval_dataset=dataset(name, 16),
        fraction=0.6,
    )
    trainer = found.trainer
    assert isinstance(trainer.model_wrapped, FSDPModule if sharded else DistributedDataParallel)
    assert isinstance(getattr(trainer, "ref_model", None), FSDPModule) == (
        sharded and name == "DPO"
    )
    return found.highest("memory_peak_mib")


@pytest.mark.parametrize(
    ("name", "settings", "peft"),
    [
        ("SFT", ACCUMULATING | EVALUATING, False),
        ("SFT", ONE_STEP | {"average_tokens_across_devices": False}, True),
        ("DPO", ACCUMULATING | EVALUATING, True),
        ("KTO", ONE_STEP, False),
        ("GRPO", ACCUMULATING | ONE_STEP | {"top_entropy_quantile": 0.5}, True),
        ("Reward", ONE_STEP, False),
    ],
    ids=["SFT", "SFT with a count for each rank", "DPO", "KTO", "GRPO", "Reward"],
)
@pytest.mark.slow
def test_ddp_gives_the_stock_gradients_and_metrics(on_two_ranks, name, settings, peft):
    first, second = on_two_ranks(matches_stock, name, settings, peft, sharded=False)
    assert first == second


@pytest.mark.parametrize(
    ("name", "settings", "peft"),
    [
        ("SFT", ACCUMULATING | EVALUATING, False),
        ("DPO", ACCUMULATING | EVALUATING, False),
        ("GRPO", ONE_STEP, True),
        ("Reward", ONE_STEP, False),
    ],
    ids=["SFT", "DPO", "GRPO", "Reward"],
)
@pytest.mark.slow
def test_fsdp2_gives_the_stock_gradients_and_metrics(on_two_ranks, name, settings, peft):
    first, second = on_two_ranks(matches_stock, name, settings, peft, sharded=True)
    assert first == second


def resumes_as_stock(folder):
    # With several ranks, transformers 5.17 loads its optimizer to a device that torch cannot find.
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, device: storage if device == "cpu:0" else None
    )
    assert_resumes_as_stock("DPO", folder)


@pytest.mark.slow
def test_resuming_under_ddp(on_two_ranks, tmp_path):
    on_two_ranks(resumes_as_stock, tmp_path)


def one_rank_has_images():
    prepare = adding(pixel_values=torch.ones(8, 3)) if dist.get_rank() else None
    with pytest.raises(TrainerRankRuntimeSupportError, match="pixel_values"):
        train(both("DPO")[1], peft=True, prepare=prepare)


@pytest.mark.slow
def test_one_ranks_refusal_is_raised_on_all(on_two_ranks):
    on_two_ranks(one_rank_has_images)
