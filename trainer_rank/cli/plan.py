"""`trainer-rank plan`: measures the model with dummy weights, and says what fits in a budget or on
a card. A card's budget is what `card.py` finds to be left of it."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from trainer_rank.carry.offload import Offload
from trainer_rank.cli.answer import (
    Answer,
    BatchShape,
    DtypeSource,
    Job,
    Limit,
    NoRoom,
    RequestPlan,
    token_count,
)
from trainer_rank.cli.capacity import MOST_TOKENS, Capacity, Uses
from trainer_rank.cli.card import Footprint, SetUp, alternatives
from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.memory import ledgers
from trainer_rank.memory.free import free_bytes
from trainer_rank.model.discovery import name_of
from trainer_rank.model.four_bits import FourBits
from trainer_rank.model.from_config import (
    has_vision_encoder,
    layers_without_lora,
    read_config,
)
from trainer_rank.model.layers import Recompute
from trainer_rank.utils.sizes import format_bytes

_LENGTHS = (128, 512, 2048, 8192, 32768)
_SLOW_PARAMETERS = 4 * 10**8  # above this, the probes take minutes on a CPU


@dataclass(frozen=True)
class Question:
    """The command's arguments, other than the size of the budget or the card."""

    name: str
    lora_rank: int | None
    load_in_4bit: bool
    dtype: str | None
    bf16: bool
    checkpointing: bool
    recompute: Recompute
    offload: Offload
    length: int | None
    device: str | None


class _NothingFitsError(TrainerRankMemoryError):
    """`uses` are what a short sequence would need of the budget."""

    uses: Uses


def within_budget(question: Question, budget_bytes: int) -> Answer:
    """Raises `TrainerRankMemoryError` if not even one token fits."""
    device = _device(question.device)
    return _search(question, _set_up(question), device, budget_bytes, None)


def on_card(question: Question, card_bytes: int) -> Answer | NoRoom:
    """The weights are counted first, so a card that is far too small is answered at once."""
    device, set_up = _device(question.device), _set_up(question)
    outline = set_up.build(torch.device("meta"))
    footprint = Footprint.of(outline)

    def no_room(uses: Uses) -> NoRoom:
        card = footprint.on_card(card_bytes, uses, fits=False)
        card["alternatives"] = alternatives(set_up, footprint, card_bytes)
        job = _job(question, set_up, outline, footprint)
        return {**job, "longest_sequence": 0, "inside_budget": uses, "card": card}

    if footprint.least_bytes >= card_bytes:
        return no_room(footprint.least_uses)
    try:
        answer = _search(question, set_up, device, card_bytes - footprint.resident_bytes, footprint)
    except _NothingFitsError as error:
        return no_room(error.uses)
    requests = answer["request"], answer["request_beside_gradients"]
    fits = all(request["fits"] for request in requests if request)
    card = answer["card"] = footprint.on_card(card_bytes, answer["inside_budget"], fits=fits)
    wanted = question.length or answer["context_length"] or 0
    if answer["limited_by"] == "memory" and answer["longest_sequence"] < wanted:
        card["alternatives"] = alternatives(set_up, footprint, card_bytes)
    return answer


def _set_up(question: Question) -> SetUp:
    config = read_config(question.name)
    four_bits = FourBits.of_checkpoint(config) or (FourBits() if question.load_in_4bit else None)
    if four_bits and question.lora_rank is None:
        raise ValueError("Weights in 4 bits cannot be trained. Pass --lora too, such as --lora 16.")
    dtype = getattr(torch, question.dtype) if question.dtype else config.dtype or torch.float32
    return SetUp(config, dtype, question.lora_rank, four_bits)


def _job(question: Question, set_up: SetUp, module: nn.Module, footprint: Footprint) -> Job:
    unstated: DtypeSource = "config" if set_up.config.dtype else "default"
    return {
        "model": question.name,
        "architecture": name_of(module),
        "dtype": str(set_up.dtype).removeprefix("torch."),
        "dtype_source": "option" if question.dtype else unstated,
        "bf16": question.bf16,
        "load_in_4bit": set_up.four_bits is not None,
        "four_bit_bytes": footprint.four_bit_bytes,
        "lora_rank": question.lora_rank,
        "parameters": sum(p.numel() for p in module.parameters()),
        "trained_parameters": sum(p.numel() for p in module.parameters() if p.requires_grad),
        "outside_budget": {
            "weight_bytes": footprint.weight_bytes,
            "optimizer_bytes": footprint.optimizer_bytes,
        },
    }


