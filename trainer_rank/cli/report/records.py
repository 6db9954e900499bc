"""Reads the file that `log=` writes, and sums up its records. docs/api.md has the fields."""

import enum
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_args

from trainer_rank.loop.log import VERSION, Outcome

CLOSE = 0.05  # a prediction is close if it is within this fraction of the measured peak

_LAST_TIME = 2**37  # in seconds since the epoch; much later times cannot be written as dates
_LARGEST_COUNT = 2**63 - 1
_LINES_NAMED = 5
_IN_OLDER_LOGS = {"recomputed_layers": 0, "chunk_count": 0, "offloaded_bytes": 0}


@dataclass(frozen=True, slots=True)
class Record:
    """One micro-batch, from line `line` of the log. Most fields have the log's names."""

    line: int
    writer: str
    outcome: str
    limited_by: str
    misses: tuple[str, ...]  # the error of each forward that ran out of memory
    split: bool | None  # `None` where a log from before this field leaves it in doubt
    pass_name: str | None  # the log's `pass`. Only a trainer writes it, and the two on steps
    step: int | None
    step_peak_bytes: int | None
    loop_body_ran_out: bool  # of memory, in the caller's loss or backward
    time: float
    seconds: float
    rank: int | None
    budget_bytes: int | None
    peak_bytes: int | None
    call: int
    items: int
    logical_tokens: int
    packed_tokens: int
    subforward_count: int
    replayed_count: int
    available_bytes: int
    predicted_bytes: int
    estimated_required_bytes: int
    floor_bytes: int
    recomputed_layers: int
    chunk_count: int
    offloaded_bytes: int

    @property
    def ran(self) -> bool:
        """Whether it got as far as its outputs."""
        return self.loop_body_ran_out or self.outcome not in ("refused", "out_of_memory")

    @property
    def fullness(self) -> float:
        """Its peak, as a fraction of the memory that was available to it."""
        return (self.peak_bytes or 0) / max(1, self.available_bytes)

    @property
    def step_is_over_budget(self) -> bool:
        return self.budget_bytes is not None and (self.step_peak_bytes or 0) > self.budget_bytes


_NAMES = {kind: [f.name for f in fields(Record) if f.type == kind] for kind in (str, float, int)}
_OPTIONAL = [field.name for field in fields(Record) if field.type == int | None]


def read_log(path: Path) -> tuple[list[Record], list[str]]:
    """The records in order of time, and a warning for each kind of line that was not as expected.

    A line that was cut short can be anywhere, because a restarted run appends below it.
    """
    records = []
    skipped: defaultdict[str, list[int]] = defaultdict(list)
    newest = VERSION
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                found = json.loads(line)
            except (ValueError, RecursionError):
                skipped["cut short, or not JSON"].append(number)
                continue
            try:
                if not isinstance(found, dict) or not {"version", "writer"} <= found.keys():
                    raise ValueError("not a micro-batch's record")
                newest = max(newest, int(_number(found, "version")))
                records.append(_record(_IN_OLDER_LOGS | found, number))
            except ValueError as error:
                skipped[str(error)].append(number)

    warnings = [f"skipped {_lines(numbers)}: {why}" for why, numbers in skipped.items()]
    unknown = [record.line for record in records if record.outcome not in get_args(Outcome)]
    if unknown:
        warnings.append(f"the outcome is unknown on {_lines(unknown)}, so a failure may not show")
    if newest > VERSION:
        warnings.append(
            f"the log has version {newest}, and was read as version {VERSION}: if a field has "
            "changed its meaning, only a newer trainer_rank shows it rightly"
        )
    if not records:
        why = "; ".join(warnings) or "it is empty"
        raise ValueError(f"{path} has no record of TrainerRank(log=...), one to a line: {why}")
    return sorted(records, key=lambda record: record.time), warnings


def _record(found: dict[str, object], line: int) -> Record:
    values: dict[str, Any] = {"line": line}
    for name in _NAMES[str]:
        values[name] = found.get(name)
        if not isinstance(values[name], str):
            raise ValueError(f"{name} is missing, or is not text")
    values |= {name: _number(found, name) for name in _NAMES[float]}
    values |= {name: int(_number(found, name)) for name in _NAMES[int] if name != "line"}
    for name in _OPTIONAL:
        values[name] = None if found.get(name) is None else int(_number(found, name))
    if values["time"] > _LAST_TIME:
        raise ValueError("time is not in seconds")
    misses = found.get("misses") or []
    if not isinstance(misses, list) or not all(isinstance(miss, dict) for miss in misses):
        raise ValueError("misses is not a list of objects")
    split = found.get("split")
    if not isinstance(split, bool | None):
        raise ValueError("split is not true or false")
    pass_name = found.get("pass")
    if not isinstance(pass_name, str | None):
        raise ValueError("pass is not text")
    # A forward that ended the call is its own last miss. The plan after a miss is a smaller one.
    required = [miss.get("estimated_required_bytes") for miss in misses]
    forward_ran_out = required[-1:] == [values["estimated_required_bytes"]]
    return Record(
        **values,
        pass_name=pass_name,
        misses=tuple(str(miss.get("error", "")) for miss in misses),
        split=_infer_split(values) if split is None else split,
        loop_body_ran_out=values["outcome"] == "out_of_memory" and not forward_ran_out,
    )


