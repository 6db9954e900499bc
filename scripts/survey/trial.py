"""Trains one model on a prefix tree under several plans, and gives a verdict."""

import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch

from scripts.survey.comparison import (
    DISTINCT_ROWS,
    MismatchError,
    PlainModel,
    Results,
    media_tree,
    tree,
)
from scripts.survey.finding import Finding, Verdict
from scripts.survey.processor import Processor, processors
from tests import reference
from trainer_rank import (
    MicroBatchStats,
    TrainerRank,
    TrainerRankMemoryError,
    TrainerRankRuntimeSupportError,
)
from trainer_rank.attention.layout import NotPackableError

_CHUNK_ROWS = 44
_MOST_REFUSALS = 2


def trial(build: Callable[[], torch.nn.Module], *, media: bool = False) -> Iterator[Finding]:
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
        failure = "no made-up media suit it" if media else "the plain model fails"
        yield Finding(Verdict.NOT_TRIED, failure)
        try:
            found = processors(model) if media else []
            plain = PlainModel(model, media_tree(found) if media else tree())
        except Exception as error:
            yield Finding(Verdict.NOT_TRIED, f"{failure} ({_described(error)})")
            return
        yield Finding(Verdict.CRASH, "the process ended")
        yield _with_media(plain, found) if media else _under_each_plan(plain)
    except MismatchError as error:
        yield Finding(Verdict.WRONG, str(error))
    except Exception as error:
        # A `NotPackableError` that gets here is one that the self-check should have caught.
        refusal = isinstance(error, TrainerRankRuntimeSupportError)
        if refusal and not isinstance(error, NotPackableError):
            yield Finding(Verdict.REFUSED, re.sub(r"^\w+ ", "it ", str(error)).split(".")[0])
        else:
            yield Finding(Verdict.CRASH, "".join(traceback.format_exception(error, limit=-6)))


def _under_each_plan(plain: PlainModel) -> Finding:
    """Trains with no budget, and with a tight one under which layers are recomputed. It does both
    again with a cap on a child's rows, because so small a tree is otherwise never chunked."""
    rank = TrainerRank(plain.model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        whole = _train(rank, plain)
    _train_within(whole.estimated_required_bytes * 2 // 3, rank, plain)
    if whole.packed_tokens != DISTINCT_ROWS:
        reasons = (
            re.search(r"padded rows.* because (.*)\.", str(warning.message)) for warning in caught
        )
        reason = next((found[1] for found in reasons if found), "its plan repeats shared rows")
        return Finding(Verdict.PADDED, reason)

    capped = TrainerRank(plain.model, max_child_tokens=_CHUNK_ROWS)
    in_parts = _train(capped, plain)
    _train_within(in_parts.estimated_required_bytes * 9 // 10, capped, plain)
    return Finding(Verdict.SHARES, chunked=in_parts.chunk_count > 0)


def _with_media(plain: PlainModel, found: Sequence[Processor]) -> Finding:
    """Trains with no budget, and with a third of what that needs."""
    rank = TrainerRank(plain.model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        whole = _train(rank, plain)
    _train_within(whole.estimated_required_bytes // 3, rank, plain)
    if whole.packed_tokens < whole.logical_tokens:
        return Finding(Verdict.SHARES, " and ".join(processor.modality for processor in found))
    reasons = (re.search(r"own forward, because (.*)\.", str(each.message)) for each in caught)
    reason = next((match[1] for match in reasons if match), "its plan repeats shared rows")
    return Finding(Verdict.OWN_FORWARD, reason)


def _train_within(budget: int, rank: TrainerRank, plain: PlainModel) -> None:
    """If that budget is refused, it takes a little more than the refusal asks for. That may be
    refused again, if an encoder had too little room to be measured."""
    rank.memory_budget = budget
    for _ in range(_MOST_REFUSALS):
        try:
            _train(rank, plain)
            return
        except TrainerRankMemoryError as refusal:
            rank.memory_budget = refusal.predicted_peak_bytes * 21 // 20
    _train(rank, plain)


def _train(rank: TrainerRank, plain: PlainModel) -> MicroBatchStats:
    for batch in rank.forward_micro_batches([plain.requests]):
        reference.coupled_loss(batch.outputs).backward()
    plain.check(Results(batch.outputs[0], reference.take_gradients(plain.model)), str(batch.stats))
    return batch.stats


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
