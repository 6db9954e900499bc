"""Divides a call of a tower into one for each of its images, tiles, frames or recordings.

The arguments have those along their first axis. Either each has one entry for every piece, or it
has the pieces' patches end to end, and another has each piece's grid, whose product is its count of
patches. Whether a tower really treats the pieces apart is checked before it is relied on.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Self

import torch

from trainer_rank.utils.checking import Tolerances, agree, attempt
from trainer_rank.utils.patching import Args, Function, Kwargs
from trainer_rank.utils.precision import concatenate, matmul_dtype
from trainer_rank.utils.torch_internals import leaves_of, map_leaves, tensors_of

_PLAIN = (bool, int, float, str, type(None))


def piece_starts(values: Sequence[Any]) -> dict[int, Sequence[int]] | None:
    """For each length among the values, where each piece begins on such a first axis, and where the
    last one ends. It is None if one of them cannot be divided."""
    if not (lengths := set(map(len, values))):
        return None
    count = min(lengths)
    starts: dict[int, Sequence[int]] = {count: range(count + 1)}
    for grid in filter(torch.is_tensor, values if len(lengths) > 1 else ()):
        if grid.ndim == 2 and len(grid) == count and not grid.is_floating_point():
            ends = [0, *accumulate(grid.prod(1).tolist())]
            starts.setdefault(ends[-1], ends)
    return {length: starts[length] for length in lengths} if lengths <= starts.keys() else None


class Pieces:
    """The arguments of one call, and their `piece_starts`."""

    def __init__(self, args: Args, kwargs: Kwargs, starts: dict[int, Sequence[int]]) -> None:
        self._args, self._kwargs, self._starts = args, kwargs, starts
        self.count = min(starts)

    @classmethod
    def of(cls, args: Args, kwargs: Kwargs) -> Self | None:
        """It is None unless there are several pieces, and every argument can be divided."""
        values = [value for value in (*args, *kwargs.values()) if not isinstance(value, _PLAIN)]
        if not values or not all(torch.is_tensor(value) and value.ndim for value in values):
            return None
        starts = piece_starts(values) if min(map(len, values)) > 1 else None
        return None if starts is None else cls(args, kwargs, starts)

    def arguments(self, first: int, stop: int) -> tuple[Args, Kwargs]:
        """Those for the pieces from `first` up to `stop`."""

        def part(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            starts = self._starts[len(value)]
            return value[starts[first] : starts[stop]]

        divided: tuple[Args, Kwargs] = map_leaves(part, (self._args, self._kwargs))
        return divided

    def one_by_one(self, run: Callable[[Args, Kwargs], Any]) -> Any:
        """What one call would give for all the pieces."""
        results = [run(*self.arguments(index, index + 1)) for index in range(self.count)]
        return map_leaves(_joined, *results)

    @torch.no_grad()
    def are_apart_in(self, call: Function) -> bool:
        """Whether `call` gives the first two pieces the same results together as one by one. They
        get some noise, since a tower that mixes its pieces may leave equal ones as they are."""

        def compare() -> bool:
            args, kwargs = _with_noise(self.arguments(0, 2))
            together = leaves_of(call(*args, **kwargs))
            starts = {own[2]: own[:3] for own in self._starts.values()}
            apart = leaves_of(Pieces(args, kwargs, starts).one_by_one(lambda a, k: call(*a, **k)))
            return all(map(_same, *zip(*zip(apart, together, strict=True), strict=True)))

        return attempt(compare) is True


def _with_noise(arguments: tuple[Args, Kwargs]) -> tuple[Args, Kwargs]:
    """The first floating-point tensor gets it. Any later one may be a mask or positions."""
    tensors = tensors_of(arguments)
    signal = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    if signal is None:
        return arguments
    generator = torch.Generator().manual_seed(0)
    noisy = torch.randn(signal.shape, generator=generator, device="cpu").to(signal).add_(signal)
    changed: tuple[Args, Kwargs] = map_leaves(lambda x: noisy if x is signal else x, arguments)
    return changed


def _joined(*parts: Any) -> Any:
    return concatenate(parts) if isinstance(parts[0], torch.Tensor) else parts[0]


def _same(found: Any, expected: Any) -> bool:
    if not isinstance(expected, torch.Tensor):
        return bool(found == expected)
    if not expected.is_floating_point():
        return agree(found, expected, 0)
    tolerance = Tolerances.TOWER.of(expected.dtype, matmul_dtype(expected), tf32=expected.is_cuda)
    return agree(found, expected, tolerance)
