"""For scripts that run under `scripts/simulate-gpu`: what the card has counted, and its memory.

with simulated_card.counting() as counts:
    loss.backward()
print(counts.launches, counts.synchronizations)
"""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

__all__ = [
    "Counts",
    "counting",
    "counts_so_far",
    "set_free_bytes",
    "set_host_free_bytes",
    "sleeping_pool",
]

_HOST = -1  # in place of a device
_COUNTERS = "launches", "synchronizations", "mallocs", "frees", "bytes_to_host", "bytes_to_device"


@dataclass
class Counts:
    """What all threads of this process have asked of the card."""

    launches: int = 0  # kernels, cuBLAS calls, fills and copies
    synchronizations: int = 0  # waits for a stream or an event, and copies with pageable memory
    mallocs: int = 0  # segments or pages that were taken from the driver
    frees: int = 0  # and those that were given back, which waits for the device too
    bytes_to_host: int = 0  # in copies from the card
    bytes_to_device: int = 0  # and in copies to it
    retries: int = 0  # allocations for which PyTorch had to release its cache
    out_of_memory: int = 0  # allocations that failed even then, whether or not that was caught


def counts_so_far() -> Counts:
    runtime, stats = _runtime(), torch.cuda.memory_stats_as_nested_dict()
    return Counts(
        **{counter: getattr(runtime, f"simulated_{counter}")() for counter in _COUNTERS},
        retries=stats.get("num_alloc_retries", 0),
        out_of_memory=stats.get("num_ooms", 0),
    )


@contextmanager
def counting() -> Iterator[Counts]:
    """Gives the counts of the block. They are filled in when it ends."""
    counts, before = Counts(), counts_so_far()
    try:
        yield counts
    finally:
        for name, value in vars(counts_so_far()).items():
            setattr(counts, name, value - getattr(before, name))


def set_free_bytes(nbytes: int) -> None:
    """Releases PyTorch's cache, and has another process hold all but `nbytes` of what is left."""
    torch.cuda.empty_cache()
    if not _runtime().simulated_set_free_bytes(torch.cuda.current_device(), nbytes):
        raise ValueError(
            f"The card cannot have {nbytes:,} bytes free: it has "
            f"{torch.cuda.mem_get_info()[1]:,}, and PyTorch holds {torch.cuda.memory_reserved():,}."
        )


def set_host_free_bytes(nbytes: int) -> None:
    """Pretends that the host can pin this much more. That is 512 GiB at the start."""
    if not _runtime().simulated_set_free_bytes(_HOST, nbytes):
        raise ValueError(f"The host cannot have {nbytes:,} bytes free: it has 4 TiB in all.")


@contextmanager
def sleeping_pool(nbytes: int) -> Iterator[None]:
    """Does what vLLM's sleep mode does: it fills a pool of PyTorch's, and then unmaps its pages. So
    the card has them free, while PyTorch still counts them as allocated and reserved."""
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        cache = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    _runtime().simulated_unmap(ctypes.c_void_p(cache.data_ptr()))
    yield


@functools.cache
def _runtime() -> ctypes.CDLL:
    runtime = ctypes.CDLL(None)
    if not hasattr(runtime, "simulated_launches"):
        raise RuntimeError("There is no simulated card. Run this with scripts/simulate-gpu.")
    for counter in _COUNTERS:
        getattr(runtime, f"simulated_{counter}").restype = ctypes.c_int64
    runtime.simulated_set_free_bytes.argtypes = ctypes.c_int, ctypes.c_size_t
    runtime.simulated_set_free_bytes.restype = ctypes.c_bool
    return runtime
