"""The numbers for each row that only metrics and weights need. None of them has a gradient."""

from collections.abc import Collection
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Statistics(NamedTuple):
    """Each field is `[rows]`, or `None` if it was not asked for. `DetailedOutput` defines them."""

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
