"""`tree_attention`, and the operator that compiled layers call in its place."""

import numpy as np
import pytest
import torch

from tests.attention import varlen_operators
from tests.attention.test_backends import CPU, RULES, groups, tensors
from trainer_rank.attention import function
from trainer_rank.attention.choice import BACKENDS
from trainer_rank.attention.function import MaskHandle, traceable_tree_attention, tree_attention
from trainer_rank.attention.layout import TreeMask, lay_out, pack


def tree_mask():
    layout = pack([np.zeros(5, np.int64)] * 3, [0, 3, 2])
    return TreeMask(layout, lambda _b, _h, q, k: (k <= q) & (k > q - 4), CPU)


def test_backward_draws_the_forwards_dropout_with_sinks_and_a_softcap():
    shapes = (1, 4, 10, 3), (1, 2, 10, 3), (1, 2, 10, 2), (4,)
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def attend(q, k, v, sinks):
        torch.manual_seed(0)
        return tree_attention(
            q, k, v, tree_mask(), scale=0.7, softcap=2.0, sinks=sinks, dropout=0.3
        )

    assert torch.autograd.gradcheck(attend, tensors)


def test_dropout_keeps_the_mean():
    torch.manual_seed(0)
    ones = torch.ones(1, 500, 10, 1)
    out = tree_attention(ones, ones, ones, tree_mask(), scale=1.0, dropout=0.3)
    assert out.std() > 0.2
    assert abs(out.mean() - 1) < 0.03


def test_a_strided_last_axis_reaches_no_fused_operator():
    q, k, v = torch.randn(3, 1, 2, 8, 10).mT
    layout = pack([np.zeros(10, np.int64)], [0])
    out = tree_attention(q, k, v, TreeMask(layout, lambda _b, _h, q, k: k <= q, CPU), scale=0.5)
    weights = (0.5 * q @ k.mT + torch.ones(10, 10).tril().log()).softmax(-1)
    torch.testing.assert_close(out, (weights @ v).transpose(1, 2))


@pytest.fixture(params=["flash", "efficient", "plain"])
def mask(request, monkeypatch):
    monkeypatch.setattr(function, "backend_for", lambda _: BACKENDS[request.param])
    with varlen_operators.registered():
        yield TreeMask(lay_out(groups(2, 3, 12, 4)), RULES["window"], CPU)


def test_two_calls_with_dropout_sinks_and_widths_that_are_padded(mask):
    q, k, v, sinks = leaves = tensors(len(mask.positions), 12, 5)
    results = []
    for attend, its_mask in [
        (tree_attention, mask),
        (traceable_tree_attention, MaskHandle(mask)),
    ]:
        torch.manual_seed(0)
        first = attend(q, k, v, its_mask, scale=0.4, dropout=0.3, sinks=sinks)
        out = first * attend(q, k, v, its_mask, scale=0.2, dropout=0.3)
        results.append((out, *torch.autograd.grad(out.sum(), leaves)))
    torch.testing.assert_close(*results)


def test_a_graph_that_recomputes_attention_drops_the_same_weights(mask):
    def attend(q, k, v, handle):
        return traceable_tree_attention(q, k, v, handle, scale=0.4, dropout=0.3).sin()

    leaves, results = tensors(len(mask.positions))[:3], []
    for function_ in (attend, torch.compile(attend, backend="aot_eager")):
        torch.manual_seed(0)
        handle = MaskHandle(mask)
        with torch._functorch.config.patch(activation_memory_budget=0.0):  # it saves only inputs
            out = function_(*leaves, handle)
        results.append((out, *torch.autograd.grad(out.sum(), leaves)))
    torch.testing.assert_close(*results)


def test_the_operators_declare_their_results(mask):
    *qkv, sinks = (leaf.detach() for leaf in tensors(len(mask.positions), 12, 5))
    inputs, handle = (*(x[0].transpose(0, 1) for x in qkv), sinks), MaskHandle(mask)
    call, operators = (len(handle.sized), 1), torch.ops.trainer_rank
    out, log_sum = operators.tree_attention(*inputs, *call, 0.4, None, 0.0)
    for operator, arguments in [
        (operators.tree_attention, (*inputs, *call, 0.4, None, 0.0)),
        (operators.tree_attention_backward, (torch.randn_like(out), *inputs, out, log_sum, *call)),
    ]:
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
