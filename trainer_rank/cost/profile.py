"""Everything that one `TrainerRank` has learned about memory: probes, losses and floors.

It holds none of a plain head's counts, so it stays right when the head's code changes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from trainer_rank.cost.bounds import Corrections
from trainer_rank.cost.loss_profile import LossMemory, LossProfile, OutputSignature
from trainer_rank.cost.scaling import Scaling

MAX_FLOORS = 1024
_MAX_MODES = 64
_MAX_SIGNATURES = 256

K = TypeVar("K")
V = TypeVar("V")


class Floor(NamedTuple):
    """The highest peak that has been measured for one way of splitting or recomputing an item."""

    key: str  # of the plan: which requests went to which child, and the model's mode
    item: str  # a key of the requests alone
    peak_bytes: int
    loss: LossMemory


class Floors:
    """A bounded table of floors, with the most recently used last.

    A floor applies to one plan. The loss memory that was measured with it applies to every plan of
    the same item, so that a finer split cannot slip under it.
    """

    def __init__(self, floors: Iterable[Floor] = ()) -> None:
        self.unsaved: set[str] = set()  # the keys used since the file was written
        self._floors: dict[str, Floor] = {}
        self._losses: dict[str, LossMemory] = {}
        for floor in floors:
            self._raise_to(floor)

    def __len__(self) -> int:
        return len(self._floors)

    def oldest_first(self) -> list[Floor]:
        return list(self._floors.values())

    def find(self, key: str) -> Floor | None:
        return self._floors.get(key)

    def loss_memory(self, item: str) -> LossMemory | None:
        """The most that the loss took for the item with this key, on any plan that has a floor."""
        return self._losses.get(item)

    def record(self, floor: Floor) -> bool:
        """Returns False if the table is full and this plan is not in it."""
        if floor.key not in self._floors and len(self._floors) >= MAX_FLOORS:
            return False
        self._raise_to(floor)
        self.unsaved.add(floor.key)
        return True

    def mark_used(self, key: str) -> None:
        self._floors[key] = self._floors.pop(key)
        self.unsaved.add(key)

    def add_unsaved_to(self, other: "Floors") -> None:
        """If `other` overflows, it drops its least recently used floors."""
        for key, floor in self._floors.items():
            if key in self.unsaved:
                other._raise_to(floor)
        other._floors = dict(list(other._floors.items())[-MAX_FLOORS:])

    def _raise_to(self, floor: Floor) -> None:
        before = self._floors.pop(floor.key, floor)
        loss = floor.loss.union(before.loss)
        peak_bytes = max(floor.peak_bytes, before.peak_bytes)
        self._floors[floor.key] = Floor(floor.key, floor.item, peak_bytes, loss)
        self._losses[floor.item] = loss.union(self._losses.get(floor.item, loss))


@dataclass(eq=False)
class ModelProfile:
    """The probes for one forward key in one mode, and by how much real forwards exceeded them."""

    scaling: Scaling
    forward_excess: Corrections = field(default_factory=Corrections)
    retained_excess: Corrections = field(default_factory=Corrections)
    signatures_seen: set[OutputSignature] = field(default_factory=set)
    replaces_stored: bool = False  # it was probed again, so the file's entry must give way
    saved: bool = False  # whether the file has `scaling` and `signatures_seen`

    @property
    def corrections(self) -> tuple[Corrections, Corrections]:
        return self.forward_excess, self.retained_excess

    @property
    def has_unsaved(self) -> bool:
        return not self.saved or any(table.unsaved for table in self.corrections)

    def saw(self, signature: OutputSignature) -> None:
        if signature not in self.signatures_seen:
            self.signatures_seen.add(signature)
            self.saved = False

    def merged_into(self, stored: "ModelProfile | None") -> "ModelProfile":
        """`stored` with what this entry has not saved yet. Of two probes the larger is kept, and
        corrections carry over only to the probe that they were measured against."""
        probed = self.scaling.probed
        if stored is None or self.replaces_stored or stored.scaling.probed.rows < probed.rows:
            stored = ModelProfile(self.scaling)
        stored.signatures_seen |= self.signatures_seen
        if stored.scaling.probed == probed:
            if not stored.scaling.retained_from_layers:
                stored.scaling = replace(
                    stored.scaling, retained_from_layers=self.scaling.retained_from_layers
                )
            for ours, theirs in zip(self.corrections, stored.corrections, strict=True):
                for observation in ours.unsaved:
                    theirs.add(observation)
        return stored


@dataclass(eq=False)
class Profile:
    """Three bounded tables, each with its most recently used entry last.

    Several processes may share one file, so a profile is never written over it. Each table notes
    what is new since the last save, and only that is added to what the file has by then.
    """

    floors: Floors = field(default_factory=Floors)
    models: dict[str, ModelProfile] = field(default_factory=dict)  # by `ProfileKeys.probe`
    losses: dict[OutputSignature, LossProfile] = field(default_factory=dict)

    def remember(self, key: str, model: ModelProfile) -> None:
        """An entry that drops out of the table is simply probed again."""
        _put_last(self.models, key, model, _MAX_MODES)

    def loss(self, signature: OutputSignature) -> LossProfile:
        """The entry for `signature`, which is made if there is none."""
        loss = self.losses.get(signature) or LossProfile()
        _put_last(self.losses, signature, loss, _MAX_SIGNATURES)
        return loss

    def clear(self) -> None:
        self.floors, self.models, self.losses = Floors(), {}, {}

    @property
    def has_unsaved(self) -> bool:
        return (
            bool(self.floors.unsaved)
            or any(model.has_unsaved for model in self.models.values())
            or any(loss.unsaved for loss in self.losses.values())
        )

    def add_unsaved_to(self, other: "Profile") -> None:
        """Adds to `other` only what was learned since the last save, so that nothing counts twice
        and what another process has reset stays forgotten."""
        self.floors.add_unsaved_to(other.floors)
        for signature, loss in self.losses.items():
            for result in loss.unsaved:
                other.loss(signature).add(result)
        for key, model in self.models.items():
            if model.has_unsaved:
                other.remember(key, model.merged_into(other.models.get(key)))

    def take_overruns_from(self, other: "Profile") -> None:
        """Adds the overruns that only `other` has."""
        for signature, theirs in other.losses.items():
            ours = self.losses.get(signature, LossProfile())
            known = {(overrun.sizes, overrun.memory) for overrun in ours.overruns}
            for overrun in theirs.overruns:
                if (overrun.sizes, overrun.memory) not in known:
                    self.loss(signature).add(overrun)

    def mark_saved(self) -> None:
        self.floors.unsaved.clear()
        for loss in self.losses.values():
            loss.unsaved.clear()
        for model in self.models.values():
            model.saved, model.replaces_stored = True, False
            for corrections in model.corrections:
                corrections.unsaved.clear()


def _put_last(table: dict[K, V], key: K, value: V, capacity: int) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > capacity:
        del table[next(iter(table))]
