"""The head's CUDA kernels around cuBLAS, against the plain expression in float64."""

import numpy as np
import pytest
import torch

from tests.gpu.devices import scale
from tests.head.test_kernels import calls
from tests.head.test_sixteen_bits import confident, errors
from tests.head.test_values import FIELDS, operands, plain, public, targets, tiled
from trainer_rank import PeakTracker, project_head
from trainer_rank.head import reference
from trainer_rank.head.kernels import status
from trainer_rank.head.linear import LinearHead
from trainer_rank.head.matmul import operand_dtype
from trainer_rank.head.protocol import HeadRequest, Transform
from trainer_rank.head.readout import read_outputs
from trainer_rank.head.tiles import Tiling
from trainer_rank.outputs import floating_tensors
from trainer_rank.requests import OutputSpec

pytestmark = pytest.mark.gpu

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
FROZEN = pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])


def assert_as_good_as_plain(project, tensors, frozen, device="cuda", **fields):
    """In 16 bits both round the same raw logits, so their errors differ by a little noise."""
    ours = errors(project, tensors, frozen, device=device, **fields)
    if tensors[0].dtype == torch.float32:
        assert (ours < 2e-5).all(), ours
    else:
        theirs = errors(plain, tensors, frozen, **fields)
        assert (ours <= 1.1 * theirs).all(), (ours, theirs)


def sized(rows, width, vocabulary, dtype=torch.bfloat16, frozen=False):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(n, width, generator=generator) for n in (rows, vocabulary))
    hidden, weight = (t.to(dtype).cuda() for t in (hidden, 2 * width**-0.5 * weight))
    ids = torch.randint(vocabulary, (rows,), generator=generator)
    return hidden.requires_grad_(), weight.requires_grad_(not frozen), ids


def results(hidden, weight, **fields):
    outputs = list(floating_tensors(project_head(hidden, weight, **fields)))
    leaves = [tensor for tensor in (hidden, weight) if tensor.requires_grad]
    return [*outputs, *torch.autograd.grad(sum(output.sum() for output in outputs), leaves)]


def test_the_kernels_and_the_wide_sums_pass_their_first_use_checks():
    assert status("cuda") == "CUDA kernels, checked against PyTorch"
    for dtype in (torch.bfloat16, torch.float16):
        assert operand_dtype(torch.device("cuda", 0), dtype) == dtype


@pytest.mark.parametrize("name", ["accumulate", "differentiate"])
def test_operators_pass_opcheck(name):
    status("cuda")  # which loads them
    arguments = calls("cuda", torch.bfloat16)[name]
    torch.library.opcheck(getattr(torch.ops.trainer_rank, name), tuple(arguments.values()))


@DTYPES
@FROZEN
@pytest.mark.parametrize("fields", FIELDS.values(), ids=FIELDS)
@pytest.mark.parametrize("head", ["public", "small tiles", "plain kernels"])
def test_values_and_gradients(head, fields, frozen, dtype):
    kernels = reference if head == "plain kernels" else None
    project = public if head == "public" else tiled(16, 101, dtype, kernels)
    fields = fields | ({"entropy": True} if "top_k" in fields else {})
    assert_as_good_as_plain(project, operands(dtype), frozen, **fields)


@DTYPES
@FROZEN
def test_several_default_tiles_of_an_odd_vocabulary(frozen, dtype):
    fields = {"target_tokens": targets(300, 2, vocabulary=20_011), "top_k": 20, "entropy": True}
    assert_as_good_as_plain(public, operands(dtype, 300, 20_011), frozen, **fields)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@FROZEN
@pytest.mark.parametrize(("margin", "softcap"), [(4, None), (6, None), (7, 40.0)])
def test_confident_rows_keep_their_small_gradients(margin, softcap, frozen, dtype):
    tensors, ids = confident(dtype, margin, vocabulary=10_000)
    assert_as_good_as_plain(public, tensors, frozen, target_tokens=ids, softcap=softcap)


@pytest.mark.parametrize("k", [1, 20, 1000])
def test_top_tokens_are_distinct_and_have_the_top_logprobs_among_many_ties(k):
    hidden, weight, _ = sized(50, 64, 20_011)
    output = project_head(hidden, weight, top_k=k, logits=True)
    logprobs = output.logits.float().log_softmax(1)
    torch.testing.assert_close(output.top_k.logprobs, logprobs.topk(k).values)
    torch.testing.assert_close(output.top_k.logprobs, logprobs.gather(1, output.top_k.tokens))
    assert (output.top_k.tokens.sort().values.diff() > 0).all()


