"""Floors: the highest peak seen for one composition of children.

Profiles store the keys, so what goes into one must not change.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trainer_rank.planning.plan import Child
from trainer_rank.requests import Request
from trainer_rank.utils.digest import digest

MAX_FLOORS = 1024


class LossMemory(NamedTuple):
    """The caller's memory in a micro-batch."""

    loss_bytes: int = 0  # on top of all that the children retain
    backward_bytes: int = 0  # on top of the model's backward, at its peak

    def union(self, other: "LossMemory") -> "LossMemory":
        return LossMemory(*map(max, self, other))


class Floor(NamedTuple):
    composition: str
    item: str
    peak_bytes: int
    share: LossMemory


class Floors:
    """A floor binds one composition. The caller's share that came with it binds every composition
    of the same item, so that a finer split cannot slip under what was seen."""

    def __init__(self, floors: Iterable[Floor] = (), capacity: int = MAX_FLOORS) -> None:
        self.capacity = capacity
        self.unsaved: set[str] = set()  # used since the profile's file was written
        self._floors: dict[str, Floor] = {}
        self._shares: dict[str, LossMemory] = {}
        for floor in floors:
            self._raise_to(floor)

    def __len__(self) -> int:
        return len(self._floors)

    def oldest_first(self) -> list[Floor]:
        return list(self._floors.values())

    def add_unsaved_to(self, other: "Floors") -> None:
        """There, the least recently used make room."""
        for key, floor in self._floors.items():
            if key in self.unsaved:
                other._raise_to(floor)
        other._floors = dict(list(other._floors.items())[-other.capacity :])

    def floor_bytes(self, children: Sequence[Child], mode: object) -> int:
        floor = self._floors.get(_composition_key(children, mode)) if self._floors else None
        if floor is None:
            return 0
        # A floor that keeps a plan from running is in use, though it is never recorded again.
        self._raise_to(floor)
        self.unsaved.add(floor.composition)
        return floor.peak_bytes

    def share(self, children: Sequence[Child]) -> LossMemory:
        return self._shares.get(_item_key(children), LossMemory()) if self._shares else LossMemory()

    def record(
        self, children: Sequence[Child], mode: object, peak_bytes: int, share: LossMemory
    ) -> bool:
        """False if the table is full and this composition is not in it."""
        key = _composition_key(children, mode)
        if key not in self._floors and len(self._floors) >= self.capacity:
            return False
        self._raise_to(Floor(key, _item_key(children), peak_bytes, share))
        self.unsaved.add(key)
        return True

    def _raise_to(self, floor: Floor) -> None:
        before = self._floors.pop(floor.composition, floor)
        peak_bytes, share = (
            max(floor.peak_bytes, before.peak_bytes),
            floor.share.union(before.share),
        )
        self._floors[floor.composition] = Floor(floor.composition, floor.item, peak_bytes, share)
        self._shares[floor.item] = share.union(self._shares.get(floor.item, share))


def _signature(request: Request) -> tuple[object, ...]:
    return request.place, request.adapter, request.grad, request.spec.kinds, request.spec.sizes


def _composition_key(children: Sequence[Child], mode: object) -> str:
    described = [
        (
            sorted(map(_signature, child.tree.requests)),
            child.replayed + child.head_replayed,
            child.tree.packed,
            sorted(child.tree.shared.tolist()),
        )
        for child in children
    ]
    return digest((sorted(described), mode))


def _item_key(children: Sequence[Child]) -> str:
    return digest(sorted(_signature(r) for child in children for r in child.tree.requests))
