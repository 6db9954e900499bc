import gc

import pytest
import torch

from tests.architectures import build
from tests.reference import (
    assert_matches_plain_model,
    coupled_loss,
    in_children,
    request,
    take_gradients,
    train,
    warmed,
)
from trainer_rank import (
    PeakTracker,
    TrainerRank,
    TrainerRankMemoryError,
    TrainerRankPartialExecutionError,
    TrainerRankWarning,
)
from trainer_rank.testing import cpu_memory_limit

MB = 10**6
GROUP = [request(100, i) for i in range(4)]


def unpredictable(model, hungry):
    """Asks for far too much, deep in the forward, whenever `hungry(rows)`."""

    def hook(_, args):
        if hungry(args[0].shape[1]):
            torch.empty(2**60, dtype=torch.uint8)

    return model.model.norm.register_forward_pre_hook(in_children(hook))


def test_a_forward_that_runs_out_is_planned_smaller():
    model = build("llama")
    with (
        unpredictable(model, lambda rows: rows > 250),
        pytest.warns(TrainerRankWarning, match="ran out"),
    ):
        stats = assert_matches_plain_model(model, TrainerRank(model), GROUP)
    assert len(stats) > 1


@pytest.mark.parametrize("retries", [0, 2])
def test_retries_are_counted_and_the_cause_is_chained(retries, recwarn):
    model, attempts = build("llama"), []
    rank = warmed(TrainerRank(model, oom_retries=retries))
    with (
        unpredictable(model, lambda rows: rows >= 100 and not attempts.append(rows)),
        pytest.raises(TrainerRankMemoryError, match="ran out of memory") as caught,
    ):
        train(rank, [request(100, i) for i in range(32)])
    assert len(attempts) == retries + 1
    assert attempts == sorted(set(attempts), reverse=True)
    assert type(caught.value) is TrainerRankMemoryError
    assert isinstance(caught.value.__cause__, torch.OutOfMemoryError)
    assert "Raise oom_retries" in caught.value.suggestion


def test_a_failed_split_counts_its_children_and_records_no_floor():
    model, children = build("llama"), []
    rank = TrainerRank(model, max_child_tokens=1, oom_retries=0)

    def third_child(rows):
        children.append(rows)
        return children.count(100) == 3

    with (
        unpredictable(model, third_child),
        pytest.raises(TrainerRankPartialExecutionError, match="2 of 4 children had finished"),
    ):
        train(rank, [GROUP])
    assert train(rank, [GROUP])[0].floor_bytes == 0


def test_a_device_too_small_for_the_probes_gives_the_typed_error():
    rank = TrainerRank(build("llama"))
    with cpu_memory_limit(20_000), pytest.raises(TrainerRankMemoryError, match="Measuring"):
        rank.forward(GROUP)
    assert len(rank.forward(GROUP)) == 4


def test_what_a_failed_probe_held_is_not_taken_off_the_limit_in_its_error():
    with pytest.raises(TrainerRankMemoryError, match="Measuring") as caught:
        TrainerRank(build("llama"), memory_budget=8000).forward(GROUP)
    assert caught.value.usable_limit_bytes == 8000


@pytest.mark.parametrize("failure", ["refusal", "out of memory", "model error", "body error"])
@pytest.mark.parametrize("budget", [None, 800_000], ids=["split", "chunks"])
def test_after_a_failure_nothing_is_left_and_the_next_call_is_as_new(failure, budget):
    model, forwards = build("llama"), []
    rank = TrainerRank(model, max_child_tokens=100, oom_retries=0)
    item = [request(300, 9)] if budget else GROUP

    def state():
        modules = [
            (dict(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in model.modules()
        ]
        return modules, dict(vars(model.config)), list(map(id, model.parameters()))

    def hungry(rows):
        forwards.append(rows)
        if len(forwards) == 3 and failure == "model error":
            raise KeyError("the model's own")
        return len(forwards) == 3 and failure == "out of memory"

    rank.memory_budget = budget
    assert bool(next(rank.forward_micro_batches([item])).stats.chunk_count) == bool(budget)
    before = state()
    if failure == "refusal":
        rank.memory_budget = 150_000
    gc.collect()
    gc.disable()
    try:
        with PeakTracker("cpu") as tracker, unpredictable(model, hungry):
            with pytest.raises((TrainerRankMemoryError, KeyError, ZeroDivisionError)) as caught:
                train(rank, [item], lambda _: 1 / 0)
            if failure.endswith("error"):  # as ever in Python, its traceback holds its frames
                assert caught.type is (KeyError if failure == "model error" else ZeroDivisionError)
                caught.value.__traceback__ = None
                del caught
            else:
                assert ("does not fit" if failure == "refusal" else "ran out") in str(caught.value)
    finally:
        gc.enable()
    assert tracker.current_bytes == 0
    assert state() == before

    rank.memory_budget = None
    results = []
    for caller in (rank, TrainerRank(model, max_child_tokens=100)):
        for batch in caller.forward_micro_batches([GROUP[:2]]):
            coupled_loss(batch.outputs).backward()
        results.append((batch.stats.estimated_required_bytes, take_gradients(model)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
