"""Bytes that no probe predicts, learned as a function of size."""

from collections import deque

import numpy as np

MEMORY = 32  # observations; one heavy call is forgotten after this many ordinary ones


class Curve:
    """Recent (size, bytes) observations. Nothing says whether the bytes are fixed or grow with the
    size, so a curve gives a bound for each reading. Neither bound falls as the size grows."""

    def __init__(self) -> None:
        self._seen: deque[tuple[int, int]] = deque(maxlen=MEMORY)

    def add(self, size: int, nbytes: int) -> None:
        self._seen.append((max(1, size), max(0, nbytes)))

    def least(self, size: int) -> int:
        """Proportional below an observation, and fixed above it."""
        return max((nbytes * min(size, seen) // seen for seen, nbytes in self._seen), default=0)

    def most(self, size: int) -> int:
        """Fixed below the observations, a line between them, and proportional above them."""
        if not any(nbytes for _, nbytes in self._seen):
            return 0
        sizes = sorted({seen for seen, _ in self._seen})
        heights = [self.least(seen) for seen in sizes]
        if size >= sizes[-1]:
            return heights[-1] * size // sizes[-1]
        return max(self.least(size), int(np.interp(size, sizes, heights)))
