"""The `TrainerRank`s of one trainer."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import nn

from trainer_rank.rank import TrainerRank

Role = Literal["training", "evaluation", "reference"]


class Ranks:
    """Keeps one `TrainerRank` for each role that a model has, and so what each has learned.

    The policy has two roles, because under DDP only training gets the wrapped model. A separate
    reference model has the third.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.arguments = arguments
        self._ranks: dict[Role, tuple[nn.Module, TrainerRank]] = {}

    def get(self, role: Role, model: nn.Module, *, has_noise: bool = False) -> TrainerRank:
        """`has_noise` is whether NEFTune is on. It draws for each row, so no two rows are alike."""
        if role not in self._ranks or self._ranks[role][0] is not model:
            arguments = {"share_prefixes": not has_noise, **self.arguments}
            if role != "training":
                arguments["log"] = None
            if role == "reference":  # a profile belongs to one model
                arguments["profile"] = None
            self._ranks[role] = model, TrainerRank(model, data="local", **arguments)
        return self._ranks[role][1]

    def clear(self) -> None:
        """Lets go of the models."""
        self._ranks.clear()
