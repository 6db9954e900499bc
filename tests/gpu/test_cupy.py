"""CuPy's kernels on memory from PyTorch's allocator."""

import pytest
import torch

from tests.gpu.devices import wide_model
from tests.gpu.test_admission import warm_rank
from tests.reference import group, train
from trainer_rank import PeakTracker
from trainer_rank.integrations.cupy import use_torch_allocator

pytestmark = [pytest.mark.gpu, pytest.mark.cupy]


def test_arrays_compute_rightly_and_count_while_they_live():
    import cupy

    with use_torch_allocator(), PeakTracker("cuda") as tracker:
        values = cupy.arange(2**20, dtype="int64")
        assert tracker.current_bytes == values.nbytes
        assert int(values.sum()) == torch.from_dlpack(values).sum().item() == 2**19 * (2**20 - 1)
        del values
        assert tracker.current_bytes == 0


def test_a_reward_in_cupy_counts_in_the_floor():
    import cupy

    rank, item = warm_rank(wide_model("cuda"), max_child_tokens=1), group(20, [50] * 4, 1)
    with use_torch_allocator():
        train(rank, [item], lambda _: cupy.ones(2**31, "uint8").max())
    [stats] = train(rank, [item])
    assert stats.floor_bytes > 2**31
