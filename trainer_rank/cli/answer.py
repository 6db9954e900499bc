"""What `trainer-rank plan` finds: the fields of its JSON, and the same as text for people."""

from typing import Literal, TypedDict, final

from trainer_rank.cli.capacity import MOST_TOKENS, RESERVE_PERCENT, Kind
from trainer_rank.planning.plan import MARGIN_PERCENT
from trainer_rank.utils.sizes import format_at_least, format_bytes

Limit = Literal["memory", "positions", "search"]
DtypeSource = Literal["option", "config", "default"]

_CLEARLY_LONGER = 1.05
_USES = {
    "activation_bytes": "activations and temporaries",
    "gradient_bytes": "parameter gradients",
    "output_bytes": "outputs and the loss",
    "margin_bytes": f"a margin of {MARGIN_PERCENT + RESERVE_PERCENT}%",
    "temporary_bytes": "AdamW's temporaries",
}
_DTYPE_SOURCES: dict[DtypeSource, str] = {
    "option": "as --dtype says",
    "config": "as the model's configuration says",
    "default": "since the model's configuration names no dtype",
}
_KINDS: dict[Kind, str] = {
    "whole": "",
    "recomputed": ", with layers recomputed",
    "chunked": ", in chunks",
    "offloaded": ", in chunks, offloaded",
}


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


class Alternative(TypedDict):
    """Options that would leave more of the card, and what the job then needs before activations."""

    options: list[str]
    required_bytes: int
    left_bytes: int


class Card(TypedDict):
    """Whether the job fits on the card, and what the card holds besides the budget's uses."""

    card_bytes: int
    fits: bool
    required_bytes: int
    context_bytes: int
    optimizer_step: dict[str, int]
    needs_fused_optimizer: bool
    alternatives: list[Alternative]


class Job(TypedDict):
    """What is known without running the model."""

    model: str
    architecture: str
    dtype: str
    dtype_source: DtypeSource
    bf16: bool
    load_in_4bit: bool
    four_bit_bytes: int
    lora_rank: int | None
    parameters: int
    trained_parameters: int
    outside_budget: dict[str, int]


@final
class NoRoom(Job):
    """What `--json` prints for a card on which no sequence fits."""

    longest_sequence: Literal[0]
    inside_budget: dict[str, int]
    card: Card


@final
class Answer(Job):
    """What `--json` prints otherwise. docs/api.md describes the fields."""

    device: str
    layers_without_lora: list[str]
    text_only: bool
    checkpointing: bool
    recompute: str
    recomputable_layers: int
    can_chunk: bool
    offload_limit_bytes: int
    shares_prefixes: bool
    context_length: int | None
    budget_bytes: int
    longest_sequence: int
    longest_sequence_alone: int
    limited_by: Limit
    most_tokens: int
    micro_batches: list[BatchShape]
    inside_budget: dict[str, int]
    card: Card | None
    request: RequestPlan | None
    request_beside_gradients: RequestPlan | None


def describe(plan: Answer | NoRoom) -> str:
    """The answer as a table for people, with notes below it."""
    if "micro_batches" not in plan:
        return _describe_no_room(plan)
    checkpointing = f"{'with' if plan['checkpointing'] else 'without'} activation checkpointing"
    if plan["recomputable_layers"]:
        checkpointing = "layers recomputed where needed"
    card = plan["card"]
    return _paragraphs(
        [
            f"{_model_line(plan)}, measured on {plan['device']}",
            f"{_trained(plan)}, {checkpointing}",
        ],
        _verdict(plan, card) if card else [],
        _request_lines(plan),
        [
            _tokens("Longest sequence", plan["longest_sequence"]),
            _tokens("Most tokens in a micro-batch", plan["most_tokens"]),
            *map(_batch_line, plan["micro_batches"]),
        ],
        _card_lines(plan, card) if card else _budget_lines(plan),
        _alternative_lines(card) if card else [],
        _notes(plan),
    )


def _describe_no_room(job: NoRoom) -> str:
    """Says what the card would have to hold, and what would help."""
    card, uses = job["card"], job["inside_budget"]
    when = "for a short sequence" if "activation_bytes" in uses else "before any activations"
    size, required = format_bytes(card["card_bytes"]), format_at_least(card["required_bytes"])
    advice = _alternative_lines(card)
    if not any(alternative["left_bytes"] for alternative in card["alternatives"]):
        advice.append("Take a larger card or a smaller model, or shard it over cards with FSDP2.")
    return _paragraphs(
        [_model_line(job), _trained(job)],
        [f"It does not fit on a card of {size}. It needs {required} {when}."],
        [*_resident_lines(job, card), *_use_lines(uses)],
        advice,
        _dtype_notes(job),
    )


def token_count(batch: BatchShape) -> int:
    return batch["sequences"] * batch["length"]


