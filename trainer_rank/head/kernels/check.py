"""Checks a device's kernels against the plain ones, on small tiles that take all their branches.

The device only copies and runs the kernels. Inputs and expected values are made on the CPU, from
a generator of their own.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer_rank.head.kernels import reference as reference_kernels
from trainer_rank.head.protocol import Transform
from trainer_rank.utils.messages import first_line

_ROWS, _TOP, _WIDTH = 9, 5, 12  # more rows than a block has warps
_PICKS = (1, 0, 3, 1, 1, 2, 0, 1, 4)
_CPU = torch.device("cpu")


class _Case(NamedTuple):
    tiles: tuple[int, ...]  # their columns
    alignment: int  # of their rows, in elements
    transform: tuple[float, float, float | None]  # temperature, scale and softcap
    bias: bool
    averages: bool


_CASES = (
    _Case((3, 8203), 8, (1.0, 1.0, None), bias=False, averages=True),
    _Case((264, 77), 8, (0.7, 1.5, 9.0), bias=True, averages=True),
    _Case((301, 64), 1, (1.3, 0.5, None), bias=True, averages=False),
)


def disagreement(kernels: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    """What is wrong with `kernels` for tiles of `dtype`, if anything is."""
    for case in _CASES:
        expected = dict(_run(reference_kernels, _CPU, dtype, case))
        try:
            found = dict(_run(kernels, device, dtype, case))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return f"failed ({first_line(error)})"
        for name, values in expected.items():
            if not _close(found[name], values):
                return f"disagree with PyTorch on {name} in {dtype}"
    return None


def _close(found: Tensor, expected: Tensor) -> bool:
    """Element by element, so that one wrong column shows. 16 bits may twice round apart."""
    relative = max(1e-4, 3 * torch.finfo(expected.dtype).eps)
    return torch.allclose(found.double(), expected.double(), rtol=relative, atol=1e-5)


def _run(
    kernels: Any, device: torch.device, dtype: torch.dtype, case: _Case
) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def sample(*shape: int, dtype: torch.dtype = torch.float32, spread: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device=_CPU)
        return values.mul_(spread).to(dtype)

    def there(tensor: Tensor) -> Tensor:
        return tensor.to(device, copy=True)

    starts = list(itertools.accumulate(case.tiles, initial=0))
    vocabulary = starts[-1]
    tokens = torch.randint(vocabulary, (sum(_PICKS),), generator=generator, device=_CPU)
    tokens[0], tokens[1], tokens[-3:] = 0, starts[1], vocabulary - 1
    pick_starts = torch.tensor([*itertools.accumulate(_PICKS, initial=7)], device=_CPU)
    picks = there(pick_starts), there(tokens)
    picked, top, mean = (there(sample(*s)) for s in ([len(tokens)], [_ROWS, _TOP], [_ROWS, _WIDTH]))
    top_tokens = there(torch.zeros(_ROWS, _TOP, dtype=torch.int64, device=_CPU))
    state = there(reference_kernels.initial_state(_ROWS, _CPU, torch.float32))

    # Any coefficients will do. These keep every column's gradient well above the tolerance.
    coefficients = there(sample(_ROWS, 4, spread=0.3).add_(torch.tensor([5, 0, 2, 0], device=_CPU)))
    others = tokens[:_ROWS, None] + torch.arange(_TOP, device=_CPU) * 67
    entries = *picks, *map(there, (sample(len(tokens)), others % vocabulary, sample(_ROWS, _TOP)))

    all_logits = []
    for first, columns in zip(starts, case.tiles, strict=False):
        stride = columns + -columns % case.alignment
        products = sample(_ROWS, stride, dtype=dtype, spread=1.5)
        bias = sample(columns) if case.bias else None
        logits = products[:, :columns].float() + (0 if bias is None else bias)
        Transform(*case.transform[1:]).apply_(logits)
        all_logits.append(logits)
        settings = *case.transform, None if bias is None else there(bias), first

        tile = there(products)
        outputs = picked, top_tokens, top, mean if case.averages else None
        kernels.accumulate(tile[:, :columns], state, *settings, *picks, *outputs, 2.0**14)
        yield f"the tile from {first}", tile.cpu()  # with its padding, which must not change

        tile = there(products)
        direct = there(sample(_ROWS, stride, dtype=dtype))[:, :columns] if case.bias else None
        kernels.differentiate(tile[:, :columns], coefficients, *settings, *entries, direct)
        yield f"the gradient from {first}", tile.cpu()

    yield "the softmax", state.cpu()
    yield "the targets", picked.cpu()
    yield "the mean", mean.cpu()
    # Equal logits may be chosen either way, so tokens are compared by their logits.
    values, order = top.cpu().sort()
    chosen = top_tokens.cpu().gather(1, order)
    yield "the top-k", values
    yield "the top-k's tokens", torch.cat(all_logits, 1).gather(1, chosen.clamp(0, vocabulary - 1))
    yield "repeats in the top-k", chosen.sort().values.diff().eq(0).float()
