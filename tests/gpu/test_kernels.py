"""Other libraries' compiled kernels in a model's layers, in bfloat16."""

import copy
import inspect
from unittest import mock

import pytest
import torch

from tests.gpu.test_admission import warm_rank
from tests.gpu.test_models import forest, model_on, relative_errors
from tests.gpu.test_packing import logprobs_and_gradient
from tests.reference import group, plain_output, train
from trainer_rank import PeakTracker

pytestmark = [pytest.mark.gpu, pytest.mark.kernels]


def plain_results(model, requests):
    return logprobs_and_gradient(model, [plain_output(model, asked) for asked in requests])


def assert_exact_and_predicted(model, requests, true):
    """Whole, and then in a third of that memory."""
    plain, rank = plain_results(model, requests), warm_rank(model)
    for _ in range(2):
        train(rank, [requests])  # Triton tunes its kernels for new sizes, with a large buffer
        with PeakTracker("cuda") as tracker:
            [stats] = train(rank, [requests])
        assert stats.packed_tokens < stats.logical_tokens
        assert 0.7 <= tracker.peak_bytes / stats.estimated_required_bytes <= 1
        model.zero_grad()
        ours = logprobs_and_gradient(model, rank.forward(requests))
        for values in zip(ours, plain, true, strict=True):
            error, plain_error = relative_errors(*values)
            assert error <= 1.5 * plain_error
        rank.memory_budget = tracker.peak_bytes // 3
    assert stats.chunk_count


def long_forest():
    return [*forest(), *group(3000, [200, 300], 9)]


def test_flash_linear_attention():
    from transformers.models.qwen3_5 import modeling_qwen3_5 as source

    widths = dict(linear_key_head_dim=128, linear_value_head_dim=128, head_dim=64)
    model, requests = model_on("cuda", torch.bfloat16, "qwen3_5_text", widths), long_forest()
    fallback = inspect.unwrap(source.torch_chunk_gated_delta_rule)
    with mock.patch.object(source, "torch_chunk_gated_delta_rule", fallback):
        true = plain_results(copy.deepcopy(model).float(), requests)
    assert_exact_and_predicted(model, requests, true)


def test_liger():
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3
    from transformers.models.qwen3 import modeling_qwen3 as source

    sizes = dict(hidden_size=512, intermediate_size=2048, head_dim=128)
    model, requests = model_on("cuda", torch.bfloat16, "qwen3", sizes), long_forest()
    true = plain_results(copy.deepcopy(model).float(), requests)
    with mock.patch.dict(vars(source)):  # Liger replaces some of the module's names
        apply_liger_kernel_to_qwen3(model=model, fused_linear_cross_entropy=False)
        assert_exact_and_predicted(model, requests, true)
