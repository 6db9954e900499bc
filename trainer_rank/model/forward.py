"""Runs a model's own forward, and takes the hidden states at the entrance of its head."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainer_rank.attention.layout import Layout
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model.discovery import not_a_causal_classifier, not_a_causal_lm
from trainer_rank.model.logit_transform import (
    RAMP_VALUES,
    LogitTrace,
    RampResponse,
    marked_scores,
    ramp,
)
from trainer_rank.model.patches import masks_from
from trainer_rank.utils.device import upload
from trainer_rank.utils.patching import Patch, first_pre_hook, last_hook, patched, shadow
from trainer_rank.utils.precision import matmul_dtype

if TYPE_CHECKING:
    from trainer_rank.model.causal_lm import CausalLM

_COPIED_FORWARD = (
    " If it is a deep copy of a model whose forward was replaced, as TRL's trainers do, it still "
    "runs the original: delete the copy's `forward` attribute."
)


def forward_to_head(
    model: "CausalLM", layout: Layout, patches: Sequence[Patch]
) -> tuple[torch.Tensor, RampResponse]:
    """Calls the whole model with its head switched off.

    Calling the backbone alone would miss whatever wrappers and hooks add, and would need to know
    where each architecture keeps it. So the whole model runs, and a hook captures the head's input.
    The head does no work. It is handed one row, and its answer is replaced by the ramp of
    `logit_transform.py`, which shows what the rest of the model does to logits. A classification
    model goes on to pick a position, so it gets `marked_scores` for all of them instead.
    """
    tokens = upload(layout.tokens, model.device)
    # Padding comes last, where a causal model needs no mask. One would be read from the device.
    arguments = {"input_ids": tokens, "attention_mask": None}
    if layout.positions is not None:
        # A mask of ones keeps a model from reading the positions as its own kind of packing.
        arguments["attention_mask"] = torch.ones_like(tokens)
        positions = upload(layout.positions, model.device)
        arguments["position_ids"] = positions[None]
        tables = [_at_positions(table, positions) for table in model.position_tables]
        patches = [*patches, *tables]
    ramp_values = upload(RAMP_VALUES, model.device)
    captured: list[torch.Tensor] = []
    traces: list[LogitTrace] = []

    def capture(_: nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor:
        captured.append(args[0])
        return args[0].detach()[(slice(1),) * (args[0].ndim - 1)]

    def zero_logits(row: torch.Tensor) -> torch.Tensor:
        return row.new_zeros(*row.shape[:-1], model.vocabulary, dtype=matmul_dtype(row))

    def answer(*_: object) -> torch.Tensor:
        if model.is_classifier:
            stand_in = marked_scores(layout.tokens.shape, model.vocabulary, model.device)
            after_head.enter_context(patched([_no_token_is_padding(model.module)]))
        else:
            stand_in = ramp(ramp_values, model.vocabulary)
        traces.append(LogitTrace(stand_in))
        after_head.enter_context(traces[-1])
        return stand_in

    around_head = [
        shadow(model.head, "forward", zero_logits),
        first_pre_hook(model.head, capture),
        last_hook(model.head, answer),
    ]
    with patched([*patches, *around_head]), masks_from(layout), ExitStack() as after_head:
        output = model.module(**arguments, use_cache=False, return_dict=True)
    if len(captured) != 1 or captured[0].shape[:-1] != tokens.shape:
        if model.is_classifier:
            raise not_a_causal_classifier(model.module, "pools the positions before its head")
        raise TrainerRankRuntimeSupportError(
            f"{model.name} does not call its output embeddings once, on every "
            f"position.{'' if captured else _COPIED_FORWARD}"
        )
    logits = getattr(output, "logits", None)
    if not isinstance(logits, torch.Tensor):
        raise not_a_causal_lm(model.module, f"returns a {type(output).__name__} without .logits")
    return captured.pop().flatten(0, 1), RampResponse(logits, traces.pop())


def _no_token_is_padding(module: Any) -> Patch:
    """transformers picks the last token that is not padding. Without an id for padding, it refuses
    more than one sequence."""
    return shadow(module.config.get_text_config(), "pad_token_id", -1)


def _at_positions(table: nn.Module, positions: torch.Tensor) -> Patch:
    """Some models, such as BART's decoder, ignore the positions that they are given, and pass the
    numbers of the rows to their table. This patch gives it the positions in their place."""
    forward = table.forward

    def look_up(*args: object, **kwargs: Any) -> object:
        if (given := kwargs.get("position_ids")) is not None and given.shape == positions.shape:
            kwargs["position_ids"] = positions
        return forward(*args, **kwargs)

    return shadow(table, "forward", look_up)
