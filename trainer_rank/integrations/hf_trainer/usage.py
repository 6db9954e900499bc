"""The memory figures that a trainer logs."""

from typing import NamedTuple

import torch
from torch.distributed import ReduceOp

from trainer_rank.rank import TrainerRank


class Usage(NamedTuple):
    """What one batch took. The `Trainer` logs these under the same names."""

    memory_peak_mib: float
    memory_predicted_mib: float
    micro_batches: float


class HighestUsage:
    """The highest figures of any batch and process since they were last taken."""

    def __init__(self) -> None:
        self._figures: dict[str, float] = {}

    def add(self, rank: TrainerRank, usage: Usage, device: torch.device) -> None:
        """Every rank must call this."""
        highest = rank.reduce(torch.tensor(usage, dtype=torch.float32, device=device), ReduceOp.MAX)
        for name, value in zip(Usage._fields, highest.tolist(), strict=True):
            self._figures[name] = max(value, self._figures.get(name, 0))

    def take(self) -> dict[str, float]:
        figures, self._figures = self._figures, {}
        return figures
