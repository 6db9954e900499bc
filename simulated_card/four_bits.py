"""A linear layer that allocates as bitsandbytes' 4-bit one does. It computes nothing of use."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

_WEIGHTS_PER_SCALE = 64
# Up to about this many rows, a forward is one fused kernel that needs no dequantised weight.
_FUSED_ROWS = 16


class FourBitLinear(nn.Module):
    """Takes the place of a frozen `nn.Linear` without a bias."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.out_features, self.in_features = layer.weight.shape
        packed = layer.weight.new_empty(layer.weight.numel() // 2, 1, dtype=torch.uint8)
        self.weight = nn.Parameter(packed, requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _Matmul.apply(x, self)

    def dequantized(self, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight, and its scales, which are quantised too."""
        count = self.out_features * self.in_features
        scales = like.new_empty(count // _WEIGHTS_PER_SCALE, dtype=torch.float32) + 1
        return like.new_zeros(self.out_features, self.in_features), scales


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, layer: FourBitLinear) -> torch.Tensor:
        context.layer = layer
        if x.numel() <= _FUSED_ROWS * layer.in_features:
            return x.new_zeros(*x.shape[:-1], layer.out_features)
        weight, _scales = layer.dequantized(x)
        return F.linear(x, weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ context.layer.dequantized(gradient)[0], None
