"""What an attention back end provides, and how results over different keys are merged.

A back end plans once for a child, and that plan serves the forward and backward of every layer with
the same mask. Queries, keys, values and outputs are `[rows, heads, width]`.

A forward gives the log-sum-exp of its scores beside its output, which is all that is needed to
merge it exactly with attention over other keys. Backward is handed the merged result. That is how a
chunk attends to the keys of earlier chunks, and a sink is one more such key.

A new back end also goes into `choice.BACKENDS`, and its name into `layout.KernelName`. Another
kernel that takes many sequences in one call needs only a `Kernel` in `kernels.py`.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from trainer_rank.attention.layout import AttentionCall, KernelName, TreeMask
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Ints

QKV = tuple[Tensor, Tensor, Tensor]  # queries, keys and values, or their gradients


class Scoring(NamedTuple):
    """How a query and a key give a weight."""

    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    seed: int = 0  # every forward and backward with this seed drops the same weights


class Attended(NamedTuple):
    """The result of attending to some keys."""

    out: Tensor  # in the queries' type, or a wider one
    log_sum: Tensor  # [heads, rows], in float32 at least


def merge_log_sums(log_sum: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """The log-sum-exp over two sets of keys, and the share of the softmax that the `other` set
    has. That share is `[rows, heads, 1]`, so it can multiply an output."""
    merged = torch.logaddexp(log_sum, other)
    return merged, (other - merged).exp_().mT[..., None]


def merge_into(out: Tensor, log_sum: Tensor, more: Attended) -> Tensor:
    """Mixes attention over `more` keys into `out`. Returns the log-sum-exp over all the keys."""
    merged, share = merge_log_sums(log_sum, more.log_sum)
    out.lerp_(more.out.to(out.dtype), share)
    return merged


# The numbers that a merge holds for each head of each query: two log-sum-exps and a share.
MERGE_SCALARS = 3


class VisibleKeys(NamedTuple):
    """For each query, the run of keys that it sees in a block that earlier chunks have carried."""

    first: Ints
    stop: Ints  # a query sees none of the block unless this is above its `first`

    @property
    def is_whole(self) -> bool:
        """Whether every query sees every key."""
        return not self.first.any() and bool((self.stop == self.stop[0]).all())


class AttentionPlan(Protocol):
    def forward(self, qkv: QKV, scoring: Scoring) -> Attended: ...

    def backward(self, grad: Tensor, qkv: QKV, merged: Attended, scoring: Scoring) -> QKV:
        """The gradients that flow through these keys, given the result over all keys."""
        ...


class Backend(Protocol):
    @property
    def name(self) -> KernelName: ...

    def operands(self, qkv: QKV) -> QKV:
        """The tensors in the form that the kernels read. Their widths may be padded with zeros."""
        ...

    def plan(self, mask: TreeMask) -> AttentionPlan: ...

    def plan_carried(self, visible: VisibleKeys, device: torch.device) -> AttentionPlan:
        """A plan for one block of carried keys, which are other rows than the queries."""
        ...

    def carried_bytes(self, call: AttentionCall, queries: int, keys: int, whole: bool) -> int:
        """The most that such a plan takes at once, with what it returns."""
        ...

    def workspace_bytes(self, call: AttentionCall, tree: PrefixTree) -> int:
        """The most that a forward or a backward takes at once, beyond what it returns."""
        ...
