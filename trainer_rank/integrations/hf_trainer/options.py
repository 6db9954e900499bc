"""The two arguments that a trainer gains, as those of its `TrainerRank`."""

import inspect
from collections.abc import Mapping
from typing import Any

from trainer_rank.rank import TrainerRank
from trainer_rank.utils.sizes import parse_bytes

_SET_BY_THE_TRAINER = {"model", "memory_budget", "data"}


def rank_arguments(
    memory_budget: int | float | str | None, rank_options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Checks the names and the budget now, because the `TrainerRank` is made at the first step."""
    if not isinstance(rank_options, Mapping | None):
        raise TypeError(
            "rank_options must be a dict of TrainerRank's arguments; found "
            f"{type(rank_options).__name__}"
        )
    arguments = dict(rank_options or {})
    known = inspect.signature(TrainerRank).parameters.keys() - _SET_BY_THE_TRAINER
    for name in arguments.keys() - known:
        raise TypeError(f"rank_options may have {sorted(known)}; found {name!r}")
    if memory_budget is not None:
        arguments["memory_budget"] = parse_bytes("memory_budget", memory_budget)
    return arguments
