"""Chooses the head's kernels: the compiled ones, or the `reference` in PyTorch's operators.

A GPU's kernels are compared with the reference at their first use, element by element and in all
three types, on small tiles that take all their branches. The device only copies and runs them.
Inputs and expected values are made on the CPU, from a generator of their own.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from trainer_rank import native
from trainer_rank.head import reference
from trainer_rank.head.matmul import describe_cpu_matmul
from trainer_rank.head.protocol import Statistics, Transform
from trainer_rank.native import cuda_kernels
from trainer_rank.requests import STATISTICS
from trainer_rank.utils.checking import Tolerances, holds, problem_in
from trainer_rank.utils.device import has_values
from trainer_rank.utils.messages import warn
from trainer_rank.utils.precision import no_autocast

__all__ = ["Kernels", "kernels_for", "reference", "status"]

_CPU = torch.device("cpu")
_CUDA_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Kernels(Protocol):
    """The two passes over a tile. `reference` has their arguments, and says what they do."""

    @property
    def accumulate(self) -> Callable[..., None]: ...

    @property
    def differentiate(self) -> Callable[..., None]: ...


def kernels_for(device: torch.device, dtype: torch.dtype) -> Kernels:
    """The fastest kernels that work for tiles of `dtype` on `device`."""
    if device.type == "cpu" and dtype == torch.float32:
        native.extension()
        return torch.ops.trainer_rank
    if device.type == "cuda" and dtype in _CUDA_DTYPES:
        return _cuda_kernels(device)
    return reference


def status(device: torch.device | str) -> str:
    """One line for a person: which kernels the head uses on `device`, and why. For a CUDA device
    it builds them if need be, and checks them if there is a GPU."""
    device = torch.device(device)
    if device.type == "cpu":
        native.extension()
        return f"C++ kernels, with {describe_cpu_matmul()}"
    if device.type != "cuda":
        return "PyTorch's operators: there are no kernels for this device"
    problem = cuda_kernels.load(simulated=not has_values(device))
    if problem is None and not torch.cuda.is_available():
        return "CUDA kernels, built but not checked: there is no GPU"
    if device.index is None and problem is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if problem := _problem(device):
        return f"PyTorch's operators: {problem}"
    return "CUDA kernels, checked against PyTorch"


@functools.cache
def _cuda_kernels(device: torch.device) -> Kernels:
    if (problem := _problem(device)) is None:
        return torch.ops.trainer_rank
    warn(f"The head uses PyTorch's operators on {device}, which are slower: {problem}")
    return reference


@functools.cache
def _problem(device: torch.device) -> str | None:
    if problem := cuda_kernels.load(simulated=not has_values(device)):
        return problem
    with torch.no_grad(), no_autocast(_CPU):
        for dtype in _CUDA_DTYPES:
            if problem := disagreement(torch.ops.trainer_rank, device, dtype):
                return f"the CUDA kernels {problem}"
    return None


_ROWS, _TOP, _WIDTH = 9, 5, 12  # more rows than a block has warps
_TARGETS = (1, 0, 3, 1, 1, 2, 0, 1, 4)  # for each row


class _TileCase(NamedTuple):
    tiles: tuple[int, ...]  # their columns
    alignment: int  # of their rows, in elements
    transform: tuple[float, float, float | None]  # temperature, scale and softcap
    bias: bool
    saves_mean: bool
    statistics: tuple[str, ...] = ()


_CASES = (
    _TileCase((3, 8203), 8, (1.0, 1.0, None), bias=False, saves_mean=True),
    _TileCase((264, 77), 8, (0.7, 1.5, 9.0), bias=True, saves_mean=True),
    _TileCase((301, 64), 1, (1.3, 0.5, None), bias=True, saves_mean=False),
    _TileCase((1032, 77), 8, (0.7, 1.0, None), bias=False, saves_mean=True, statistics=STATISTICS),
)


def disagreement(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> str | None:
    """What is wrong with `kernels` for tiles of `dtype`, if anything is."""

    def first_difference() -> str | None:
        for case in _CASES:
            expected = dict(_run(reference, _CPU, dtype, case))
            found = dict(_run(kernels, device, dtype, case))
            for name, values in expected.items():
                if not holds(_each_is_close(found[name], values), device):
                    return f"disagree with PyTorch on {name} in {dtype}"
        return None

    return problem_in(first_difference)


def _each_is_close(found: Tensor, expected: Tensor) -> bool:
    """Compares each element, so that one wrong column shows."""
    relative, absolute = Tolerances.HEAD.of(expected.dtype), Tolerances.HEAD_ABSOLUTE
    return torch.allclose(found.double(), expected.double(), rtol=relative, atol=absolute)


def _run(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, case: _TileCase
) -> Iterator[tuple[str, Tensor]]:
    """Runs both passes over the tiles of `case`, and yields each result with a description."""
    generator = torch.Generator().manual_seed(0)

    def sample(*shape: int, dtype: torch.dtype = torch.float32, spread: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device=_CPU)
        return values.mul_(spread).to(dtype)

    def there(tensor: Tensor) -> Tensor:
        return tensor.to(device, copy=True)

    starts = list(itertools.accumulate(case.tiles, initial=0))
    vocabulary = starts[-1]
    tokens = torch.randint(vocabulary, (sum(_TARGETS),), generator=generator, device=_CPU)
    tokens[0], tokens[1], tokens[-3:] = 0, starts[1], vocabulary - 1
    target_starts = torch.tensor([*itertools.accumulate(_TARGETS, initial=7)], device=_CPU)
    targets = there(target_starts), there(tokens)
    target_logits = there(sample(len(tokens)))
    top, mean = there(sample(_ROWS, _TOP)), there(sample(_ROWS, _WIDTH))
    top_tokens = there(torch.zeros(_ROWS, _TOP, dtype=torch.int64, device=_CPU))
    state = there(reference.initial_state(_ROWS, _CPU, torch.float32))
    zeros = Statistics.zeros(case.statistics, _ROWS, _CPU, torch.float32)
    statistics = [there(values) for values in zeros if values is not None]

    # Any coefficients will do. These keep every column's gradient well above the tolerance.
    centres = torch.tensor([5, 0, 2, 0], device=_CPU)
    coefficients = there(sample(_ROWS, len(centres), spread=0.3).add_(centres))
    others = tokens[:_ROWS, None] + torch.arange(_TOP, device=_CPU) * 67
    entries = *targets, *map(there, (sample(len(tokens)), others % vocabulary, sample(_ROWS, _TOP)))

    all_logits = []
    for first, columns in zip(starts, case.tiles, strict=False):
        stride = columns + -columns % case.alignment
        raw = sample(_ROWS, stride, dtype=dtype, spread=1.5)
        if statistics:  # equal maxima, within the tiles and across them, and a sum far from zero
            raw.add_(1)[::2].clamp_(max=4)
        bias = sample(columns) if case.bias else None
        logits = raw[:, :columns].float() + (0 if bias is None else bias)
        Transform(*case.transform[1:]).apply_(logits)
        all_logits.append(logits)
        settings = *case.transform, None if bias is None else there(bias), first

        tile = there(raw)
        outputs = target_logits, top_tokens, top, mean if case.saves_mean else None
        last = reference.FLOAT16_GAIN, *statistics
        kernels.accumulate(tile[:, :columns], state, *settings, *targets, *outputs, *last)
        yield f"the tile from {first}", tile.cpu()  # with its padding, which must not change

        tile = there(raw)
        direct = there(sample(_ROWS, stride, dtype=dtype))[:, :columns] if case.bias else None
        kernels.differentiate(tile[:, :columns], coefficients, *settings, *entries, direct)
        yield f"the gradient from {first}", tile.cpu()

    yield "the softmax", state.cpu()
    yield "the targets", target_logits.cpu()
    yield "the mean", mean.cpu()
    for name, values in zip(Statistics._fields, statistics, strict=False):
        yield name, values.cpu().float()
    # Equal logits may be chosen either way, so tokens are compared by their logits.
    values, order = top.cpu().sort()
    chosen = top_tokens.cpu().gather(1, order)
    yield "the top-k", values
    yield "the top-k's tokens", torch.cat(all_logits, 1).gather(1, chosen.clamp(0, vocabulary - 1))
    yield "repeats in the top-k", chosen.sort().values.diff().eq(0).float()
