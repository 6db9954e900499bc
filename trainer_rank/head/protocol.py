"""What a head is asked for, and what it returns."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from trainer_rank.requests import Ints
from trainer_rank.utils.precision import sum_dtype

if TYPE_CHECKING:
    from trainer_rank.head.cost import HeadCost, Workspaces


class Statistics(NamedTuple):
    """The numbers for each row that only metrics and weights need. None has a gradient.

    Each field is `[rows]`, or `None` if it was not asked for. `DetailedOutput` defines them.
    """

    best_tokens: Tensor | None = None  # from which `is_top1` follows, for any label
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None

    @classmethod
    def zeros(
        cls, names: Collection[str], rows: int, device: torch.device, dtype: torch.dtype
    ) -> Self:
        """Room for the outputs with these `names`."""

        def zeros_for(name: str, dtype: torch.dtype) -> Tensor | None:
            return torch.zeros(rows, dtype=dtype, device=device) if name in names else None

        return cls(
            zeros_for("is_top1", torch.int64),
            zeros_for("mean_logits", dtype),
            zeros_for("log_sum_sq_probs", dtype),
        )

    def of(self, rows: slice) -> "Statistics":
        return Statistics(*(None if field is None else field[rows] for field in self))

    def finish_sums(self, softmax_sums: Tensor, temperature: float, vocabulary: int) -> None:
        """Turns the sums that `reference.accumulate` has left in the fields into their values."""
        if self.mean_logits is not None:
            self.mean_logits.div_(vocabulary * temperature)
        if self.log_sum_sq_probs is not None:
            self.log_sum_sq_probs.div_(softmax_sums).div_(softmax_sums).log_()

    @torch.no_grad()
    def fill(self, logits: Tensor, logprobs: Tensor, temperature: float) -> None:
        """Computes the fields from whole rows, with at most one temporary of their size."""
        if self.best_tokens is not None:
            torch.argmax(logits, 1, out=self.best_tokens)
        if self.mean_logits is not None:
            torch.mean(logits, 1, out=self.mean_logits).div_(temperature)
        if self.log_sum_sq_probs is not None:
            torch.sum((2 * logprobs).exp_(), 1, out=self.log_sum_sq_probs).log_()


class Cut(NamedTuple):
    """A model whose head is padded may return only the first of its logits."""

    kept: int
    whole: int


@dataclass(frozen=True)
class Transform:
    """What a model does to its head's raw logits: `softcap * tanh(scale * raw / softcap)`, for
    those that it does not cut off."""

    scale: float = 1.0
    softcap: float | None = None
    cut: Cut | None = None

    def kept_rows(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The part of a linear head that makes the logits which are not cut off."""
        if self.cut is None:
            return weight, bias
        return weight[: self.cut.kept], None if bias is None else bias[: self.cut.kept]

    def apply(self, raw: Tensor) -> Tensor:
        """Returns the logits, differentiably, and leaves `raw` as it is."""
        if self.cut is not None:
            raw = raw[..., : self.cut.kept]
        if self.softcap is not None:
            return torch.tanh(raw * (self.scale / self.softcap)) * self.softcap
        return raw if self.scale == 1 else raw * self.scale

    def apply_rounded(self, raw: Tensor) -> Tensor:
        """The same in the type of `raw`. It computes in at least float32, and rounds once."""
        if type(self) is Transform and self == Transform():
            return raw
        return self.apply(raw.to(sum_dtype(raw.dtype))).to(raw.dtype)

    def apply_(self, raw: Tensor) -> None:
        """Turns a tile of `raw` that is not cut off into the logits, in place."""
        if self.softcap is not None:
            raw.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        elif self.scale != 1:
            raw.mul_(self.scale)


@dataclass(frozen=True, eq=False)
class HeadRequest:
    """The outputs that one projection is to make for its rows.

    A target is a pair of a row and a token whose logprob is wanted. A row may have any number of
    them, and they are sorted by row.
    """

    target_rows: Ints
    target_tokens: Ints
    top_k: int = 0
    entropy: bool = False
    logits: bool = False
    temperature: float = 1.0
    # The rows of all the child's projections. Every tile is sized for them, so that the allocator
    # can give each projection the block that the one before it freed.
    child_rows: int = 0
    statistics: tuple[str, ...] = ()  # named as in `DetailedOutput`


class HeadResult(NamedTuple):
    """One projection's outputs. Those that were not asked for are empty."""

    target_logprobs: Tensor  # [targets] float32
    top_logprobs: Tensor  # [rows, k] float32
    top_tokens: Tensor  # [rows, k]
    entropy: Tensor  # [rows] float32
    logits: Tensor  # [rows, V]
    statistics: Statistics = Statistics()


class Projects(Protocol):
    """Anything that projects `[rows, H]` hidden states onto the vocabulary."""

    def project(self, hidden: Tensor, request: HeadRequest) -> HeadResult: ...


class Head(Projects, Protocol):
    """A model's head, which can also give whole logits, and say what a projection will cost."""

    @property
    def transform(self) -> Transform: ...

    def logits(self, hidden: Tensor) -> Tensor:
        """All the logits of these rows at once, in the head's type, through ordinary autograd."""
        ...

    def cost(self, hidden: Tensor, measured: "Workspaces") -> "HeadCost":
        """The memory that `project` takes for rows of this width, type and device. A head that
        cannot count its own workspaces takes the `measured` ones."""
        ...
