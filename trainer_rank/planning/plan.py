"""A plan for one micro-batch, and what planning needs to know about its cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from trainer_rank.planning.tree import PrefixTree

MARGIN_PERCENT = 10


@dataclass(frozen=True, eq=False)
class Child:
    """One model forward."""

    tree: PrefixTree
    replayed: bool = False
    head_replayed: bool = False  # too, so that it keeps nothing but its outputs

    @property
    def adapter(self) -> str:
        return self.tree.requests[0].adapter

    @property
    def grad(self) -> bool:
        return self.tree.requests[0].grad

    @property
    def kind(self) -> tuple[str, bool]:
        return self.adapter, self.grad


@dataclass(frozen=True)
class Estimate:
    peak_bytes: int  # from the first child's baseline to the end of the caller's backward
    floor_bytes: int = 0
    # What the peak is for. The rest of it is activations and temporaries.
    output_bytes: int = 0
    output_gradient_bytes: int = 0
    gradient_bytes: int = 0
    caller_bytes: int = 0
    # The forward's peak, with older outputs that are let go after it.
    with_held_bytes: int = 0

    @property
    def required_bytes(self) -> int:
        most = max(self.peak_bytes, self.floor_bytes, self.with_held_bytes)
        return -(-most * (100 + MARGIN_PERCENT) // 100)


class CostModel(Protocol):
    def estimate(self, children: Sequence[Child]) -> Estimate:
        """For `children` run in this order, then the caller's loss and one backward."""
        ...


@dataclass(frozen=True, eq=False)
class Plan:
    items: tuple[int, ...]
    children: tuple[Child, ...]
    estimate: Estimate
    split: bool = False  # cut finer than the mix of requests demands, or replayed
    # Why it takes no more items: "items" (none is left), "memory", "max_child_tokens", "padding".
    limited_by: str = "memory"

    @property
    def required_bytes(self) -> int:
        return self.estimate.required_bytes
