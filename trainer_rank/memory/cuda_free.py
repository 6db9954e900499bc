"""How much of a CUDA device is free, and when PyTorch's cache must go back to the driver.

The allocator releases its cache when its own allocation fails, but not when a library's does.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import torch

from trainer_rank.memory.cuda_cache import Cache, read_cache

# Kept free for cuBLAS, NCCL and lazily loaded kernels, which allocate outside PyTorch.
RESERVE_BYTES = 512 * 2**20
# A release stalls the device, and what it frees must be allocated again. So it must gain this much,
# and releases may take this fraction of the time.
MIN_GAIN_BYTES = 32 * 2**20
RELEASE_TIME_FRACTION = 0.02
# A step is what is about to be allocated: one micro-batch's forward, or its loss and backward. The
# sizes of its tensors are not known, so a block is taken to be of use from this fraction of it.
_USEFUL_FRACTION = 1 / 32
# Steps whose sizes differ by less than this are alike; an estimate may be this much too high.
_TOLERANCE = 1 / 4
# A cache that is this many times smaller than the free memory is not worth reading.
_NEGLIGIBLE_DIVISOR = 100


class CudaFreeMemory:
    """Says what one CUDA device can give to new tensors, and keeps a reserve free for libraries.

    Free memory is what the allocator can still get from the driver, plus the part of its cache that
    it can release or that is in fragments large enough to be of use. The device must have an index.
    """

    def __init__(self, device: torch.device, clock: Callable[[], float] = time.monotonic) -> None:
        self._device = device
        self._clock = clock
        self._next_release_time = -math.inf
        self._largest_step_bytes = 0
        self._last_read: tuple[object, Cache] | None = None

    def free_bytes(self) -> int:
        physical, total = torch.cuda.mem_get_info(self._device)
        stats = self.stats()
        fraction = torch.cuda.get_per_process_memory_fraction(self._device)
        reserved = int(stats["reserved_bytes"]["all"]["current"])
        growth = physical - RESERVE_BYTES
        # As in PyTorch, only a fraction below 1 is a cap. `reserved` can overstate what the process
        # holds: a sleeping vLLM unmaps its pool without telling the allocator.
        if fraction < 1:
            growth = min(growth, int(total * fraction) - reserved)
        cached = reserved - stats["allocated_bytes"]["all"]["current"]
        if cached <= growth // _NEGLIGIBLE_DIVISOR:
            return growth

        cache = self.cache()
        free = max(0, growth + cache.releasable_bytes)
        for fragment in cache.fragments:
            if fragment < (free + fragment) * _USEFUL_FRACTION:
                break
            free += fragment
        return free

    def make_room(self, nbytes: int) -> None:
        """Releases the cache if that keeps the reserve free while `nbytes` more are allocated.

        Releases take at most `RELEASE_TIME_FRACTION` of the time, unless half the reserve is gone.
        """
        familiar = nbytes <= self._largest_step_bytes * (1 + _TOLERANCE)
        self._largest_step_bytes = max(self._largest_step_bytes, nbytes)
        physical, _ = torch.cuda.mem_get_info(self._device)
        urgent = physical < RESERVE_BYTES // 2
        if physical - nbytes >= RESERVE_BYTES:
            return
        if not urgent and self._clock() < self._next_release_time:
            return
        cache = self.cache()
        gain = cache.releasable_bytes if urgent else _gain(cache, physical, nbytes, familiar)
        if gain >= MIN_GAIN_BYTES:
            self._release()

    def capacity_bytes(self) -> int:
        """What PyTorch holds and what is free: all the memory that nothing else has taken."""
        return torch.cuda.mem_get_info(self._device)[0] + torch.cuda.memory_reserved(self._device)

    def stats(self) -> dict[str, Any]:
        return torch.cuda.memory_stats_as_nested_dict(self._device)

    def cache(self) -> Cache:
        # The statistics count every allocation and free: while they stand still, so does the cache.
        stream, stats = torch.cuda.current_stream(self._device).cuda_stream, self.stats()
        if self._last_read is None or self._last_read[0] != (stream, stats):
            self._last_read = (stream, stats), read_cache(self._device, stream)
        return self._last_read[1]

    def _release(self) -> None:
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()  # freeing waits for queued kernels, which are not its cost
            start = self._clock()
            torch.cuda.empty_cache()
        pause = (self._clock() - start) / RELEASE_TIME_FRACTION
        self._next_release_time = max(self._next_release_time, start + pause)


def _gain(cache: Cache, physical_bytes: int, nbytes: int, familiar: bool) -> int:
    """How much more a release leaves free at the step's peak; 0 if the reserve is safe as it is."""
    # A familiar step is no larger than earlier ones. They shaped the cache, so small blocks serve.
    smallest = 0 if familiar else nbytes * _USEFUL_FRACTION
    reusable = sum(size for size in cache.reusable if size >= smallest)
    fragments = sum(size for size in cache.fragments if size >= smallest)
    growth = max(0, nbytes - fragments - reusable)
    if familiar and growth <= nbytes * _TOLERANCE:
        growth = 0
    if physical_bytes - growth >= RESERVE_BYTES:
        return 0
    return growth + cache.releasable_bytes - max(0, nbytes - fragments)
