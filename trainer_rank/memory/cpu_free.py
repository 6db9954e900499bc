"""How much of the host's memory tensors can have, and when malloc's heap must be given back.

A process is larger than its tensors. glibc keeps freed blocks for reuse, and tensors of ragged
sizes reuse them so poorly that the process can grow by twice their peak. Linux does not refuse such
growth: it kills the process. Chunks are the worst case. Each leaves the small nodes of its graph
among the blocks that it has freed, and the heap can grow as if it had freed nothing.
"""

from collections.abc import Callable
from typing import Protocol

import torch

from trainer_rank import native
from trainer_rank.memory import ledgers

# Kept free for what is no tensor: the autograd graph, BLAS buffers, and partly used pages.
RESERVE_BYTES = 16 * 2**20
RESERVE_FRACTION = 1 / 32
# Unused heap counts as used memory. It is given back once it is this fraction of what is free.
# A smaller one has every micro-batch page its activations in again.
_UNUSED_FRACTION = 1 / 4


class HeapCeiling(Protocol):
    """It holds until it is closed or dropped. `csrc/memory/heap.h` has its contract."""

    def close(self) -> None: ...


class CpuFreeMemory:
    """Says what the host can give to new tensors, and keeps the heap from taking more than that.

    Giving the heap back is cheap, but faulting its pages in again is not. So that is done only near
    a ceiling. `host_free_bytes` reads what the host and the cgroup have left.
    """

    def __init__(self, host_free_bytes: Callable[[], int]) -> None:
        self._host_free_bytes = host_free_bytes
        self._native = native.extension()
        self._tensors = ledgers.ledger(torch.device("cpu"))

    def free_bytes(self) -> int:
        free = self._host_free_bytes()
        if self._native.unused_heap_bytes() > free * _UNUSED_FRACTION:
            self._native.trim_heap()
            free = self._host_free_bytes()
        return max(0, free - _reserve_bytes(free))

    def heap_ceiling(self, nbytes: int | None = None, *, above_unused: bool = False) -> HeapCeiling:
        """Keeps the process inside the host's free memory. With `nbytes`, new tensors and the
        unused heap together also stay within that many bytes and `RESERVE_BYTES`. With
        `above_unused`, the heap that is unused now does not count, as another call will reuse it.

        The heap grows during a forward and a backward, so the allocator hook does the trimming.
        """
        free = self._host_free_bytes()
        reserve = _reserve_bytes(free)
        process_bytes, heap_bytes = self._native.resident_bytes() + free - reserve // 2, None
        if nbytes is not None and nbytes < free:
            heap_bytes = self._tensors.level_bytes() + nbytes + RESERVE_BYTES
            if above_unused:
                heap_bytes += self._native.unused_heap_bytes()
            reserve = _reserve_bytes(max(0, nbytes))
        ceiling: HeapCeiling = self._native.HeapCeiling(process_bytes, heap_bytes, reserve // 4)
        return ceiling


def _reserve_bytes(free_bytes: int) -> int:
    return RESERVE_BYTES + int(free_bytes * RESERVE_FRACTION)
