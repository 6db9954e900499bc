"""Runs a model's own forward, and takes the hidden states at the entrance of its head."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer_rank.attention.layout import Layout
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model.discovery import name_of, not_a_causal_classifier, not_a_causal_lm
from trainer_rank.model.logit_transform import (
    RAMP_VALUES,
    LogitTrace,
    RampResponse,
    marked_scores,
    ramp,
)
from trainer_rank.model.logit_transform import Pooling as Pooling
from trainer_rank.model.patches import masks_from
from trainer_rank.utils.device import upload
from trainer_rank.utils.patching import Patch, first_pre_hook, last_hook, patched, shadow
from trainer_rank.utils.precision import matmul_dtype

_COPIED_FORWARD = (
    " If it is a deep copy of a model whose forward was replaced, as TRL's trainers do, it still "
    "runs the original: delete the copy's `forward` attribute."
)


@dataclass(frozen=True, eq=False)
class ForwardToHead:
    """Calls the whole model with its head switched off.

    Calling the backbone alone would miss whatever wrappers and hooks add, and would need to know
    where each architecture keeps it. So the whole model runs, and a hook captures the head's input.
    The head does no work. It is handed one row, and its answer is replaced by the ramp of
    `logit_transform.py`, which shows what the rest of the model does to logits. A classification
    model goes on to pick a position, so it gets `marked_scores` for all of them instead.
    """

    model: Any
    head: nn.Module
    vocabulary: int
    is_classifier: bool
    device: torch.device
    position_tables: Sequence[nn.Module]

    def __call__(
        self, layout: Layout, patches: Sequence[Patch]
    ) -> tuple[torch.Tensor, RampResponse]:
        tokens = upload(layout.tokens, self.device)
        # Padding comes last, where a causal model needs no mask. One would be read from the device.
        arguments = {"input_ids": tokens, "attention_mask": None}
        if layout.positions is not None:
            # A mask of ones keeps a model from reading the positions as its own kind of packing.
            arguments["attention_mask"] = torch.ones_like(tokens)
            positions = upload(layout.positions, self.device)
            arguments["position_ids"] = positions[None]
            tables = [_at_positions(table, positions) for table in self.position_tables]
            patches = [*patches, *tables]
        ramp_values = upload(RAMP_VALUES, self.device)
        captured: list[torch.Tensor] = []
        traces: list[LogitTrace] = []

        def capture(_: nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor:
            captured.append(args[0])
            return args[0].detach()[(slice(1),) * (args[0].ndim - 1)]

        def answer(*_: object) -> torch.Tensor:
            if self.is_classifier:
                stand_in = marked_scores(layout.tokens.shape, self.vocabulary, self.device)
                after_head.enter_context(patched([self._no_token_is_padding()]))
            else:
                stand_in = ramp(ramp_values, self.vocabulary)
            traces.append(LogitTrace(stand_in))
            after_head.enter_context(traces[-1])
            return stand_in

        around_head = [
            shadow(self.head, "forward", self._zero_logits),
            first_pre_hook(self.head, capture),
            last_hook(self.head, answer),
        ]
        with patched([*patches, *around_head]), masks_from(layout), ExitStack() as after_head:
            output = self.model(**arguments, use_cache=False, return_dict=True)
        if len(captured) != 1 or captured[0].shape[:-1] != tokens.shape:
            if self.is_classifier:
                raise not_a_causal_classifier(self.model, "pools the positions before its head")
            raise TrainerRankRuntimeSupportError(
                f"{name_of(self.model)} does not call its output embeddings once, on every "
                f"position.{'' if captured else _COPIED_FORWARD}"
            )
        logits = getattr(output, "logits", None)
        if not isinstance(logits, torch.Tensor):
            raise not_a_causal_lm(self.model, f"returns a {type(output).__name__} without .logits")
        return captured.pop().flatten(0, 1), RampResponse(logits, traces.pop())

    def _no_token_is_padding(self) -> Patch:
        """transformers picks the last token that is not padding. Without an id for padding, it
        refuses more than one sequence."""
        return shadow(self.model.config.get_text_config(), "pad_token_id", -1)

    def _zero_logits(self, row: torch.Tensor) -> torch.Tensor:
        return row.new_zeros(*row.shape[:-1], self.vocabulary, dtype=matmul_dtype(row))


def _at_positions(table: nn.Module, positions: torch.Tensor) -> Patch:
    """Some models, such as BART's decoder, ignore the positions that they are given, and pass the
    numbers of the rows to their table. This patch gives it the positions in their place."""
    forward = table.forward

    def look_up(*args: object, **kwargs: Any) -> object:
        if (given := kwargs.get("position_ids")) is not None and given.shape == positions.shape:
            kwargs["position_ids"] = positions
        return forward(*args, **kwargs)

    return shadow(table, "forward", look_up)
