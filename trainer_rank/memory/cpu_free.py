"""How much of the host's memory tensors can have, and when malloc's heap must be given back.

A process is larger than its tensors. glibc keeps freed blocks for reuse, and tensors of ragged
sizes reuse them so poorly that the process can grow by twice their peak. Linux does not refuse such
growth: it kills the process. Chunks are the worst case. Each leaves the small nodes of its graph
among the blocks that it has freed, and the heap can grow as if it had freed nothing.
"""

from collections.abc import Callable

import torch

from trainer_rank import native
from trainer_rank.memory import ledgers

# Kept free for what is no tensor: the autograd graph, BLAS buffers, and partly used pages.
RESERVE_BYTES = 16 * 2**20
RESERVE_FRACTION = 1 / 32
# Unused heap counts as used memory. It is given back once it is this fraction of what is free.
# A smaller one has every micro-batch page its activations in again.
_UNUSED_FRACTION = 1 / 4


class CpuFreeMemory:
    """Says what the host can give to new tensors, and keeps the heap from taking more than that.

    Giving the heap back is cheap, but faulting its pages in again is not. So that is done only near
    a ceiling. `host_free_bytes` reads what the host and the cgroup have left.
    """

    def __init__(self, host_free_bytes: Callable[[], int]) -> None:
        self._host_free_bytes = host_free_bytes
        self._native = native.extension()
        self._tensors = ledgers.open_meter(torch.device("cpu"))
        self._least_overhead_bytes = 0  # since the last trim

    def free_bytes(self) -> int:
        free, overhead = self._host_free_bytes(), self._overhead_bytes()
        self._least_overhead_bytes = min(self._least_overhead_bytes, overhead)
        if overhead - self._least_overhead_bytes > free * _UNUSED_FRACTION:
            self._native.trim_heap()
            free, self._least_overhead_bytes = self._host_free_bytes(), self._overhead_bytes()
        return max(0, free - _reserve_bytes(free))

    def keep_heap_within(self, nbytes: int | None = None) -> None:
        """From now on, keeps the process inside the host's free memory, and inside `nbytes` more
        than it needs now if that is given.

        The heap grows during a forward and a backward, so the allocator hook does the trimming.
        """
        if nbytes is not None:
            self._native.trim_heap()
        free = self._host_free_bytes()
        if nbytes is not None:
            free = min(free, nbytes + RESERVE_BYTES)
        reserve = _reserve_bytes(free)
        ceiling = self._native.resident_bytes() + free - reserve // 2
        self._native.set_heap_ceiling(ceiling, interval_bytes=reserve // 4)

    def _overhead_bytes(self) -> int:
        """The process's memory that is not in tensors, apart from a constant."""
        return int(self._native.resident_bytes()) - self._tensors.read().current_bytes


def _reserve_bytes(free_bytes: int) -> int:
    return RESERVE_BYTES + int(free_bytes * RESERVE_FRACTION)
