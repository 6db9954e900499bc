"""Two ranks on the simulated card. Their collectives reach a process group that drops them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers "fake")

import simulated_card
from simulated_card.models import qwen3
from tests.distributed.engines import recorded_collectives
from tests.isolated import exit_at_once, run_isolated
from tests.reference import group
from trainer_rank import TrainerRank

pytestmark = pytest.mark.cuda_build


def sharded(model):
    mesh, layers = init_device_mesh("cuda", (2,)), list(model.model.layers)
    for layer in layers:
        fully_shard(layer, mesh=mesh)
    layers[0].set_modules_to_forward_prefetch(layers[1:])
    return fully_shard(model, mesh=mesh)


def replicated(model):
    return DistributedDataParallel(model, init_sync=False)


def one_rank(number, path):
    torch.cuda.set_device(0)
    dist.init_process_group("fake", store=dist.FileStore(path, 2), rank=number, world_size=2)
    items = [group(64, [32] * 4, seed) for seed in range(1, 3 - number)]
    for wrap in (sharded, replicated):
        model = wrap(qwen3("0.6B", num_hidden_layers=2))
        rank = TrainerRank(model, data="local")
        with recorded_collectives() as before_free_memory_is_read:
            batches = rank.forward_micro_batches(items)
        with recorded_collectives() as later:
            train(batches)
        assert later
        assert dict(later).keys() <= dict(before_free_memory_is_read).keys()

        with recorded_collectives() as in_the_second_call:
            batches = rank.forward_micro_batches(items)
        assert not in_the_second_call
        model.zero_grad()  # DDP would compare the earlier gradients, once a call
        assert train(batches) == 0
    exit_at_once()


def train(batches):
    """Returns how often the forwards and backwards waited for the device."""
    waits = 0
    while True:
        with simulated_card.counting() as counts:
            batch = next(batches, None)
            if batch is None:
                return waits
            torch.cat(
                [output.target_logprobs for item in batch.outputs for output in item]
            ).sum().backward()
        waits += counts.synchronizations


def test_collectives_are_warmed_up_and_no_child_waits_for_the_device(simulated_h100, tmp_path):
    def run(number):
        run_isolated(one_rank, number, str(tmp_path / "store"), env=simulated_h100)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run, range(2)))
