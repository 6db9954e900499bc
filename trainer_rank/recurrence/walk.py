"""One child's tree, as its convolutions and scans go through it."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from trainer_rank.attention.layout import Layout
from trainer_rank.attention.mask import NotPackableError
from trainer_rank.planning.segments import NO_PARENT, Forks
from trainer_rank.requests import Ints

T = TypeVar("T")


class Walk:
    """What all the recurrent layers of one packed forward have in common.

    If the child is a chunk, it starts from carried state at its `entries`, and hands state on after
    its `exits`. A `key` says whose state that is.
    """

    def __init__(self, layout: Layout, device: torch.device) -> None:
        assert layout.positions is not None
        self.positions, self.rows, self.device = layout.positions, len(layout.positions), device
        self.entries: list[int] = []  # positions
        self.exits: list[int] = []  # rows
        self._paths, self._carry = layout.rows, layout.carry
        self._tables: dict[Hashable, Any] = {}
        if layout.carry is not None:
            chunk = layout.carry.chunk
            path, start = layout.rows[chunk.handed_on], chunk.starts[chunk.handed_on]
            self.entries = sorted(set(chunk.starts.tolist()) - {0})
            self.exits = [int(path[position - 1 - start]) for position in chunk.exits]

    @cached_property
    def parents(self) -> Ints:
        """The row before each row in its requests."""
        parents = np.full(self.rows, NO_PARENT)
        for path in self._paths:
            parents[path[1:]] = path[:-1]
        return parents

    @cached_property
    def forks(self) -> Forks:
        follows = (self.parents == np.arange(self.rows) - 1) & (self.parents != NO_PARENT)
        firsts = np.flatnonzero(~follows)
        parents = dict(zip(firsts.tolist(), self.parents[firsts].tolist(), strict=True))
        return Forks(self.rows, parents, frozenset(self.exits))

    def tables(self, make: Callable[..., T], *sizes: int) -> T:
        """`make(self, *sizes)`, which is computed and uploaded once for all the layers."""
        if (make, sizes) not in self._tables:
            self._tables[make, sizes] = make(self, *sizes)
        tables: T = self._tables[make, sizes]
        return tables

    def entering(self, key: Hashable) -> list[torch.Tensor]:
        """A layer's state at each of `entries`."""
        carry = self._carry
        return [carry.state_at(key, position)[0] for position in self.entries] if carry else []

    def leave(self, key: Hashable, row: int, state: torch.Tensor) -> None:
        """Hands on a layer's state after one of `exits`."""
        assert self._carry is not None
        self._carry.hand_on(key, int(self.positions[row]) + 1, [state])

    def own_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """A `[1, rows, ...]` operand without its first axis."""
        if tensor.shape[:2] != (1, self.rows):
            raise NotPackableError("a recurrent layer runs over something other than its tokens")
        return tensor.squeeze(0)
