"""Describes one layer's attention without its tensors, so that its memory can be counted."""

from typing import Literal, NamedTuple

import torch

# Profiles store these names. "cpu" and "plain" are the tiled back end with and without PyTorch's
# CPU kernel, and the others are the varlen back end's kernels.
KernelName = Literal["cpu", "flash", "flash3", "efficient", "plain"]

FLOAT32_BYTES = torch.float32.itemsize


class AttentionCall(NamedTuple):
    """What the temporaries of one layer's attention depend on, apart from the tree.

    Profiles store these by position, so a new field goes last and has a default.
    """

    kernel: KernelName
    heads: int
    key_heads: int
    width: int
    value_width: int
    itemsize: int
    backward: bool = False
    softcap: bool = False
    dropout: bool = False
    window_size: int | None = None  # of a sliding or chunked layer
    tree: bool = True  # False for a padded model's own call, whose results the probe counts

    @classmethod
    def of(
        cls, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kernel: KernelName
    ) -> "AttentionCall":
        """The tensors have their heads on axis 1, and their width on the last."""
        return cls(kernel, q.shape[1], k.shape[1], q.shape[-1], v.shape[-1], q.element_size())

    @property
    def is_16_bit(self) -> bool:
        return self.itemsize < FLOAT32_BYTES

    @property
    def sum_itemsize(self) -> int:
        """Scores and sums are in float32 at least."""
        return max(FLOAT32_BYTES, self.itemsize)
