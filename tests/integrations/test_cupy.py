import sys

import pytest
import torch

from tests.isolated import run_isolated


def without_cupy():
    sys.modules["cupy"] = None  # as if it were not installed
    from trainer_rank.integrations import cupy

    with pytest.raises(ModuleNotFoundError, match=r"trainer-rank\[cupy\]"):
        cupy.use_torch_allocator()
    assert not torch.cuda.is_initialized()


def test_only_the_call_needs_cupy_and_it_names_the_extra():
    run_isolated(without_cupy)
