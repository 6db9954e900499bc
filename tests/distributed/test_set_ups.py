"""Models that accelerate has prepared, set-ups that are refused, and the bar."""

import contextlib
import copy
import io
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from accelerate.utils import fsdp2_prepare_model
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.architectures import build
from tests.distributed.engines import (
    assert_one_process_gradients,
    mesh,
    one_process,
    pair,
    ragged,
    train,
    under,
)
from tests.reference import assert_same_outputs, plain_output, request, tokens, with_lora
from trainer_rank import TrainerRank, TrainerRankRuntimeSupportError
from trainer_rank.distributed.rendezvous import Rendezvous, Step


def accelerated_ddp(precision, lora):
    twin = with_lora(build("llama")) if lora else build("llama")
    try:
        model = Accelerator(cpu=True, mixed_precision=precision).prepare(copy.deepcopy(twin))
    finally:
        AcceleratorState._reset_state(True)
    assert isinstance(model, DistributedDataParallel)
    # A child without gradients runs first: its casts of the weights must not serve the next.
    items = [[request(5, 1, no_grad=True), *item] for item in ragged(4)]
    rank, mixed = TrainerRank(model), precision == "bf16"
    with torch.autocast("cpu", torch.bfloat16, mixed):
        one_process(twin, items)
    train(rank, items)
    assert_one_process_gradients(model, twin, 0.1 if mixed else 1e-4)
    return rank.forward(request(5, 1, logits=True), no_grad=True).logits.dtype


@pytest.mark.parametrize(
    ("precision", "lora", "dtype"), [("no", True, torch.float32), ("bf16", False, torch.bfloat16)]
)
def test_accelerates_ddp_with_the_head_inside_its_autocast(two, precision, lora, dtype):
    assert two.run(accelerated_ddp, precision, lora) == [dtype] * 2


def accelerated_fsdp(name, lora):
    """An `Accelerator` chooses FSDP only on GPUs, so this calls what it would call."""
    twin = with_lora(build(name)) if lora else build(name)
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    accelerator = SimpleNamespace(
        state=SimpleNamespace(fsdp_plugin=plugin),
        torch_device_mesh=mesh(2),
        parallelism_config=SimpleNamespace(fsdp_dim_names=["shard"]),
        mixed_precision="no",
        device=torch.device("cpu"),
    )
    model, items = fsdp2_prepare_model(accelerator, copy.deepcopy(twin)), ragged(3)
    train(TrainerRank(model), items, one_process(twin, items))
    assert_one_process_gradients(model, twin)


@pytest.mark.parametrize(("name", "lora"), [("llama", True), ("qwen2", False)])
def test_accelerates_fsdp2(two, name, lora):
    two.run(accelerated_fsdp, name, lora)


def only_layers(model):
    fully_shard(model.model.layers[0], mesh=mesh(2))
    return model


def tensor_parallel(model):
    parallelize_module(model.model.layers[0].mlp.up_proj, mesh(2), ColwiseParallel())
    return model


def unreduced(model):
    model = under("fsdp", model)
    model.set_requires_gradient_sync(False)
    model(tokens(4, 1)[None]).logits.sum().backward()
    return model


class DeepSpeedEngine(torch.nn.Module):
    """By its name, which is all that is looked at."""


REFUSED = {
    "FSDP1": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    "DeepSpeed": lambda _: DeepSpeedEngine(),
    "pipeline parallelism": lambda m: PipelineStage(m, dist.get_rank(), 2, torch.device("cpu")),
    "tensor parallelism": tensor_parallel,
    "outermost module": only_layers,
    "CPUOffloadPolicy": lambda m: under("fsdp", m, offload_policy=CPUOffloadPolicy(False)),
    "lm_head.weight is trained": lambda m: under("fsdp", m, ignored_params={m.lm_head.weight}),
    "has not reduced yet": unreduced,
}


def refused(name):
    model = REFUSED[name](build("llama"))
    with pytest.raises(TrainerRankRuntimeSupportError, match=name):
        TrainerRank(model)


@pytest.mark.parametrize("name", REFUSED)
def test_a_set_up_that_is_not_supported_is_refused_by_name(two, name):
    two.run(refused, name)


def alone():
    model, twin = pair("ddp")
    if dist.get_rank() == 0:
        asked = request(9, 1)
        found = TrainerRank(model).forward(asked, no_grad=True)
        assert_same_outputs(found, plain_output(twin, asked))
        seen = train(TrainerRank(twin), ragged(3))
        assert sorted(index for indices, _ in seen for index in indices) == [0, 1, 2]


def test_one_rank_may_evaluate_under_ddp_or_run_a_plain_model_by_itself(two):
    two.run(alone)


def own_group():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return None
    model, twin = pair("ddp", process_group=group)
    rank, items = TrainerRank(model, progress=True), ragged(2)
    with contextlib.redirect_stderr(io.StringIO()) as bar:
        train(rank, items, one_process(twin, items))
    assert_one_process_gradients(model, twin)
    return "100%" in bar.getvalue(), int(rank.reduce(torch.tensor(dist.get_rank())))


def test_a_model_is_distributed_over_its_own_group_whose_first_rank_shows_the_bar(three):
    assert three.run(own_group) == [None, (True, 3), (False, 3)]


def store_keys():
    rank = TrainerRank(pair("fsdp")[0])
    counts = []
    for _ in range(4):
        train(rank, ragged(2))
        dist.barrier()
        counts.append(dist.distributed_c10d._get_default_store().num_keys())
        dist.barrier()
    return counts


def test_the_store_does_not_grow(two):
    assert len(set(two.run(store_keys)[0])) == 1


def restarted():
    """torchrun keeps its store when it restarts the workers."""
    for attempt in range(3):
        rendezvous = Rendezvous((0, 1))
        time.sleep(0.05 * (dist.get_rank() == attempt % 2))
        for _ in range(2 + attempt):
            assert rendezvous.exchange(Step.REDUCE, attempt) == [attempt] * 2
        dist.barrier()


def test_restarted_ranks_read_nothing_that_the_earlier_ones_left_in_the_store(two):
    two.run(restarted)
