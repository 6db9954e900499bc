"""`offload=` as people type it, and the room that each choice gives."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.architectures import build
from trainer_rank import TrainerRank
from trainer_rank.carry import offload
from trainer_rank.carry.offload import Offload

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SHARED_MEMORY = Path("/dev/shm")


@pytest.fixture(scope="module")
def model():
    return build("llama")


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
