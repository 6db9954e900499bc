"""Floors: the highest peak that has been measured for one way of splitting or recomputing an item.

Profiles store the keys, so the key of a plan that exists today must not change.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trainer_rank.cost.loss_profile import LossMemory
from trainer_rank.planning.plan import Child, requests_of
from trainer_rank.requests import Request
from trainer_rank.utils.digest import digest

MAX_FLOORS = 1024


class Floor(NamedTuple):
    composition: str  # a digest of which requests went to which child, and of the model's mode
    item: str  # a digest of the requests alone
    peak_bytes: int
    loss: LossMemory


class Floors:
    """A bounded table of floors, with the most recently used last.

    A floor applies to one composition of children. The loss memory that was measured with it
    applies to every composition of the same item, so that a finer split cannot slip under it.
    """

    def __init__(self, floors: Iterable[Floor] = (), capacity: int = MAX_FLOORS) -> None:
        self.capacity = capacity
        self.unsaved: set[str] = set()  # the compositions used since the file was written
        self._floors: dict[str, Floor] = {}
        self._losses: dict[str, LossMemory] = {}
        for floor in floors:
            self._raise_to(floor)

    def __len__(self) -> int:
        return len(self._floors)

    def oldest_first(self) -> list[Floor]:
        return list(self._floors.values())

    def find(
        self, children: Sequence[Child], mode: object, own_layers: int | None = 0
    ) -> Floor | None:
        """`own_layers` is how many layers the model's own settings, in `mode`, would checkpoint."""
        if not self._floors:
            return None
        return self._floors.get(_composition_key(children, mode, own_layers))

    def loss_memory(self, requests: Iterable[Request]) -> LossMemory | None:
        """The most that the loss took for this item, on any plan that has a floor."""
        return self._losses.get(_item_key(requests)) if self._losses else None

    def record(
        self,
        children: Sequence[Child],
        mode: object,
        peak_bytes: int,
        loss: LossMemory,
        own_layers: int | None = 0,
    ) -> bool:
        """Returns False if the table is full and this composition is not in it."""
        key = _composition_key(children, mode, own_layers)
        if key not in self._floors and len(self._floors) >= self.capacity:
            return False
        self._raise_to(Floor(key, _item_key(requests_of(children)), peak_bytes, loss))
        self.unsaved.add(key)
        return True

    def mark_used(self, composition: str) -> None:
        self._floors[composition] = self._floors.pop(composition)
        self.unsaved.add(composition)

    def add_unsaved_to(self, other: "Floors") -> None:
        """If `other` overflows, it drops its least recently used floors."""
        for key, floor in self._floors.items():
            if key in self.unsaved:
                other._raise_to(floor)
        other._floors = dict(list(other._floors.items())[-other.capacity :])

    def _raise_to(self, floor: Floor) -> None:
        before = self._floors.pop(floor.composition, floor)
        loss = floor.loss.union(before.loss)
        peak_bytes = max(floor.peak_bytes, before.peak_bytes)
        self._floors[floor.composition] = Floor(floor.composition, floor.item, peak_bytes, loss)
        self._losses[floor.item] = loss.union(self._losses.get(floor.item, loss))


def _describe(request: Request) -> tuple[object, ...]:
    spec = request.spec
    return request.place, request.adapter, request.grad, spec.kinds, tuple(spec.sizes)


def _replay_level(child: Child) -> int:
    if child.head_replayed:
        return 2
    return 1 if child.replayed else 0


def _recomputation(child: Child, own_layers: int | None) -> tuple[object, ...]:
    """Nothing for a child that runs as it would under `recompute="model"`, whose floors apply."""
    if not child.grad or child.recomputed_layers == own_layers:
        return ()
    return (("recomputed", child.recomputed_layers),)


def _describe_child(child: Child, own_layers: int | None) -> tuple[object, ...]:
    """A chunk's pieces follow from its tree and its place, so only the last names the requests."""
    chunk = child.chunk
    tree = child.tree if chunk is None else chunk.whole
    requests = sorted(map(_describe, child.requests))
    shared = sorted(tree.shared.tolist()) if requests else []
    as_a_chunk = () if chunk is None else ((chunk.index, child.tree.rows, child.offloaded),)
    return (
        requests,
        _replay_level(child),
        tree.packed,
        shared,
        *as_a_chunk,
        *_recomputation(child, own_layers),
    )


def _composition_key(children: Sequence[Child], mode: object, own_layers: int | None) -> str:
    return digest((sorted(_describe_child(child, own_layers) for child in children), mode))


def _item_key(requests: Iterable[Request]) -> str:
    return digest(sorted(map(_describe, requests)))
