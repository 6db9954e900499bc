"""Keeps rounding from changing a router's choice of experts between the self-check's forwards.

Two forwards of the same tokens round differently if their shapes or kernels differ. In 16 bits that
often swaps two experts whose scores nearly tie, and the token's result then changes as much as a
real fault would change it. So the later forward chooses by the first one's scores, but only where
its own agree with them up to rounding. Scores that really differ are left to show in the result.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trainer_rank.requests import Ints
from trainer_rank.utils.precision import relative_difference
from trainer_rank.utils.torch_internals import leaves_of

_CHOOSING = frozenset({"topk", "max", "argmax", "sort", "argsort"})


class _ChoiceMode(TorchFunctionMode):
    """Passes the scores of each choice through `scores_for`, in a forward of `rows` rows."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _CHOOSING and args and (scores := self._by_row(args, kwargs)) is not None:
            chosen_by = self.scores_for((name, scores.shape[1]), scores)
            args = chosen_by.view(args[0].shape), *args[1:]
        return func(*args, **(kwargs or {}))

    def _by_row(self, args: tuple[Any, ...], kwargs: object) -> torch.Tensor | None:
        """The only operand as [rows, scores], if it has several floating scores for each row."""
        scores, others = args[0], leaves_of((args[1:], kwargs))
        if not scores.is_floating_point() or any(map(torch.is_tensor, others)):
            return None
        has_rows = self._rows in (scores.shape[:-1][:1].numel(), scores.shape[:-1][:2].numel())
        by_row: torch.Tensor | None = scores.reshape(self._rows, -1) if has_rows else None
        return by_row

    def scores_for(self, kind: Hashable, scores: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class Choices(_ChoiceMode):
    """Records the scores by which the forward inside its block makes choices for each row."""

    def __init__(self, rows: int) -> None:
        super().__init__(rows)
        self._scores: defaultdict[Hashable, list[torch.Tensor]] = defaultdict(list)

    def scores_for(self, kind: Hashable, scores: torch.Tensor) -> torch.Tensor:
        self._scores[kind].append(scores.detach().clone())
        return scores

    def repeated(
        self, rows: int, same_rows: Ints, tolerance: float, start: int = 0
    ) -> TorchFunctionMode:
        """A block for a forward of `rows` rows, whose `same_rows` are the recorded one's from
        `start` on."""
        scores = {kind: [one[start:] for one in each] for kind, each in self._scores.items()}
        return _Repeating(rows, scores, same_rows, tolerance)


class _Repeating(_ChoiceMode):
    def __init__(
        self, rows: int, first: dict[Hashable, list[torch.Tensor]], same: Ints, tolerance: float
    ) -> None:
        super().__init__(rows)
        self._first = {kind: iter(scores) for kind, scores in first.items()}
        self._same, self._tolerance = same, tolerance

    def scores_for(self, kind: Hashable, scores: torch.Tensor) -> torch.Tensor:
        first = next(self._first.get(kind, iter(())), None)
        if first is None or first.dtype != scores.dtype:
            return scores
        same = self._same[: len(first)]
        first = first[: len(same)]
        difference = relative_difference(_contrasts(scores.detach()[same]), _contrasts(first))
        if not difference <= self._tolerance:
            return scores
        scores = scores.clone()
        scores.data[same] = first  # which leaves their gradient as it is
        return scores


def _contrasts(scores: torch.Tensor) -> torch.Tensor:
    """Each score's distance from its row's mean. One that is masked out counts as the mean."""
    wide = scores.float().masked_fill(scores.isinf(), torch.nan)
    return (wide - wide.nanmean(1, keepdim=True)).masked_fill(scores.isinf(), 0)
