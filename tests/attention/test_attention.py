import numpy as np
import torch

from trainer_rank.attention.function import tree_attention
from trainer_rank.attention.layout import TreeMask, pack

CPU = torch.device("cpu")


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
