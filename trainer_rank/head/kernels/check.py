"""Checks a device's kernels against the reference, on small tiles that take all their branches.

The device only copies and runs the kernels. Inputs and expected values are made on the CPU, from
a generator of their own.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from trainer_rank.head.kernels import reference
from trainer_rank.head.kernels.protocol import Kernels
from trainer_rank.head.protocol import Transform
from trainer_rank.head.statistics import Statistics
from trainer_rank.requests import STATISTICS
from trainer_rank.utils.messages import first_line
from trainer_rank.utils.simulation import has_values

_ROWS, _TOP, _WIDTH = 9, 5, 12  # more rows than a block has warps
_TARGETS = (1, 0, 3, 1, 1, 2, 0, 1, 4)  # for each row
_CPU = torch.device("cpu")


class _Case(NamedTuple):
    tiles: tuple[int, ...]  # their columns
    alignment: int  # of their rows, in elements
    transform: tuple[float, float, float | None]  # temperature, scale and softcap
    bias: bool
    saves_mean: bool
    statistics: tuple[str, ...] = ()


_CASES = (
    _Case((3, 8203), 8, (1.0, 1.0, None), bias=False, saves_mean=True),
    _Case((264, 77), 8, (0.7, 1.5, 9.0), bias=True, saves_mean=True),
    _Case((301, 64), 1, (1.3, 0.5, None), bias=True, saves_mean=False),
    _Case((1032, 77), 8, (0.7, 1.0, None), bias=False, saves_mean=True, statistics=STATISTICS),
)


def disagreement(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> str | None:
    """What is wrong with `kernels` for tiles of `dtype`, if anything is."""
    for case in _CASES:
        expected = dict(_run(reference, _CPU, dtype, case))
        try:
            found = dict(_run(kernels, device, dtype, case))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return f"failed ({first_line(error)})"
        for name, values in expected.items():
            if has_values(device) and not _close(found[name], values):
                return f"disagree with PyTorch on {name} in {dtype}"
    return None


def _close(found: Tensor, expected: Tensor) -> bool:
    """Compares each element, so that one wrong column shows. 16 bits may be two roundings off."""
    relative = max(1e-4, 3 * torch.finfo(expected.dtype).eps)
    return torch.allclose(found.double(), expected.double(), rtol=relative, atol=1e-5)


def _run(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, case: _Case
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
    target_logits, top, mean = (
        there(sample(*s)) for s in ([len(tokens)], [_ROWS, _TOP], [_ROWS, _WIDTH])
    )
    top_tokens = there(torch.zeros(_ROWS, _TOP, dtype=torch.int64, device=_CPU))
    state = there(reference.initial_state(_ROWS, _CPU, torch.float32))
    zeros = Statistics.zeros(case.statistics, _ROWS, _CPU, torch.float32)
    statistics = [there(one) for one in zeros if one is not None]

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
