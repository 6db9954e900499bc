"""Offloading on the simulated card: the order of streams, waits and memory."""

import ctypes
import re
import warnings

import pytest
import torch

import simulated_card
from tests.carry.random_use import use_at_random
from tests.carry.test_offloaded_steps import BUDGET, LONG, many_keys
from tests.cuda.races import no_races
from tests.isolated import exit_at_once, run_isolated
from tests.reference import request, train
from trainer_rank import PeakTracker, TrainerRank, TrainerRankMemoryError, TrainerRankWarning
from trainer_rank.carry.offload import Offload
from trainer_rank.carry.stores import SLAB_BYTES, slabs
from trainer_rank.utils.sizes import parse_bytes

pytestmark = pytest.mark.cuda_build

CUDA, GIB = torch.device("cuda", 0), 2**30


def block(nbytes):
    return (torch.empty(nbytes, dtype=torch.uint8, device=CUDA),)


def streams_in_order():
    with no_races() as clocks:
        store = Offload.parse("auto").store(CUDA)
        store.put("so that others lie in two slabs", block(SLAB_BYTES - 10_000))
        use_at_random(store, CUDA, steps=300, largest=3000)

        # The model's stream goes on computing while both side streams copy.
        store.put("read", block(512))
        store.put("written", block(512))
        store.prefetch("read")
        compute = clocks[torch.cuda.current_stream()]
        assert sum(compute[stream] < clock[stream] for stream, clock in clocks.items()) == 2
        del store
        assert all(compute[stream] == clock[stream] for stream, clock in clocks.items())


def a_host_that_runs_ahead():
    """No copy ever ends here, and the device still needs only the blocks in use."""
    offload, nbytes = Offload.parse("auto"), GIB // 2 + 512  # just above a power of two
    room = offload.limit_bytes(CUDA, 0)
    assert 0.85 * 512 * GIB < room < 512 * GIB
    store = offload.store(CUDA)
    reserved = torch.cuda.memory_reserved()
    ctypes.CDLL(None).simulated_set_streams_busy(1)
    with simulated_card.counting() as counts:
        for key in range(100):
            store.put(key, block(nbytes))
        for key in range(99, 0, -1):
            store.prefetch(key - 1)
            store.put(key, store.get(key))
    ctypes.CDLL(None).simulated_set_streams_busy(0)
    assert counts.synchronizations == 0
    assert counts.bytes_to_host == 199 * nbytes
    assert counts.bytes_to_device == 100 * nbytes
    assert torch.cuda.max_memory_reserved() - reserved < 3.1 * nbytes
    assert 0.85 * 100 * nbytes < room - offload.limit_bytes(CUDA, 0) < 100 * nbytes

    # PyTorch's cache now holds the pinned memory. It counts as free, and the next store gets it.
    del store
    assert offload.limit_bytes(CUDA, 0) == room
    simulated_card.set_host_free_bytes(0)
    store = offload.store(CUDA)
    for key in range(100):
        store.put(key, block(nbytes))
    with pytest.raises(OSError, match=r"could pin only 50\..*offload= a folder"):
        store.put(100, block(nbytes))


def a_request_that_only_the_host_can_hold():
    model = many_keys(400).cuda()
    rank = TrainerRank(model)
    train(rank, [LONG])  # makes the libraries' workspaces
    rank.memory_budget = BUDGET
    simulated_card.set_host_free_bytes(2**20)  # enough for the tokens, and for no slab
    with pytest.raises(TrainerRankMemoryError, match="but host memory has room for 0 B") as short:
        train(rank, [LONG])
    with pytest.raises(TrainerRankMemoryError, match='Pass offload="auto" if the host has'):
        train(TrainerRank(model, memory_budget=BUDGET, offload=False), [LONG])

    suggested = re.findall(r"where the host has (.*) of memory", short.value.suggestion)
    simulated_card.set_host_free_bytes(parse_bytes("the suggestion", *suggested))
    with simulated_card.counting() as counts, PeakTracker(CUDA) as tracker:
        [stats] = train(rank, [LONG])
    assert counts.synchronizations == 0
    assert counts.bytes_to_device > counts.bytes_to_host > stats.offloaded_bytes > 0
    assert tracker.peak_bytes == pytest.approx(stats.estimated_required_bytes / 1.1, rel=0.1)
    assert slabs.in_use == 0
    # The second has room only if the first gives it back while the loop still holds its outputs.
    assert len(train(rank, [LONG, request(len(LONG.input_tokens), 7)])) == 2
    simulated_card.set_host_free_bytes(512 * GIB)


def on_the_h100():
    warnings.simplefilter("error", TrainerRankWarning)
    a_request_that_only_the_host_can_hold()
    streams_in_order()
    a_host_that_runs_ahead()
    exit_at_once()


def test_offloading_never_races_or_waits_and_keeps_to_its_memory(simulated_h100):
    # The budget is far below the workspace that torch 2.16 otherwise takes in each matmul.
    run_isolated(on_the_h100, env=simulated_h100 | {"TORCH_CUBLAS_WORKSPACE_CACHE": "1"})
