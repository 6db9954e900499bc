"""The CPU's own matmul. It is right on every CPU, though only some use it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.head.test_values import plain, targets
from tests.reference import assert_same_outputs, weighted_sum
from trainer_rank import native, project_head
from trainer_rank.head.kernels import status


@pytest.fixture
def multiply():
    native.extension()
    return torch.ops.trainer_rank.multiply


@pytest.mark.parametrize("adds", [False, True])
def test_it_equals_addmm_for_any_strides(multiply, adds):
    generator = torch.Generator().manual_seed(0)
    left, right, total = torch.randn(3, 700, 700, generator=generator)
    left, right, total = left.T[:150], right[:, ::3], total[:150, :234]
    expected = left.double() @ right.double() + (total if adds else 0)
    multiply(total, left, right, adds)
    torch.testing.assert_close(total.double(), expected, atol=2e-4, rtol=0)


def test_it_passes_opcheck(multiply):
    torch.library.opcheck(multiply, (torch.ones(3, 5), torch.ones(3, 4), torch.ones(4, 5), True))


def test_it_checks_its_operands(multiply):
    total, left, right = torch.ones(3, 4, 4)
    for message, operands in {
        "float32 matrices": (total, left.double(), right),
        "cannot multiply": (total, left, right[1:]),
        "must have shape": (total, left, right[:, 1:]),
        "contiguous rows": (total.T, left, right),
        "single memory location": (total, total, right),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            multiply(*operands, False)


@pytest.mark.parametrize("trained", [False, True], ids=["frozen", "trained"])
def test_a_head_wide_enough_for_it_matches(trained):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(2101, 70, generator=generator).requires_grad_()
    weight = (0.3 * torch.randn(1303, 70, generator=generator)).requires_grad_(trained)
    leaves, ids = [hidden, weight] if trained else [hidden], targets(2101)
    found = project_head(hidden, weight, target_tokens=ids)
    expected = plain(hidden.double(), weight.double(), target_tokens=ids)
    assert_same_outputs(found, expected)
    gradients = (
        torch.autograd.grad(weighted_sum(outputs), leaves) for outputs in (found, expected)
    )
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.overloadpacket)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("suited_cpu", "switch", "used", "shown"),
    [
        (True, "", True, "our AVX-512 matmul (TRAINER_RANK_NATIVE_MATMUL=0 turns it off)"),
        (True, "0", False, "PyTorch's matmul (TRAINER_RANK_NATIVE_MATMUL=0)"),
        (False, "1", False, "PyTorch's matmul"),
    ],
)
def test_the_switch_turns_it_off(multiply, monkeypatch, suited_cpu, switch, used, shown):
    monkeypatch.setattr(native.extension(), "matmul_beats_blas", lambda: suited_cpu)
    monkeypatch.setenv("TRAINER_RANK_NATIVE_MATMUL", switch)
    hidden, weight = (torch.randn(rows, 40, requires_grad=True) for rows in (120, 1303))
    with Operators() as operators:
        found = project_head(hidden, weight, target_tokens=targets(120))
        found.target_logprobs.sum().backward()
    assert_same_outputs(found, plain(hidden, weight, target_tokens=targets(120)))
    assert (multiply in operators.seen) == used
    assert status("cpu") == f"C++ kernels, with {shown}"


def test_a_switch_that_is_not_understood_is_an_error(monkeypatch):
    monkeypatch.setenv("TRAINER_RANK_NATIVE_MATMUL", "off")
    with pytest.raises(ValueError, match="must be 0 or 1; found 'off'"):
        status("cpu")
