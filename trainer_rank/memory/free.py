"""What a device could really give to new tensors now.

The functions at the top serve either kind of device. The rest of this file answers them for the
CPU, from the host, its cgroups and malloc's heap, and `cuda.py` answers them for a GPU.
"""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch

from trainer_rank import native
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.memory import ledgers
from trainer_rank.memory.cuda import CudaFragmentation, CudaFreeMemory, Fragmentation

# Kept free for what is no tensor: the autograd graph, BLAS buffers, and partly used pages.
RESERVE_BYTES = 16 * 2**20
_RESERVE_FRACTION = 1 / 32
# Unused heap counts as used memory. It is given back once it is this fraction of what is free.
# A smaller one has every micro-batch page its activations in again.
_UNUSED_FRACTION = 1 / 4

# Each cgroup version's names for limit, usage and reclaimable file cache.
_CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
_CGROUP_V2 = "memory.max", "memory.current", "inactive_file"
# For no limit, version 2 says "max", and version 1 gives a number above this.
_UNLIMITED_BYTES = 2**60
_MEMINFO_UNIT_BYTES = 1024


class HeapCeiling(Protocol):
    """It holds until it is closed or dropped. `csrc/memory/heap.h` has its contract."""

    def close(self) -> None: ...


def free_bytes(device: torch.device) -> int:
    """The bytes that new tensors can have. On the CPU, any `cpu_memory_limit` counts too."""
    if device.type == "cuda":
        return _cuda_free_memory(ledgers.resolve(device)).free_bytes()
    free = _cpu_free_memory().free_bytes()
    under_limit = ledgers.ledger(device).headroom_bytes()
    return max(0, free if under_limit is None else min(free, under_limit))


def make_room(device: torch.device, nbytes: int) -> None:
    """Keeps CUDA's cache out of the way while `nbytes` more go to tensors."""
    if device.type == "cuda":
        _cuda_free_memory(ledgers.resolve(device)).make_room(nbytes)


def release_cache_for(device: torch.device, nbytes: int) -> None:
    """Releases CUDA's cache unless the driver has `nbytes` to give. This is for tensors that will
    stay, which would otherwise pin cached segments of the wrong sizes."""
    if device.type == "cuda" and nbytes:
        _cuda_free_memory(ledgers.resolve(device)).release_for(nbytes)


def heap_ceiling(
    device: torch.device, nbytes: int | None, *, above_unused: bool = False
) -> HeapCeiling | None:
    """Does the same for malloc's heap, for as long as the result is kept. See `CpuFreeMemory`."""
    if device.type != "cpu":
        return None
    return _cpu_free_memory().heap_ceiling(nbytes, above_unused=above_unused)


def fragmentation(device: torch.device) -> Fragmentation:
    """The whole process has one for each CUDA device, as it has one allocator."""
    if device.type == "cuda":
        return _cuda_fragmentation(ledgers.resolve(device))
    return Fragmentation()


@functools.cache
def _cuda_fragmentation(device: torch.device) -> CudaFragmentation:
    return CudaFragmentation(_cuda_free_memory(device))


@functools.cache
def _cuda_free_memory(device: torch.device) -> CudaFreeMemory:
    return CudaFreeMemory(device)


class CpuFreeMemory:
    """Says what the host can give to new tensors, and keeps the heap from taking more than that.

    A process is larger than its tensors. glibc keeps freed blocks for reuse, and tensors of ragged
    sizes reuse them so poorly that the process can grow by twice their peak. Linux does not refuse
    such growth: it kills the process. Chunks are the worst case. Each leaves the small nodes of its
    graph among the blocks that it has freed, and the heap can grow as if it had freed nothing.

    Giving the heap back is cheap, but faulting its pages in again is not. So that is done only near
    a ceiling, and only for glibc's malloc. `host_free_bytes` reads what the host has left.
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


@functools.cache
def _cpu_free_memory() -> CpuFreeMemory:
    return CpuFreeMemory(lambda: host_free_bytes(Path("/")))


def _reserve_bytes(free_bytes: int) -> int:
    return RESERVE_BYTES + int(free_bytes * _RESERVE_FRACTION)


def host_free_bytes(root: Path) -> int:
    """Available memory, held to what this process's cgroup and each of its ancestors allow."""
    meminfo = _text(root / "proc/meminfo")
    available, unused = _field(meminfo, "MemAvailable:"), _field(meminfo, "MemFree:")
    if available is None and unused is None:
        raise TrainerRankRuntimeSupportError(
            f"Cannot tell how much memory is free: {root / 'proc/meminfo'} is missing, or has "
            "neither MemAvailable nor MemFree."
        )
    if available is None:  # old kernels and some sandboxes give no estimate of their own
        available = (unused or 0) + (_field(meminfo, "Inactive(file):") or 0)
    free = available * _MEMINFO_UNIT_BYTES
    for limit_file, usage_file, stat_file, cache_field in _cgroups(root):
        limit = _text(limit_file).strip()
        if not limit.isdigit() or int(limit) >= _UNLIMITED_BYTES:
            continue
        usage = _text(usage_file)
        if usage:
            cache = _field(_text(stat_file), cache_field) or 0
            free = min(free, int(limit) - max(0, int(usage) - cache))
    return free


@functools.cache
def _cgroups(root: Path) -> list[tuple[Path, Path, Path, str]]:
    """The limit, usage and statistics files of each cgroup above us, and its name for cache."""
    found = []
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, usage, cache_field = _CGROUP_V1 if controllers else _CGROUP_V2
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
            found.append((folder / limit, folder / usage, folder / "memory.stat", cache_field))
    return found


def _field(text: str, name: str) -> int | None:
    match = re.search(rf"^{re.escape(name)}\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else None


def _text(path: Path) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode()
    except OSError:  # not mounted here
        return ""
