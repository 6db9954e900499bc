"""Bytes that no probe predicts, learned as a function of a few sizes."""

import enum
import itertools
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

MEMORY = 32  # observations; one heavy call is forgotten after this many ordinary ones
_BINDING = 8  # the most recent ones that the upper bound is drawn through
_CONTRADICTED = 0.9  # of the lower bound: an observation below this was of another loss


class Bound(enum.Enum):
    LOWER = enum.auto()
    UPPER = enum.auto()


class Bounds:
    """Recent observations, each its sizes and then its bytes.

    The bytes are taken to be a fixed part plus a part in proportion to each size. Until enough has
    been seen, many such sums fit, so there are two bounds. Neither falls as a size grows.
    """

    def __init__(self, seen: Iterable[Sequence[int]] = ()) -> None:
        self.seen = deque(map(tuple, seen), maxlen=MEMORY)
        self.unsaved = 0  # how many of the last are not in the profile's file
        self._fitted: tuple[NDArray[np.float64], NDArray[np.float64]] | None = None

    def add(self, sizes: Sequence[int], nbytes: int) -> None:
        self.seen.append((*(max(1, size) for size in sizes), max(0, nbytes)))
        self.unsaved = min(MEMORY, self.unsaved + 1)
        self._fitted = None

    def age(self, count: int) -> None:
        """By that many observations that say nothing."""
        for _ in range(count if self.seen else 0):
            self.add([1] * (len(self.seen[-1]) - 1), 0)

    def add_unsaved_to(self, other: "Bounds") -> None:
        for *sizes, nbytes in list(self.seen)[len(self.seen) - self.unsaved :]:
            other.add(sizes, nbytes)

    def read(self, bound: Bound, sizes: Sequence[int]) -> int:
        return self.upper(sizes) if bound is Bound.UPPER else self.lower(sizes)

    def lower(self, sizes: Sequence[int]) -> int:
        """Proportional below an observation, and fixed above it."""
        seen, _ = self._fit()
        return round(_least(seen, np.array([sizes]))[0]) if len(seen) else 0

    def upper(self, sizes: Sequence[int]) -> int:
        """The most that any sum gives which exceeds no observation. After one, that is fixed below
        it and proportional above it."""
        seen, corners = self._fit()
        if not len(seen):
            return 0
        return max(self.lower(sizes), round((corners @ (1, *sizes)).max()))

    def _fit(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        if self._fitted is None:
            seen = np.array(self.seen, np.float64)
            if any(one[-1] for one in self.seen):
                heights = _least(seen, seen[:, :-1])
                binding = np.flatnonzero(seen[:, -1] >= _CONTRADICTED * heights)[-_BINDING:]
                self._fitted = seen, _corners(seen[binding, :-1], heights[binding])
            else:
                self._fitted = seen[:0], seen[:0]
        return self._fitted


def _least(seen: NDArray[np.float64], sizes: NDArray[np.float64]) -> NDArray[np.float64]:
    shrunk = (sizes[:, None] / seen[:, :-1]).min(2).clip(max=1)
    bounds: NDArray[np.float64] = (shrunk * seen[:, -1]).max(1)
    return bounds


def _corners(sizes: NDArray[np.float64], heights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Of the set of coefficients, none negative, whose sum is at most each height."""
    terms = np.hstack([np.ones((len(sizes), 1)), sizes])
    scale, count = terms.max(0), terms.shape[1]
    planes = np.vstack([terms / scale, -np.eye(count)])
    limits = np.append(heights, np.zeros(count))
    choices = np.array(list(itertools.combinations(range(len(planes)), count)))
    choices = choices[np.abs(np.linalg.det(planes[choices])) > 1e-12]
    points = np.linalg.solve(planes[choices], limits[choices][..., None])[..., 0]
    inside = (points @ planes.T <= limits + 0.5).all(1)
    corners: NDArray[np.float64] = points[inside].clip(min=0) / scale
    return corners
