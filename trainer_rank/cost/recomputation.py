"""The memory of a child that checkpoints some layers, from probes with none and with all.

The checkpointed layers are the first ones. While one of them runs, forward or backward, memory is
as it would be with all layers checkpointed. While a later one runs, it is as it would be with none,
less what the checkpointed layers have not kept. So a peak is the larger of two probed figures, for
any count of layers and however much the layers differ.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from trainer_rank.cost.profile import ModelProfile
from trainer_rank.cost.scaling import Peaks
from trainer_rank.planning.plan import ForwardKey


@dataclass(frozen=True, eq=False)
class Recomputation:
    """The probes with all layers checkpointed. Each runs only when a plan first needs it."""

    layers: int = 0  # the most that a child may checkpoint
    # How many the model's own settings would checkpoint, or None if that is not a count of ours.
    own_layers: int | None = 0
    by_the_model: bool = False  # whether its own checkpointing is in force, in every child
    # It gives None if the probe failed. Checkpointing is then not expected to save anything.
    probe: Callable[[ForwardKey], ModelProfile | None] = lambda _: None
    models: dict[ForwardKey, ModelProfile | None] = field(default_factory=dict)

    def model(self, key: ForwardKey) -> ModelProfile | None:
        if key not in self.models:
            self.models[key] = self.probe(key)
        return self.models[key]

    def unlearned(self) -> Self:
        def probe(key: ForwardKey) -> ModelProfile | None:
            model = self.model(key)
            return model and ModelProfile(model.scaling)

        return replace(self, probe=probe, models={})


def partly_checkpointed(plain: Peaks, checkpointed: Peaks, later_bytes: int) -> Peaks:
    """`later_bytes` is how much more the other layers keep than if they were checkpointed too."""
    unkept_bytes = max(0, plain.retained - (checkpointed.retained + later_bytes))
    less = plain._replace(
        forward=plain.forward - unkept_bytes,
        retained=plain.retained - unkept_bytes,
        backward=plain.backward - unkept_bytes,
        first_backward=plain.first_backward - unkept_bytes,
    )
    return Peaks(*map(max, less, checkpointed))
