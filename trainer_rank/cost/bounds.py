"""Bounds on memory that no probe can predict, from the micro-batches that have run."""

import enum
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MAX_OBSERVATIONS = 32
# An observation contradicts another if it is below this fraction of what that one implies.
CONTRADICTION = 0.9
# A micro-batch of at least this fraction of another's sizes can take its place in the table.
_COMPARABLE = 0.5
UNKNOWN = 0  # a size that was not stored with its observation. Real sizes count as at least 1
_TOLERANCE = 1e-9
_MAX_PIVOTS = 50


class Bound(enum.Enum):
    LOWER = enum.auto()  # what the observations prove: only this may refuse an item
    UPPER = enum.auto()  # the most that they allow: plans are chosen by this


class Observation(NamedTuple):
    sizes: tuple[int, ...]
    nbytes: int

    def implies(self, sizes: Sequence[int]) -> float:
        """The least that `sizes` can take, if this much was taken here."""
        pairs = zip(sizes, self.sizes, strict=True)
        return self.nbytes * min(1.0, *(a / b for a, b in pairs if UNKNOWN not in (a, b)))


def is_at_least(sizes: Sequence[int], other: Sequence[int], fraction: float = 1) -> bool:
    """Whether each of `sizes` is at least that fraction of the other's."""
    return all(a >= fraction * b for a, b in zip(sizes, other, strict=True))


class _Arrays(NamedTuple):
    """The observations, for NumPy. They are empty if none took anything."""

    sizes: Floats
    nbytes: Floats
    proven: Floats  # the bytes, or 0 if a later and larger micro-batch was lighter
    assumed: Floats  # the bytes or, if they are too few, those of the observation they contradict


class Bounds:
    """A lower and an upper bound on some bytes, as functions of a micro-batch's sizes.

    The bytes are assumed to be a fixed part plus a part in proportion to each size, with unknown
    coefficients. After one observation of 1,000 bytes at size 100, size 200 takes at least 1,000
    (if it is all fixed) and at most 2,000 (if it is all proportional). Each further observation
    brings the bounds closer, and neither falls as a size grows.

    Observations can contradict each other when the caller changes the loss. A heavier one replaces
    the lighter ones at once. A lighter one that is at least as large lowers the lower bound at
    once, and the upper bound only when the heavier one is evicted, `MAX_OBSERVATIONS` later.
    """

    def __init__(self, seen: Iterable[Observation] = ()) -> None:
        self.seen = list(seen)  # the oldest first
        self._arrays: _Arrays | None = None

    def add(self, observation: Observation) -> None:
        self.drop_contradicted_by(observation)
        self.seen.append(observation)
        if len(self.seen) > MAX_OBSERVATIONS:
            superseded = filter(self._is_superseded, range(MAX_OBSERVATIONS))
            del self.seen[next(superseded, 0)]

    def drop_contradicted_by(self, heavier: Observation) -> None:
        self._arrays = None
        if heavier.nbytes:
            self.seen = [old for old in self.seen if not _contradicts(old, heavier)]

    def read(self, bound: Bound, sizes: Sequence[int]) -> int:
        return self.upper(sizes) if bound is Bound.UPPER else self.lower(sizes)

    def lower(self, sizes: Sequence[int]) -> int:
        """It is proportional below an observation, and constant above it."""
        seen = self._as_arrays()
        if not len(seen.sizes):
            return 0
        return round(float(_implied(seen.sizes, seen.proven, np.array([sizes])).max()))

    def upper(self, sizes: Sequence[int]) -> int:
        """What the cheapest combination of observed micro-batches took that is at least as large
        as `sizes` in every respect."""
        seen = self._as_arrays()
        if not len(seen.sizes):
            return 0
        with_fixed_part = np.hstack([np.ones((len(seen.sizes), 1)), seen.sizes])
        cover = cheapest_cover(with_fixed_part, seen.assumed, np.array([1, *sizes]))
        return round(max(cover, float(_implied(seen.sizes, seen.nbytes, np.array([sizes])).max())))

    def _is_superseded(self, index: int) -> bool:
        """Whether a later observation says something about the same sizes. Those are evicted
        first, and the oldest only if there is none."""
        old = self.seen[index]
        if _contradicts(self.seen[-1], old):
            return True
        later = reversed(self.seen[index + 1 :])
        return any(is_at_least(sizes, old.sizes, _COMPARABLE) for sizes, _ in later)

    def _as_arrays(self) -> _Arrays:
        if self._arrays is None:
            self._arrays = _Arrays(np.empty((0, 0)), *np.empty((3, 0)))
            if any(observation.nbytes for observation in self.seen):
                sizes = np.array([observation.sizes for observation in self.seen], np.float64)
                nbytes = np.array([observation.nbytes for observation in self.seen], np.float64)
                # Row i and column j say that observation i contradicts observation j.
                too_light = nbytes[:, None] < CONTRADICTION * _implied(sizes, nbytes, sizes)
                refutes = np.tril(too_light & (sizes[:, None] >= sizes).all(2))
                proven = np.where(refutes.any(0), 0, nbytes)
                assumed = np.maximum(nbytes, np.where(too_light, nbytes, 0).max(1))
                self._arrays = _Arrays(sizes, nbytes, proven, assumed)
        return self._arrays


