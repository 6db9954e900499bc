"""The head's CUDA path on fake tensors: signatures, shapes, types and devices, but no values."""

import itertools

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.head.as_cuda import KERNELS
from tests.isolated import exit_at_once, run_isolated
from trainer_rank import native
from trainer_rank.head.linear import LinearHead
from trainer_rank.head.protocol import HeadRequest, Transform
from trainer_rank.head.tiles import Tiling

pytestmark = pytest.mark.cuda_build


def fake_head(kernels, trained):
    """Reading a value of a fake tensor raises, so nothing here waits for the device either."""
    # Older fake tensors have no `addmm(out_dtype=)`, though real ones do.
    dtype = torch.bfloat16 if torch.__version__ >= "2.14" else torch.float32
    hidden, weight = (torch.empty(rows, 64, device="cuda", dtype=dtype) for rows in (3000, 9001))
    hidden.requires_grad_(), weight.requires_grad_(trained)
    query = HeadRequest(np.arange(3000), np.arange(3000), top_k=2, entropy=trained, logits=trained)
    tiling = Tiling.for_gpu(24 << 30, dtype, kernels)
    answer = LinearHead(weight, None, Transform(0.5, 30.0), tiling).project(hidden, query)
    assert all(part.device == hidden.device for part in answer)
    sum(part.sum() for part in answer if part.is_floating_point()).backward()
    for leaf in (hidden, weight)[: 1 + trained]:
        assert (leaf.grad.shape, leaf.grad.dtype) == (leaf.shape, dtype)


def fake_cuda():
    native.extension()
    with FakeTensorMode(allow_non_fake_inputs=True):
        for kernels, trained in itertools.product(KERNELS.values(), (False, True)):
            fake_head(kernels, trained)
    exit_at_once()


def test_the_head_accepts_cuda_tensors(simulated_runtime):
    run_isolated(fake_cuda, env=simulated_runtime)
