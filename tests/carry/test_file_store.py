"""The file store: its values, its memory, and what it leaves behind."""

import errno
import gc
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from tests.carry.random_use import use_at_random
from tests.loop.test_log import disk_is_full_at
from trainer_rank import PeakTracker, native
from trainer_rank.carry.offload import Offload

CPU, MIB = torch.device("cpu"), 2**20


def open_files(folder):
    """The size of each file in this folder that the process has open."""
    sizes = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if link.readlink().is_relative_to(folder):
                sizes.append(link.stat().st_size)
    return sizes


def test_it_gives_back_what_was_put(tmp_path):
    use_at_random(Offload.parse(tmp_path).store(CPU), CPU, steps=600, largest=3000)


def test_the_file_is_as_large_as_the_most_that_it_held(tmp_path):
    offload = Offload.parse(tmp_path)
    store = offload.store(CPU)
    for key, size in enumerate([100, 200, 300, 400]):
        store.put(key, (torch.zeros(size),))
    store.drop(0)
    store.drop(2)
    store.put("in both gaps and beyond", (torch.arange(450.0),))
    assert torch.equal(store.get("in both gaps and beyond")[0], torch.arange(450.0))
    assert open_files(tmp_path) == [4 * 1050]


def test_its_bytes_are_neither_in_tensors_nor_in_the_process(tmp_path):
    store, block = Offload.parse(tmp_path).store(CPU), torch.arange(10 * MIB, dtype=torch.int32)
    before = native.extension().resident_bytes()
    with PeakTracker("cpu") as tracker:
        for key in range(3):
            store.put(key, (block.clone(),))
            store.prefetch(key)
        assert all(torch.equal(store.get(key)[0], block) for key in range(3))
    assert tracker.peak_bytes < 1.1 * block.nbytes
    assert native.extension().resident_bytes() - before < 1.5 * block.nbytes


def test_the_file_closes_with_the_store_and_needs_no_collector(tmp_path):
    gc.disable()
    try:
        store = Offload.parse(tmp_path).store(CPU)
        store.put(0, (torch.zeros(8),))
        assert open_files(tmp_path) == [32]
        del store
        assert open_files(tmp_path) == []
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_killed_process_leaves_no_file(tmp_path):
    offload, block = Offload.parse(tmp_path), torch.zeros(8)
    if not (child := os.fork()):
        try:
            store = offload.store(CPU)
            store.put(0, (block,))
            os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []


def test_a_full_disk_says_where_and_what_to_do(tmp_path):
    store = Offload.parse(tmp_path).store(CPU)
    store.put(0, (torch.zeros(MIB // 4),))
    with (
        pytest.raises(OSError, match="full after 1") as caught,
        disk_is_full_at(MIB + 100),
    ):
        store.put(1, (torch.zeros(MIB // 4),))
    assert caught.value.errno == errno.EFBIG
    for part in (str(tmp_path), "folder with more room", "zero them"):
        assert part in str(caught.value)
    assert open_files(tmp_path) == []
    with pytest.raises(RuntimeError, match="Run its forward again"):
        store.get(0)


def test_a_folder_that_was_removed_has_no_room_and_says_so(tmp_path):
    offload = Offload.parse(tmp_path)
    tmp_path.rmdir()
    assert offload.limit_bytes(CPU, 0) == 0
    with pytest.raises(FileNotFoundError, match="in the offload folder"):
        offload.store(CPU).put(0, (torch.zeros(1),))