def _infer_split(values: dict[str, Any]) -> bool | None:
    """For a log without `split`. Several children may just as well be a mix of adapters."""
    if values["replayed_count"] > 0:
        return True
    # Those logs give a split micro-batch one of these two limits.
    may_be_split = values["limited_by"] in ("memory", "max_child_tokens")
    return None if may_be_split and values["subforward_count"] > 1 else False


def _number(found: dict[str, object], name: str) -> float:
    value = found.get(name)
    if (type(value) is int or type(value) is float) and 0 <= value <= _LARGEST_COUNT:
        return value
    raise ValueError(f"{name} is missing, negative or not a number")


def _lines(numbers: list[int]) -> str:
    named = ", ".join(map(str, numbers[:_LINES_NAMED]))
    if len(numbers) > _LINES_NAMED:
        named += f" and {len(numbers) - _LINES_NAMED:,} more"
    return f"line {named}" if len(numbers) == 1 else f"lines {named}"


class Trouble(enum.Enum):
    """What went wrong with a micro-batch."""

    REFUSED = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    OVER_ITS_LIMIT = enum.auto()
    STEP_OVER_BUDGET = enum.auto()
    ABANDONED = enum.auto()
    RETRIED = enum.auto()

    @property
    def label(self) -> str:
        return self.name.replace("_", " ").capitalize()

    @property
    def is_mild(self) -> bool:
        """Whether a healthy run can have it, as after a `break` or a retry that worked."""
        return self in (Trouble.ABANDONED, Trouble.RETRIED)


class Summary:
    """The figures that the page shows for a whole log, one writer's part, or a chart's column.

    Attributes:
        records: All of them, in order of time.
        troubles: Those with which something went wrong, each after what that was.
        ran: Those that got as far as their outputs. The figures below are of these.
        fullest: The one whose measured peak came nearest to the memory available to it.
        step_peak: The one by whose end a trainer's whole step had its highest peak.
        step_peak_bytes: That peak.
        limits: How often each `limited_by` occurs.
        doubtful_split_count: Those with several children in an older log, which does not say why.
        sharing: The tokens asked for, for each row computed.
        tokens_per_second: The speed of one process, over those that finished.
        close_percent: How many predictions were close, rounded down so that 100 means all. Only
            completed micro-batches count, since the record of a `forward()` ends before backward.
    """

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        self.troubles: list[tuple[Trouble, Record]] = []
        for record in records:
            kind = _trouble(record)
            if kind is not None:
                self.troubles.append((kind, record))

        self.ran = ran = [record for record in records if record.ran]
        measured = (record for record in ran if record.peak_bytes is not None)
        self.fullest = max(measured, key=lambda record: record.fullness, default=None)
        in_steps = (record for record in ran if record.step_peak_bytes is not None)
        self.step_peak = max(in_steps, key=lambda record: record.step_peak_bytes or 0, default=None)
        self.step_peak_bytes = None if self.step_peak is None else self.step_peak.step_peak_bytes
        self.limits = Counter(record.limited_by for record in ran)
        self.split_count = sum(record.split is True for record in ran)
        self.doubtful_split_count = sum(record.split is None for record in ran)
        self.replay_count = sum(record.replayed_count > 0 for record in ran)
        rows = sum(record.packed_tokens for record in ran)
        self.sharing = sum(record.logical_tokens for record in ran) / rows if rows else None

        finished = [record for record in ran if record.outcome in ("completed", "returned")]
        tokens = sum(record.logical_tokens for record in finished)
        seconds = sum(record.seconds for record in finished)
        self.tokens_per_second = tokens / seconds if seconds > 1e-9 else None
        close = [
            abs(record.predicted_bytes - record.peak_bytes) <= CLOSE * record.peak_bytes
            for record in ran
            if record.outcome == "completed" and record.peak_bytes
        ]
        self.close_percent = 100 * sum(close) // len(close) if close else None


def _trouble(record: Record) -> Trouble | None:
    if record.outcome == "refused":
        return Trouble.REFUSED
    if record.outcome == "out_of_memory":
        return Trouble.OUT_OF_MEMORY
    if record.fullness > 1:
        return Trouble.OVER_ITS_LIMIT
    if record.step_is_over_budget:
        return Trouble.STEP_OVER_BUDGET
    if record.outcome == "abandoned":
        return Trouble.ABANDONED
    return Trouble.RETRIED if record.misses else None
