"""Offloading on a real card, whose streams do run apart."""

import pytest
import torch

from tests.carry.random_use import use_at_random
from tests.carry.test_offloaded_steps import KEY_AND_VALUE_BYTES, many_keys
from tests.gpu.devices import scale
from tests.reference import assert_matches_plain_model, request, train
from trainer_rank import TrainerRank
from trainer_rank.carry.offload import Offload
from trainer_rank.carry.stores import SLAB_BYTES

CUDA = torch.device("cuda", 0)


@pytest.mark.gpu
@pytest.mark.parametrize("to_files", [False, True])
@pytest.mark.parametrize("slow", ["model", "copies"])
def test_a_store_keeps_values_whichever_stream_is_behind(tmp_path, to_files, slow):
    store = Offload.parse(tmp_path if to_files else "auto").store(CUDA)
    # Later tensors then lie across the border of two slabs.
    store.put("filler", (torch.empty(SLAB_BYTES - 10_000, dtype=torch.uint8, device=CUDA),))
    if slow == "model":
        square = torch.ones(2 * [128 * scale("cuda")], device=CUDA)
        steps = 40 * scale("cuda")
        use_at_random(store, CUDA, steps, largest=3000, between_steps=lambda: square @ square)
    else:
        use_at_random(store, CUDA, 100, largest=2**24)


@pytest.mark.gpu
@pytest.mark.parametrize("to_files", [False, True])
def test_an_offloaded_request_matches_the_plain_model(tmp_path, to_files):
    length = 256 * scale("cuda")
    model = many_keys(length).cuda()
    rank = TrainerRank(model, offload=tmp_path if to_files else "auto")
    train(rank, [request(length, 0)])  # so that the libraries' workspaces exist
    model.zero_grad()
    rank.memory_budget = 3 * length * KEY_AND_VALUE_BYTES // 2
    [stats] = assert_matches_plain_model(model, rank, [request(length, 0)], tolerance=1e-3)
    assert stats.offloaded_bytes
