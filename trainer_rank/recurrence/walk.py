"""One child's tree, as its convolutions and scans go through it."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from trainer_rank.attention.layout import Layout
from trainer_rank.attention.mask import NotPackableError
from trainer_rank.planning.segments import NO_PARENT, Forks
from trainer_rank.requests import Ints

T = TypeVar("T")


class Carry(Protocol):
    """The state that passes between the chunks of one tree. `key` says whose it is."""

    def state_at(self, key: Hashable, position: int) -> Sequence[torch.Tensor]: ...

    def hand_on(self, key: Hashable, position: int, tensors: Sequence[torch.Tensor]) -> None: ...


class Walk:
    """What all the recurrent layers of one forward have in common.

    Args:
        layout: A packed one.
        device: The model's.
        carry: If the child is a chunk, the state that it starts from and that it leaves.
        exits: The rows after which it leaves that state.
    """

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        carry: Carry | None = None,
        exits: Sequence[int] = (),
    ) -> None:
        assert layout.positions is not None
        self.positions, self.rows = layout.positions, len(layout.positions)
        self.device, self.carry, self.exits = device, carry, exits
        self._paths = layout.rows
        self._tables: dict[Hashable, Any] = {}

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

    @cached_property
    def entries(self) -> list[int]:
        """The positions at which the child goes on from an earlier chunk."""
        starts = np.unique(self.positions[self.parents == NO_PARENT])
        return starts[starts > 0].tolist() if self.carry is not None else []

    def tables(self, make: Callable[["Walk", int], T], size: int) -> T:
        """`make(self, size)`, which is computed and uploaded once for all the layers."""
        if (make, size) not in self._tables:
            self._tables[make, size] = make(self, size)
        tables: T = self._tables[make, size]
        return tables

    def entering(self, key: Hashable) -> list[torch.Tensor]:
        """A layer's state at each of `entries`."""
        carry = self.carry
        return [carry.state_at(key, position)[0] for position in self.entries] if carry else []

    def leave(self, key: Hashable, row: int, state: torch.Tensor) -> None:
        """Hands on a layer's state after one of `exits`."""
        assert self.carry is not None
        self.carry.hand_on(key, int(self.positions[row]) + 1, [state])

    def own_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """A `[1, rows, ...]` operand without its first axis."""
        if tensor.shape[:2] != (1, self.rows):
            raise NotPackableError("a recurrent layer runs over something other than its tokens")
        return tensor.squeeze(0)
