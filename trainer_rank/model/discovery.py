"""Finds the parts and the limits of a Hugging Face causal LM, and refuses one that lacks them."""

import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.sharding.wrappers import unsupported
from trainer_rank.utils.torch_internals import buffer_table

# PEFT puts two modules of its own around the model: `PeftModel`, and the method's tuner.
_OUTER_MODULES = 3
# Some tables of position embeddings, such as OPT's, keep their first rows for padding.
_RESERVED_POSITION_ROWS = 2


def name_of(model: nn.Module) -> str:
    """The name of the model's class, looking through PEFT's wrapper."""
    return type(getattr(model, "get_base_model", lambda: model)()).__name__


def find_head(model: Any, modules: Sequence[nn.Module]) -> nn.Module:
    """The module that turns hidden states into one logit for each token of the vocabulary."""
    transformers = sys.modules.get("transformers")
    if not transformers or not any(
        isinstance(module, transformers.PreTrainedModel) for module in modules[:_OUTER_MODULES]
    ):
        raise TypeError(f"model must be a Hugging Face causal LM; found {name_of(model)}")
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Module) or model.config.is_encoder_decoder:
        raise TrainerRankRuntimeSupportError(
            f"{name_of(model)} is not a decoder with a vocabulary head. Load it with "
            "AutoModelForCausalLM."
        )
    return head


def find_device(parameters: Collection[nn.Parameter], *, under_fsdp2: bool) -> torch.device:
    if not under_fsdp2 and any(hasattr(p, "device_mesh") for p in parameters):
        raise unsupported("tensor parallelism (DTensor weights)")
    devices = {p.device for p in parameters}
    if len(devices) != 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        raise TrainerRankRuntimeSupportError(
            f"The model must be on one CPU or CUDA device; found {sorted(map(str, devices))}."
        )
    return devices.pop()


def find_vocabulary(head: nn.Module, config: Any) -> int:
    """How many logits the head declares. The self-check confirms it by calling the head."""
    weight = getattr(head, "weight", None)
    # A packed 4-bit weight is one long column, so its shape says nothing of the vocabulary.
    if isinstance(weight, torch.Tensor) and weight.is_floating_point() and weight.shape[-1] > 1:
        return len(weight)
    return int(getattr(head, "out_features", config.vocab_size))


def find_max_positions(
    modules: Sequence[nn.Module], embeddings: nn.Module, config: Any
) -> int | None:
    """The longest sequence that the model can take, or None if nothing limits it.

    A model with RoPE runs past its configured length. So that length counts as a limit only where
    a table, learned or fixed, has one row for each position.
    """
    limit: int | None = getattr(config, "max_position_embeddings", None)
    if not limit:
        return None
    token_tables = set(embeddings.modules())
    tables = [m for m in modules if isinstance(m, nn.Embedding) and m not in token_tables]
    learned = any(0 <= one.num_embeddings - limit <= _RESERVED_POSITION_ROWS for one in tables)
    buffers = (one for module in modules for one in buffer_table(module).values())
    fixed = any(one is not None and one.ndim == 2 and len(one) == limit for one in buffers)
    return limit if learned or fixed else None
