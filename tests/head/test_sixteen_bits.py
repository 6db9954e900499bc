"""In 16 bits, the error against float64 is no worse than plain PyTorch's, on each path."""

from contextlib import nullcontext

import pytest
import torch

from tests.head.as_cuda import KERNELS, AsCuda
from tests.head.test_values import FIELDS, operands, plain, public, tiled
from tests.reference import weighted_sum
from trainer_rank import ForwardOutput
from trainer_rank.outputs import floating_tensors

PATHS = ["cpu", *KERNELS]
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
FROZEN = pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])


def errors(project, tensors, frozen=False, mode=nullcontext, device="cpu", **fields):
    """Of each output and gradient. In 16 bits top-k gets none: rounding chooses other tokens."""
    exact = tensors[0].dtype == torch.float32

    def run(project, tensors):
        leaves = tensors[: 1 if frozen else None]
        output = project(*leaves, *(t.detach() for t in tensors[len(leaves) :]), **fields)
        loss = weighted_sum(ForwardOutput(**{**vars(output), "top_k": None}))
        if exact and output.top_k:
            loss = loss + output.top_k.logprobs.sum()
        return *(t.detach() for t in floating_tensors(output)), *torch.autograd.grad(loss, leaves)

    expected = run(plain, [tensor.detach().double().requires_grad_() for tensor in tensors])
    with mode():
        found = [result.cpu() for result in run(project, [tensor.to(device) for tensor in tensors])]
    return torch.tensor([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)])


def our_errors(path, tile, tensors, frozen=False, **fields):
    if path == "cpu":
        return errors(tiled(*tile, torch.float32), tensors, frozen, **fields)
    return errors(tiled(*tile, tensors[0].dtype, KERNELS[path]), tensors, frozen, AsCuda, **fields)


@DTYPES
@FROZEN
@pytest.mark.parametrize(
    "fields", ["several targets", "entropy at targets", "logits", "everything"]
)
@pytest.mark.parametrize("path", PATHS)
def test_the_error_is_no_worse_than_plain_pytorch(path, fields, frozen, dtype):
    tensors = operands(dtype)
    ours = our_errors(path, (16, 500), tensors, frozen, **FIELDS[fields])
    assert (ours <= 1.02 * errors(plain, tensors, frozen, **FIELDS[fields])).all()


def confident(dtype, margin, rows=64, vocabulary=3000):
    """Each row's target leads by about `margin`, so its gradient is nearly all cancellation."""
    hidden, weight, _ = (tensor.detach() for tensor in operands(rows=rows, vocabulary=vocabulary))
    weight *= 3 / weight.norm(dim=1, keepdim=True)
    ids = torch.arange(rows) * (vocabulary // rows)
    hidden = 0.2 * hidden + weight[ids] * margin / 3
    return [tensor.to(dtype).requires_grad_() for tensor in (hidden, weight)], ids


@DTYPES
@FROZEN
@pytest.mark.parametrize(("margin", "softcap"), [(4, None), (6, None), (7, 40.0)])
@pytest.mark.parametrize("path", PATHS)
def test_confident_rows_keep_their_small_gradients(path, margin, softcap, frozen, dtype):
    tensors, ids = confident(dtype, margin)
    fields = {"target_tokens": ids, "softcap": softcap}
    assert public(*tensors, **fields).target_logprobs.median() > -0.6
    ours = our_errors(path, (64, 512), tensors, frozen, **fields)
    assert (ours <= 1.02 * errors(plain, tensors, frozen, **fields)).all()


@pytest.mark.parametrize("path", ["cpu", "compiled"])
def test_the_error_does_not_grow_with_the_tiles(path):
    tensors = operands(torch.bfloat16, 1024, 130)
    ids = torch.randint(130, (1024,), generator=torch.Generator().manual_seed(2))
    whole, *more = (
        our_errors(path, (1024 // tiles, 72), tensors, target_tokens=ids) for tiles in (1, 16, 1024)
    )
    assert (whole <= 1.02 * errors(plain, tensors, target_tokens=ids)).all()
    assert all((error <= 1.01 * whole + 1e-6).all() for error in more)


@FROZEN
def test_autocast_rounds_the_weight_once_for_the_mean_and_for_the_target(frozen):
    tensors, ids = confident(torch.float32, 6)

    def under_autocast(project):
        return torch.autocast("cpu", torch.bfloat16)(project)

    head = tiled(64, 512, torch.bfloat16, KERNELS["compiled"])
    ours = errors(under_autocast(head), tensors, frozen, AsCuda, target_tokens=ids)
    assert (ours <= 1.02 * errors(under_autocast(plain), tensors, frozen, target_tokens=ids)).all()


@pytest.mark.parametrize("kernels", KERNELS.values(), ids=KERNELS)
def test_float16_keeps_a_tail_that_is_below_its_range(kernels):
    hidden = torch.tensor([[1.0, 0.0]], dtype=torch.float16, requires_grad=True)
    weight = torch.tensor([[18.0, 0.0]] + [[0.0, 1.0]] * 60_000, dtype=torch.float16)
    with AsCuda():
        head = tiled(8, 8192, torch.float16, kernels)
        head(hidden, weight, target_tokens=[0]).target_logprobs.sum().backward()
    assert hidden.grad[0, 1].item() == pytest.approx(-60_000 * torch.e**-18, rel=0.01)