class Corrections(Bounds):
    """By how much real forwards exceeded the probes, as a function of the predicted peak."""

    def __init__(self, seen: Iterable[Observation] = ()) -> None:
        super().__init__(seen)
        self.unsaved: deque[Observation] = deque(maxlen=MAX_OBSERVATIONS)

    def observe(self, predicted_bytes: int, excess_bytes: int) -> None:
        self.unsaved.append(Observation((max(1, predicted_bytes),), excess_bytes))
        self.add(self.unsaved[-1])


def _contradicts(lighter: Observation, heavier: Observation) -> bool:
    if lighter.nbytes >= CONTRADICTION * heavier.nbytes:
        return False
    return lighter.nbytes < CONTRADICTION * heavier.implies(lighter.sizes)


def _implied(seen_sizes: Floats, seen_bytes: Floats, sizes: Floats) -> Floats:
    """`Observation.implies`, with a row for each of `sizes` and a column for each observation."""
    known = (sizes[:, None] != UNKNOWN) & (seen_sizes != UNKNOWN)
    ratios = sizes[:, None] / np.maximum(seen_sizes, 1)
    implied: Floats = ratios.min(2, initial=1, where=known) * seen_bytes
    return implied


def cheapest_cover(rows: Floats, costs: Floats, wanted: Floats) -> float:
    """The least `weights @ costs` for which `weights @ rows >= wanted`, with no negative weight.

    A column that no row has anything of is left out. The result is always the cost of a real
    cover, so rounding errors can only make it too high.

    This linear program is solved several times for each plan that is tried, and has a dozen
    variables. A general solver would take longer to start than these few simplex steps take.
    """
    free = costs == 0
    columns = rows.any(0) & ~rows[free].any(0)
    if not columns.any():
        return 0.0
    # Scaled so that every row costs 1, and 1 of every column is wanted.
    gives = rows[~free][:, columns] / wanted[columns] / costs[~free, None]
    unit = gives.max(0).min()
    weights = _simplex(gives / unit) + _TOLERANCE**2
    return float(weights.sum() / (weights @ gives).min())


def _simplex(gives: Floats) -> Floats:
    """Maximises `x.sum()` under `gives @ x <= 1`, and returns the dual solution: the weights."""
    count, width = gives.shape
    table = np.zeros((count + 1, width + count + 1))
    table[:-1, :width], table[:-1, width:-1], table[:-1, -1] = gives, np.eye(count), 1
    table[-1, :width] = -1
    for _ in range(_MAX_PIVOTS):
        column = table[-1, :-1].argmin()
        if table[-1, column] > -_TOLERANCE:
            break
        row = (table[:-1, column] / np.maximum(table[:-1, -1], _TOLERANCE)).argmax()
        pivot = table[row] / table[row, column]
        table -= table[:, column, None] * pivot
        table[row] = pivot
    return np.maximum(table[-1, width:-1], 0)
