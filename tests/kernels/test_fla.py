"""flash-linear-attention's real kernels along a tree, against transformers' own PyTorch code."""

import inspect
from contextlib import contextmanager
from unittest import mock

import pytest

from tests.architectures import build
from tests.execution.test_chunks import Chunked
from tests.kernels.interpreter import run_interpreted
from tests.reference import (
    assert_matches,
    assert_same_gradients,
    coupled_loss,
    group,
    plain_results,
    take_gradients,
    tokens,
)
from trainer_rank import ForwardInput, TrainerRank

pytestmark = pytest.mark.kernels


class _Counter(int):
    """A loop's counter is a tensor in a compiled kernel, and fla casts it. The interpreter leaves
    it a plain integer."""

    def to(self, dtype):
        import triton.language as tl

        return tl.cast(int(self), dtype)


@contextmanager
def fla_on_the_cpu():
    """transformers hands over to fla as it does on a GPU. Gives each call's `cu_seqlens`."""
    from fla.ops.common import chunk_delta_h
    from transformers.integrations import hub_kernels
    from transformers.models.qwen3_5 import modeling_qwen3_5

    fallback = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    with mock.patch.object(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, create=True):
        to_fla = hub_kernels.use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "fla")
        kernel, calls = to_fla(fallback), []

    def noted(*args, **options):
        calls.append(options.get("cu_seqlens"))
        return kernel(*args, **options)

    def counters(*bounds):
        return map(_Counter, range(*bounds))

    with (
        mock.patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", noted),
        mock.patch.object(chunk_delta_h, "range", counters, create=True),
    ):
        yield calls


def a_tree_and_its_chunks():
    heads = dict(linear_num_key_heads=1, linear_num_value_heads=1)
    widths = dict(linear_key_head_dim=16, linear_value_head_dim=16)
    model = build("qwen3_5_text", **heads, **widths)
    prompt, middle = tokens(67, 1).tolist(), tokens(3, 2).tolist()
    sequences = [*prompt, 5], [*prompt, *middle, 6, 7], [*prompt, *middle, 8]
    deep = [ForwardInput(input_tokens=ids, target_tokens=tokens(len(ids), 9)) for ids in sequences]
    short = group(9, [4, 6], 3)
    of_the_tree, (_, of_the_chunks) = plain_results(model, [deep]), plain_results(model, [short])

    with fla_on_the_cpu() as calls:
        assert_matches(model, TrainerRank(model), [deep], *of_the_tree)
        assert [sorted(offsets.diff().tolist()) for offsets in calls[-3:]] == [[67], [3], [1, 1, 2]]
        coupled_loss(Chunked(model, short, 7).run()).backward()
        assert calls[-1] is not None
    assert_same_gradients(take_gradients(model), of_the_chunks)


def test_a_tree_takes_a_launch_for_each_level_and_chunks_carry_the_state():
    run_interpreted(a_tree_and_its_chunks)
