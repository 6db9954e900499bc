"""Floors: the highest peak seen for one composition of children."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from trainer_rank.planning.plan import Child
from trainer_rank.requests import Request

MAX_FLOORS = 1024


@dataclass(frozen=True)
class Share:
    """The caller's memory in a micro-batch."""

    loss_bytes: int = 0  # on top of all that the children retain
    backward_bytes: int = 0  # on top of the model's backward, at its peak

    def union(self, other: "Share") -> "Share":
        return Share(
            max(self.loss_bytes, other.loss_bytes), max(self.backward_bytes, other.backward_bytes)
        )


class Floors:
    """A floor binds one composition. The caller's share that came with it binds every composition
    of the same item, so that a finer split cannot slip under what was seen."""

    def __init__(self, capacity: int = MAX_FLOORS) -> None:
        self.capacity = capacity
        self._peaks: dict[bytes, int] = {}
        self._shares: dict[bytes, Share] = {}

    def __len__(self) -> int:
        return len(self._peaks)

    def floor_bytes(self, children: Sequence[Child], mode: object) -> int:
        return self._peaks.get(_composition_key(children, mode), 0) if self._peaks else 0

    def share(self, children: Sequence[Child]) -> Share:
        return self._shares.get(_item_key(children), Share()) if self._shares else Share()

    def record(
        self, children: Sequence[Child], mode: object, peak_bytes: int, share: Share
    ) -> bool:
        """False if the table is full and this composition is not in it."""
        key = _composition_key(children, mode)
        if key not in self._peaks and len(self._peaks) >= self.capacity:
            return False
        self._peaks[key] = max(peak_bytes, self._peaks.get(key, 0))
        self._shares[_item_key(children)] = share.union(self.share(children))
        return True


def _signature(request: Request) -> tuple[object, ...]:
    return request.place, request.adapter, request.grad, request.wanted.kinds, request.wanted.sizes


def _composition_key(children: Sequence[Child], mode: object) -> bytes:
    described = [
        (
            sorted(map(_signature, child.tree.requests)),
            child.replayed,
            child.tree.packed,
            sorted(child.tree.shared.tolist()),
        )
        for child in children
    ]
    return digest((sorted(described), mode))


def _item_key(children: Sequence[Child]) -> bytes:
    return digest(sorted(_signature(r) for child in children for r in child.tree.requests))


def digest(plain_data: object) -> bytes:
    return hashlib.blake2b(repr(plain_data).encode(), digest_size=16).digest()
