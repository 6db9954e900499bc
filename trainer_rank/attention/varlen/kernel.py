"""What the varlen back end needs from one of PyTorch's kernels."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from trainer_rank.attention.backend import QKV, Attended, Scoring
from trainer_rank.attention.call import AttentionCall, KernelName
from trainer_rank.attention.varlen.calls import Call
from trainer_rank.requests import Ints
from trainer_rank.utils.transfer import upload

WIDTH_ALIGNMENT = 8  # the kernels load 16 bytes at a time


class Kernel(ABC):
    """A kernel that is set up for one `Call`. Its tensors hold that call's spans end to end."""

    NAME: ClassVar[KernelName]
    PADS_SEQUENCES: ClassVar[bool]

    def __init__(self, call: Call, device: torch.device) -> None:
        self.call = call
        # The kernel draws from the device's generator. This has its state, by `Scoring.seed`.
        self.random_states: dict[int, list[Tensor]] = {}

    @staticmethod
    @abstractmethod
    def widths(width: int, value_width: int) -> tuple[int, int]:
        """What the queries and keys, and the values, must be padded to."""

    @abstractmethod
    def forward(self, qkv: QKV, scoring: Scoring) -> Attended: ...

    @abstractmethod
    def backward(self, grad: Tensor, qkv: QKV, merged: Attended, scoring: Scoring) -> QKV: ...

    @staticmethod
    @abstractmethod
    def peak_bytes(layer: AttentionCall, call: Call) -> int:
        """The most that `forward` or `backward` has allocated at once, with its results."""


def offsets(counts: Ints, device: torch.device) -> Tensor:
    """Where each sequence begins, and where the last ends: FlashAttention's `cu_seqlens`."""
    return upload(np.concatenate([[0], counts.cumsum()]).astype(np.int32), device)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
