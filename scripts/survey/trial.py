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
_CHUNK_ROWS = 44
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
        TrainerRank(model)  # it may refuse a model that needs more than text to run at all
        yield Finding(Verdict.NOT_TRIED, "the plain model fails")
        try:
            expected = _train_plain(model)
        except Exception as error:
            yield Finding(Verdict.NOT_TRIED, f"the plain model fails ({_described(error)})")
            return
        yield Finding(Verdict.CRASH, "the process ended")
        yield _under_each_plan(model, expected)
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
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(FIRST_SPECIAL_TOKEN - _FIRST_TOKEN, generator=generator)
    tokens = order[:_DISTINCT_ROWS] + _FIRST_TOKEN
    root, middle, long, short, early, late = tokens.split(_SEGMENT_LENGTHS)
    tails = [[], [early], [middle, long], [middle, short], [middle, late], [middle, short]]
    sequences = [torch.cat([root, *tail]) for tail in tails]
    return [
        ForwardInput(input_tokens=one, target_tokens=reference.tokens(len(one), seed))
        for seed, one in enumerate(sequences)
    ]


def _train_plain(model: torch.nn.Module) -> _Results:
    outputs = []
    for one in _tree():
        logits = model(input_ids=one.input_tokens[None], use_cache=False).logits[0]
        fields = reference.from_logits(logits, target_tokens=one.target_tokens)
        outputs.append(ForwardOutput(**fields))
    reference.coupled_loss(outputs).backward()
    gradients = reference.take_gradients(model)
    if not all(gradient.isfinite().all() for gradient in gradients.values()):
        raise FloatingPointError("its gradients are not finite")
    return _Results(outputs, gradients)


def _under_each_plan(model: torch.nn.Module, expected: _Results) -> Finding:
    """Trains with no budget and with the least that is admitted, which recomputes layers. Then it
    does both again with a cap on a child's rows, because so small a tree is otherwise not chunked.
    """
    rank, capped = TrainerRank(model), TrainerRank(model, max_child_tokens=_CHUNK_ROWS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        whole = _train(model, rank, expected)
    in_parts = _train(model, capped, expected)
    for one in (rank, capped):
        one.memory_budget = _least_budget(one)
        _train(model, one, expected)

    if whole.packed_tokens == _DISTINCT_ROWS:
        return Finding(Verdict.SHARES, chunked=in_parts.chunk_count > 0)
    reasons = (re.search(r"padded rows.* because (.*)\.", str(one.message)) for one in caught)
    reason = next((found[1] for found in reasons if found), "its plan repeats shared rows")
    return Finding(Verdict.PADDED, reason)


def _least_budget(rank: TrainerRank) -> int:
    """What a refusal asks for, and a little more."""
    rank.memory_budget = 1
    try:
        next(rank.forward_micro_batches([_tree()]))
    except TrainerRankMemoryError as refusal:
        return refusal.predicted_peak_bytes * 21 // 20
    raise AssertionError("a budget of one byte was not refused")


def _train(model: torch.nn.Module, rank: TrainerRank, expected: _Results) -> MicroBatchStats:
    for batch in rank.forward_micro_batches([_tree()]):
        reference.coupled_loss(batch.outputs).backward()
    found = _Results(batch.outputs[0], reference.take_gradients(model))
    difference = _difference(found, expected, _TOLERANCE)
    if difference and _amplifies_rounding(model, expected):
        difference = _difference(found, expected, _WIDE_TOLERANCE)
    if difference:
        raise _MismatchError(f"{difference}, with {batch.stats}")
    return batch.stats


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
    return _difference(_train_plain(twin), expected, _TOLERANCE / 2) is not None


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
