"""Trains one model on a prefix tree, and compares that with each sequence alone."""

import copy
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from scripts.survey.finding import Finding, Verdict
from scripts.survey.shrink import FIRST_SPECIAL_TOKEN
from tests import reference
from trainer_rank import (
    ForwardInput,
    ForwardOutput,
    MicroBatchStats,
    TrainerRank,
    TrainerRankMemoryError,
    TrainerRankRuntimeSupportError,
)
from trainer_rank.attention.mask import NotPackableError

_SEGMENT_LENGTHS = 66, 19, 40, 12, 1, 1
_DISTINCT_ROWS = sum(_SEGMENT_LENGTHS)
_FIRST_TOKEN = 3  # those before it are often special
_TOLERANCE, _WIDE_TOLERANCE = 1e-4, 1e-3


class _MismatchError(Exception):
    """Our result is not the plain model's."""


@dataclass(frozen=True)
class _Results:
    outputs: list[ForwardOutput]
    gradients: dict[str, torch.Tensor]


def trial(build: Callable[[], torch.nn.Module]) -> Iterator[Finding]:
    """The last finding holds. Each earlier one is for a process that dies before the next."""
    yield Finding(Verdict.NOT_TRIED, "it could not be shrunk")
    try:
        model = build()
    except Exception as error:
        yield Finding(Verdict.NOT_TRIED, f"it could not be shrunk ({_described(error)})")
        return
    try:
        yield Finding(Verdict.CRASH, "the process ended")
        rank, requests = TrainerRank(model), _tree()
        yield Finding(Verdict.NOT_TRIED, "the plain model fails")
        try:
            expected = _train_plain(model, requests)
        except Exception as error:
            yield Finding(Verdict.NOT_TRIED, f"the plain model fails ({_described(error)})")
            return
        yield Finding(Verdict.CRASH, "the process ended")
        yield _under_each_budget(model, rank, requests, expected)
    except _MismatchError as error:
        yield Finding(Verdict.WRONG, str(error))
    except Exception as error:
        # A `NotPackableError` that gets here is one that the self-check should have caught.
        refusal = isinstance(error, TrainerRankRuntimeSupportError)
        if refusal and not isinstance(error, NotPackableError):
            yield Finding(Verdict.REFUSED, re.sub(r"^\w+ ", "it ", str(error)).split(".")[0])
        else:
            yield Finding(Verdict.CRASH, "".join(traceback.format_exception(error, limit=-6)))


def _tree() -> list[ForwardInput]:
    """Three levels, two one-token branches, a duplicate, and a prefix of the other sequences.

    No token occurs twice. A model that picks keys by their scores would meet ties, and which of
    two equal scores `topk` takes depends on the length of the row.
    """
    order = torch.randperm(FIRST_SPECIAL_TOKEN - _FIRST_TOKEN, generator=torch.manual_seed(0))
    tokens = order[:_DISTINCT_ROWS] + _FIRST_TOKEN
    root, middle, long, short, early, late = tokens.split(_SEGMENT_LENGTHS)
    tails = [[], [early], [middle, long], [middle, short], [middle, late], [middle, short]]
    sequences = [torch.cat([root, *tail]) for tail in tails]
    return [
        ForwardInput(input_tokens=one, target_tokens=reference.tokens(len(one), seed))
        for seed, one in enumerate(sequences)
    ]


def _train_plain(model: torch.nn.Module, requests: list[ForwardInput]) -> _Results:
    outputs = []
    for one in requests:
        logits = model(input_ids=one.input_tokens[None], use_cache=False).logits[0]
        fields = reference.from_logits(logits, target_tokens=one.target_tokens)
        outputs.append(ForwardOutput(**fields))
    reference.coupled_loss(outputs).backward()
    gradients = reference.take_gradients(model)
    if not all(gradient.isfinite().all() for gradient in gradients.values()):
        raise FloatingPointError("its gradients are not finite")
    return _Results(outputs, gradients)


def _under_each_budget(
    model: torch.nn.Module, rank: TrainerRank, requests: list[ForwardInput], expected: _Results
) -> Finding:
    """With no budget, with the least that is admitted, and with one between the two."""

    def train(budget: int | None) -> MicroBatchStats:
        rank.memory_budget = budget
        for batch in rank.forward_micro_batches([requests]):
            reference.coupled_loss(batch.outputs).backward()
        found = _Results(batch.outputs[0], reference.take_gradients(model))
        difference = _difference(found, expected, _TOLERANCE)
        if difference and _amplifies_rounding(model, expected):
            difference = _difference(found, expected, _WIDE_TOLERANCE)
        if difference:
            raise _MismatchError(f"{difference}, with {batch.stats}")
        return batch.stats

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loose = train(None)
    try:
        train(1)
    except TrainerRankMemoryError as refusal:
        least = refusal.predicted_peak_bytes * 21 // 20
    tight = [train(budget) for budget in (least, (least + 2 * loose.estimated_required_bytes) // 3)]
    chunked = any(stats.chunk_count for stats in tight)

    if loose.packed_tokens == _DISTINCT_ROWS:
        return Finding(Verdict.SHARES, chunked=chunked)
    reasons = (re.search(r"padded rows.* because (.*)\.", str(one.message)) for one in caught)
    reason = next((found[1] for found in reasons if found), "its plan repeats shared rows")
    return Finding(Verdict.PADDED, reason, chunked)


def _difference(found: _Results, expected: _Results, tolerance: float) -> str | None:
    try:
        for pair in zip(found.outputs, expected.outputs, strict=True):
            reference.assert_same_outputs(*pair, tolerance)
        reference.assert_same_gradients(found.gradients, expected.gradients, tolerance)
    except AssertionError as error:
        return " ".join(str(error).split()) or "other parameters have gradients"
    return None


def _amplifies_rounding(model: torch.nn.Module, expected: _Results) -> bool:
    """Whether a change in the last bit of its weights takes the plain model near the tolerance."""
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for weight in twin.parameters():
            weight.copy_(weight.nextafter(torch.randn_like(weight)))
    return _difference(_train_plain(twin, _tree()), expected, _TOLERANCE / 2) is not None


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
