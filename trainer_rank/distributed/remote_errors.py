"""What the ranks say of one another's trouble."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trainer_rank.errors import (
    TrainerRankMemoryError,
    TrainerRankPartialExecutionError,
    TrainerRankRuntimeSupportError,
)

# The most specific first. Any other error arrives as a RuntimeError.
_KINDS: tuple[type[Exception], ...] = (
    TrainerRankPartialExecutionError,
    TrainerRankMemoryError,
    TrainerRankRuntimeSupportError,
    ValueError,
    TypeError,
    RuntimeError,
)
_FIELDS = ("predicted_peak_bytes", "usable_limit_bytes", "suggestion")
_PATIENCE = 10  # seconds


def describe(error: Exception) -> dict[str, Any]:
    """As plain data, so that one `except` clause does for every rank."""
    kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
    text, fields = str(error), {}
    if isinstance(error, TrainerRankMemoryError):
        text, fields = error.args[0], {name: getattr(error, name) for name in _FIELDS}
    text = text if type(error) is kind else f"{type(error).__name__}: {text}"
    return {"kind": _KINDS.index(kind), "text": text, "fields": fields}


@contextmanager
def shown_if_slow(rank: int, error: Exception) -> Iterator[None]:
    """Ranks in a collective of the caller's never come, and the wait would hide `error`."""
    text = f"trainer_rank: rank {rank} is waiting for the others, to raise {error!r}\n"
    timer = threading.Timer(_PATIENCE, sys.stderr.write, [text])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def rebuilt(rank: int, report: Mapping[str, Any]) -> Exception:
    kind: type[Exception] = _KINDS[report["kind"]]
    return kind(f"Rank {rank} failed: {report['text']}", **report["fields"])


def left_early(rank: int) -> RuntimeError:
    return RuntimeError(
        f"Rank {rank} left the loop early, by a break or an error in its body. The gradients are "
        "incomplete: zero them before going on."
    )


def out_of_step(ranks_by_step: dict[str, int]) -> RuntimeError:
    found = ", ".join(f"rank {rank} is at {step}" for step, rank in reversed(ranks_by_step.items()))
    return RuntimeError(
        f"The ranks are out of step: {found}. All must make the same calls in the same order. They "
        "get different numbers of micro-batches, so a loop body that calls reduce() or another "
        "sharded model needs yield_empty=True."
    )


def out_of_reach(step: str, cause: Exception) -> RuntimeError:
    first_line = str(cause).partition("\n")[0]
    return RuntimeError(
        f"The other ranks did not come to {step} ({first_line}). One has died, or is not making "
        "this call."
    )
