"""Everything that one `TrainerRank` has learned about memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from trainer_rank.cost.bounds import Corrections
from trainer_rank.cost.loss_profile import LossMemory, LossProfile, OutputSignature
from trainer_rank.cost.scaling import Scaling
from trainer_rank.planning.plan import Child, requests_of
from trainer_rank.requests import Request
from trainer_rank.utils.keys import digest

# MERGED Floors: the highest peak that has been measured for one way of splitting or recomputing an item.
#
# Profiles store the keys, so the key of a plan that exists today must not change.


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


MAX_MODES = 64
MAX_SIGNATURES = 256

K = TypeVar("K")
V = TypeVar("V")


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
        return not self.saved or any(one.unsaved for one in self.corrections)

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
    models: dict[str, ModelProfile] = field(default_factory=dict)  # by a digest of mode and key
    losses: dict[OutputSignature, LossProfile] = field(default_factory=dict)

    def remember(self, key: str, model: ModelProfile) -> None:
        """An entry that drops out of the table is simply probed again."""
        _put_last(self.models, key, model, MAX_MODES)

    def loss(self, signature: OutputSignature) -> LossProfile:
        """The entry for `signature`, which is made if there is none."""
        loss = self.losses.get(signature) or LossProfile()
        _put_last(self.losses, signature, loss, MAX_SIGNATURES)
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
