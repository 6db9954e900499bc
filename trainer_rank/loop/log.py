"""The record of each micro-batch, and the JSON Lines file of `log=` that it is written to."""

import contextlib
import fcntl
import itertools
import json
import os
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.memory.cuda import Start
from trainer_rank.memory.tracker import MemoryMonitor
from trainer_rank.outputs import MicroBatchStats
from trainer_rank.planning.plan import Plan, requests_of

VERSION = 1

Outcome = Literal["completed", "returned", "abandoned", "refused", "out_of_memory"]


class Miss(NamedTuple):
    """A forward that was admitted and then ran out of memory. The log uses these names."""

    estimated_required_bytes: int
    packed_tokens: int
    finished_children: int
    error: str


class MicroBatchRecord:
    """Keeps a micro-batch's plan beside its measurements, for learning and for the log.

    A micro-batch of empty items runs nothing, so it has no `memory_model` and no `monitor`.
    """

    def __init__(
        self, plan: Plan, available_bytes: int, memory_model: MemoryModel | None = None
    ) -> None:
        self.plan, self.memory_model = plan, memory_model
        self.monitor: MemoryMonitor | None = None
        self.allocator_at_start: Start | None = None
        self.misses: list[Miss] = []  # its own, and those of the plans that it replaces
        self.stats = MicroBatchStats(
            logical_tokens=sum(len(request.tokens) for request in requests_of(plan.children)),
            packed_tokens=sum(child.tree.rows for child in plan.children),
            subforward_count=len(plan.children),
            replayed_count=sum(child.replayed for child in plan.children),
            estimated_required_bytes=plan.required_bytes,
            floor_bytes=plan.estimate.floor_bytes,
            available_bytes=available_bytes,
            cold_start=memory_model is not None and memory_model.is_cold(plan.children),
            recomputed_layers=plan.recomputed_layers,
            chunk_count=sum(child.chunk is not None for child in plan.children),
            offloaded_bytes=plan.estimate.offloaded_bytes,
        )
        self._started = time.perf_counter()

    def start(self, device: torch.device, on_backward: Callable[[], None]) -> MemoryMonitor:
        """Starts measuring, just before the first forward."""
        self.monitor = MemoryMonitor(device, on_backward)
        return self.monitor

    def add_miss(self, finished_children: int, error: str) -> None:
        required_bytes, tokens = self.plan.required_bytes, self.stats.packed_tokens
        self.misses.append(Miss(required_bytes, tokens, finished_children, error))

    def log_fields(self, outcome: Outcome) -> dict[str, object]:
        """Its fields in the log, which docs/api.md describes. Released names must stay."""
        estimate = self.plan.estimate
        return {
            "outcome": outcome,
            "items": len(self.plan.items),
            **asdict(self.stats),
            "split": self.plan.split,
            "predicted_bytes": estimate.peak_bytes,
            "output_bytes": estimate.output_bytes,
            "gradient_bytes": estimate.gradient_bytes,
            "caller_bytes": estimate.loss_bytes,
            "peak_bytes": None if self.monitor is None else self.monitor.peak_bytes,
            "limited_by": self.plan.limited_by,
            "seconds": time.perf_counter() - self._started,
            "misses": [miss._asdict() for miss in self.misses],
        }


class Log:
    """Appends one record for each micro-batch to a file that several processes may share.

    A write that fails gives a warning, and training goes on. Without a path, it writes nothing.
    """

    def __init__(self, path: Path | None, warn: Callable[[str], None]) -> None:
        self._path, self._warn = path, warn
        self._writer = uuid.uuid4().hex[:12]  # tells restarts and processes apart
        self._calls = itertools.count()
        if path is not None:  # a bad path raises now, and not as a warning hours later
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("ab+").close()

    def begin_call(self) -> int:
        """The number that the records of a new call carry, counted from 0."""
        return next(self._calls)

    def write(self, fields: Mapping[str, object]) -> None:
        if self._path is None:
            return
        record = {"version": VERSION, "writer": self._writer, "time": time.time(), **fields}
        try:
            _append_line(self._path, json.dumps(record).encode())
        except OSError as error:
            self._warn(
                f"The log {self._path} cannot be written ({error.strerror}). Records are lost "
                "until it can be written again."
            )


def _append_line(path: Path, line: bytes) -> None:
    """Appends `line` on a line of its own, or raises.

    A full disk or a crash can leave the last line without its end, in this process or another.
    That line is ended first, or it would spoil this one too.
    """
    with path.open("ab+", buffering=0) as file:
        # The lock keeps other processes from writing between the look and the append, and closing
        # the file releases it. Some network file systems have no locks, and must do without.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
        torn = file.read(1) not in (b"", b"\n")
        unwritten = b"\n" + line + b"\n" if torn else line + b"\n"
        while unwritten:  # after a short write, the next one completes it or raises the cause
            unwritten = unwritten[file.write(unwritten) :]
