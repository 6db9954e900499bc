"""What PyTorch's CUDA allocator holds and does not use, sorted by what it is good for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

_DEFAULT_POOL = (0, 0)
# An expandable segment is mapped and unmapped in pages of these sizes.
_PAGE_BYTES = {"small": 2 * 2**20, "large": 20 * 2**20}


@dataclass(frozen=True)
class Cache:
    """A block serves only the stream that it was made for. Released, it serves anyone."""

    releasable_bytes: int
    spares: tuple[int, ...]  # the sizes of the releasable blocks that serve our stream as they are
    gaps: tuple[int, ...]  # those of our stream's blocks that a live neighbour pins, descending


def read_cache(device: torch.device, stream: int) -> Cache:
    """Visits every block. The allocator's totals cannot tell one large gap from many small ones,
    nor show which stream or pool a block belongs to."""
    releasable_bytes = 0
    spares: list[int] = []
    gaps: list[int] = []
    for segment in torch.cuda.memory_snapshot(include_traces=False):
        # A private pool, such as a CUDA graph's, keeps its blocks for its owner.
        if segment["device"] != device.index or segment["segment_pool_id"] != _DEFAULT_POOL:
            continue
        ours = segment["stream"] == stream
        if segment["is_expandable"]:
            idle = list(_idle_pages(segment))
            releasable_bytes += sum(idle)
            spares += idle if ours else []
        elif not segment["allocated_size"]:
            # A release waits for other streams that still use a freed block. A reuse does not.
            releasable_bytes += segment["total_size"]
            spares += _idle_blocks(segment) if ours else []
        elif ours and segment["segment_type"] == "large":
            gaps += _idle_blocks(segment)
    return Cache(releasable_bytes, tuple(spares), tuple(sorted(gaps, reverse=True)))


def _idle_blocks(segment: dict[str, Any]) -> list[int]:
    return [block["size"] for block in segment["blocks"] if block["state"] == "inactive"]


def _idle_pages(segment: dict[str, Any]) -> Iterator[int]:
    """The bytes of the whole pages in each freed block."""
    page, end = _PAGE_BYTES[segment["segment_type"]], 0
    for block in segment["blocks"]:
        start, end = end, end + block["size"]
        if block["state"] != "active_allocated":
            yield max(0, end - end % page - start - -start % page)
