"""What a head is asked, and what it answers."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from trainer_rank.head.cost import HeadCost, Workspaces
from trainer_rank.requests import Ints


@dataclass(frozen=True)
class Transform:
    """Logits are `softcap * tanh(scale * products / softcap)`."""

    scale: float = 1.0
    softcap: float | None = None

    def apply(self, products: torch.Tensor) -> torch.Tensor:
        """Out of place and differentiable."""
        if self.softcap is not None:
            return torch.tanh(products * (self.scale / self.softcap)) * self.softcap
        return products if self.scale == 1 else products * self.scale

    def apply_(self, products: torch.Tensor) -> None:
        if self.softcap is not None:
            products.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        elif self.scale != 1:
            products.mul_(self.scale)


@dataclass(frozen=True, eq=False)
class HeadRequest:
    """A pick is one (row, token) whose logprob is wanted. Picks are sorted by row."""

    pick_rows: Ints
    pick_tokens: Ints
    top_k: int = 0
    entropy: bool = False
    logits: bool = False
    temperature: float = 1.0
    # Those of all the child's projections, which get tiles of one size: an allocator can reuse it.
    child_rows: int = 0


class HeadResult(NamedTuple):
    target_logprobs: torch.Tensor  # [picks] float32
    top_logprobs: torch.Tensor  # [rows, k] float32
    top_tokens: torch.Tensor  # [rows, k]
    entropy: torch.Tensor  # [rows] float32, or empty
    logits: torch.Tensor  # [rows, V], or empty


class Projects(Protocol):
    def project(self, hidden: torch.Tensor, query: HeadRequest) -> HeadResult: ...


class Head(Projects, Protocol):
    def cost(self, hidden: torch.Tensor, measured: Workspaces) -> HeadCost:
        """The memory that `project` takes for rows of this width, type and device. A head that
        cannot count its own workspaces takes the `measured` ones."""
        ...
