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
    """The unused memory of one device's caching allocator, as one stream sees it.

    A cached block can only be reused on the stream that it was made for. Once its segment has been
    released to the driver, the memory serves any stream and any library.
    """

    releasable_bytes: int  # what `empty_cache` would give back
    reusable: tuple[int, ...]  # the sizes of the releasable blocks that our stream can reuse as is
    # The sizes of our stream's unused blocks in segments that also hold a tensor, largest first.
    fragments: tuple[int, ...]
    is_expandable: bool  # whether its segments grow and shrink by pages


def read_cache(device: torch.device, stream: int) -> Cache:
    """Visits every block, because the allocator's totals do not say enough.

    They cannot tell one large fragment from many small ones, nor show a block's stream or pool.
    """
    releasable_bytes = expandable_bytes = fixed_bytes = 0
    reusable: list[int] = []
    fragments: list[int] = []
    for segment in torch.cuda.memory_snapshot(include_traces=False):
        # A private pool, such as a CUDA graph's, keeps its blocks for its owner.
        if segment["device"] != device.index or segment["segment_pool_id"] != _DEFAULT_POOL:
            continue
        ours = segment["stream"] == stream
        if segment["is_expandable"]:
            expandable_bytes += segment["total_size"]
            idle = list(_idle_pages(segment))
            releasable_bytes += sum(idle)
            if ours:
                reusable += idle
            continue
        fixed_bytes += segment["total_size"]
        if not segment["allocated_size"]:
            # A release waits for other streams that still use a freed block. A reuse does not.
            releasable_bytes += segment["total_size"]
            if ours:
                reusable += _idle_blocks(segment)
        elif ours and segment["segment_type"] == "large":
            fragments += _idle_blocks(segment)
    fragments.sort(reverse=True)
    # A program can switch the setting while it runs, and then has segments of both kinds.
    is_expandable = expandable_bytes > fixed_bytes
    return Cache(releasable_bytes, tuple(reusable), tuple(fragments), is_expandable)


def _idle_blocks(segment: dict[str, Any]) -> list[int]:
    return [block["size"] for block in segment["blocks"] if block["state"] == "inactive"]


def _idle_pages(segment: dict[str, Any]) -> Iterator[int]:
    """The bytes of the whole pages in each freed block."""
    page, end = _PAGE_BYTES[segment["segment_type"]], 0
    for block in segment["blocks"]:
        start, end = end, end + block["size"]
        if block["state"] != "active_allocated":
            first_page, last_page = -(-start // page), end // page
            yield max(0, last_page - first_page) * page
