"""A stand-in for bitsandbytes' 4-bit layers, for measuring memory without it and without weights.

Such a layer stores two weights in a byte, with a scale for each block. Its forward and its backward
each dequantise the whole matrix, and keep nothing of it. The stand-in makes the same temporaries
from a dummy weight, and says how many bytes the real layer would store.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model import hf_internals

_WEIGHTS_PER_SCALE = 64
_SCALES_PER_NESTED_SCALE = 256
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class FourBits:
    """How a model is quantised. The defaults are those of TRL's `--load_in_4bit`."""

    compute_dtype: torch.dtype | None = None  # the model's by default
    nested: bool = False  # whether the scales are quantised too
    skipped: tuple[str, ...] | None = None  # transformers' choice by default

    @staticmethod
    def of_checkpoint(config: Any) -> "FourBits | None":
        """None if the checkpoint is not quantised. Any other kind of quantisation is refused."""
        holders = config, config.get_text_config(decoder=True)
        stated = [getattr(holder, "quantization_config", None) for holder in holders]
        settings = stated[0] or stated[1]
        if not settings:
            return None
        if not isinstance(settings, Mapping):
            raise ValueError(f"quantization_config must be an object; found {settings!r}")
        if not settings.get("load_in_4bit"):
            method = settings.get("quant_method", "another method")
            if settings.get("load_in_8bit"):
                method = "bitsandbytes in 8 bits"
            raise TrainerRankRuntimeSupportError(
                f"This model is quantised with {method}, and only bitsandbytes' 4 bits can be "
                "planned. Name the model that it was made from, or a copy of its config.json "
                "without quantization_config."
            )
        name = settings.get("bnb_4bit_compute_dtype") or "float32"
        compute_dtype = getattr(torch, str(name), None)
        if not isinstance(compute_dtype, torch.dtype):
            raise ValueError(f"bnb_4bit_compute_dtype must be a dtype's name; found {name!r}")
        skipped = settings.get("llm_int8_skip_modules")
        nested = bool(settings.get("bnb_4bit_use_double_quant"))
        return FourBits(compute_dtype, nested, None if skipped is None else tuple(skipped))

    def replace_layers(self, model: Any) -> None:
        """Puts stand-ins where transformers would quantise. Embeddings, the head, norms and fused
        experts are not among those places. The new weights are on the meta device."""
        from transformers.pytorch_utils import Conv1D
        from transformers.quantizers import HfQuantizer
        from transformers.quantizers.quantizers_utils import should_convert_module

        skipped = None if self.skipped is None else list(self.skipped)
        in_float32 = hf_internals.modules_kept_in_float32(model)
        kept = HfQuantizer.get_modules_to_not_convert(model, skipped, in_float32)
        for name, layer in list(model.named_modules()):
            if type(layer) in (nn.Linear, Conv1D) and should_convert_module(name, kept):
                weight = layer.weight if type(layer) is nn.Linear else layer.weight.T
                model.set_submodule(name, FourBitLinear(weight, layer.bias, self))


class FourBitLinear(nn.Linear):
    """Allocates as bitsandbytes' `Linear4bit` does on a GPU."""

    def __init__(self, like: torch.Tensor, bias: nn.Parameter, settings: FourBits) -> None:
        out_features, in_features = like.shape
        super().__init__(in_features, out_features, bias=False, device="meta", dtype=like.dtype)
        self.bias, self.settings = bias, settings
        self.requires_grad_(False)

    @property
    def stored_bytes(self) -> int:
        """The packed weight, its scales, and the tables of the values that codes stand for."""
        count = self.weight.numel()
        scales = math.ceil(count / _WEIGHTS_PER_SCALE)
        packed_bytes = math.ceil(count / 2) + 2**4 * _FLOAT32_BYTES
        if not self.settings.nested:
            return packed_bytes + scales * _FLOAT32_BYTES
        nested_scales, offset = math.ceil(scales / _SCALES_PER_NESTED_SCALE), 1
        return packed_bytes + scales + (nested_scales + offset + 2**8) * _FLOAT32_BYTES

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        dtype = self.settings.compute_dtype or self.weight.dtype
        output: torch.Tensor = _Matmul.apply(input.to(dtype), self)
        return output.to(input.dtype)

    def dequantise(self, dtype: torch.dtype) -> torch.Tensor:
        """A new matrix. Nested scales are expanded to float32 while it is made."""
        scales = self.weight.numel() // _WEIGHTS_PER_SCALE if self.settings.nested else 0
        _expanded = self.weight.new_empty(2 * scales, dtype=torch.float32)
        return self.weight.to(dtype, copy=True)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, layer: FourBitLinear) -> torch.Tensor:
        ctx.layer = layer
        bias = None if layer.bias is None else layer.bias.to(input.dtype)
        return F.linear(input, layer.dequantise(input.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        weight = ctx.layer.dequantise(ctx.layer.weight.dtype).to(gradient.dtype)
        return gradient @ weight, None
