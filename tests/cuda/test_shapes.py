"""The CUDA paths on fake tensors: operator signatures, shapes, types and devices, but no values."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.isolated import exit_at_once, run_isolated
from trainer_rank.execution.attention.fused import CudaEfficient, CudaFlash
from trainer_rank.head.linear import LinearHead
from trainer_rank.head.protocol import Query, Transform

pytestmark = pytest.mark.cuda_build


def fake_cuda():
    with FakeTensorMode(allow_non_fake_inputs=True):
        for fused, dtype in ((CudaFlash(), torch.bfloat16), (CudaEfficient(), torch.float32)):
            q = torch.empty(1, 37, 4, 64, device="cuda", dtype=dtype).transpose(1, 2)
            k = torch.empty(1, 20, 2, 64, device="cuda", dtype=dtype).transpose(1, 2)
            out, log_sum = fused.forward(q, k, k, False, 0.1)
            assert (out.shape, log_sum.shape) == (q.shape, q.shape[:3])
            gradients = fused.backward(out, (q, k, k, out, log_sum), False, 0.1)
            assert [gradient.shape for gradient in gradients] == [q.shape, k.shape, k.shape]

        hidden, weight = (
            torch.empty(rows, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            for rows in (3000, 20_000)
        )
        query = Query(np.arange(3000), np.arange(3000), top_k=5, entropy=True, logits=True)
        answer = LinearHead(weight, None, Transform(0.5, 30.0)).project(hidden, query)
        assert all(part.device == hidden.device for part in answer)
        sum(part.sum() for part in answer if part.is_floating_point()).backward()
        assert (weight.grad.shape, weight.grad.dtype) == (weight.shape, torch.bfloat16)
    exit_at_once()


def test_attention_and_head_accept_cuda_tensors(stand_in):
    run_isolated(fake_cuda, env=stand_in)
