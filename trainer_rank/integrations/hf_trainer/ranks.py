"""The `TrainerRank`s of one trainer."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal

from torch import nn

from trainer_rank.rank import TrainerRank
from trainer_rank.utils.sizes import parse_bytes

Role = Literal["training", "evaluation", "reference"]

_SET_BY_THE_TRAINER = {"model", "memory_budget", "data"}


class Ranks:
    """Keeps one `TrainerRank` for each role that a model has, and so what each has learned.

    The policy has two roles, because under DDP only training gets the wrapped model. A separate
    reference model has the third. A rank is made at its first use, so the names of the options
    and the budget are checked here.
    """

    def __init__(
        self, memory_budget: int | float | str | None, rank_options: Mapping[str, Any] | None
    ) -> None:
        if not isinstance(rank_options, Mapping | None):
            raise TypeError(
                "rank_options must be a dict of TrainerRank's arguments; found "
                f"{type(rank_options).__name__}"
            )
        self.arguments = dict(rank_options or {})
        known = inspect.signature(TrainerRank).parameters.keys() - _SET_BY_THE_TRAINER
        for name in self.arguments.keys() - known:
            raise TypeError(f"rank_options may have {sorted(known)}; found {name!r}")
        if memory_budget is not None:
            self.arguments["memory_budget"] = parse_bytes("memory_budget", memory_budget)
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
