"""`offload=`: a request whose state does not fit, the option as people type it, and its room."""

import gc
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.architectures import build
from tests.carry.test_file_store import open_files
from tests.loop.test_log import disk_is_full_at
from tests.reference import assert_matches_plain_model, request, train, with_lora
from trainer_rank import PeakTracker, TrainerRank, TrainerRankMemoryError
from trainer_rank.carry import offload
from trainer_rank.carry.offload import Offload

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SHARED_MEMORY = Path("/dev/shm")
LONG = request(400, 0)
KEY_AND_VALUE_BYTES = 2 * 2 * 4 * 64 * 4  # of a token, in 2 layers with 4 heads of 64
STATE_BYTES = 400 * KEY_AND_VALUE_BYTES
BUDGET = 3 * STATE_BYTES // 2


def many_keys(length):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
    return with_lora(build("llama", max_position_embeddings=length, **sizes))


@pytest.fixture(scope="module")
def model():
    return many_keys(400)


def refusal(rank):
    with pytest.raises(TrainerRankMemoryError) as caught:
        train(rank, [LONG])
    assert caught.value.refused_indices == (0,)
    return caught.value


def test_it_trains_exactly_and_closes_its_file(model, tmp_path):
    rank = TrainerRank(model, memory_budget=BUDGET, offload=tmp_path)
    [stats] = assert_matches_plain_model(model, rank, [LONG])
    gc.disable()
    try:
        with PeakTracker("cpu") as tracker:
            for batch in rank.forward_micro_batches([LONG]):
                logprobs = batch.outputs[0].target_logprobs
                after_forward = open_files(tmp_path)
                logprobs.sum().backward()
                assert open_files(tmp_path) == []  # the next micro-batch has the whole disk
        del batch, logprobs
        assert open_files(tmp_path) == []
    finally:
        gc.enable()
        model.zero_grad()
    assert tracker.peak_bytes <= BUDGET < stats.offloaded_bytes
    assert 2 * sum(after_forward) == pytest.approx(stats.offloaded_bytes, rel=0.2)


@pytest.mark.parametrize("part", ["layers.1.mlp", "layers.0.self_attn.q_proj"])
def test_an_interrupted_backward_closes_its_file_though_its_graph_lives_on(model, tmp_path, part):
    def interrupt(_gradient):
        raise KeyboardInterrupt

    rank = TrainerRank(model, memory_budget=BUDGET, offload=tmp_path)
    rank.forward(request(20, 0))
    seen, module = [], model.get_decoder().get_submodule(part)
    with module.register_forward_hook(lambda _m, _x, out: seen.append(out.grad_fn)):
        output = rank.forward(LONG)
    hooked = next(node for node in reversed(seen) if node is not None)
    hooked.register_prehook(interrupt)
    assert open_files(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        output.target_logprobs.sum().backward()
    assert open_files(tmp_path) == []
    model.zero_grad()


def test_a_forward_that_raises_closes_its_file_though_its_traceback_lives_on(model, tmp_path):
    def fail_once_it_is_open(*_):
        if open_files(tmp_path):
            raise LookupError

    rank = TrainerRank(model, memory_budget=BUDGET, offload=tmp_path)
    with (
        model.get_decoder().norm.register_forward_hook(fail_once_it_is_open),
        pytest.raises(LookupError) as caught,
    ):
        rank.forward(LONG)
    assert caught.tb is not None and open_files(tmp_path) == []


def test_a_refusal_suggests_offloading_only_if_that_is_enough(model):
    assert "Give offload= a folder" in refusal(TrainerRank(model, memory_budget=BUDGET)).suggestion
    assert "offload" not in str(refusal(TrainerRank(model, memory_budget=BUDGET // 16)))


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_refusal_says_that_the_room_was_short(model, tmp_path, monkeypatch, in_memory):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(10**9))
    folder = "/dev/shm" if in_memory else tmp_path
    text = str(refusal(TrainerRank(model, memory_budget=BUDGET, offload=folder)))
    assert "of its state offloaded, but " in text and "for each of this host's" in text
    assert ("/dev/shm, which is in memory" if in_memory else str(tmp_path)) in text


@pytest.mark.parametrize("room_bytes", [STATE_BYTES // 2, STATE_BYTES])
def test_a_step_can_be_repeated_after_the_disk_was_full(model, tmp_path, room_bytes):
    """The smaller disk fills up in the forward, and the larger in the backward."""
    rank, yielded = TrainerRank(model, memory_budget=BUDGET, offload=tmp_path), []
    with pytest.raises(OSError, match="disk is full"), disk_is_full_at(room_bytes):
        train(rank, [LONG], body=lambda _: yielded.append(True))
    assert bool(yielded) == (room_bytes == STATE_BYTES)
    assert open_files(tmp_path) == []
    model.zero_grad()
    if yielded:
        assert_matches_plain_model(model, rank, [LONG])


@pytest.fixture
def at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("value", "error", "reason"),
    [
        (True, TypeError, "found True"),
        (None, TypeError, "found None"),
        (0, TypeError, "found 0"),
        (torch.device("cpu"), TypeError, "found device"),
        ("", ValueError, "found ''"),
        ("cpu", ValueError, "/cpu does not exist"),
        ("False", ValueError, "/False does not exist"),
        ("~/missing/too", ValueError, "/missing/too does not exist"),
        ("a file", ValueError, "is not a folder"),
        ("/proc", ValueError, "no file can be made in /proc"),  # not even by root
    ],
)
def test_a_wrong_value_is_refused_with_the_choices(model, at_home, value, error, reason):
    (at_home / "a file").touch()
    with pytest.raises(error, match=f'"auto", False or the path of a folder.*{reason}'):
        TrainerRank(model, offload=value)
    assert [path.name for path in at_home.iterdir()] == ["a file"]


@pytest.mark.parametrize("value", ["~/auto", "auto/", "./auto", Path("auto"), Path("~/auto")])
def test_a_folder_is_found_once_and_for_all(at_home, value):
    (at_home / "auto").mkdir()
    assert Offload.parse(value).folder == at_home / "auto"


def test_only_a_gpu_offloads_by_itself():
    assert Offload.parse("auto").limit_bytes(CPU, 0) == 0
    room = Offload.parse("auto").limit_bytes(CUDA, 0)
    assert 0.7 * offload.memory_free_bytes() < room < offload.memory_free_bytes()
    assert Offload.parse(False).limit_bytes(CUDA, 0) == 0
    assert Offload.parse(np.False_).limit_bytes(CUDA, 0) == 0


def test_the_ranks_of_a_host_share_its_disk(tmp_path, monkeypatch):
    offload = Offload.parse(tmp_path)
    alone = offload.limit_bytes(CPU, 0)
    assert 0 < alone < shutil.disk_usage(tmp_path).free
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert offload.limit_bytes(CPU, 0) == pytest.approx(alone / 4, rel=0.1)


def test_a_folder_in_memory_has_only_what_the_cpus_tensors_leave():
    assert offload.is_in_memory(SHARED_MEMORY) and not offload.is_in_memory(Path("/proc"))
    shared, free = Offload.parse(SHARED_MEMORY), offload.memory_free_bytes()
    assert shared.limit_bytes(CPU, free) == 0
    assert 0 < shared.limit_bytes(CPU, free // 2) < free // 2
    assert 0 < shared.limit_bytes(CUDA, free) < free
