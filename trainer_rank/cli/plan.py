"""`trainer-rank plan`: measures the model with dummy weights, and says what fits in a budget."""

import sys
import warnings
from collections.abc import Callable
from functools import partial

import torch

from trainer_rank.carry.offload import Offload
from trainer_rank.cli.answer import Answer, BatchShape, Limit, RequestPlan, token_count
from trainer_rank.cli.capacity import MOST_TOKENS, Capacity
from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.memory import ledgers
from trainer_rank.memory.free import free_bytes
from trainer_rank.model.from_config import layers_without_lora, read_config, with_dummy_weights
from trainer_rank.model.layers import Recompute
from trainer_rank.utils.sizes import format_bytes

_LENGTHS = (128, 512, 2048, 8192, 32768)
_SLOW_PARAMETERS = 4 * 10**8  # above this, the probes take minutes on a CPU
_ADAMW_MOMENTS = 2


def make(
    name: str,
    budget_bytes: int,
    *,
    lora_rank: int | None,
    checkpointing: bool,
    recompute: Recompute,
    offload: Offload,
    length: int | None,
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
    within = partial(Capacity, module, recompute=recompute, offload=offload)
    # A model that cannot share prefixes warns. The answer has a field for that.
    with warnings.catch_warnings(action="ignore"):
        try:
            capacity = _measure(within, budget_bytes, where)
        except (AttributeError, LookupError, TypeError) as error:  # from the model's own code
            how = "" if lora_rank is None else " with a LoRA on every linear layer"
            raise ValueError(f"{name} does not run{how}: {error!r}") from error
    model = capacity.model
    if length and model.max_positions and length > model.max_positions:
        raise ValueError(
            f"--length is {length:,}, and {name} has {model.max_positions:,} positions"
        )
    batches = _micro_batches(capacity)
    longest = batches[-1]["length"]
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
        "recompute": recompute,
        "recomputable_layers": capacity.recomputable_layers,
        "can_chunk": "chunked" in capacity.kinds,
        "offload_limit_bytes": capacity.offload_limit_bytes,
        "parameters": count,
        "trained_parameters": sum(p.numel() for p in parameters if p.requires_grad),
        "shares_prefixes": capacity.packed,
        "context_length": getattr(model.config, "max_position_embeddings", None),
        "budget_bytes": budget_bytes,
        "longest_sequence": longest,
        "longest_sequence_alone": capacity.longest_above(longest, capacity.kinds[-1], alone=True),
        "limited_by": _limit(longest, model.max_positions),
        "most_tokens": max(map(token_count, batches)),
        "micro_batches": batches,
        "inside_budget": capacity.uses(batches[-1]["plan"], longest),
        "outside_budget": {
            "weight_bytes": sum(t.nbytes for t in (*parameters, *module.buffers())),
            "optimizer_bytes": _ADAMW_MOMENTS * capacity.gradient_bytes,
        },
        "request": plan_request(capacity, length, later=False) if length else None,
        "request_beside_gradients": plan_request(capacity, length, later=True) if length else None,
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
    raise TrainerRankMemoryError(
        f"A budget of {format_bytes(budget_bytes)} is too small for this model. A sequence of "
        f"{length} tokens needs {format_bytes(needed_bytes)}, of which "
        f"{format_bytes(uses['gradient_bytes'])} is parameter gradients.",
        suggestion="Raise --budget, or pass --lora." if lora_helps else "Raise --budget.",
    )
