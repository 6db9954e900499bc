"""What an attention back end provides.

A back end plans once for a child, and that plan serves the forward and backward of every layer with
the same mask. Queries, keys, values and outputs are `[rows, heads, width]`.

A forward gives the log-sum-exp of its scores beside its output, which is all that is needed to
merge it exactly with attention over other keys. Backward is handed the merged result. So keys from
outside the child need no support in a back end, and a sink is one such key.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from trainer_rank.attention.call import AttentionCall, KernelName
from trainer_rank.attention.mask import TreeMask
from trainer_rank.planning.tree import PrefixTree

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

    def workspace_bytes(self, call: AttentionCall, tree: PrefixTree) -> int:
        """The most that a forward or a backward takes at once, beyond what it returns."""
        ...
