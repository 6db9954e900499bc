"""What a job takes of a card whatever its sequences are, and which changes would take less.

A card holds the CUDA context, the weights and the optimizer's state all the time. The rest is the
budget, which the micro-batches and the optimizer's step use in turn.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from trainer_rank.cli.answer import Alternative, Card
from trainer_rank.cli.capacity import RESERVE_PERCENT, Uses
from trainer_rank.memory.cuda import RESERVE_BYTES
from trainer_rank.model.four_bits import FourBitLinear, FourBits
from trainer_rank.model.from_config import trained_on_text, with_dummy_weights
from trainer_rank.planning.plan import MARGIN_PERCENT

# An allowance for the context and the driver, and what a run keeps free for cuBLAS and its kin.
CONTEXT_BYTES = 2**30 + RESERVE_BYTES

_UNIT = re.compile(r"([kmgt])i?b?|b|bytes?", re.IGNORECASE)
_SIZE = re.compile(rf"\s*(\d+\.?\d*|\.\d+)\s*({_UNIT.pattern})?\s*", re.IGNORECASE)
_SIZE_FLAGS = ("--card", "--budget", "--memory_budget", "--memory-budget")
_MOST_GIB = 1024  # a larger number without a unit is not taken for GiB
_ADAMW_MOMENTS = 2
_SUGGESTED_RANK = 16


def parse_card(text: str) -> int:
    """Every unit counts in powers of 1024, since that is how cards are sold."""
    match = _SIZE.fullmatch(text)
    if match is None or not float(match[1]):
        raise ValueError(f"--card must be one card's memory, such as 24GiB; found {text!r}")
    number, unit, prefix = float(match[1]), match[2], match[3]
    if prefix:
        return int(number * 1024 ** ("kmgt".index(prefix.lower()) + 1))
    if unit or number >= 2**30:
        return int(number)
    if number > _MOST_GIB:
        raise ValueError(
            f"--card {match[1]} needs a unit. Give the card's memory, such as 24GiB, or as "
            "nvidia-smi shows it, such as 24564MiB."
        )
    return int(number * 2**30)


def join_unit(words: Sequence[str]) -> list[str]:
    """A command's words, with a size such as that in `--card 24 GB` as one."""
    joined: list[str] = []
    for word in words:
        if len(joined) > 1 and joined[-2] in _SIZE_FLAGS and _UNIT.fullmatch(word):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


@dataclass(frozen=True)
class SetUp:
    """A model, and the choices that decide what its weights and their training take."""

    config: Any
    dtype: torch.dtype
    lora_rank: int | None
    four_bits: FourBits | None

    def build(self, device: torch.device, *, checkpointing: bool = False) -> nn.Module:
        return with_dummy_weights(
            self.config,
            device,
            self.dtype,
            lora_rank=self.lora_rank,
            four_bits=self.four_bits,
            checkpointing=checkpointing,
        )

    def leaner(self) -> Iterator[tuple[list[str], "SetUp"]]:
        """Set-ups that each go one step further, with all the options that lead to each."""
        options: list[str] = []
        set_up = self
        if self.dtype == torch.float32:
            options, set_up = ["--dtype", "bfloat16"], replace(self, dtype=torch.bfloat16)
            yield options, set_up
        if self.lora_rank is None or self.lora_rank > _SUGGESTED_RANK:
            options = [*options, "--lora", str(_SUGGESTED_RANK)]
            set_up = replace(set_up, lora_rank=_SUGGESTED_RANK)
            yield options, set_up
        if self.four_bits is None:
            yield [*options, "--load-in-4bit"], replace(set_up, four_bits=FourBits())


@dataclass(frozen=True)
class Footprint:
    """The memory that follows from a model's parameters alone."""

    weight_bytes: int
    four_bit_bytes: int  # the part of the weights that is quantised, with its scales
    gradient_bytes: int

    @staticmethod
    def of(module: nn.Module) -> "Footprint":
        layers = [layer for layer in module.modules() if isinstance(layer, FourBitLinear)]
        four_bit_bytes = sum(layer.stored_bytes for layer in layers)
        plain_bytes = sum(tensor.nbytes for tensor in chain(module.parameters(), module.buffers()))
        plain_bytes -= sum(layer.weight.nbytes for layer in layers)
        gradient_bytes = sum(parameter.nbytes for parameter in trained_on_text(module))
        return Footprint(plain_bytes + four_bit_bytes, four_bit_bytes, gradient_bytes)

    @property
    def optimizer_bytes(self) -> int:
        return _ADAMW_MOMENTS * self.gradient_bytes

    @property
    def resident_bytes(self) -> int:
        """What the card holds outside the budget."""
        return CONTEXT_BYTES + self.weight_bytes + self.optimizer_bytes

    @property
    def least_uses(self) -> Uses:
        """What the budget must hold before any activations."""
        margin_bytes = self.gradient_bytes * (MARGIN_PERCENT + RESERVE_PERCENT) // 100
        return {"gradient_bytes": self.gradient_bytes, "margin_bytes": margin_bytes}

    @property
    def least_bytes(self) -> int:
        return self.resident_bytes + sum(self.least_uses.values())

    def on_card(self, card_bytes: int, uses: Uses, *, fits: bool) -> Card:
        """`uses` are those of the budget at a micro-batch's peak."""
        # By default, PyTorch's AdamW makes a temporary as large as all the gradients on a GPU. The
        # fused one makes none.
        fused = self.resident_bytes + 2 * self.gradient_bytes > card_bytes
        temporary_bytes = 0 if fused else self.gradient_bytes
        step_bytes = self.gradient_bytes + temporary_bytes
        return {
            "card_bytes": card_bytes,
            "fits": fits,
            "required_bytes": self.resident_bytes + max(sum(uses.values()), step_bytes),
            "context_bytes": CONTEXT_BYTES,
            "optimizer_step": {
                "gradient_bytes": self.gradient_bytes,
                "temporary_bytes": temporary_bytes,
            },
            "needs_fused_optimizer": fused,
            "alternatives": [],
        }


def alternatives(set_up: SetUp, footprint: Footprint, card_bytes: int) -> list[Alternative]:
    """The leaner set-ups that do save memory. Their weights are counted, and nothing is run."""
    found: list[Alternative] = []
    least_bytes = footprint.least_bytes
    for options, leaner in set_up.leaner():
        try:
            required_bytes = Footprint.of(leaner.build(torch.device("meta"))).least_bytes
        except ValueError:  # PEFT finds nothing to adapt
            break
        if required_bytes < least_bytes:
            least_bytes, left_bytes = required_bytes, max(0, card_bytes - required_bytes)
            found.append(
                {"options": options, "required_bytes": required_bytes, "left_bytes": left_bytes}
            )
    return found
