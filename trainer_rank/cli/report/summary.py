"""The figures of some records: a whole log's, one writer's, or one column's of a chart."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from trainer_rank.cli.report.records import Record

CLOSE = 0.05  # a prediction within this share of the measured peak
MILD = frozenset({"Retried", "Abandoned"})  # troubles that need not have ended a run


@dataclass(frozen=True)
class Summary:
    records: Sequence[Record]
    ran: list[Record]  # got as far as outputs
    fullest: Record | None
    logical_tokens: int
    packed_tokens: int
    tokens_per_second: float | None  # of one process, over those that finished
    # Of those that completed, since forward() ends before its backward. 100 means every one.
    close_percent: int | None
    limits: Counter[str]

    @classmethod
    def of(cls, records: Sequence[Record]) -> Self:
        ran = [record for record in records if not record.failed]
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
        return sum(record.subforward_count > 1 for record in self.ran)

    @property
    def replay_count(self) -> int:
        return sum(record.replayed_count > 0 for record in self.ran)

    @property
    def sharing(self) -> float | None:
        """Tokens asked for, for each row computed."""
        return self.logical_tokens / self.packed_tokens if self.packed_tokens else None

    @property
    def troubles(self) -> list[Record]:
        return [record for record in self.records if trouble(record)]


def trouble(record: Record) -> str | None:
    if record.failed:
        return "Refused" if record.outcome == "refused" else "Out of memory"
    if record.fullness > 1:
        return "Over its limit"
    if record.outcome == "abandoned":  # all that the log shows of a backward that ran out of memory
        return "Abandoned"
    return "Retried" if record.misses else None
