"""Free memory and releases of the cache, with PyTorch's real allocator on the simulated runtime."""

import gc
from contextlib import contextmanager

import pytest
import torch

from tests.cuda.blocks import GIB, MIB, block, outside_torch, physical_bytes, runtime
from tests.isolated import run_isolated
from trainer_rank.memory.cuda import RELEASE_TIME_FRACTION, RESERVE_BYTES, CudaFreeMemory
from trainer_rank.memory.free import free_bytes, make_room

pytestmark = pytest.mark.cuda_build

DEVICE = torch.device("cuda:0")
FREE = 16 * GIB - RESERVE_BYTES


def each_on_an_empty_device(*names):
    """A process costs seconds, so the cases share one."""
    for name in names:
        globals()[name]()
        gc.collect()
        torch.cuda.empty_cache()
        assert physical_bytes() == 16 * GIB, name


def run_cases(env, *cases):
    run_isolated(each_on_an_empty_device, *(case.__name__ for case in cases), env=env)


def blocks(count, nbytes):
    return [block(nbytes) for _ in range(count)]


@contextmanager
def releases(expected):
    before = runtime().simulated_frees()
    yield
    assert (runtime().simulated_frees() > before) == expected


def the_reserve_other_users_and_the_fraction_count():
    assert free_bytes(torch.device("cuda")) == FREE
    held = block(2 * GIB)
    block(8 * GIB)  # cached, and so still free
    assert free_bytes(DEVICE) == FREE - held.nbytes
    assert free_bytes(torch.device("cuda:1")) == FREE
    with outside_torch(3 * GIB):
        assert free_bytes(DEVICE) == FREE - 5 * GIB
        block(free_bytes(DEVICE))
        assert physical_bytes() == RESERVE_BYTES
    torch.cuda.set_per_process_memory_fraction(0.25, DEVICE)
    assert free_bytes(DEVICE) == 2 * GIB
    torch.cuda.set_per_process_memory_fraction(1.0, DEVICE)
    torch.cuda.empty_cache()
    with outside_torch(physical_bytes() - MIB):
        assert free_bytes(DEVICE) == 0


def a_large_fragment_is_free_for_its_own_stream():
    block(15 * GIB)
    pin = block(2 * MIB)
    assert free_bytes(DEVICE) == FREE - pin.nbytes
    with torch.cuda.stream(torch.cuda.Stream()):
        assert free_bytes(DEVICE) == FREE - 15 * GIB
    block(14 * GIB)


def reading_many_blocks_ages_no_objects_and_leaves_the_collector_as_it_was():
    held = blocks(5000, 512)
    for size, is_enabled in ((14 * GIB, False), (15 * GIB, True)):
        block(size)
        (gc.enable if is_enabled else gc.disable)()
        gc.collect()
        before = gc.get_stats()[1]["collections"]
        assert free_bytes(DEVICE) > FREE - 2 * len(held) * 512
        assert (gc.get_stats()[1]["collections"], gc.isenabled()) == (before, is_enabled)
        torch.cuda.empty_cache()


def small_fragments_are_not_free():
    block(15 * GIB)
    pins = blocks(3840, 4 * MIB)[::2]
    assert torch.cuda.memory_reserved() - torch.cuda.memory_allocated() == len(pins) * 4 * MIB
    assert free_bytes(DEVICE) == FREE - 15 * GIB
    with pytest.raises(torch.OutOfMemoryError):
        block(2 * GIB)


def a_private_pool_is_not_free():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        block(FREE + 400 * MIB)
    with outside_torch(100 * MIB):
        assert free_bytes(DEVICE) == 0
    with pytest.raises(torch.OutOfMemoryError):
        block(GIB)


def a_block_that_waits_for_another_stream_is_free():
    tensor = block(12 * GIB)
    tensor.record_stream(torch.cuda.Stream())
    runtime().simulated_set_streams_busy(1)
    del tensor
    assert free_bytes(DEVICE) == FREE
    block(FREE)
    runtime().simulated_set_streams_busy(0)


def test_free_memory_is_what_can_be_allocated(simulated_runtime):
    run_cases(
        simulated_runtime,
        the_reserve_other_users_and_the_fraction_count,
        a_large_fragment_is_free_for_its_own_stream,
        reading_many_blocks_ages_no_objects_and_leaves_the_collector_as_it_was,
        small_fragments_are_not_free,
        a_private_pool_is_not_free,
        a_block_that_waits_for_another_stream_is_free,
    )


@pytest.mark.parametrize(("fraction", "expected_gib"), [(1.0, 60.5), (0.9, 6)])
def test_a_pool_that_was_unmapped_counts_only_under_a_fraction(monkeypatch, fraction, expected_gib):
    """A sleeping vLLM's 48 GiB are free to the driver, but still reserved to the allocator."""
    held = {"all": {"current": (18 + 48) * GIB}}
    stats = {"reserved_bytes": held, "allocated_bytes": held}
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (61 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda _: stats)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fraction)
    assert CudaFreeMemory(DEVICE).free_bytes() == expected_gib * GIB


