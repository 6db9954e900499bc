"""Everything that one `TrainerRank` has learned. Each table has its most recently used last."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from trainer_rank.memory.curve import Curve
from trainer_rank.memory.envelope import Measurement
from trainer_rank.memory.floors import Floors, Share
from trainer_rank.requests import Request

MAX_MODES = 64
MAX_MIXES = 256

K = TypeVar("K")
V = TypeVar("V")

Kind = tuple[str, bool]  # a child's adapter, and whether it has gradients
Mix = frozenset[str]  # of `mix_entry`s


def mix_entry(request: Request) -> str:
    return request.wanted.kinds + ("" if request.grad else "+no_grad")


def is_part_of(entry: str, other: str) -> bool:
    """Whether `other` has all the outputs of `entry`, in the same gradient mode."""
    few, many = set(entry.split("+")), set(other.split("+"))
    return few <= many and "no_grad" not in many - few


@dataclass(eq=False)
class ModelMemory:
    """One kind of child in one mode: its probes, and by how much real forwards exceeded them."""

    measurement: Measurement
    forward_excess: Curve = field(default_factory=Curve)
    retained_excess: Curve = field(default_factory=Curve)
    mixes_seen: set[Mix] = field(default_factory=set)
    saved: bool = False  # the measurement and the mixes

    @property
    def curves(self) -> tuple[Curve, Curve]:
        return self.forward_excess, self.retained_excess

    def saw(self, mix: Mix) -> None:
        self.saved &= mix in self.mixes_seen
        self.mixes_seen.add(mix)


class CallerMemory(NamedTuple):
    """The caller's share for one mix of outputs. A loss may work on them all at once, or on one
    item or request at a time, so it is held against the bytes of all, and the largest of each."""

    loss: Curve
    backward: Curve

    def add(self, output_bytes: Sequence[int], share: Share) -> None:
        self.loss.add(output_bytes, share.loss_bytes)
        self.backward.add(output_bytes, share.backward_bytes)


@dataclass(eq=False)
class Profile:
    floors: Floors = field(default_factory=Floors)
    models: dict[str, ModelMemory] = field(default_factory=dict)  # by a digest of mode and kind
    callers: dict[Mix, CallerMemory] = field(default_factory=dict)

    def remember(self, key: str, memory: ModelMemory) -> None:
        """One that is dropped is simply probed again."""
        _put_last(self.models, key, memory, MAX_MODES)

    def caller(self, mix: Mix) -> CallerMemory:
        caller = self.callers.get(mix) or CallerMemory(Curve(), Curve())
        _put_last(self.callers, mix, caller, MAX_MIXES)
        return caller

    def clear(self) -> None:
        self.floors, self.models, self.callers = Floors(), {}, {}

    @property
    def has_unsaved(self) -> bool:
        unsaved_models = (not memory.saved for memory in self.models.values())
        return any((self.floors.unsaved, *unsaved_models, *(c.unsaved for c in self._curves())))

    def add_unsaved_to(self, other: "Profile") -> None:
        """Only what is new: nothing counts twice, and what others forgot stays forgotten."""
        self.floors.add_unsaved_to(other.floors)
        for mix, caller in self.callers.items():
            if caller.loss.unsaved:
                for curve, theirs in zip(caller, other.caller(mix), strict=True):
                    curve.add_unsaved_to(theirs)
        for key, memory in self.models.items():
            if memory.saved and not memory.forward_excess.unsaved:
                continue
            stored = other.models.get(key)
            if stored is None or stored.measurement.probed.rows < memory.measurement.probed.rows:
                stored = ModelMemory(memory.measurement)
            stored.mixes_seen |= memory.mixes_seen
            if stored.measurement.probed == memory.measurement.probed:
                for curve, theirs in zip(memory.curves, stored.curves, strict=True):
                    curve.add_unsaved_to(theirs)
            other.remember(key, stored)

    def mark_saved(self) -> None:
        self.floors.unsaved.clear()
        for memory in self.models.values():
            memory.saved = True
        for curve in self._curves():
            curve.unsaved = 0

    def _curves(self) -> list[Curve]:
        pairs = [*self.callers.values(), *(memory.curves for memory in self.models.values())]
        return [curve for pair in pairs for curve in pair]


def _put_last(table: dict[K, V], key: K, value: V, capacity: int) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > capacity:
        del table[next(iter(table))]
