"""A request and an output with the further fields that TRL's trainers need. They are not public."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from trainer_rank import reading
from trainer_rank.inputs import ForwardInput, Values
from trainer_rank.outputs import ForwardOutput
from trainer_rank.requests import IGNORE, STATISTICS, Ints, OutputSpec


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DetailedInput(ForwardInput):
    """A request with targets, which can ask more of the head.

    A position's *label* is its target, or the first of its K.

    Attributes:
        statistics: The names of the fields of `DetailedOutput` that are wanted. With any, the
            answer is a `DetailedOutput`.
        support_tokens: `[T, S]` ids, aligned with the targets, that a sampler could draw at each
            position. Negative ids are padding, and a repeated id counts once. The position's target
            logprobs are then normalised over these and its label, and not over the vocabulary.
            No other output changes.
    """

    statistics: tuple[str, ...] = ()
    support_tokens: Values | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DetailedOutput(ForwardOutput):
    """Each statistic is `[T]`, has no gradient, and is zero at the positions with no target.

    Attributes:
        is_top1: Whether the label is `logits.argmax()`, which is the first of equal maxima.
        mean_logits: Float32, `(logits / temperature).mean()`.
        log_sum_sq_probs: Float32, `(logits / temperature).softmax().square().sum().log()`.
    """

    is_top1: torch.Tensor | None = None
    mean_logits: torch.Tensor | None = None
    log_sum_sq_probs: torch.Tensor | None = None


def with_details(spec: OutputSpec, given: DetailedInput, vocabulary: int) -> OutputSpec:
    """Checks the further fields of `given`, and adds them to the `spec` of its other fields."""
    if not set(given.statistics) <= set(STATISTICS):
        raise ValueError(f"statistics must be among {STATISTICS}; found {given.statistics!r}")
    if spec.targets is None:
        if given.statistics or given.support_tokens is not None:
            raise ValueError("statistics and support_tokens need target_tokens; found none")
        return spec
    spec = replace(spec, statistics=tuple(name for name in STATISTICS if name in given.statistics))
    if given.support_tokens is None:
        return spec
    ids = reading.padded_ids("support_tokens", given.support_tokens)
    if len(ids) != spec.length:
        raise ValueError(
            f"support_tokens must have shape [{spec.length}, S], one row for each input position; "
            f"found {list(ids.shape)}"
        )
    ids[ids < 0] = IGNORE
    reading.check_range("support_tokens", ids, vocabulary, ignorable=True)
    return replace(spec, support=_support(spec, ids))


def _support(spec: OutputSpec, ids: Ints) -> Ints:
    """Each scored position's label and `ids`, with `IGNORE` in place of the repeats."""
    rows = np.sort(np.column_stack([spec.labels, ids[spec.scored]]), axis=1)
    rows[:, 1:][rows[:, 1:] == rows[:, :-1]] = IGNORE
    if (empty := (rows == IGNORE).all(axis=1)).any():
        raise ValueError(
            f"support_tokens[{spec.scored[empty.argmax()]}] is all padding, and the position has "
            "no label; expected a token to normalise its targets over"
        )
    support = np.full((spec.length, rows.shape[1]), IGNORE)
    support[spec.scored] = rows
    return support
