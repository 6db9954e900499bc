import re
from weakref import WeakSet

import pytest
from tqdm import tqdm

from tests.architectures import build
from tests.reference import request, train
from trainer_rank import TrainerRank

ITEMS = [request(length, length) for length in (100, 120, 140)]


@pytest.fixture(autouse=True)
def _no_other_bar(monkeypatch):
    """An earlier test may have left one open, and ours would then be drawn as a bar inside it."""
    monkeypatch.setattr(tqdm, "_instances", WeakSet())


def test_the_bar_counts_tokens_to_the_calls_total(capsys):
    assert len(train(TrainerRank(build("llama"), progress=True, max_child_tokens=150), ITEMS)) == 3
    out, err = capsys.readouterr()
    assert out == ""
    assert re.search(r"100%.*360/360.*tok/s\]\n$", err)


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
