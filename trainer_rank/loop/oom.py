"""Frees what running out of memory leaves behind, and makes the errors for a forward or a probe."""

import traceback
from collections.abc import Sequence

from trainer_rank.errors import TrainerRankMemoryError, TrainerRankPartialExecutionError
from trainer_rank.loop.budget import Budget
from trainer_rank.planning.plan import Plan
from trainer_rank.utils.sizes import format_bytes


def release(error: BaseException | None) -> None:
    """Frees the tensors that a failed forward's frames hold, and keeps their trace as a note."""
    while error is not None:
        error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
        traceback.clear_frames(error.__traceback__)  # a `with` that is ending still has the trace
        error.__traceback__ = None
        error = error.__cause__


def probe_error(
    budget: Budget, limit_bytes: int, pending: Sequence[int], completed: Sequence[int]
) -> TrainerRankMemoryError:
    """The error for a probe. If its few tokens do not fit, every pending item is refused."""
    return TrainerRankMemoryError(
        f"Measuring the model on a few tokens ran out of {format_bytes(limit_bytes)}.",
        predicted_peak_bytes=limit_bytes + 1,
        usable_limit_bytes=limit_bytes,
        suggestion="Raise memory_budget."
        if budget.is_the_limit()
        else "Free memory on the device.",
        completed_indices=completed,
        refused_indices=pending,
    )


def forward_error(
    plan: Plan,
    finished: int,
    limit_bytes: int,
    completed: Sequence[int],
    *,
    can_shrink: bool,
    by_index: bool,
) -> TrainerRankMemoryError:
    """For a plan of which `finished` children ran. `can_shrink` is whether a smaller one exists,
    and `by_index` whether the caller can drop an item by its index."""
    kind = TrainerRankMemoryError
    message = (
        f"The forward of items {sorted(plan.items)} ({plan.describe()}) ran out of memory, "
        f"though it was predicted to need {format_bytes(plan.required_bytes)} of "
        f"{format_bytes(limit_bytes)}."
    )
    if plan.split or finished:
        kind = TrainerRankPartialExecutionError
        message += f" {finished} of {len(plan.children)} children had finished."
    refused = {request.item for child in plan.children for request in child.tree.requests}
    suggestion = "Free memory on the device, or drop the item in refused_indices and call again."
    if can_shrink:
        refused = set()
        lower = format_bytes(plan.required_bytes // 2)
        suggestion = f"Raise oom_retries, or plan smaller from the start: memory_budget={lower!r}."
    elif len(refused) != 1 or not by_index:
        refused, suggestion = set(), "Free memory on the device."
    return kind(
        message,
        predicted_peak_bytes=plan.required_bytes,
        usable_limit_bytes=limit_bytes,
        suggestion=suggestion,
        completed_indices=completed,
        refused_indices=refused,
    )
