"""Runs a model's own forward, and takes the hidden states at the entrance of its head."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from trainer_rank.attention.layout import Layout
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model.attention_interface import masks_from
from trainer_rank.model.discovery import name_of
from trainer_rank.utils.patching import Patch, patched, shadow
from trainer_rank.utils.precision import matmul_dtype


@dataclass(frozen=True, eq=False)
class ForwardToHead:
    """Calls the whole model with its head switched off.

    Calling the backbone alone would miss whatever wrappers and hooks add, and would need to know
    where each architecture keeps it. So the whole model runs, and a hook captures the head's input.
    The head does no work: it is handed one row, and answers with a made-up row of logits.
    """

    model: nn.Module
    head: nn.Module
    vocabulary: int
    device: torch.device

    def __call__(
        self, layout: Layout, patches: Sequence[Patch], head_output: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = torch.from_numpy(layout.tokens).to(self.device)
        # A mask of ones keeps transformers from reading the positions as its own kind of packing.
        arguments = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if layout.positions is not None:
            arguments["position_ids"] = torch.from_numpy(layout.positions).to(self.device)[None]
        captured: list[torch.Tensor] = []

        def capture(_: nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor:
            captured.append(args[0])
            return args[0].detach()[(slice(1),) * (args[0].ndim - 1)]

        with (
            patched([*patches, shadow(self.head, "forward", self._zero_logits)]),
            masks_from(layout),
            self.head.register_forward_pre_hook(capture, prepend=True),
            self.head.register_forward_hook(lambda *_: head_output),
        ):
            logits = self.model(**arguments, use_cache=False, return_dict=True).logits
        if len(captured) != 1 or captured[0].shape[:-1] != tokens.shape:
            raise TrainerRankRuntimeSupportError(
                f"{name_of(self.model)} does not call its output embeddings once, on every "
                "position."
            )
        return captured.pop().flatten(0, 1), logits

    def _zero_logits(self, row: torch.Tensor) -> torch.Tensor:
        return row.new_zeros(*row.shape[:-1], self.vocabulary, dtype=matmul_dtype(row))
