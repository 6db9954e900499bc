"""The CUDA hook against PyTorch's real caching allocator, on the simulated runtime."""

import ctypes
import random
import threading

import pytest
import torch

from tests.cuda.blocks import GIB, MIB, block
from tests.isolated import exit_at_once, run_isolated
from trainer_rank import PeakTracker, TrainerRankRuntimeSupportError
from trainer_rank.memory import ledgers

pytestmark = pytest.mark.cuda_build


def stat(name, device=0, kind="current"):
    return torch.cuda.memory_stats(device).get(f"{name}_bytes.all.{kind}", 0)


class Expected:
    """What a tracker should read, from `memory_stats` alone, folding its peak before each reset."""

    def __init__(self, device):
        self.device = device
        torch.cuda.reset_peak_memory_stats(device)
        self.start = {name: stat(name, device) for name in ("requested", "reserved")}
        self.peak = {"requested": 0, "reserved": 0}
        self.child_peak = 0

    def check(self, tracker):
        for name, start in self.start.items():
            self.peak[name] = max(self.peak[name], stat(name, self.device, "peak") - start)
        current = stat("requested", self.device) - self.start["requested"]
        self.child_peak = max(self.child_peak, current)
        assert tracker.current_bytes == current
        assert tracker.peak_bytes == self.peak["requested"]
        assert tracker.child_peak_bytes == self.child_peak
        assert tracker.peak_reserved_bytes == self.peak["reserved"]


def random_sequence(seed, cuda_starts_first, devices=2):
    rng = random.Random(seed)
    live = [block(rng.randint(1, 30 * MIB), i % devices) for i in range(20 * cuda_starts_first)]
    assert torch.cuda.is_initialized() == cuda_starts_first
    trackers = [PeakTracker("cuda:0"), *map(PeakTracker, range(1, devices))]
    expected = [Expected(device) for device in range(devices)]
    for _ in range(2000):
        device, action = rng.randrange(devices), rng.random()
        if action < 0.45:
            live.append(block(int(2 ** rng.uniform(0, 26)), device))
        elif action < 0.9 and live:
            live.pop(rng.randrange(len(live)))
        elif action < 0.93:
            torch.cuda.empty_cache()
        elif action < 0.96:
            torch.cuda.reset_peak_memory_stats(device)
        else:
            trackers[device].reset_child()
            expected[device].child_peak = trackers[device].current_bytes
        for figures, tracker in zip(expected, trackers, strict=True):
            figures.check(tracker)
    assert all(t.peak_reserved_bytes > 0 and t.peak_bytes > 64 * MIB for t in trackers)


@pytest.mark.parametrize(("seed", "cuda_starts_first"), [(0, False), (1, True)])
def test_tracker_equals_memory_stats_on_two_devices(simulated_runtime, seed, cuda_starts_first):
    run_isolated(random_sequence, seed, cuda_starts_first, env=simulated_runtime)


def neither_reading_is_spoiled():
    runtime = ctypes.CDLL("libcuda.so.1")
    block(5 * GIB)
    synchronizations = runtime.simulated_synchronizations()
    with PeakTracker("cuda") as tracker:
        block(4 * GIB + 1)
        tracker.reset_child()
        assert stat("requested", kind="peak") == 5 * GIB
        torch.cuda.reset_peak_memory_stats()
        block(19 * MIB)
        assert stat("requested", kind="peak") == 19 * MIB
        with pytest.raises(torch.OutOfMemoryError):
            block(17 * GIB)
    assert (tracker.peak_bytes, tracker.child_peak_bytes) == (4 * GIB + 1, 19 * MIB)
    assert runtime.simulated_synchronizations() == synchronizations
    with pytest.raises(ValueError, match="no cuda:2"):
        PeakTracker("cuda:2")


def test_resets_spoil_neither_reading_and_nothing_synchronises(simulated_runtime):
    run_isolated(neither_reading_is_spoiled, env=simulated_runtime)


