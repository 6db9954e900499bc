"""Autocast, as code that does its own arithmetic has to see it."""

import torch


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def matmul_dtype(operand: torch.Tensor) -> torch.dtype:
    """The type that a matrix product with `operand` would have here."""
    if operand.dtype == torch.float64:
        return operand.dtype
    return autocast_dtype(operand.device) or operand.dtype


def no_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)
