"""`trainer-rank plan`: measures the model with dummy weights, and says what fits in a budget."""

import sys
import warnings
from typing import Literal, TypedDict

import torch

from trainer_rank.cli.capacity import MOST_TOKENS, RESERVE_PERCENT, Capacity
from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.memory import ledgers
from trainer_rank.memory.free import free_bytes
from trainer_rank.model.from_config import layers_without_lora, read_config, with_dummy_weights
from trainer_rank.planning.plan import MARGIN_PERCENT
from trainer_rank.utils.sizes import format_bytes

_LENGTHS = (128, 512, 2048, 8192, 32768)
_SLOW_PARAMETERS = 4 * 10**8  # above this, the probes take minutes on a CPU
_ADAMW_MOMENTS = 2
_CLEARLY_LONGER = 1.05
_USES = {
    "activation_bytes": "activations and temporaries",
    "gradient_bytes": "parameter gradients",
    "output_bytes": "outputs and the loss",
    "margin_bytes": f"a margin of {MARGIN_PERCENT + RESERVE_PERCENT}%",
}


Limit = Literal["memory", "positions", "search"]


class BatchShape(TypedDict):
    """How many sequences of one length fit in a micro-batch."""

    length: int
    sequences: int


class Answer(TypedDict):
    """What `--json` prints. docs/cli.md describes each field."""

    model: str
    architecture: str
    dtype: str
    device: str
    lora_rank: int | None
    layers_without_lora: list[str]
    text_only: bool
    checkpointing: bool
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


def make(
    name: str,
    budget_bytes: int,
    *,
    lora_rank: int | None,
    checkpointing: bool,
    dtype: str | None,
    device: str | None,
) -> Answer:
    """Builds the model that `name` describes, probes it, and searches for what fits."""
    where = _device(device)
    module = with_dummy_weights(
        read_config(name),
        where,
        getattr(torch, dtype) if dtype else None,
        lora_rank=lora_rank,
        checkpointing=checkpointing,
    )
    count = sum(parameter.numel() for parameter in module.parameters())
    if where.type == "cpu" and count > _SLOW_PARAMETERS:
        print(f"Running {count:,} parameters on the CPU, which can take minutes.", file=sys.stderr)
    # A model that cannot share prefixes warns. The answer has a field for that.
    with warnings.catch_warnings(action="ignore"):
        try:
            capacity = _measure(module, budget_bytes, where)
        except (AttributeError, LookupError, TypeError) as error:  # from the model's own code
            how = "" if lora_rank is None else " with a LoRA on every linear layer"
            raise ValueError(f"{name} does not run{how}: {error!r}") from error
    longest, alone = capacity.longest(), capacity.longest(alone=True)
    lengths = [*(length for length in _LENGTHS if length < longest), longest]
    batches = [BatchShape(length=n, sequences=capacity.sequences(n)) for n in lengths]
    model = capacity.model
    parameters = model.parameters.values()
    return {
        "model": name,
        "architecture": model.name,
        "dtype": str(model.embeddings.weight.dtype).removeprefix("torch."),
        "device": torch.cuda.get_device_name(where) if where.type == "cuda" else "cpu",
        "lora_rank": lora_rank,
        "layers_without_lora": layers_without_lora(module),
        "text_only": getattr(module.config, "vision_config", None) is not None,
        "checkpointing": checkpointing,
        "parameters": count,
        "trained_parameters": sum(p.numel() for p in parameters if p.requires_grad),
        "shares_prefixes": capacity.packed,
        "context_length": getattr(model.config, "max_position_embeddings", None),
        "budget_bytes": budget_bytes,
        "longest_sequence": longest,
        "longest_sequence_alone": alone,
        "limited_by": _limit(longest, model.max_positions),
        "most_tokens": max(map(_token_count, batches)),
        "micro_batches": batches,
        "inside_budget": capacity.uses(1, longest),
        "outside_budget": {
            "weight_bytes": sum(t.nbytes for t in (*parameters, *module.buffers())),
            "optimizer_bytes": _ADAMW_MOMENTS * capacity.gradient_bytes,
        },
    }


def describe(plan: Answer) -> str:
    """The answer as a table for people, with notes below it."""
    trained = f"LoRA of rank {plan['lora_rank']}" if plan["lora_rank"] else "All weights trained"
    inside, outside = plan["inside_budget"], plan["outside_budget"]
    longest, budget = plan["longest_sequence"], plan["budget_bytes"]
    lines = [
        f"{plan['model']}: {plan['architecture']}, {plan['dtype']}, measured on {plan['device']}",
        f"{trained}: {plan['trained_parameters']:,} of {plan['parameters']:,} parameters, "
        f"{'with' if plan['checkpointing'] else 'without'} activation checkpointing",
        "",
        _tokens("Longest sequence", longest),
        _tokens("Most tokens in a micro-batch", plan["most_tokens"]),
        *(
            _tokens(f"  as {one['sequences']:,} x {one['length']:,}", _token_count(one))
            for one in plan["micro_batches"]
        ),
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


def _limit(longest: int, max_positions: int | None) -> Limit:
    if longest == MOST_TOKENS:
        return "search"
    return "positions" if longest == max_positions else "memory"


def _token_count(batch: BatchShape) -> int:
    return batch["sequences"] * batch["length"]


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
    if names := plan["layers_without_lora"]:
        notes.append(f"PEFT cannot adapt {', '.join(names)}: put that in exclude_modules.")
    if plan["text_only"]:
        notes.append("This is for text alone: the vision encoder does not run, and is not trained.")
    if not plan["shares_prefixes"]:
        notes.append("This model runs as padded rows: padding counts, and no prefix is shared.")
    if plan["device"] == "cpu":
        notes.append("A GPU's kernels take other temporaries: for a GPU, run this on it.")
    return notes


def _tokens(label: str, count: int) -> str:
    return f"{label:32}{count:>12,} tokens"


def _row(label: str, nbytes: int) -> str:
    number, unit = format_bytes(nbytes).split()
    return f"{label:32}{number:>12} {unit}"


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"--device must be cpu, cuda or cuda:N; found {name!r}") from None
    device = ledgers.resolve(device)
    if device.type == "cuda" and device.index >= (count := torch.cuda.device_count()):
        raise ValueError(f"--device must be one of the {count} that torch sees; found {name!r}")
    return device


def _measure(module: torch.nn.Module, budget_bytes: int, device: torch.device) -> Capacity:
    """Probes the model inside the budget, as a run would, since the budget decides the probes.

    If not even one token fits, the error says what a short sequence would need.
    """
    try:
        capacity = Capacity(module, budget_bytes)
        if capacity.longest():
            return capacity
    except torch.OutOfMemoryError:
        capacity = Capacity(module, free_bytes(device))
    length = min(_LENGTHS[0], capacity.model.max_positions or MOST_TOKENS)
    uses = capacity.uses(1, length)
    needed_bytes = sum(uses.values())
    trains_all = all(parameter.requires_grad for parameter in module.parameters())
    lora_helps = trains_all and needed_bytes - uses["gradient_bytes"] < budget_bytes
    raise TrainerRankMemoryError(
        f"A budget of {format_bytes(budget_bytes)} is too small for this model. A sequence of "
        f"{length} tokens needs {format_bytes(needed_bytes)}, of which "
        f"{format_bytes(uses['gradient_bytes'])} is parameter gradients.",
        suggestion="Raise --budget, or pass --lora." if lora_helps else "Raise --budget.",
    )
