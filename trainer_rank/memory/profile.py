"""Everything that one `TrainerRank` has learned."""

from dataclasses import dataclass, field

from trainer_rank.memory.curve import Curve
from trainer_rank.memory.envelope import Measurement
from trainer_rank.memory.floors import Floors

MAX_MODES = 64

Kind = tuple[str, bool]  # a child's adapter, and whether it has gradients
Mix = frozenset[tuple[tuple[bool, ...], bool]]  # the outputs of each request, and the same


@dataclass(eq=False)
class ModelMemory:
    """One kind of child in one mode: its probes, and by how much real forwards exceeded them."""

    measurement: Measurement
    forward_excess: Curve = field(default_factory=Curve)
    retained_excess: Curve = field(default_factory=Curve)
    mixes_seen: set[Mix] = field(default_factory=set)


@dataclass(eq=False)
class CallerMemory:
    """The caller's share for one mix of outputs, against the bytes of those outputs."""

    loss: Curve = field(default_factory=Curve)
    backward: Curve = field(default_factory=Curve)


@dataclass(eq=False)
class Profile:
    floors: Floors = field(default_factory=Floors)
    models: dict[tuple[bytes, Kind], ModelMemory] = field(default_factory=dict)
    callers: dict[Mix, CallerMemory] = field(default_factory=dict)

    def remember(self, mode: bytes, kind: Kind, memory: ModelMemory) -> None:
        """Makes `memory` the most recently used. One that is dropped is simply probed again."""
        self.models.pop((mode, kind), None)
        self.models[mode, kind] = memory
        if len(self.models) > MAX_MODES:
            del self.models[next(iter(self.models))]
