"""Requests as the rest of the library sees them: checked, copied, and free of torch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

IGNORE = -100

Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Wanted:
    """The outputs wanted for `length` positions."""

    length: int
    targets: Ints | None = None  # [length] or [length, K]
    top_k: int = 0
    logits: bool = False
    hidden_states: bool = False
    entropy: bool = False
    temperature: float = 1.0
    output_mask: NDArray[np.bool_] | None = None

    @cached_property
    def scored(self) -> Ints:
        """The positions that get target logprobs or an entropy."""
        if self.targets is None:
            return np.arange(self.length if self.entropy else 0)
        present = self.targets != IGNORE
        return np.flatnonzero(present if present.ndim == 1 else present.any(axis=1))

    @cached_property
    def returned(self) -> Ints:
        """The positions that get top-k, logits or hidden states."""
        if not (self.top_k or self.logits or self.hidden_states):
            return np.arange(0)
        if self.output_mask is None:
            return np.arange(self.length)
        return np.flatnonzero(self.output_mask)

    @cached_property
    def kinds(self) -> tuple[bool, ...]:
        """Which outputs are wanted, whatever their sizes."""
        has_targets = self.targets is not None
        return has_targets, self.top_k > 0, self.logits, self.hidden_states, self.entropy

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """With `kinds`, all that the memory of these outputs depends on."""
        slots = 0 if self.targets is None else self.targets.size
        return self.length, slots, len(self.scored), len(self.returned), self.top_k


@dataclass(frozen=True, eq=False)
class Request:
    item: int  # its item's position in the call
    place: tuple[int, ...]  # its path inside that item
    tokens: Ints
    wanted: Wanted
    adapter: str  # a label that `execution` hands out
    grad: bool
