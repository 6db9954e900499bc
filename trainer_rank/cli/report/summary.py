"""Sums up a run of records: a whole log, one writer's part of it, or one column of a chart."""

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from trainer_rank.cli.report.records import Record

CLOSE = 0.05  # a prediction is close if it is within this fraction of the measured peak


class Trouble(enum.Enum):
    """What went wrong with a micro-batch."""

    REFUSED = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    OVER_ITS_LIMIT = enum.auto()
    ABANDONED = enum.auto()
    RETRIED = enum.auto()

    @property
    def label(self) -> str:
        return self.name.replace("_", " ").capitalize()

    @property
    def is_mild(self) -> bool:
        """Whether a healthy run can have it, as after a `break` or a retry that worked."""
        return self in (Trouble.ABANDONED, Trouble.RETRIED)


@dataclass(frozen=True)
class Summary:
    """The figures that the page shows for some records.

    Attributes:
        records: All of them, in order of time.
        ran: Those that got as far as their outputs.
        fullest: The one whose measured peak came nearest to the memory available to it.
        logical_tokens: The tokens asked for, in those that ran.
        packed_tokens: The rows computed, in those that ran.
        tokens_per_second: The speed of one process, over those that finished.
        close_percent: How many predictions were close, rounded down so that 100 means all. Only
            completed micro-batches count, since the record of a `forward()` ends before backward.
        limits: How often each `limited_by` occurs in those that ran.
    """

    records: Sequence[Record]
    ran: list[Record]
    fullest: Record | None
    logical_tokens: int
    packed_tokens: int
    tokens_per_second: float | None
    close_percent: int | None
    limits: Counter[str]

    @classmethod
    def of(cls, records: Sequence[Record]) -> Self:
        ran = [record for record in records if record.ran]
        finished = [record for record in ran if record.finished]
        seconds = sum(record.seconds for record in finished)
        close = [
            abs(record.predicted_bytes - record.peak_bytes) <= CLOSE * record.peak_bytes
            for record in ran
            if record.outcome == "completed" and record.peak_bytes
        ]
        measured = (record for record in ran if record.peak_bytes is not None)
        return cls(
            records=records,
            ran=ran,
            fullest=max(measured, key=lambda record: record.fullness, default=None),
            logical_tokens=sum(record.logical_tokens for record in ran),
            packed_tokens=sum(record.packed_tokens for record in ran),
            tokens_per_second=(
                sum(record.logical_tokens for record in finished) / seconds
                if seconds > 1e-9
                else None
            ),
            close_percent=100 * sum(close) // len(close) if close else None,
            limits=Counter(record.limited_by for record in ran),
        )

    @property
    def split_count(self) -> int:
        return sum(record.split is True for record in self.ran)

    @property
    def doubtful_split_count(self) -> int:
        """Those with several children in an older log, which does not say why they had them."""
        return sum(record.split is None for record in self.ran)

    @property
    def replay_count(self) -> int:
        return sum(record.replayed_count > 0 for record in self.ran)

    @property
    def sharing(self) -> float | None:
        """Tokens asked for, for each row computed."""
        return self.logical_tokens / self.packed_tokens if self.packed_tokens else None

    @property
    def troubles(self) -> list[tuple[Trouble, Record]]:
        return [(kind, record) for record in self.records if (kind := _trouble(record))]


def _trouble(record: Record) -> Trouble | None:
    if record.outcome == "refused":
        return Trouble.REFUSED
    if record.outcome == "out_of_memory":
        return Trouble.OUT_OF_MEMORY
    if record.fullness > 1:
        return Trouble.OVER_ITS_LIMIT
    if record.outcome == "abandoned":
        return Trouble.ABANDONED
    return Trouble.RETRIED if record.misses else None
