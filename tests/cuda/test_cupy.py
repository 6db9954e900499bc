"""The real CuPy allocating from PyTorch's real allocator, on the simulated runtime."""

import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.cuda.blocks import GIB, MIB, block, physical_bytes
from tests.cuda.cupy_runtime import destroyed_streams, import_cupy
from tests.isolated import exit_at_once, run_isolated
from trainer_rank import PeakTracker, TrainerRankRuntimeSupportError
from trainer_rank.integrations.cupy import use_torch_allocator

pytestmark = [pytest.mark.cuda_build, pytest.mark.cupy]

alive_at_exit = []


def arrays_count_while_they_live(cupy):
    with use_torch_allocator(), PeakTracker(0) as first, PeakTracker(1) as second:
        view = cupy.empty(1000, "float32")[10:]
        assert cupy.empty(0).data.ptr == 0
        with cupy.cuda.Device(1):
            cycle = [cupy.empty(MIB, "uint8")]
        assert (view.device.id, cycle[0].device.id, torch.cuda.current_device()) == (0, 1, 0)
        assert (first.current_bytes, second.current_bytes) == (4000, MIB)
        cycle.append(cycle)
        del view, cycle
        gc.collect()
        assert (first.current_bytes, second.current_bytes) == (0, 0)


def a_block_is_reused_only_on_cupys_stream(cupy):
    def address():
        return cupy.empty(64 * MIB, "uint8").data.ptr

    side = torch.cuda.Stream()
    with use_torch_allocator():
        with torch.cuda.stream(side):
            on_default = address()
            assert torch.cuda.current_stream() == side
            on_side = block(64 * MIB).data_ptr()
        assert block(64 * MIB).data_ptr() == on_default != on_side
        with cupy.cuda.Stream.from_external(side):
            assert address() == on_side
        with cupy.cuda.Stream(non_blocking=True):
            assert address() == address() not in (on_default, on_side)
        unused = cupy.cuda.Stream().ptr
        assert destroyed_streams == [unused]
        with cupy.cuda.Stream.ptds, pytest.raises(TrainerRankRuntimeSupportError, match="thread"):
            address()


def a_full_device_raises_both_errors(cupy):
    with use_torch_allocator():
        block(15 * GIB)
        cupy.empty(15 * GIB + MIB, "uint8")  # PyTorch's cache gives way
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match=r"CuPy.*17\.00 GiB") as caught:
            cupy.empty(17 * GIB, "uint8")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, torch.OutOfMemoryError) and str(copy) == str(caught.value)


def the_old_pool_is_drained_and_then_restored(cupy):
    older = cupy.empty(GIB, "uint8")
    cupy.empty(2 * GIB, "uint8")
    with cupy.cuda.Device(1):
        cupy.empty(GIB, "uint8")
    assert (physical_bytes(0), physical_bytes(1)) == (13 * GIB, 15 * GIB)
    routing = use_torch_allocator()
    assert physical_bytes(0) == 15 * GIB
    del older
    for device in (0, 1):
        with cupy.cuda.Device(device):
            cupy.empty(0)
        assert physical_bytes(device) == 16 * GIB

    with PeakTracker(0) as tracker:
        with use_torch_allocator():
            pass
        routed = cupy.empty(MIB, "uint8")
        routing.close()
        pooled = cupy.empty(2 * MIB, "uint8")
        assert cupy.get_default_memory_pool().used_bytes() == pooled.nbytes
        assert tracker.current_bytes == routed.nbytes
        del routed
        assert tracker.current_bytes == 0

    with use_torch_allocator():
        cupy.cuda.set_allocator(theirs := cupy.cuda.MemoryPool().malloc)
    assert cupy.cuda.get_allocator() is theirs


def sharing():
    cupy = import_cupy()
    for case in (
        arrays_count_while_they_live,
        a_block_is_reused_only_on_cupys_stream,
        a_full_device_raises_both_errors,
        the_old_pool_is_drained_and_then_restored,
    ):
        case(cupy)
        torch.cuda.empty_cache()
    use_torch_allocator()
    alive_at_exit.extend([cupy.empty(5), alive_at_exit])


def test_cupy_shares_torchs_memory_and_exits_quietly(simulated_runtime):
    # PyTorch logs each allocation that fails; nothing else may be said.
    assert (
        run_isolated(sharing, env=simulated_runtime | {"TORCH_CPP_LOG_LEVEL": "ERROR"}).stderr == ""
    )


def other_threads():
    cupy = import_cupy()

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.empty_like(x)

        @staticmethod
        def backward(ctx, grad):
            assert threading.current_thread() is not threading.main_thread()
            cupy.empty(GIB, "uint8")

    with use_torch_allocator(), PeakTracker(0) as tracker, ThreadPoolExecutor(4) as threads:
        arrays = list(threads.map(lambda n: cupy.empty(n, "uint8"), range(500)))
        assert tracker.current_bytes == sum(range(500))
        del arrays
        x = torch.empty(1, device="cuda", requires_grad=True)
        Loss.apply(x).backward(torch.empty_like(x))
    assert GIB <= tracker.peak_bytes <= GIB + 12
    exit_at_once()


def test_every_thread_is_routed_and_autograds_too(simulated_runtime):
    run_isolated(other_threads, env=simulated_runtime)
