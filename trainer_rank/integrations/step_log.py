"""Measures a trainer's whole step of the optimizer, and logs every pass of a model in it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from trainer_rank.loop.budget import Budget, sharing
from trainer_rank.loop.log import Log
from trainer_rank.memory.tracker import PeakTracker
from trainer_rank.rank import TrainerRank
from trainer_rank.utils.patching import patched


class _Pass(NamedTuple):
    name: str
    held_bytes: int  # what the step held when the pass's next micro-batch began


class Step:
    """One step of the optimizer, from its first batch to its last backward.

    Its figures have all that it allocates, such as the gradients of its earlier batches, and the
    `kept_bytes` that the trainer holds from earlier steps. `fields` go into each of its records.
    """

    def __init__(
        self,
        device: torch.device,
        budget_bytes: int | None,
        kept_bytes: int,
        fields: Mapping[str, int],
    ) -> None:
        self.budget = Budget(device, None if budget_bytes is None else budget_bytes - kept_bytes)
        self.predicted_bytes = 0
        self._tracker, self._kept_bytes, self._fields = PeakTracker(device), kept_bytes, fields
        self._passes: dict[int, _Pass] = {}  # by the number of the call

    @property
    def peak_bytes(self) -> int:
        return self._kept_bytes + self._tracker.peak_bytes

    def begin_pass(self, call: int, name: str) -> None:
        self._passes[call] = _Pass(name, self._kept_bytes + self._tracker.current_bytes)

    def add(self, record: Mapping[str, Any]) -> dict[str, object]:
        """Takes note of a micro-batch that has ended, and returns its record with the step's."""
        name, held_bytes = self._passes[record["call"]]
        if record["outcome"] != "refused":
            admitted_bytes = held_bytes + record["estimated_required_bytes"]
            self.predicted_bytes = max(self.predicted_bytes, admitted_bytes)
        peak_bytes = max(0, self._kept_bytes + self._tracker.child_peak_bytes)
        self._tracker.reset_child()
        self.begin_pass(record["call"], name)
        return {**record, **self._fields, "pass": name, "step_peak_bytes": peak_bytes}

    def close(self) -> None:
        self.budget.close()
        self._tracker.close()


class StepLog(Log):
    """The one log of all a trainer's models. It keeps only the records of training steps."""

    def __init__(self, path: Path | None, warn: Callable[[str], None]) -> None:
        super().__init__(path, warn)
        self._step: Step | None = None
        self._name = "update"

    @contextmanager
    def during(self, step: Step) -> Iterator[None]:
        """Calls inside the block belong to `step`, and aim for what is left of its budget."""
        with patched([(vars(self), "_step", step)]), sharing(step.budget):
            yield

    @contextmanager
    def naming(self, name: str) -> Iterator[None]:
        """Calls that begin inside the block are logged as this pass, and not as the update."""
        with patched([(vars(self), "_name", name)]):
            yield

    def begin_call(self) -> int:
        call = super().begin_call()
        if self._step is not None:
            self._step.begin_pass(call, self._name)
        return call

    def write(self, fields: Mapping[str, object]) -> None:
        if self._step is not None:
            super().write(self._step.add(fields))


class LoggedRank(TrainerRank):
    """A `TrainerRank` that writes to a trainer's log."""

    def __init__(
        self, model: nn.Module, step_log: StepLog, loss_is_light: bool, **options: Any
    ) -> None:
        super().__init__(model, **options)
        self._context = replace(self._context, log=step_log, loss_is_light=loss_is_light)
        self.self_checks = self._context.self_checks
