"""What `trainer-rank plan` finds: the fields of its JSON, and the same as text for people."""

from typing import Literal, TypedDict

from trainer_rank.cli.capacity import MOST_TOKENS, RESERVE_PERCENT, Kind
from trainer_rank.planning.plan import MARGIN_PERCENT
from trainer_rank.utils.sizes import format_bytes

_CLEARLY_LONGER = 1.05
_USES = {
    "activation_bytes": "activations and temporaries",
    "gradient_bytes": "parameter gradients",
    "output_bytes": "outputs and the loss",
    "margin_bytes": f"a margin of {MARGIN_PERCENT + RESERVE_PERCENT}%",
}
_KINDS: dict[Kind, str] = {
    "whole": "",
    "recomputed": ", with layers recomputed",
    "chunked": ", in chunks",
    "offloaded": ", in chunks, offloaded",
}

Limit = Literal["memory", "positions", "search"]


class BatchShape(TypedDict):
    """How many sequences of one length fit in a micro-batch."""

    length: int
    sequences: int
    plan: Kind


class RequestPlan(TypedDict):
    """How one request would run. If it does not fit, this is its smallest plan."""

    length: int
    fits: bool
    recomputed_layers: int
    chunk_count: int
    chunk_tokens: int
    offloaded_bytes: int
    required_bytes: int
    available_bytes: int
    relative_time: float


class Answer(TypedDict):
    """What `--json` prints. docs/api.md describes its fields."""

    model: str
    architecture: str
    dtype: str
    device: str
    lora_rank: int | None
    layers_without_lora: list[str]
    text_only: bool
    checkpointing: bool
    recompute: str
    recomputable_layers: int
    can_chunk: bool
    offload_limit_bytes: int
    parameters: int
    trained_parameters: int
    shares_prefixes: bool
    context_length: int | None
    budget_bytes: int
    longest_sequence: int
    longest_sequence_alone: int
    limited_by: Limit
    most_tokens: int
    micro_batches: list[BatchShape]
    inside_budget: dict[str, int]
    outside_budget: dict[str, int]
    request: RequestPlan | None
    request_beside_gradients: RequestPlan | None


def describe(plan: Answer) -> str:
    """The answer as a table for people, with notes below it."""
    trained = f"LoRA of rank {plan['lora_rank']}" if plan["lora_rank"] else "All weights trained"
    inside, outside = plan["inside_budget"], plan["outside_budget"]
    longest, budget = plan["longest_sequence"], plan["budget_bytes"]
    checkpointing = f"{'with' if plan['checkpointing'] else 'without'} activation checkpointing"
    if plan["recomputable_layers"]:
        checkpointing = "layers recomputed where needed"
    lines = [
        f"{plan['model']}: {plan['architecture']}, {plan['dtype']}, measured on {plan['device']}",
        f"{trained}: {plan['trained_parameters']:,} of {plan['parameters']:,} parameters, "
        f"{checkpointing}",
        *_request_lines(plan),
        "",
        _tokens("Longest sequence", longest),
        _tokens("Most tokens in a micro-batch", plan["most_tokens"]),
        *map(_batch_line, plan["micro_batches"]),
        "",
        _row("Inside the budget", budget) + ", with the longest sequence",
        *(_row(f"  {_USES[use]}", nbytes) for use, nbytes in inside.items()),
        _row("  unused", budget - sum(inside.values())),
        _row("Outside the budget", sum(outside.values())),
        _row("  weights", outside["weight_bytes"]),
        _row("  optimizer state, for AdamW", outside["optimizer_bytes"]),
        _row("Tensors in all", budget + sum(outside.values())),
    ]
    if notes := _notes(plan):
        lines += ["", *notes]
    return "\n".join(lines)


def token_count(batch: BatchShape) -> int:
    return batch["sequences"] * batch["length"]


def _batch_line(batch: BatchShape) -> str:
    shape = f"  as {batch['sequences']:,} x {batch['length']:,}"
    return _tokens(shape, token_count(batch)) + _KINDS[batch["plan"]]


def _request_lines(plan: Answer) -> list[str]:
    first, later = plan["request"], plan["request_beside_gradients"]
    if first is None or later is None:
        return []
    lines = ["", f"One request of {first['length']:,} tokens"]
    for label, request in (("as a step's first micro-batch:", first), ("as a later one:", later)):
        lines.append(f"  {label:32}{_how_it_runs(request, plan['recomputable_layers'])}")
    return lines


def _how_it_runs(request: RequestPlan, layers: int) -> str:
    needed, left = (format_bytes(request[name]) for name in ("required_bytes", "available_bytes"))
    if not request["fits"]:
        return f"is refused: its smallest plan needs {needed}, and {left} is left"
    parts = ["one forward"]
    if chunks := request["chunk_count"]:
        parts = [f"{chunks:,} chunks of up to {request['chunk_tokens']:,} tokens"]
    if recomputed := request["recomputed_layers"]:
        parts.append(f"{recomputed} of {layers} layers recomputed")
    if offloaded := request["offloaded_bytes"]:
        parts.append(f"{format_bytes(offloaded)} offloaded")
    parts.append(f"in {needed}")
    if request["relative_time"] > 1:
        parts.append(f"{request['relative_time'] - 1:.0%} more time")
    return ", ".join(parts)


def _notes(plan: Answer) -> list[str]:
    longest, alone = plan["longest_sequence"], plan["longest_sequence_alone"]
    notes = []
    if plan["limited_by"] == "positions":
        notes.append(f"The model has {longest:,} positions: memory is not what limits a sequence.")
    elif plan["limited_by"] == "search":
        notes.append(f"The search ends at {MOST_TOKENS:,} tokens: more would fit.")
    elif longest > (plan["context_length"] or longest):
        notes.append(
            f"The model was made for sequences of up to {plan['context_length']:,} tokens."
        )
    if alone > _CLEARLY_LONGER * longest:
        notes.append(
            f"As a step's only micro-batch, before gradients exist, {alone:,} tokens would fit."
        )
    if plan["checkpointing"] and plan["recomputable_layers"]:
        notes.append("--checkpointing changes nothing, unless you pass --recompute model too.")
    if plan["limited_by"] == "memory":
        notes.append(_what_would_allow_more(plan))
    if names := plan["layers_without_lora"]:
        notes.append(f"PEFT cannot adapt {', '.join(names)}: put that in exclude_modules.")
    if plan["text_only"]:
        notes.append("This is for text alone: the vision encoder does not run, and is not trained.")
    if not plan["shares_prefixes"]:
        notes.append("This model runs as padded rows: padding counts, and no prefix is shared.")
    if plan["device"] == "cpu":
        notes.append("A GPU's kernels take other temporaries: for a GPU, run this on it.")
    return notes


def _what_would_allow_more(plan: Answer) -> str:
    if not plan["can_chunk"]:
        return "This model cannot run in chunks, so a sequence has to fit in one forward."
    if room := plan["offload_limit_bytes"]:
        return f"This machine has room for {format_bytes(room)} of offloaded keys and values."
    return "Nothing is offloaded here. With --offload FOLDER, keys and values can wait in files."


def _tokens(label: str, count: int) -> str:
    return f"{label:32}{count:>12,} tokens"


def _row(label: str, nbytes: int) -> str:
    number, unit = format_bytes(nbytes).split()
    return f"{label:32}{number:>12} {unit}"
