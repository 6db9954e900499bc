"""The memory errors: what the bytes were for, and what to do about it."""

import traceback
from collections.abc import Sequence

import torch

from trainer_rank.errors import TrainerRankMemoryError, TrainerRankPartialExecutionError
from trainer_rank.planning.plan import MARGIN_PERCENT, Plan
from trainer_rank.utils.sizes import format_bytes


def is_out_of_memory(error: RuntimeError) -> bool:
    """CUDA's libraries allocate outside PyTorch, and fail in their own words."""
    words = ("_STATUS_ALLOC_FAILED", "CUDA error: out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(one in str(error) for one in words)


def release(error: BaseException | None) -> None:
    """Frees the tensors that a failed forward's frames hold, and keeps their trace as a note."""
    while error is not None:
        error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
        error.__traceback__ = None
        error = error.__cause__


def refusal(
    plan: Plan, limit_bytes: int, by_budget: bool, completed: Sequence[int]
) -> TrainerRankMemoryError:
    estimate = plan.estimate
    parts = {
        "outputs and their gradients": estimate.output_bytes + estimate.output_gradient_bytes,
        "parameter gradients": estimate.gradient_bytes,
        "your loss as seen before": estimate.loss_bytes,
    }
    parts["activations and temporaries"] = max(0, estimate.peak_bytes - sum(parts.values()))
    uses = ", ".join(f"{format_bytes(size)} for {use}" for use, size in parts.items() if size)
    subject = "Joining the other ranks' forwards"
    if plan.children:
        subject = f"Item {plan.items[-1]} does not fit. Its cheapest plan ({_describe(plan)})"
    message = (
        f"{subject} needs "
        f"{format_bytes(plan.required_bytes)} with the {MARGIN_PERCENT}% margin, and "
        f"{format_bytes(limit_bytes)} is {'left of memory_budget' if by_budget else 'free'}. "
        f"The estimate is {uses}."
    )
    largest = max(parts, key=parts.__getitem__)
    if estimate.floor_bytes > estimate.peak_bytes:
        seen = format_bytes(estimate.floor_bytes)
        message += f" A floor decided: this split was seen to peak at {seen}."
        largest = "your loss as seen before"
    room = "Raise memory_budget" if by_budget else "Free memory on the device"
    suggestion = f"{room}, or {_REMEDIES[largest]}."
    if completed:
        suggestion += (
            " Memory kept from earlier micro-batches counts, and so does the last one until it is "
            "replaced: `del batch` at the end of the loop body frees that."
        )
    return TrainerRankMemoryError(
        message,
        predicted_peak_bytes=plan.required_bytes,
        usable_limit_bytes=limit_bytes,
        suggestion=suggestion,
        completed_indices=completed,
    )


def out_of_memory(
    plan: Plan | None, finished: int, limit_bytes: int, completed: Sequence[int]
) -> TrainerRankMemoryError:
    """For a plan's forward or, without a plan, for the probes."""
    kind = TrainerRankMemoryError
    suggestion = "Free memory on the device, or leave more room with a lower memory_budget."
    if plan is None:
        message = f"Measuring the model on a few tokens ran out of {format_bytes(limit_bytes)}."
        suggestion = "Raise memory_budget or free memory on the device, or train fewer parameters."
    else:
        message = (
            f"The forward of items {sorted(plan.items)} ({_describe(plan)}) ran out of memory, "
            f"though it was predicted to need {format_bytes(plan.required_bytes)} of "
            f"{format_bytes(limit_bytes)}."
        )
        if plan.split or finished:
            kind = TrainerRankPartialExecutionError
            message += f" {finished} of {len(plan.children)} children had finished."
    return kind(
        message,
        predicted_peak_bytes=limit_bytes + 1 if plan is None else plan.required_bytes,
        usable_limit_bytes=limit_bytes,
        suggestion=suggestion,
        completed_indices=completed,
    )


_REMEDIES = {
    "outputs and their gradients": "ask for top_k in place of logits, or pass an output_mask",
    "parameter gradients": "train fewer parameters, as with LoRA",
    "your loss as seen before": "lighten the loop body and then call reset_profile()",
    "activations and temporaries": "use activation checkpointing or shorter requests",
}


def _describe(plan: Plan) -> str:
    count = len(plan.children)
    if not count:
        return "only joining the other ranks'"
    replayed = sum(child.replayed for child in plan.children)
    return (
        f"{count} {'child' if count == 1 else 'children'}"
        + (f", {replayed} replayed" if replayed else "")
        + f", up to {max(child.tree.rows for child in plan.children):,} tokens"
    )