def _search(
    question: Question,
    set_up: SetUp,
    device: torch.device,
    budget_bytes: int,
    footprint: Footprint | None,
) -> Answer:
    """Builds the model, probes it, and finds what fits. `footprint` is given if the budget was
    derived from it."""
    name, length = question.name, question.length
    module = set_up.build(device, checkpointing=question.checkpointing)
    count = sum(parameter.numel() for parameter in module.parameters())
    if device.type == "cpu" and count > _SLOW_PARAMETERS:
        print(f"Running {count:,} parameters on the CPU, which can take minutes.", file=sys.stderr)
    within = partial(Capacity, module, recompute=question.recompute, offload=question.offload)
    with torch.autocast(device.type, torch.bfloat16, enabled=question.bf16):
        # A model that cannot share prefixes warns. The answer has a field for that.
        with warnings.catch_warnings(action="ignore"):
            try:
                capacity = _measure(within, budget_bytes, device)
            except (AttributeError, LookupError, TypeError) as error:  # from the model's own code
                how = "" if question.lora_rank is None else " with a LoRA on every linear layer"
                raise ValueError(f"{name} does not run{how}: {error!r}") from error
        model = capacity.model
        if length and model.max_positions and length > model.max_positions:
            raise ValueError(
                f"--length is {length:,}, and {name} has {model.max_positions:,} positions"
            )
        batches = _micro_batches(capacity)
        longest = batches[-1]["length"]
        alone = capacity.longest_above(longest, capacity.kinds[-1], alone=True)
        uses = capacity.uses(batches[-1]["plan"], longest)
        first = plan_request(capacity, length, later=False) if length else None
        later = plan_request(capacity, length, later=True) if length else None
    footprint = footprint or replace(Footprint.of(module), gradient_bytes=capacity.gradient_bytes)
    return {
        **_job(question, set_up, module, footprint),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "layers_without_lora": layers_without_lora(module),
        "text_only": has_vision_encoder(module),
        "checkpointing": question.checkpointing,
        "recompute": question.recompute,
        "recomputable_layers": capacity.recomputable_layers,
        "can_chunk": "chunked" in capacity.kinds,
        "offload_limit_bytes": capacity.offload_limit_bytes,
        "shares_prefixes": capacity.packed,
        "context_length": getattr(model.config, "max_position_embeddings", None),
        "budget_bytes": budget_bytes,
        "longest_sequence": longest,
        "longest_sequence_alone": alone,
        "limited_by": _limit(longest, model.max_positions),
        "most_tokens": max(map(token_count, batches)),
        "micro_batches": batches,
        "inside_budget": uses,
        "card": None,
        "request": first,
        "request_beside_gradients": later,
    }


def _micro_batches(capacity: Capacity) -> list[BatchShape]:
    """Some round lengths that need no recomputation, and the longest for each kind of plan."""
    longest = capacity.longest()
    whole = longest.pop("whole", 0)
    lengths = [length for length in _LENGTHS if length < whole]
    if whole:
        lengths.append(whole)
    return [
        *(BatchShape(length=n, sequences=capacity.sequences(n), plan="whole") for n in lengths),
        *(BatchShape(length=n, sequences=1, plan=kind) for kind, n in longest.items()),
    ]


def plan_request(capacity: Capacity, length: int, *, later: bool) -> RequestPlan:
    admission, relative_time = capacity.admit(length, later=later)
    plan = admission.plan
    chunks = [child.tree.rows for child in plan.children if child.chunk is not None]
    return {
        "length": length,
        "fits": admission.fits,
        "recomputed_layers": plan.recomputed_layers,
        "chunk_count": len(chunks),
        "chunk_tokens": max(chunks, default=0),
        "offloaded_bytes": plan.estimate.offloaded_bytes,
        "required_bytes": plan.required_bytes,
        "available_bytes": admission.available_bytes,
        "relative_time": round(relative_time, 2),
    }


def _limit(longest: int, max_positions: int | None) -> Limit:
    if longest == MOST_TOKENS:
        return "search"
    return "positions" if longest == max_positions else "memory"


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"--device must be cpu, cuda or cuda:N; found {name!r}") from None
    device = ledgers.resolve(device)
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        count = torch.cuda.device_count()
        raise ValueError(f"--device must be one of the {count} that torch sees; found {name!r}")
    return device


def _measure(
    within: Callable[[int], Capacity], budget_bytes: int, device: torch.device
) -> Capacity:
    """Probes the model inside the budget, as a run would, since the budget decides the probes.

    If not even one token fits, the error says what a short sequence would need.
    """
    try:
        capacity = within(budget_bytes)
        if any(capacity.fits(kind, 1) for kind in capacity.kinds):
            return capacity
    except torch.OutOfMemoryError:
        capacity = within(free_bytes(device))
    length = min(_LENGTHS[0], capacity.model.max_positions or MOST_TOKENS)
    uses = capacity.uses(capacity.kinds[-1], length)
    needed_bytes = sum(uses.values())
    trains_all = all(parameter.requires_grad for parameter in capacity.model.parameters.values())
    lora_helps = trains_all and needed_bytes - uses["gradient_bytes"] < budget_bytes
    error = _NothingFitsError(
        f"A budget of {format_bytes(budget_bytes)} is too small for this model. A sequence of "
        f"{length} tokens needs {format_bytes(needed_bytes)}, of which "
        f"{format_bytes(uses['gradient_bytes'])} is parameter gradients.",
        suggestion="Raise --budget, or pass --lora." if lora_helps else "Raise --budget.",
    )
    error.uses = uses
    raise error
