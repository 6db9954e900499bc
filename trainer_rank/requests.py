"""Requests as the rest of the library sees them: checked, copied, and free of torch."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

IGNORE = -100

Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class OutputSpec:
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
    def picks(self) -> int:
        """The targets that are not ignored."""
        return 0 if self.targets is None else int(np.count_nonzero(self.targets != IGNORE))

    @cached_property
    def pool(self) -> tuple[float, int] | None:
        """Requests with the same pool are projected together. One that wants the logits of every
        position gets all its outputs from a projection of its own."""
        if self.logits and self.output_mask is None:
            return None
        wants_softmax = self.targets is not None or self.entropy or self.top_k
        return (self.temperature, self.top_k) if wants_softmax else None

    @cached_property
    def pooled_bits(self) -> int:
        """Bit `i` is set if position `i` is projected for a target, an entropy or a top-k."""
        return self._bits(self.scored) | (self._bits(self.returned) if self.top_k else 0)

    @cached_property
    def projected_bits(self) -> int:
        """The same, or for logits."""
        return self.pooled_bits | (self._bits(self.returned) if self.logits else 0)

    @cached_property
    def kinds(self) -> str:
        """Which outputs are wanted, whatever their sizes."""
        names = "targets", "top_k", "logits", "hidden_states", "entropy"
        flags = self.targets is not None, self.top_k, self.logits, self.hidden_states, self.entropy
        return "+".join(itertools.compress(names, flags))

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """With `kinds`, all that the memory of these outputs depends on."""
        slots = 0 if self.targets is None else self.targets.size
        return self.length, slots, len(self.scored), len(self.returned), self.top_k

    def _bits(self, positions: Ints) -> int:
        mask = np.zeros(self.length, bool)
        mask[positions] = True
        return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


@dataclass(frozen=True, eq=False)
class Request:
    item: int  # its item's position in the call
    place: tuple[int, ...]  # its path inside that item
    tokens: Ints
    spec: OutputSpec
    adapter: str  # a label that `execution` hands out
    grad: bool
