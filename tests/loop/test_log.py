"""What a call reports as it goes: the records of `log=`, and the bar of `progress=True`."""

import json
import logging
import re
import resource
from contextlib import contextmanager
from dataclasses import asdict
from weakref import WeakSet

import pytest
import torch
from tqdm import tqdm

from tests.architectures import build
from tests.loop.test_failures import GROUP, unpredictable
from tests.loop.test_profile import SAMPLES
from tests.reference import in_children, request, train
from trainer_rank import PeakTracker, TrainerRank, TrainerRankMemoryError, TrainerRankWarning


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "log.jsonl"


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_micro_batch_has_one_record_with_its_stats_and_measured_peak(path):
    rank = TrainerRank(build("llama"), log=path, memory_budget="2MB")
    stats = train(rank, GROUP)
    with PeakTracker("cpu") as tracker:
        stats += train(rank, GROUP[:1])
    found = records(path)
    assert all(asdict(s).items() <= record.items() for s, record in zip(stats, found, strict=True))
    assert [(record["call"], record["limited_by"]) for record in found] == [
        (0, "loss_unknown"),
        (0, "memory"),
        (0, "items"),
        (1, "items"),
    ]
    assert found[-1]["peak_bytes"] == tracker.peak_bytes
    assert {(record["outcome"], record["budget_bytes"]) for record in found} == {
        ("completed", 2 * 10**6)
    }


def test_a_micro_batch_that_does_not_complete_says_how_it_ended(path):
    rank = TrainerRank(build("llama"), log=path, memory_budget="2MB")
    rank.forward(GROUP[0])
    with pytest.raises(ZeroDivisionError):
        train(rank, GROUP, lambda _: 1 / 0)
    with pytest.raises(TrainerRankMemoryError):
        train(rank, [request(3000, 0, logits=True)])
    assert [record["outcome"] for record in records(path)] == ["returned", "abandoned", "refused"]


def test_a_miss_is_logged_with_the_micro_batch_that_replaced_it(path, caplog):
    model = build("llama")
    with (
        unpredictable(model, lambda rows: rows > 250),
        pytest.warns(TrainerRankWarning, match="ran out"),
    ):
        train(TrainerRank(model, log=path), GROUP)
    _, first, *others = records(path)
    [miss] = first["misses"]
    assert miss["packed_tokens"] == 300 > first["packed_tokens"]
    assert not any(record["misses"] for record in others)
    [message] = caplog.records
    assert (message.name, message.levelno) == ("trainer_rank", logging.WARNING)
    assert "ran out of memory, though it was predicted" in message.getMessage()


def test_a_cuda_librarys_own_allocation_failure_is_a_miss_too(path):
    def hook(_, args):
        if args[0].shape[1] >= 100:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")

    model = build("llama")
    model.model.norm.register_forward_pre_hook(in_children(hook))
    with pytest.raises(TrainerRankMemoryError):
        train(TrainerRank(model, log=path, oom_retries=0), GROUP)
    [record] = records(path)
    assert (record["outcome"], len(record["misses"])) == ("out_of_memory", 1)


def test_a_restart_appends_after_a_line_that_a_crash_cut_short(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text('{"version": 1, "wri')
    with torch.no_grad():
        train(TrainerRank(build("llama"), log=path), [GROUP])
    cut, new = path.read_text().splitlines()
    assert (cut, json.loads(new)["items"]) == ('{"version": 1, "wri', 1)


@contextmanager
def disk_is_full_at(nbytes):
    """A write that would pass this size is cut short by the kernel, and the next one fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("next_writer", [0, 1], ids=["the same writer", "another writer"])
def test_a_short_write_warns_and_loses_only_its_own_record(path, next_writer):
    ranks = [TrainerRank(build("llama"), log=path) for _ in range(2)]
    ranks[0].forward(GROUP[:1])
    with (
        pytest.warns(TrainerRankWarning, match=r"cannot be written \(File too large\)"),
        disk_is_full_at(path.stat().st_size + 30),
    ):
        ranks[0].forward(GROUP[:2])
    ranks[next_writer].forward(GROUP[:3])
    before, torn, after = path.read_text().splitlines()
    assert len(torn) == 30
    assert [json.loads(line)["logical_tokens"] for line in (before, after)] == [100, 300]


def test_a_log_that_cannot_be_written_raises_at_first_and_only_warns_later(path):
    rank = TrainerRank(build("llama"), log=path)
    with pytest.raises(FileExistsError):
        TrainerRank(build("llama"), log=path / "under a file")
    path.unlink()
    path.parent.rmdir()
    with pytest.warns(TrainerRankWarning, match="cannot be written"):
        assert len(train(rank, [GROUP])) == 1


def test_a_record_still_has_every_field_of_version_1(path):
    train(TrainerRank(build("llama"), log=path, memory_budget="9MB"), [GROUP])
    [record], sample = records(path), records(SAMPLES / "log-v1.jsonl")[0]
    assert {name: type(record[name]) for name in sample} == {n: type(v) for n, v in sample.items()}


ITEMS = [request(length, length) for length in (100, 120, 140)]


@pytest.fixture
def _no_other_bar(monkeypatch):
    """An earlier test may have left one open, and ours would then be drawn as a bar inside it."""
    monkeypatch.setattr(tqdm, "_instances", WeakSet())


@pytest.mark.usefixtures("_no_other_bar")
def test_the_bar_counts_tokens_to_the_calls_total(capsys):
    assert len(train(TrainerRank(build("llama"), progress=True, max_child_tokens=150), ITEMS)) == 3
    out, err = capsys.readouterr()
    assert out == ""
    assert re.search(r"100%.*360/360.*tok/s\]\n$", err)


@pytest.mark.usefixtures("_no_other_bar")
def test_a_loop_that_is_left_closes_its_bar_at_the_tokens_done(capsys):
    rank = TrainerRank(build("llama"), progress=True, max_child_tokens=150)
    batches = rank.forward_micro_batches(ITEMS, no_grad=True)
    done = next(batches).stats.logical_tokens
    next(batches)
    batches.close()
    assert re.search(rf"{done}/360.*\]\n$", capsys.readouterr().err)


def test_there_is_no_bar_by_default_or_for_forward(capsys):
    train(TrainerRank(build("llama")), ITEMS)
    TrainerRank(build("llama"), progress=True).forward(ITEMS)
    assert capsys.readouterr().err == ""


def test_progress_must_be_a_flag():
    with pytest.raises(TypeError, match="progress"):
        TrainerRank(build("llama"), progress="yes")