def _paragraphs(*paragraphs: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _model_line(job: Job) -> str:
    dtype = f"4 bits and {job['dtype']}" if job["load_in_4bit"] else job["dtype"]
    autocast = " under bfloat16 autocast" if job["bf16"] else ""
    return f"{job['model']}: {job['architecture']}, {dtype}{autocast}"


def _trained(job: Job) -> str:
    trained = f"LoRA of rank {job['lora_rank']}" if job["lora_rank"] else "All weights trained"
    return f"{trained}: {job['trained_parameters']:,} of {job['parameters']:,} parameters"


def _verdict(plan: Answer, card: Card) -> list[str]:
    where, longest = f"on a card of {format_bytes(card['card_bytes'])}", plan["longest_sequence"]
    if request := plan["request"]:
        fits = "fits" if card["fits"] else "does not fit"
        lines = [f"With sequences of {request['length']:,} tokens, it {fits} {where}."]
    elif longest >= (plan["context_length"] or longest + 1):
        lines = [f"It fits {where}, with the model's whole {plan['context_length']:,} tokens."]
    else:
        lines = [f"It fits {where}, with sequences of up to {longest:,} tokens."]
    on_card = [batch["length"] for batch in plan["micro_batches"] if batch["plan"] != "offloaded"]
    if not request and max(on_card, default=0) < min(longest, plan["context_length"] or longest):
        lines.append(f"Beyond {max(on_card, default=0):,} tokens, it offloads keys and values.")
    if card["needs_fused_optimizer"]:
        lines.append("The optimizer must be fused: pass fused=True to AdamW, as TRL does already.")
    return lines


def _budget_lines(plan: Answer) -> list[str]:
    budget, outside = plan["budget_bytes"], sum(plan["outside_budget"].values())
    return [
        _row("Inside the budget", budget) + ", with the longest sequence",
        *_use_lines(plan["inside_budget"], budget),
        _row("Outside the budget", outside),
        *_weight_lines(plan),
        _row("Tensors in all", budget + outside),
    ]


def _card_lines(plan: Answer, card: Card) -> list[str]:
    budget = plan["budget_bytes"]
    return [
        _row("The card", card["card_bytes"]),
        *_resident_lines(plan, card),
        _row("  left as the budget", budget),
        "The budget, with the longest sequence",
        *_use_lines(plan["inside_budget"], budget),
        "The same memory, during the optimizer's step",
        *_use_lines(card["optimizer_step"], budget),
    ]


def _resident_lines(job: Job, card: Card) -> list[str]:
    return [_row("  CUDA context and libraries", card["context_bytes"]), *_weight_lines(job)]


def _weight_lines(job: Job) -> list[str]:
    outside = job["outside_budget"]
    weights = _row("  weights", outside["weight_bytes"])
    if job["load_in_4bit"]:
        plain = format_bytes(outside["weight_bytes"] - job["four_bit_bytes"])
        weights += f", of which {plain} is not in 4 bits"
    return [weights, _row("  optimizer state, for AdamW", outside["optimizer_bytes"])]


def _use_lines(uses: dict[str, int], budget_bytes: int | None = None) -> list[str]:
    lines = [_row(f"  {_USES[use]}", nbytes) for use, nbytes in uses.items()]
    if budget_bytes is not None:
        lines.append(_row("  unused", budget_bytes - sum(uses.values())))
    return lines


def _alternative_lines(card: Card) -> list[str]:
    options = [" ".join(alternative["options"]) for alternative in card["alternatives"]]
    lines = ["Options that would leave more room"] if options else []
    for text, alternative in zip(options, card["alternatives"], strict=True):
        result = f"still needs {format_at_least(alternative['required_bytes'])}"
        if alternative["left_bytes"]:
            result = f"leaves {format_bytes(alternative['left_bytes'])} for activations"
        lines.append(f"  {text:{max(map(len, options))}}  {result}")
    return lines


def _dtype_notes(job: Job) -> list[str]:
    dtype, weights = job["dtype"], "Weights"
    if job["load_in_4bit"]:
        weights = "Weights that are not in 4 bits"
    notes = [f"{weights} are taken to be {dtype}, {_DTYPE_SOURCES[job['dtype_source']]}."]
    if dtype != "float32":
        notes.append(
            f"TRL loads float32 unless told: give it --dtype {dtype}, or "
            f'model_init_kwargs={{"dtype": "{dtype}"}}.'
        )
    elif job["bf16"]:
        notes.append("TRL loads float32 too, unless told otherwise.")
    else:
        notes.append(
            "TRL loads float32 unless told, and computes in bfloat16: for that, pass --bf16."
        )
    if job["load_in_4bit"] and 2 * job["four_bit_bytes"] < job["outside_budget"]["weight_bytes"]:
        notes.append("Embeddings, the head, fused experts and the LoRA are not quantised.")
    return notes


def _batch_line(batch: BatchShape) -> str:
    shape = f"  as {batch['sequences']:,} x {batch['length']:,}"
    return _tokens(shape, token_count(batch)) + _KINDS[batch["plan"]]


def _request_lines(plan: Answer) -> list[str]:
    first, later = plan["request"], plan["request_beside_gradients"]
    if first is None or later is None:
        return []
    lines = [f"One request of {first['length']:,} tokens"]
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
    notes = _dtype_notes(plan)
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
    if plan["card"]:
        notes.append(
            "This is one model on one card. A reference, reward or teacher model is extra."
        )
    else:
        notes.append("A budget leaves out the weights. To ask what fits on a card, pass --card.")
    if plan["device"] == "cpu":
        notes.append("A GPU's kernels take other temporaries: for a GPU, run this on it.")
    return notes


def _what_would_allow_more(plan: Answer) -> str:
    if not plan["can_chunk"]:
        return "This model cannot run in chunks, so a sequence has to fit in one forward."
    if room := plan["offload_limit_bytes"]:
        return f"This machine has room for {format_bytes(room)} of offloaded keys and values."
    if plan["card"] and plan["device"] == "cpu":
        return "Nothing is offloaded here. On a GPU, keys and values can wait in host memory."
    return "Nothing is offloaded here. With --offload FOLDER, keys and values can wait in files."


def _tokens(label: str, count: int) -> str:
    return f"{label:32}{count:>12,} tokens"


def _row(label: str, nbytes: int) -> str:
    number, unit = format_bytes(nbytes).split()
    return f"{label:32}{number:>12} {unit}"
