"""What the host has free, and when malloc's unused heap is given back to it."""

import gc
import random
import re
import resource
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.architectures import build
from tests.isolated import run_isolated
from tests.reference import allocate, request, train
from trainer_rank import TrainerRank, TrainerRankRuntimeSupportError, native
from trainer_rank.memory.free import (
    RESERVE_BYTES,
    CpuFreeMemory,
    free_bytes,
    host_free_bytes,
    make_room,
)
from trainer_rank.testing import cpu_memory_limit
from trainer_rank.utils.cleanup import pausing_the_collector

MIB = 2**20
V2 = {
    "proc/self/cgroup": "0::/jobs/ours\n",
    "sys/fs/cgroup/jobs/ours/memory.max": "max\n",
    "sys/fs/cgroup/jobs/memory.max": "5000\n",
    "sys/fs/cgroup/jobs/memory.current": "3000\n",
    "sys/fs/cgroup/jobs/memory.stat": "anon 2500\ninactive_file 400\n",
}
V1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/x\n4:memory:/docker/x\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "7000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 10\n",
}
V1_COMBINED_WITHOUT_STAT = {
    "proc/self/cgroup": "4:cpuset,memory:/x\n0::/\n",
    "sys/fs/cgroup/cpuset,memory/x/memory.limit_in_bytes": "7000\n",
    "sys/fs/cgroup/cpuset,memory/x/memory.usage_in_bytes": "1500\n",
}
NO_ESTIMATE = {"proc/meminfo": "total: used:\n\nMemFree: 3 kB\nInactive(file): 2 kB\n"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [({}, 9 * 1024), (V2, 2400), (V1, 6010), (V1_COMBINED_WITHOUT_STAT, 5500), (NO_ESTIMATE, 5120)],
)
def test_host_memory_is_held_to_the_cgroup(tmp_path, files, expected):
    for name, text in {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 9 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_free_bytes(tmp_path) == expected


def test_unknown_host_memory_is_refused(tmp_path):
    with pytest.raises(TrainerRankRuntimeSupportError, match="meminfo is missing"):
        host_free_bytes(tmp_path)


def test_a_cpu_memory_limit_is_the_devices_size():
    with cpu_memory_limit(5000):
        kept = torch.empty(250)
        make_room(torch.device("cpu"), 2**60)
        assert free_bytes(torch.device("cpu")) == 5000 - kept.nbytes


def process_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def ragged_step():
    """Holds up to 90 MiB of tensors, which outgrow their holes. Gives the process's peak, and some
    small tensors that keep the top of the heap in use."""
    rng, peak, live, pins = random.Random(0), 0, [], []
    for size in range(MIB, 4 * MIB, 16 * 1024):
        while sum(tensor.nbytes for tensor in live) + size > 90 * MIB:
            live.pop(rng.randrange(len(live)))
        live.append(allocate(size).fill_(1))
        pins.append(allocate(32 * 1024))
        peak = max(peak, process_bytes())
    return peak, pins


def heap_in_a_small_cgroup():
    allocate(16 * MIB)  # once this is freed, glibc takes smaller blocks from its heap
    _plugs = [allocate(32 * 1024) for _ in range(1024)]  # or the pins would go into older holes
    start = process_bytes()
    limit = 2**40
    memory = CpuFreeMemory(lambda: start + limit - process_bytes())
    ceiling = memory.heap_ceiling()
    peak, _pins = ragged_step()
    memory.free_bytes()
    assert min(peak, process_bytes()) - start > 128 * MIB  # with plenty free, nothing is given back

    limit = 128 * MIB
    assert 90 * MIB < memory.free_bytes() < limit - RESERVE_BYTES
    ceiling = memory.heap_ceiling()
    peak, _more_pins = ragged_step()
    assert peak - start <= limit

    limit = 2**40
    native.extension().trim_heap()
    ceiling = memory.heap_ceiling(100 * MIB)
    before = process_bytes()
    peak, _yet_more_pins = ragged_step()
    assert peak - before <= 100 * MIB + RESERVE_BYTES

    ceiling.close()
    peak, _last_pins = ragged_step()
    assert peak - before > 128 * MIB


@pytest.mark.slow
def test_the_heap_is_given_back_only_when_it_would_pass_a_limit():
    run_isolated(heap_in_a_small_cgroup)


BUDGET = 16 * MIB
ALLOWED = 2 * BUDGET + RESERVE_BYTES
ITEMS = [request(20, 0)]


class Holes:
    """Frees memory as chunks do: between small blocks that stay, where no tensor fits."""

    def __init__(self):
        self.pins, self.growth_bytes = [], 0

    def __call__(self, *_):
        start, blocks = process_bytes(), []
        for _ in range(1000):
            blocks.append(b"x" * (100 * 1024 + len(self.pins)))
            if len(blocks) % 10 == 0:
                self.pins.append(blocks[-1])
        del blocks
        for _ in range(3):
            allocate(2 * MIB).fill_(1)
        self.growth_bytes = process_bytes() - start


def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def growth_in(run):
    """How much of about 100 MiB stays resident, when `run` has the holes made."""
    native.extension().trim_heap()
    run(holes := Holes())
    return holes.growth_bytes


def heap_under_a_budget():
    allocate(24 * MIB)  # once this is freed, glibc takes smaller blocks from its heap
    model = build("llama")
    train(rank := TrainerRank(model, memory_budget=BUDGET), ITEMS)

    def in_a_backward(holes):
        output = rank.forward(ITEMS[0]).target_logprobs
        output.grad_fn.register_hook(holes)
        output.sum().backward()

    def after_memory_that_no_trim_frees(holes):
        def body(_):
            _kept = b"x" * (8 * BUDGET)
            allocate(6 * MIB)
            holes()

        train(rank, ITEMS, body)

    def after_a_failed_backward(holes):
        output = rank.forward(ITEMS[0]).target_logprobs
        output.grad_fn.register_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            output.sum().backward()
        holes()

    assert growth_in(lambda holes: train(rank, ITEMS, holes)) < ALLOWED
    assert growth_in(after_memory_that_no_trim_frees) < ALLOWED
    assert growth_in(in_a_backward) < ALLOWED
    with cpu_memory_limit(BUDGET):
        assert growth_in(lambda holes: train(TrainerRank(model), ITEMS, holes)) < ALLOWED
    assert growth_in(lambda holes: holes()) > ALLOWED  # the calls have ended
    assert growth_in(after_a_failed_backward) > ALLOWED
    assert growth_in(lambda holes: train(TrainerRank(model), ITEMS, holes)) > ALLOWED

    # A heap that the budget allows is reused from call to call, and is not paged in again.
    pins = []

    def fills_the_budget(_):
        blocks = [allocate(MIB).fill_(1) for _ in range(12)]
        pins.append(b"x" * 2 * MIB if len(pins) < 3 else len(blocks))

    for _ in range(5):
        train(rank, ITEMS, fills_the_budget)
    before = page_faults()
    for _ in range(10):
        train(rank, ITEMS, fills_the_budget)
    assert (page_faults() - before) * resource.getpagesize() < 10 * 12 * MIB / 4


@pytest.mark.slow
def test_the_process_keeps_to_twice_its_budget_for_as_long_as_the_call_lasts():
    run_isolated(heap_under_a_budget)


def test_the_collector_stays_on_if_another_thread_ends_its_pause_just_as_ours_begins():
    def ends_its_pause():
        gc.enable()
        return False

    try:
        with mock.patch("gc.isenabled", ends_its_pause), pausing_the_collector():
            pass
        assert gc.isenabled()
    finally:
        gc.enable()