def a_full_cache_is_released_for_the_libraries():
    block(16 * GIB - 64 * MIB, device=1)
    with releases(False):
        make_room(DEVICE, GIB)
    make_room(torch.device("cuda:1"), GIB)
    assert (physical_bytes(1), torch.cuda.current_device()) == (16 * GIB, 0)

    block(16 * GIB - 64 * MIB)
    with pytest.raises(MemoryError), outside_torch(RESERVE_BYTES):
        pass
    make_room(DEVICE, GIB)
    with outside_torch(RESERVE_BYTES):
        pass


def a_cache_that_cannot_serve_goes_before_growth_takes_the_reserve():
    def on_another_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            block(12 * GIB)

    for fill in (on_another_stream, lambda: blocks(768, 16 * MIB)):
        fill()
        with releases(False):
            CudaFreeMemory(DEVICE).make_room(3 * GIB)
        CudaFreeMemory(DEVICE).make_room(4 * GIB)
        blocks(4, GIB)
        assert physical_bytes() == 12 * GIB
        torch.cuda.empty_cache()


def a_cache_that_serves_stays():
    block(FREE)
    with releases(False):
        CudaFreeMemory(DEVICE).make_room(FREE)


def steady_steps_release_nothing():
    memory, side = CudaFreeMemory(DEVICE), torch.cuda.Stream()
    with releases(False):
        for _ in range(5):
            memory.make_room(memory.free_bytes())
            with torch.cuda.stream(side):
                block(GIB)
            activations = blocks(700, 16 * MIB)
            memory.make_room(3 * GIB)
            blocks(180, 16 * MIB)
            del activations
    assert physical_bytes() < 2 * GIB


def a_cache_that_served_such_a_step_stays():
    memory, side = CudaFreeMemory(DEVICE), torch.cuda.Stream()
    with releases(False):
        for estimate in (14 * GIB, 15 * GIB):
            memory.make_room(estimate)
            with torch.cuda.stream(side):
                block(GIB)
            blocks(864, 16 * MIB)


def a_release_that_gains_little_is_skipped():
    held = block(16 * GIB - 64 * MIB)
    block(20 * MIB)
    with releases(False):
        CudaFreeMemory(DEVICE).make_room(GIB)
    del held


def a_cache_that_the_step_would_take_back_stays_until_the_reserve_is_gone():
    nbytes = block(FREE + 64 * MIB).nbytes
    with releases(False):
        CudaFreeMemory(DEVICE).make_room(nbytes)
    with outside_torch(400 * MIB), releases(True):
        CudaFreeMemory(DEVICE).make_room(nbytes)


def releases_keep_to_their_fraction_of_the_time():
    """A step takes a second and so does a release. Each step leaves part of the reserve taken."""
    steps, start = 0, runtime().simulated_frees()

    def seconds_releasing():
        return runtime().simulated_frees() - start

    memory = CudaFreeMemory(DEVICE, clock=lambda: steps + seconds_releasing())
    while steps < 490:
        block(FREE + 64 * MIB)
        memory.make_room(GIB)
        steps += 1
    assert seconds_releasing() == RELEASE_TIME_FRACTION * (steps + seconds_releasing())

    for _ in range(3):  # with the reserve gone, there is no waiting
        block(FREE + 64 * MIB)
        with outside_torch(400 * MIB), releases(True):
            memory.make_room(GIB)


def test_the_cache_is_released_only_when_that_helps(simulated_runtime):
    run_cases(
        simulated_runtime,
        a_full_cache_is_released_for_the_libraries,
        a_cache_that_cannot_serve_goes_before_growth_takes_the_reserve,
        a_cache_that_serves_stays,
        steady_steps_release_nothing,
        a_cache_that_served_such_a_step_stays,
        a_release_that_gains_little_is_skipped,
        a_cache_that_the_step_would_take_back_stays_until_the_reserve_is_gone,
        releases_keep_to_their_fraction_of_the_time,
    )


def whole_pages_between_live_tensors_are_free():
    tensors = blocks(100, 7 * MIB) + blocks(300, 50 * MIB) + blocks(200, MIB)
    pins = tensors[::3]
    del tensors
    free, before = free_bytes(DEVICE), physical_bytes()
    with outside_torch(before):
        make_room(DEVICE, GIB)
    assert physical_bytes() > before + 7 * GIB
    assert free == physical_bytes() - RESERVE_BYTES < FREE - sum(pin.nbytes for pin in pins)
    block(free)


def test_expandable_segments_give_back_whole_pages(simulated_runtime):
    env = simulated_runtime | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    run_cases(env, whole_pages_between_live_tensors_are_free, steady_steps_release_nothing)