@DTYPES
def test_a_large_bias_never_gives_a_logprob_above_zero_and_nan_stays_in_its_row(dtype):
    hidden, weight, bias = (tensor.detach() for tensor in operands(dtype))
    bias += 500
    bias[-1] += 60
    bias[:200] = -torch.inf
    hidden[3, 0] = torch.nan
    fields = {"target_tokens": [len(weight) - 1] * len(hidden), "scale": 1.3, "temperature": 0.7}
    found = public(hidden.cuda(), weight.cuda(), bias.cuda(), **fields).target_logprobs.cpu()
    assert found.isnan().nonzero().tolist() == [[3]]
    assert -1e-5 < found.nan_to_num().min() <= found.nan_to_num().max() <= 0


@FROZEN
def test_a_side_stream_and_a_repeat_give_the_same_bits(frozen):
    hidden, weight, ids = sized(64 * scale("cuda"), 128, 20_011, frozen=frozen)
    expected = results(hidden, weight, target_tokens=ids, entropy=not frozen)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        leaves = [t.detach().clone().requires_grad_(t.requires_grad) for t in (hidden, weight)]
        found = results(*leaves, target_tokens=ids, entropy=not frozen)
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))


@FROZEN
def test_a_projection_never_waits_for_the_device(frozen):
    hidden, weight, ids = sized(100, 64, 20_011, frozen=frozen)
    head, query = LinearHead(weight, None, Transform()), HeadRequest(np.arange(100), ids.numpy(), 3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        answer = head.project(hidden, query)
        (answer.target_logprobs.sum() + answer.top_logprobs.sum()).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert hidden.grad.isfinite().all() and hidden.grad.any()


@FROZEN
@pytest.mark.parametrize("fields", [{}, {"top_k": 20, "entropy": True}], ids=str)
@pytest.mark.parametrize("rows", [100, 600])
def test_the_counted_cost_is_near_the_measured_one(rows, fields, frozen):
    rows *= scale("cuda")
    hidden, weight, ids = sized(rows, 256, 20_011, frozen=frozen)
    head, wanted = LinearHead(weight, None, Transform()), [OutputSpec(rows, ids.numpy(), **fields)]
    cost = head.cost(hidden, {}).of(wanted, [0], rows, True)
    for _ in range(2):  # the first makes cuBLAS's workspaces
        hidden.grad = weight.grad = None
        with PeakTracker("cuda") as tracker:
            [output] = read_outputs(head, hidden, wanted, [np.arange(rows)])
            forward_bytes = tracker.peak_bytes
            tensors = list(floating_tensors(output))
            torch.autograd.backward(tensors, [torch.ones_like(tensor) for tensor in tensors])
        del output, tensors
    whole = max(cost.forward, cost.outputs + cost.saved + cost.output_gradients + cost.backward)
    assert 0.9 * cost.forward <= forward_bytes <= 1.02 * cost.forward
    assert 0.9 * whole <= tracker.peak_bytes <= 1.02 * whole


def test_offsets_past_2_to_the_31_logits_in_one_tile():
    """The tile is 4 GiB."""
    rows, vocabulary = 2**13 + 3, 2**18 + 5
    hidden, weight, ids = sized(rows, 16, vocabulary, frozen=True)
    head = LinearHead(weight, None, Transform(), Tiling(rows, vocabulary, torch.bfloat16))
    answer = head.project(hidden, HeadRequest(np.arange(rows), ids.numpy(), top_k=1, entropy=True))
    (answer.target_logprobs.sum() + answer.entropy.sum()).backward()
    last = hidden.detach()[-8:].requires_grad_()
    expected = results(last, weight, target_tokens=ids[-8:], entropy=True)
    found = answer.target_logprobs[-8:], answer.entropy[-8:], hidden.grad[-8:]
    for a, b in zip(found, expected, strict=True):
        assert (a.float() - b.float()).norm() < 0.02 * b.float().norm()


@pytest.mark.two_gpus
@FROZEN
def test_a_device_that_is_not_the_current_one(frozen):
    fields = FIELDS["several targets"]
    assert_as_good_as_plain(public, operands(torch.bfloat16), frozen, "cuda:1", **fields)
    assert torch.cuda.current_device() == 0
