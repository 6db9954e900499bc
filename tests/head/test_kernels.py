"""The operators, the check that a GPU's kernels must pass, and the choice of a tile."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.head.as_cuda import KERNELS, AsCuda
from tests.head.test_values import operands, targets, tiled
from trainer_rank import PeakTracker
from trainer_rank.head import reference
from trainer_rank.head.kernels import disagreement, status
from trainer_rank.head.linear import LinearHead
from trainer_rank.head.matmul import wide_sum_problem
from trainer_rank.head.protocol import HeadRequest, Statistics, Transform
from trainer_rank.head.tiles import Tiling
from trainer_rank.native.recipe import BuildError, find_nvcc
from trainer_rank.requests import OutputSpec
from trainer_rank.testing import cpu_memory_limit

CPU, GIB = torch.device("cpu"), 2**30


def calls(device="cpu", dtype=torch.float32):
    """Every argument of each operator, by name."""
    common = {
        "temperature": 0.7,
        "scale": 1.5,
        "softcap": 6.0,
        "bias": torch.randn(9),
        "first_token": 0,
        "target_starts": torch.tensor([3, 4, 4, 6, 6]),
        "target_tokens": torch.tensor([8, 2, 20]),
        "target_values": torch.ones(3),
        "top_tokens": torch.arange(8).view(4, 2),
        "top_values": torch.ones(4, 2),
    }
    tile = torch.randn(4, 9, dtype=dtype)
    state = reference.initial_state(4, CPU, torch.float32)
    kept = {"mean": torch.ones(4, 5), "gain": 2, "best_tokens": torch.arange(4)}
    kept |= {"logit_sums": torch.ones(4), "square_sums": torch.ones(4)}
    both = {
        "accumulate": {"tile": tile, "state": state, **common, **kept},
        "differentiate": {"tile": tile, "coefficients": torch.ones(4, 4), **common, "direct": tile},
    }
    return {
        name: {k: v.to(device, copy=True) if torch.is_tensor(v) else v for k, v in given.items()}
        for name, given in both.items()
    }


@pytest.mark.parametrize("name", ["accumulate", "differentiate"])
def test_operators_pass_opcheck(name):
    operator, arguments = getattr(torch.ops.trainer_rank, name), list(calls()[name].values())
    torch.library.opcheck(operator, tuple(arguments))
    torch.library.opcheck(operator, tuple(arguments[:3]))


@pytest.mark.parametrize("name", ["accumulate", "differentiate"])
def test_operators_check_every_tensor(name):
    operator, arguments = getattr(torch.ops.trainer_rank, name), calls()[name]
    for key, tensor in arguments.items():
        if torch.is_tensor(tensor):
            spoiled = {
                "must be|no kernel": tensor.double(),
                "must have shape": tensor[1:],
                "contiguous rows": tensor.repeat_interleave(2, -1)[..., ::2],
            }
            for message, wrong in spoiled.items():
                with pytest.raises(RuntimeError, match=message):
                    operator(**arguments | {key: wrong})
    for key, value in {"target_starts": None, "top_values": None, "temperature": 0}.items():
        with pytest.raises(RuntimeError, match=r"need|must be positive"):
            operator(**arguments | {key: value})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_check_passes_sound_kernels_and_leaves_no_trace(dtype):
    random = torch.get_rng_state()
    assert disagreement(torch.ops.trainer_rank, CPU, dtype) is None
    assert torch.equal(torch.get_rng_state(), random)
    assert status("cpu").startswith("C++ kernels")


def changed(index, change):
    """A fault in one argument of one pass, given by its place in the schema."""

    def fault(kernel, *arguments):
        arguments = list(arguments)
        if arguments[index] is not None:
            arguments[index] = change(arguments[index])
        kernel(*arguments)

    return fault


def skips_the_last_column(kernel, tile, *arguments):
    last = tile[:, -1].clone()
    kernel(tile, *arguments)
    if tile.shape[1] > 8192:
        tile[:, -1] = last


def writes_past_the_row(kernel, tile, *arguments):
    kernel(tile, *arguments)
    tile.as_strided((len(tile), tile.stride(0)), tile.stride())[:, tile.shape[1] :] = 0


def fails(*_):
    raise RuntimeError("no kernel image is available\nand more")


FAULTS = {
    "does nothing": lambda *_: None,
    "fails": fails,
    "skips the last column": skips_the_last_column,
    "writes past the row": writes_past_the_row,
    "temperature": changed(2, lambda _: 1.0),
    "scale": changed(3, lambda _: 1.0),
    "softcap": changed(4, lambda cap: 1.1 * cap),
    "bias": changed(5, lambda bias: bias.roll(1)),
    "first token": changed(6, lambda first: first + bool(first)),
    "targets": changed(8, lambda tokens: tokens.roll(1)),
    "target values": changed(9, torch.zeros_like),
    "top tokens": changed(10, torch.zeros_like),
    "top values": changed(11, torch.zeros_like),
    "mean or direct": changed(12, torch.zeros_like),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("name", ["accumulate", "differentiate"])
def test_the_check_finds_a_fault(name, fault):
    kernels = SimpleNamespace(**vars(reference))
    setattr(kernels, name, lambda *arguments: fault(getattr(reference, name), *arguments))
    problem = disagreement(kernels, CPU, torch.bfloat16)
    failed = "failed (RuntimeError: no kernel image is available)"
    expected = failed if fault is fails else "disagree with"
    assert problem.startswith(expected)


def keeps_the_last_maximum(tile, *arguments):
    columns = tile.flip(1).argmax(1)
    reference.accumulate(tile, *arguments)
    best, first_token = arguments[13], arguments[5]
    best.copy_(best.where(best < first_token, first_token + tile.shape[1] - 1 - columns))


@pytest.mark.parametrize("name", [*Statistics._fields, "ties"])
def test_the_check_finds_a_fault_in_a_statistic(name):
    def accumulate(*arguments):
        if len(arguments) == 14:
            reference.accumulate(*arguments)
        elif name == "ties":
            keeps_the_last_maximum(*arguments)
        else:  # it forgets the tiles before this one
            changed(14 + Statistics._fields.index(name), torch.Tensor.zero_)(
                reference.accumulate, *arguments
            )

    kernels = SimpleNamespace(accumulate=accumulate, differentiate=reference.differentiate)
    expected = "best_tokens" if name == "ties" else name
    assert f"on {expected} in" in disagreement(kernels, CPU, torch.bfloat16)


def test_running_out_of_memory_is_no_verdict_on_the_kernels():
    def full(*_):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        disagreement(SimpleNamespace(accumulate=full), CPU, torch.float32)


def test_matmuls_without_wide_sums_are_noticed():
    assert wide_sum_problem(CPU, torch.bfloat16).startswith("failed")
    with AsCuda():
        assert wide_sum_problem(CPU, torch.bfloat16) is None


def test_nvcc_is_of_torchs_major_version_or_what_is_missing_is_said(tmp_path):
    homes = [tmp_path / name for name in ("none", "12.8", "13.1")]
    for home in homes[1:]:
        (home / "bin").mkdir(parents=True)
        (home / "bin/nvcc").write_text(f"#!/bin/sh\necho tools, release {home.name}, V\n")
        (home / "bin/nvcc").chmod(0o755)
    assert find_nvcc("13.0", homes) == homes[2] / "bin/nvcc"
    with pytest.raises(BuildError, match=r"no nvcc for CUDA 13 .*12\.8/bin/nvcc is of another"):
        find_nvcc("13.0", homes[:2])


@pytest.mark.parametrize(
    ("gib", "dtype", "kernels", "rows"),
    [
        (79, torch.bfloat16, "compiled", 8192),
        (79, torch.float32, "compiled", 4096),
        (79, torch.bfloat16, "plain", 1024),
        (23, torch.bfloat16, "compiled", 2048),
        (2, torch.bfloat16, "compiled", 512),
    ],
)
def test_a_tile_follows_the_card(gib, dtype, kernels, rows):
    assert Tiling.for_gpu(gib * GIB, dtype, KERNELS[kernels]).rows == rows


def test_a_tile_that_does_not_fit_is_narrowed_and_gives_the_same_results():
    tensors, ids = operands(rows=500, vocabulary=8000), targets(500, vocabulary=8000)

    def step(head):
        output = head(*tensors, target_tokens=ids, top_k=3, entropy=True)
        loss = output.target_logprobs.sum() + output.top_k.logprobs.sum() + output.entropy.sum()
        return loss, *torch.autograd.grad(loss, tensors)

    head, rigid = (tiled(512, 8192, torch.float32, None, fewest) for fewest in (256, None))
    with PeakTracker("cpu") as tracker:
        expected = step(head)
    with cpu_memory_limit(tracker.peak_bytes // 4):
        found = step(head)
        with pytest.raises(torch.OutOfMemoryError):
            step(rigid)
    with cpu_memory_limit(300_000), pytest.raises(torch.OutOfMemoryError):
        step(head)
    assert all((a - b).norm() < 1e-5 * b.norm() for a, b in zip(found, expected, strict=True))


def test_more_than_2_to_the_31_logits_are_computed_and_counted():
    rows, vocabulary = 2**13 + 3, 2**18 + 5
    hidden, weight = torch.randn(rows, 1), torch.randn(vocabulary, 1)
    head = LinearHead(weight, None, Transform())
    last = np.array([rows - 1]), np.array([vocabulary - 1])
    expected = (hidden[-1].double() * weight[:, 0]).log_softmax(0)[-1].item()
    assert head.project(hidden, HeadRequest(*last)).target_logprobs.item() == pytest.approx(
        expected, abs=1e-5
    )
    counted = head.cost(hidden, {}).of([OutputSpec(rows, logits=True)], [0], rows, False)
    assert counted.forward > counted.outputs == 4 * rows * vocabulary > 2**33
