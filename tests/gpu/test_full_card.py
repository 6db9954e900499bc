"""With no budget, on a device that is nearly full. Nothing else may use the GPU meanwhile."""

import random
from contextlib import contextmanager

import pytest
import torch

from tests.gpu.devices import on_each_device, scale, wide_model
from tests.gpu.test_admission import warm_rank
from tests.reference import allocate, assert_same_gradients, request, take_gradients, train
from trainer_rank import PeakTracker
from trainer_rank.memory.cuda import RESERVE_BYTES
from trainer_rank.testing import cpu_memory_limit


@contextmanager
def only(nbytes, device):
    if device == "cpu":
        with cpu_memory_limit(nbytes):
            yield
        return
    torch.cuda.empty_cache()
    ballast = allocate(torch.cuda.mem_get_info()[0] - RESERVE_BYTES - nbytes, device)
    try:
        yield
    finally:
        del ballast
        torch.cuda.empty_cache()


def ragged(device):
    rng = random.Random(0)
    return [request(rng.randint(5, 100) * scale(device), seed) for seed in range(48)]


@on_each_device
def test_a_call_is_cut_to_what_is_free_and_gives_the_same_gradient(device):
    model = wide_model(device, lora=True)
    rank, items = warm_rank(model), ragged(device)
    model.zero_grad()
    with PeakTracker(device) as whole:
        train(rank, items)
    expected, free_bytes = take_gradients(model), whole.peak_bytes // 4
    with only(free_bytes, device), PeakTracker(device) as cut:
        batches = train(rank, items)
    assert len(batches) >= 4
    assert cut.peak_bytes >= 0.7 * free_bytes
    assert_same_gradients(take_gradients(model), expected)


@pytest.mark.gpu
def test_a_card_full_of_cached_blocks_leaves_libraries_room_before_backward():
    rank, seen = warm_rank(wide_model("cuda", lora=True)), []
    torch.cuda.empty_cache()
    size = 2**26
    blocks = [allocate(size, "cuda") for _ in range(torch.cuda.mem_get_info()[0] // size - 2)]
    del blocks
    assert torch.cuda.mem_get_info()[0] < RESERVE_BYTES // 2
    train(rank, ragged("cuda"), lambda _: seen.append(torch.cuda.mem_get_info()[0]))
    assert min(seen) >= RESERVE_BYTES
