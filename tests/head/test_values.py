"""The head's values and gradients against the plain expression in float64."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.reference import assert_same_outputs, from_logits, weighted_sum
from trainer_rank import ForwardOutput, project_head, reading
from trainer_rank.head.linear import LinearHead
from trainer_rank.head.matmul import FEW_ROWS
from trainer_rank.head.module import ModuleHead
from trainer_rank.head.protocol import Transform
from trainer_rank.head.readout import read_outputs
from trainer_rank.head.tiles import Tiling

ROWS, WIDTH, VOCABULARY = 37, 24, 1303


def operands(dtype=torch.float32, rows=ROWS, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, WIDTH), (vocabulary, WIDTH), (vocabulary,)
    return [(0.6 * torch.randn(s, generator=generator)).to(dtype).requires_grad_() for s in shapes]


def targets(*shape, vocabulary=VOCABULARY):
    ids = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(1))
    ids.view(-1)[1::3] = -100
    ids[-1] = vocabulary - 1
    ids[4:9] = -100
    return ids


def plain(hidden, weight, bias=0, *, logits=False, scale=1.0, softcap=None, **fields):
    values = scale * (hidden @ weight.T + bias)
    if softcap is not None:
        values = softcap * torch.tanh(values / softcap)
    return ForwardOutput(logits=values if logits else None, **from_logits(values, **fields))


def public(hidden, weight, bias=None, **fields):
    return project_head(hidden, weight, bias=bias, **fields)


def through(make_head):
    def project(hidden, weight, bias=None, *, scale=1.0, softcap=None, **fields):
        defaults = dict.fromkeys(("target_tokens", "top_k"), None)
        defaults |= {"logits": False, "entropy": False, "temperature": 1.0}
        spec = reading.spec(len(hidden), len(weight), **defaults | fields)
        head = make_head(weight, bias, Transform(scale, softcap))
        return read_outputs(head, hidden, [spec], [np.arange(len(hidden))])[0]

    return project


def tiled(*tiling):
    return through(lambda *parts: LinearHead(*parts, Tiling(*tiling)))


def module_head(weight, bias, transform):
    return ModuleHead(lambda rows: rows @ weight.T + bias, transform, len(weight), 0, tile_rows=5)


HEADS = {
    "public": public,
    "native tiles": tiled(8, 100, torch.float32),
    "pytorch tiles": tiled(8, 100, torch.float64),  # float64 takes the plain kernels
    "module": through(module_head),
}
EVERYTHING = {"target_tokens": targets(ROWS, 3), "top_k": 7, "entropy": True, "logits": True}
FIELDS = {
    "targets": {"target_tokens": targets(ROWS)},
    "several targets": {"target_tokens": targets(ROWS, 3), "temperature": 0.7},
    "top-k wider than a tile": {"top_k": 150},
    "entropy": {"entropy": True, "temperature": 1.6},
    "entropy at targets": {"entropy": True, "target_tokens": targets(ROWS)},
    "logits": {"logits": True, "scale": 0.5, "temperature": 3.0},
    "capped logits": {"logits": True, "softcap": 2.0},
    "everything": {**EVERYTHING, "temperature": 0.8, "scale": 1.7, "softcap": 9.0},
}


def errors(project, tensors, **fields):
    """The outputs, those in float64, and each gradient's relative error."""
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    found, expected = project(*tensors, **fields), plain(*wide, **fields)
    gradients = zip(
        torch.autograd.grad(weighted_sum(found), tensors),
        torch.autograd.grad(weighted_sum(expected), wide),
        strict=True,
    )
    return found, expected, [float((a - b).norm() / b.norm()) for a, b in gradients]


@pytest.mark.parametrize("fields", FIELDS.values(), ids=FIELDS)
@pytest.mark.parametrize("project", HEADS.values(), ids=HEADS)
def test_values_and_gradients(project, fields):
    found, expected, gradient_errors = errors(project, operands(), **fields)
    assert_same_outputs(found, expected, 1e-5)
    assert max(gradient_errors) < 1e-5


