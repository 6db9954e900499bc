"""Everything that one `TrainerRank` has learned. Each table has its most recently used last."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from trainer_rank.cost.bounds import Bounds
from trainer_rank.cost.floors import Floors, LossMemory
from trainer_rank.cost.scaling import Scaling
from trainer_rank.requests import Request

MAX_MODES = 64
MAX_SIGNATURES = 256

K = TypeVar("K")
V = TypeVar("V")

OutputSignature = frozenset[str]  # of `signature_entry`s


def signature_entry(request: Request) -> str:
    return request.spec.kinds + ("" if request.grad else "+no_grad")


def is_part_of(entry: str, other: str) -> bool:
    """Whether `other` has all the outputs of `entry`, in the same gradient mode."""
    few, many = set(entry.split("+")), set(other.split("+"))
    return few <= many and "no_grad" not in many - few


@dataclass(eq=False)
class ModelProfile:
    """One kind of child in one mode: its probes, and by how much real forwards exceeded them."""

    scaling: Scaling
    forward_excess: Bounds = field(default_factory=Bounds)
    retained_excess: Bounds = field(default_factory=Bounds)
    signatures_seen: set[OutputSignature] = field(default_factory=set)
    replaces_stored: bool = False  # it was probed again, so the file's entry must give way
    saved: bool = False  # the measurement and the mixes

    @property
    def corrections(self) -> tuple[Bounds, Bounds]:
        return self.forward_excess, self.retained_excess

    def saw(self, signature: OutputSignature) -> None:
        self.saved &= signature in self.signatures_seen
        self.signatures_seen.add(signature)


class LossProfile(NamedTuple):
    """The caller's share for one mix of outputs. A loss may work on them all at once, or on one
    item or request at a time, so it is held against the bytes of all, and the largest of each."""

    loss: Bounds
    backward: Bounds

    def add(self, output_bytes: Sequence[int], share: LossMemory) -> None:
        self.loss.add(output_bytes, share.loss_bytes)
        self.backward.add(output_bytes, share.backward_bytes)


@dataclass(eq=False)
class Profile:
    floors: Floors = field(default_factory=Floors)
    models: dict[str, ModelProfile] = field(default_factory=dict)  # by a digest of mode and kind
    losses: dict[OutputSignature, LossProfile] = field(default_factory=dict)

    def remember(self, key: str, memory: ModelProfile) -> None:
        """One that is dropped is simply probed again."""
        _put_last(self.models, key, memory, MAX_MODES)

    def loss(self, signature: OutputSignature) -> LossProfile:
        caller = self.losses.get(signature) or LossProfile(Bounds(), Bounds())
        _put_last(self.losses, signature, caller, MAX_SIGNATURES)
        return caller

    def clear(self) -> None:
        self.floors, self.models, self.losses = Floors(), {}, {}

    @property
    def has_unsaved(self) -> bool:
        unsaved_models = (not memory.saved for memory in self.models.values())
        return any((self.floors.unsaved, *unsaved_models, *(c.unsaved for c in self._curves())))

    def add_unsaved_to(self, other: "Profile") -> None:
        """Only what is new: nothing counts twice, and what others forgot stays forgotten."""
        self.floors.add_unsaved_to(other.floors)
        for signature, caller in self.losses.items():
            if caller.loss.unsaved:
                for bounds, theirs in zip(caller, other.loss(signature), strict=True):
                    bounds.add_unsaved_to(theirs)
        for key, memory in self.models.items():
            if memory.saved and not memory.forward_excess.unsaved:
                continue
            stored = other.models.get(key)
            if (
                memory.replaces_stored
                or stored is None
                or stored.scaling.probed.rows < memory.scaling.probed.rows
            ):
                stored = ModelProfile(memory.scaling)
            stored.signatures_seen |= memory.signatures_seen
            if stored.scaling.probed == memory.scaling.probed:
                for bounds, theirs in zip(memory.corrections, stored.corrections, strict=True):
                    bounds.add_unsaved_to(theirs)
            other.remember(key, stored)

    def mark_saved(self) -> None:
        self.floors.unsaved.clear()
        for memory in self.models.values():
            memory.saved, memory.replaces_stored = True, False
        for bounds in self._curves():
            bounds.unsaved = 0

    def _curves(self) -> list[Bounds]:
        pairs = [*self.losses.values(), *(memory.corrections for memory in self.models.values())]
        return [bounds for pair in pairs for bounds in pair]


def _put_last(table: dict[K, V], key: K, value: V, capacity: int) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > capacity:
        del table[next(iter(table))]