def failed_allocation():
    first, second = ledgers.resolve(0), ledgers.resolve(1)
    with ledgers.meter(first) as meter, ledgers.meter(second) as other_device:
        block(12 * GIB)
        kept = block(13 * GIB)  # it fits once the allocator has released its cache
        assert meter.read().failed_peak_bytes == 0
        with pytest.raises(torch.OutOfMemoryError):
            block(4 * GIB)
    assert meter.read().failed_peak_bytes == kept.nbytes + 4 * GIB
    assert meter.read().peak_bytes == kept.nbytes
    assert other_device.read().failed_peak_bytes == 0


def test_a_failed_allocation_shows_the_level_that_was_wanted(simulated_runtime):
    run_isolated(failed_allocation, env=simulated_runtime)


def block_in_use_on_another_stream():
    runtime = ctypes.CDLL("libcuda.so.1")
    with PeakTracker("cuda") as tracker:
        tensor = block(8 * MIB)
        tensor.record_stream(torch.cuda.Stream())
        runtime.simulated_set_streams_busy(1)
        del tensor
        block(MIB)
        assert tracker.current_bytes == stat("requested") == 8 * MIB
        runtime.simulated_set_streams_busy(0)
        block(MIB)
        assert tracker.current_bytes == stat("requested") == 0
    assert tracker.peak_bytes == stat("requested", kind="peak") == 9 * MIB


def test_a_block_counts_until_other_streams_are_done_with_it(simulated_runtime):
    run_isolated(block_in_use_on_another_stream, env=simulated_runtime)


def threads_and_autograd():
    class Hungry(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.empty_like(x)

        @staticmethod
        def backward(ctx, grad):
            seen.append(threading.current_thread())
            block(GIB)

    def churn(device):
        for size in range(1, 3000):
            block(size, device)

    seen = []
    x = torch.empty(1, device="cuda", requires_grad=True)
    with PeakTracker("cuda") as tracker:
        threads = [threading.Thread(target=churn, args=(i % 2,)) for i in range(4)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            PeakTracker(1).close()
        assert tracker.current_bytes == 0
        with ledgers.meter(x.device, record=True) as meter:
            Hungry.apply(x).backward(torch.empty_like(x))
            assert meter.read().other_threads_child_peak_bytes == 0
            (loader := threading.Thread(target=block, args=[MIB])).start()
            loader.join()
    assert [meter.events()[index] for index in meter.unrelated_events()] == [MIB, -MIB]
    assert seen != [threading.main_thread()]
    assert GIB <= tracker.peak_bytes <= GIB + 8
    exit_at_once()


def test_tracker_sees_every_thread_and_autograd(simulated_runtime):
    run_isolated(threads_and_autograd, env=simulated_runtime)


def refused(reason):
    with pytest.raises(TrainerRankRuntimeSupportError, match=reason):
        PeakTracker("cuda")


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, "backend is 'cudaMallocAsync'"),
        ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, "caching is off"),
    ],
)
def test_an_allocator_that_reports_nothing_is_refused(simulated_runtime, env, reason):
    run_isolated(refused, reason, env=simulated_runtime | env)


def cpu_work():
    from tests.architectures import build
    from tests.head.test_release import MODES, run_head
    from tests.reference import group, train
    from trainer_rank import TrainerRank

    assert torch.cuda.is_available()
    for fields in MODES.values():
        for grad in (False, True):
            run_head(fields, grad)
    model = build("llama").train()
    model.gradient_checkpointing_enable()
    items = [group(20, [60] * 8, 1)]
    [loose] = train(TrainerRank(model), items)
    [tight] = train(TrainerRank(model, memory_budget=loose.estimated_required_bytes // 2), items)
    assert tight.subforward_count > 1
    assert not torch.cuda.is_initialized()


def test_cpu_work_never_initialises_cuda(simulated_runtime):
    run_isolated(cpu_work, env=simulated_runtime)