@pytest.mark.parametrize("fields", [*FIELDS, "targets and top-k", "capped"])
@pytest.mark.parametrize("project", ["public", "native tiles", "pytorch tiles"])
def test_a_frozen_head(project, fields):
    both = {"target_tokens": targets(ROWS, 2), "top_k": 3, "scale": 1.7, "temperature": 0.6}
    both["softcap"] = 6.0 if fields == "capped" else None
    hidden, *others = operands(torch.float64 if project == "pytorch tiles" else torch.float32)
    weight, bias = (tensor.detach() for tensor in others)
    bias[:200] = -torch.inf if fields == "targets and top-k" else 0
    both["target_tokens"].masked_fill_(both["target_tokens"].abs() < 200, -100)
    wide, fields = hidden.detach().double().requires_grad_(), FIELDS.get(fields, both)
    found = HEADS[project](hidden, weight, bias, **fields)
    expected = plain(wide, weight.double(), bias.double(), **fields)
    (weighted_sum(found) + weighted_sum(expected)).backward()
    assert_same_outputs(found, expected, 1e-5)
    assert (hidden.grad - wide.grad).norm() < 1e-5 * wide.grad.norm()


@pytest.mark.parametrize("softcap", [None, 9.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("trained", "matmuls"), [(False, 2), (True, 4)])
def test_a_frozen_head_takes_two_matmuls_though_its_entropy_is_read(
    trained, matmuls, dtype, softcap
):
    hidden, weight, _ = operands(dtype)
    fields = {"target_tokens": [1] * ROWS, "entropy": True, "softcap": softcap}
    with FlopCounterMode(display=False) as counter:
        public(hidden, weight.requires_grad_(trained), **fields).target_logprobs.sum().backward()
    assert counter.get_total_flops() == matmuls * 2 * ROWS * WIDTH * VOCABULARY


@pytest.mark.parametrize("project", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
def test_signed_upstream_gradients_of_which_the_first_is_zero(project, frozen):
    tensors = operands()
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    leaves = 1 if frozen else 3
    tensors[leaves:] = [tensor.detach() for tensor in tensors[leaves:]]
    upstream = torch.randn(ROWS, generator=torch.Generator().manual_seed(3))
    upstream[0] = 0
    found, expected = (
        torch.autograd.grad(
            f(*t, target_tokens=targets(ROWS)).target_logprobs, t[:leaves], upstream
        )
        for f, t in ((project, tensors), (plain, wide))
    )
    assert not found[0][0].any()
    assert all((a - b).norm() < 1e-5 * b.norm() for a, b in zip(found, expected, strict=True))


def test_a_backward_can_be_repeated():
    hidden, weight, _ = operands()
    for leaves in ([hidden], [hidden, weight]):
        output = public(hidden, weight.requires_grad_(len(leaves) == 2), top_k=2, softcap=4.0)
        loss = weighted_sum(output)
        first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
        assert all(map(torch.equal, first, second))


def test_more_rows_and_columns_than_a_default_tile():
    ids = targets(2100, vocabulary=2050)
    tensors = operands(rows=2100, vocabulary=2050)
    found, expected, gradient_errors = errors(public, tensors, target_tokens=ids, entropy=True)
    assert_same_outputs(found, expected, 1e-5)
    assert max(gradient_errors) < 1e-5


@pytest.mark.parametrize("rows", [1, 2, 3, 8, FEW_ROWS + 1])
@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "backward under autocast"])
@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
def test_few_rows_keep_the_tail_of_a_large_vocabulary(rows, autocast, frozen):
    hidden, weight, bias = operands(rows=rows, vocabulary=50_000)
    with torch.no_grad():
        weight += 3  # real heads have a large common component, which the gradient cancels
        hidden -= hidden.mean(1, keepdim=True)
    weight.requires_grad_(not frozen), bias.requires_grad_(not frozen)
    wide = hidden.detach().double().requires_grad_()
    expected = plain(wide, weight.double(), bias.double(), target_tokens=[0] * rows)
    found = public(hidden, weight, bias, target_tokens=[0] * rows)
    with torch.autocast("cpu", enabled=autocast):
        (found.target_logprobs.sum() + expected.target_logprobs.sum()).backward()
    assert (hidden.grad - wide.grad).norm() < 8e-6 * wide.grad.norm()


