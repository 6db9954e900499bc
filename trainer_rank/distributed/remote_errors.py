"""The errors that a rank raises because of another rank, and how an error travels between them."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import Any, TypedDict

from trainer_rank.errors import (
    TrainerRankMemoryError,
    TrainerRankPartialExecutionError,
    TrainerRankRuntimeSupportError,
)

# The types that keep their identity on other ranks, so that one `except` clause serves every rank.
# The most specific come first. Any other error arrives as a RuntimeError.
_TYPES: dict[str, type[Exception]] = {
    one.__name__: one
    for one in (
        TrainerRankPartialExecutionError,
        TrainerRankMemoryError,
        TrainerRankRuntimeSupportError,
        ValueError,
        TypeError,
        RuntimeError,
    )
}
_MEMORY_ERROR_FIELDS = ("predicted_peak_bytes", "usable_limit_bytes", "suggestion")
_SILENT_WAIT_SECONDS = 10


class Departure(Enum):
    """Why a rank left without waiting. Ranks send the name, and the value is for the message."""

    LOOP_BODY = "left the loop early, by a break or an error in its body"
    INTERRUPT = "left the call early, by KeyboardInterrupt, SystemExit or the like"
    BACKWARD = "left a backward early, by an error in it"


class Report(TypedDict):
    """An error as JSON."""

    type_name: str
    text: str
    fields: dict[str, Any]


def to_report(error: Exception) -> Report:
    sent_as = next((one for one in _TYPES.values() if isinstance(error, one)), RuntimeError)
    text, fields = str(error), {}
    if isinstance(error, TrainerRankMemoryError):
        text = error.args[0]  # without the suggestion, which is a field
        fields = {name: getattr(error, name) for name in _MEMORY_ERROR_FIELDS}
    if type(error) is not sent_as:
        text = f"{type(error).__name__}: {text}"
    return Report(type_name=sent_as.__name__, text=text, fields=fields)


def from_report(rank: int, report: Report) -> Exception:
    return _TYPES[report["type_name"]](f"Rank {rank} failed: {report['text']}", **report["fields"])


@contextmanager
def shown_if_slow(rank: int, error: Exception) -> Iterator[None]:
    """Prints `error` if the block, which waits to tell the other ranks of it, takes long.

    Ranks that are in a collective of the caller's never come, and the wait would hide the error.
    """
    text = f"trainer_rank: rank {rank} is waiting for the others, to raise {error!r}\n"
    timer = threading.Timer(_SILENT_WAIT_SECONDS, sys.stderr.write, [text])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def left_early(rank: int, reason: Departure) -> RuntimeError:
    return RuntimeError(
        f"Rank {rank} {reason.value}. The gradients are incomplete: zero them before going on."
    )


def never_started(rank: int) -> RuntimeError:
    return RuntimeError(
        f"Rank {rank} left the loop early: it closed or dropped the generator without starting it. "
        "Every rank must iterate over forward_micro_batches(), even one that has no items."
    )


def out_of_step(places: Mapping[int, str]) -> RuntimeError:
    """`places` says where some of the ranks are."""
    found = ", ".join(f"rank {rank} is at {place}" for rank, place in places.items())
    return RuntimeError(
        f"The ranks are out of step: {found}. All must make the same calls in the same order. They "
        "get different numbers of micro-batches, so a loop body that calls reduce() or another "
        "sharded model needs yield_empty=True."
    )


def out_of_reach(place: str, cause: Exception) -> RuntimeError:
    first_line = str(cause).partition("\n")[0]
    return RuntimeError(
        f"The other ranks did not come to {place} ({first_line}). One has died, or is not making "
        "this call."
    )
