import ctypes
import os
import re
import threading
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.architectures import build
from tests.isolated import run_isolated, run_python
from tests.reference import allocate, request, tokens
from trainer_rank import PeakTracker, TrainerRank, TrainerRankRuntimeSupportError
from trainer_rank.testing import cpu_memory_limit


def profiled_peaks(step):
    """The peak of `step` from the profiler's memory events, and from a tracker."""
    profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
    with profiler, PeakTracker("cpu") as tracker:
        step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    level = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        level += event.nbytes()
        peak = max(peak, level)
    return peak, tracker.peak_bytes


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_peak_equals_the_profilers_on_a_forward_and_backward(attention):
    model, ids = build("llama", attention=attention), tokens(200, 0).view(2, 100)
    expected, found = profiled_peaks(lambda: model(ids, labels=ids).loss.backward())
    assert found == expected > 1_000_000


def test_reset_child_keeps_the_global_maximum():
    with PeakTracker("cpu") as tracker:
        kept = allocate(100)
        allocate(1000)
        tracker.reset_child()
        assert tracker.child_peak_bytes == kept.nbytes
        allocate(50)
    assert (tracker.current_bytes, tracker.child_peak_bytes, tracker.peak_bytes) == (100, 150, 1100)
    assert tracker.peak_reserved_bytes is None


def test_trackers_overlap_in_any_order_and_stay_readable():
    first = PeakTracker("cpu")
    older = allocate(300)
    second = PeakTracker(torch.device("cpu"))
    allocate(20)
    first.close()
    del older
    allocate(310)
    second.close()
    allocate(9999)
    assert (first.current_bytes, first.peak_bytes) == (300, 320)
    assert (second.current_bytes, second.peak_bytes) == (-300, 20)


def test_sizes_above_four_gibibytes():
    with PeakTracker("cpu") as tracker:
        allocate(2**32 + 5)  # never touched, so only address space
    assert (tracker.peak_bytes, tracker.current_bytes) == (2**32 + 5, 0)


def test_a_resized_tensor_is_followed():
    with PeakTracker("cpu") as tracker:
        tensor = allocate(0).resize_(100).resize_(400)
    assert (tracker.current_bytes, tracker.peak_bytes) == (tensor.nbytes, 500)


def test_a_device_that_cannot_be_measured_is_refused():
    with pytest.raises(TrainerRankRuntimeSupportError, match="'meta'"):
        PeakTracker("meta")


def test_import_installs_the_hook_and_loads_no_extra():
    code = """
import sys, torch, trainer_rank
older = torch.empty(1000, dtype=torch.uint8)
with trainer_rank.PeakTracker("cpu") as tracker:
    del older
trainer_rank.project_head(torch.ones(2, 3), torch.ones(5, 3), entropy=True)
extras = {"transformers", "peft"} & set(sys.modules)
print(tracker.current_bytes, extras, torch.cuda.is_initialized())
"""
    assert run_python(["-c", code]).stdout.split() == ["-1000", "set()", "False"]


def churn_fork_and_exit():
    stop = threading.Event()
    kept = []

    def churn():
        kept.append(allocate(1000))
        while not stop.is_set():
            torch.empty(3000).fill_(1).add(1)  # these allocate without the GIL

    tracker = PeakTracker("cpu")
    threads = [threading.Thread(target=churn) for _ in range(4)]
    for thread in threads:
        thread.start()
    for _ in range(2000):
        PeakTracker("cpu").close()
    for _ in range(30):
        if (child := os.fork()) == 0:
            with PeakTracker("cpu") as inner:
                allocate(77)
            tracker.close()
            os._exit(inner.peak_bytes)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 77
    stop.set()
    for thread in threads:
        thread.join()
    assert tracker.current_bytes == 4000
    globals()["alive_at_exit"] = tracker, kept, cpu_memory_limit(10**9).__enter__()


@pytest.mark.slow
def test_threads_fork_and_exit_with_a_tracker_open():
    run_isolated(churn_fork_and_exit)


def replace_the_allocator():
    c10 = ctypes.CDLL("libc10.so")
    default = c10._ZN3c1022GetDefaultCPUAllocatorEv
    default.restype = ctypes.c_void_p
    c10._ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh(ctypes.c_void_p(default()), 0)
    with pytest.raises(TrainerRankRuntimeSupportError, match="its own CPU allocator"):
        PeakTracker("cpu")


@pytest.mark.slow
def test_another_cpu_allocator_is_refused_and_never_read_as_zero():
    run_isolated(replace_the_allocator)


def test_limit_is_exact_and_ends_with_its_block():
    with cpu_memory_limit(1000):
        kept = allocate(1000)
        with pytest.raises(torch.OutOfMemoryError, match="allocate 1 bytes with 0 bytes left"):
            allocate(1)
        del kept
        with cpu_memory_limit("1 MB"), pytest.raises(torch.OutOfMemoryError):
            allocate(1001)
        with pytest.raises(torch.OutOfMemoryError):
            allocate(2**60)
    assert allocate(1001).nbytes == 1001


def test_limit_is_raised_from_backward_and_leaves_nothing_behind():
    x = torch.ones(1000, requires_grad=True)
    loss = x.exp().sum()
    with PeakTracker("cpu") as tracker:
        with cpu_memory_limit(3000), pytest.raises(torch.OutOfMemoryError):
            loss.backward()
        assert tracker.peak_bytes <= 3000


@pytest.mark.parametrize("limit", [-1, "lots", None, True])
def test_an_unreadable_limit_is_refused(limit):
    with pytest.raises((TypeError, ValueError), match="nbytes"), cpu_memory_limit(limit):
        pass


def huge_pages_only_inside_a_call():
    def is_advised():
        tensor = torch.empty(2**26, dtype=torch.uint8)  # large enough for a mapping of its own
        for mapping in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
            start, stop = (int(end, 16) for end in mapping.split()[0].split("-"))
            if start <= tensor.data_ptr() < stop:
                return "hg" in mapping.rpartition("VmFlags:")[2].split()

    supported = Path("/sys/kernel/mm/transparent_hugepage").exists()
    inside = [
        is_advised() for _ in TrainerRank(build("llama")).forward_micro_batches([request(5, 0)])
    ]
    assert (inside, is_advised()) == ([supported], False)


@pytest.mark.slow
def test_large_tensors_ask_for_huge_pages_only_inside_a_call():
    run_isolated(huge_pages_only_inside_a_call)