@pytest.mark.parametrize("project", HEADS.values(), ids=HEADS)
def test_a_large_bias_never_gives_a_logprob_above_zero(project):
    hidden, weight, bias = operands()
    with torch.no_grad():
        bias += 500
        bias[-1] += 40
        bias[:200] = -torch.inf
    ids = torch.full((ROWS,), VOCABULARY - 1)
    ids[::2] = 1000
    fields = {"target_tokens": ids, "entropy": True, "top_k": 1}
    found, expected, gradient_errors = errors(project, [hidden, weight, bias], **fields)
    assert (found.target_logprobs <= 0).all()
    assert_same_outputs(found, expected, 1e-4)
    assert max(gradient_errors) < 1e-4


@pytest.mark.parametrize("project", HEADS.values(), ids=HEADS)
def test_all_targets_ignored_adds_zero(project):
    tensors = operands()
    output = project(*tensors, target_tokens=[-100] * ROWS, entropy=True)
    assert output.target_logprobs.tolist() == output.entropy.tolist() == [0] * ROWS
    (output.target_logprobs + output.entropy).sum().backward()
    assert not any(tensor.grad.any() for tensor in tensors)


@pytest.mark.parametrize("project", HEADS.values(), ids=HEADS)
def test_nan_stays_in_its_row_and_is_not_hidden(project):
    hidden, weight, bias = (tensor.detach() for tensor in operands())
    hidden[3, 0] = torch.nan
    output = project(hidden, weight, bias, target_tokens=[5] * ROWS, entropy=True, top_k=3)
    for values in (output.target_logprobs, output.entropy, output.top_k.logprobs[:, 0]):
        assert values.isnan().nonzero().tolist() == [[3]]


def test_autocast_sets_the_type_of_the_logits():
    hidden, weight, bias = operands()
    with torch.autocast("cpu", torch.bfloat16):
        output = project_head(hidden.bfloat16(), weight, bias=bias, logits=True, entropy=True)
        weighted_sum(output).backward()
    assert (output.logits.dtype, output.entropy.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(output.logits.float(), hidden @ weight.T + bias, atol=0.06, rtol=0)
    assert weight.grad.dtype == torch.float32


def test_strided_operands_a_broadcast_gradient_and_no_rows():
    hidden, weight, _ = operands()
    strided = [tensor.detach().T.contiguous().T.requires_grad_() for tensor in (hidden, weight)]
    for project, tensors in ((public, strided), (plain, (hidden, weight))):
        output = project(*tensors, logits=True, entropy=True)
        (output.logits.sum() + output.entropy.sum()).backward()
    torch.testing.assert_close(
        [t.grad for t in strided], [hidden.grad, weight.grad], atol=1e-4, rtol=1e-4
    )
    empty = project_head(hidden[:0], weight, target_tokens=[], top_k=2, logits=True)
    assert (empty.logits.shape, empty.top_k.tokens.shape) == ((0, VOCABULARY), (0, 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target_tokens": [VOCABULARY] * ROWS}, r"target_tokens\[0\] is 1303; expected .* 1302"),
        ({"target_tokens": [1] * 5}, r"shape \[37\] or \[37, K\].* found \[5\]"),
        ({"top_k": VOCABULARY + 1}, "top_k must be from 1 to 1303"),
        ({"temperature": 0}, "temperature must be positive"),
        ({"softcap": -1.0}, "softcap must be positive"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"bias": torch.ones(3)}, r"bias must have shape \[1303\]"),
        ({"weight": torch.ones(5, 3)}, r"weight must have shape \[V, 24\]"),
        ({"weight": torch.ones(5, 24).double()}, "weight must be torch.float32"),
        ({"hidden": torch.ones(1, 37, 24)}, "hidden must have 2 dimensions"),
        ({"hidden": [[1.0]]}, "hidden must be a floating-point tensor; found list"),
    ],
)
def test_bad_input_is_named(change, message):
    hidden, weight, _ = operands()
    with pytest.raises((TypeError, ValueError), match=message):
        project_head(**{"hidden": hidden, "weight": weight, **change})
