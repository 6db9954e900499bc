"""Keeps micro-batches inside what PyTorch's CUDA allocator can really give.

- `Cache` describes the memory that the allocator holds and does not use.
- `CudaFreeMemory` says how much is free, and releases the cache when a library could need it.
- `CudaFragmentation` keeps plans from failing among cached segments of the wrong sizes.

They read the allocator's settings and never change them, because a colocated vLLM depends on them.
All that they do is empty its cache, which PyTorch does for all the process's devices together.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from trainer_rank.planning.plan import Plan
from trainer_rank.utils.cleanup import pausing_the_collector

_DEFAULT_POOL = (0, 0)
# An expandable segment is mapped and unmapped in pages of these sizes.
_PAGE_BYTES = {"small": 2 * 2**20, "large": 20 * 2**20}

# Kept free for cuBLAS, NCCL and lazily loaded kernels, which allocate outside PyTorch.
RESERVE_BYTES = 512 * 2**20
# A release stalls the device, and what it frees must be allocated again. So it must gain this much,
# and releases may take this fraction of the time.
_MIN_GAIN_BYTES = 32 * 2**20
RELEASE_TIME_FRACTION = 0.02
# A step is what is about to be allocated: one micro-batch's forward, or its loss and backward. The
# sizes of its tensors are not known, so a block is taken to be of use from this fraction of it.
_USEFUL_FRACTION = 1 / 32
# Steps whose sizes differ by less than this are alike; an estimate may be this much too high.
_TOLERANCE = 1 / 4
# A cache that is this many times smaller than the free memory is not worth reading.
_NEGLIGIBLE_DIVISOR = 100

# The fractions of the free memory that a plan may require in segments that were made for it or for
# a larger one, and in any segments. Both were found with ragged steps on the simulated card.
_IN_FITTING_SEGMENTS, _IN_ANY_SEGMENTS = 0.9, 0.75
# Segments fit no longer once other tensors have taken this fraction of the free memory from them.
_CROWDED = 0.1
# Failures lower the aim to no less than this fraction of what it was at first.
_LEAST_TRUST = 0.25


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


def _read_cache(device: torch.device, stream: int) -> Cache:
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


class CudaFreeMemory:
    """Says what one CUDA device can give to new tensors, and keeps a reserve free for libraries.

    Free memory is what the allocator can still get from the driver, plus the part of its cache that
    it can release or that is in fragments large enough to be of use. The device must have an index.

    The allocator releases its cache when its own allocation fails, but not when a library's does.
    So `make_room` releases it beforehand.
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
        if gain >= _MIN_GAIN_BYTES:
            self._release()

    def release_for(self, nbytes: int) -> None:
        if torch.cuda.mem_get_info(self._device)[0] - nbytes < RESERVE_BYTES:
            torch.cuda.empty_cache()

    def capacity_bytes(self) -> int:
        """What PyTorch holds and what is free: all the memory that nothing else has taken."""
        return torch.cuda.mem_get_info(self._device)[0] + torch.cuda.memory_reserved(self._device)

    def stats(self) -> dict[str, Any]:
        return torch.cuda.memory_stats_as_nested_dict(self._device)

    def cache(self) -> Cache:
        # The statistics count every allocation and free: while they stand still, so does the cache.
        stream, stats = torch.cuda.current_stream(self._device).cuda_stream, self.stats()
        if self._last_read is None or self._last_read[0] != (stream, stats):
            with pausing_the_collector():  # a snapshot is thousands of objects
                self._last_read = (stream, stats), _read_cache(self._device, stream)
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


class Start(NamedTuple):
    """The state of the device before a plan's first child."""

    plan: Plan
    mode: str
    free_bytes: int
    other_bytes: int  # the tensors that exist, and the plan's that are not activations
    capacity_bytes: int  # what PyTorch holds, and what it could still get
    driver_frees: int  # how often memory has gone back to the driver


class Fragmentation:
    """What the loop asks about a device's allocator. These are the answers for the CPU."""

    def aim_bytes(self, gradient_bytes: int, *, split: bool) -> int | None:
        """What a plan that makes these gradients should keep to if it can, however much is free."""
        return None

    def prepare(self, plan: Plan, mode: str) -> Start | None:
        """Releases the cache if its segments could make `plan` run out of memory."""
        return None

    def before_replay(self) -> None:
        """Does the same between the children of the plan that was last prepared."""

    def learn_from_failure(self, start: Start, wanted_bytes: int) -> None:
        """Learns from a plan that ran out of memory while it asked for `wanted_bytes` in all."""


class CudaFragmentation(Fragmentation):
    """Keeps one CUDA device's plans from failing among cached segments of the wrong sizes.

    Without expandable segments, the allocator takes a segment from the driver for each large
    tensor, and caches it for reuse. A micro-batch of another size puts its tensors into segments
    that are too large for them. What is left over is often too small for any tensor, and it cannot
    be released while the rest of its segment is in use. A quarter of the free memory can be lost.

    Releasing the cache before each micro-batch would cure that, but takes about as long as the
    micro-batch. It is also needless for one that is no larger than the micro-batch for which the
    segments were made, since each tensor then finds its predecessor's segment. So the cache is
    released only before a micro-batch that is the largest so far, and those soon become rare.

    The aim refuses nothing: an item that cannot keep to it runs on its smallest plan, in segments
    that are made for it. A failure lowers the aim until the process ends, and no profile keeps it.
    """

    def __init__(self, memory: CudaFreeMemory) -> None:
        self._memory = memory
        self._trust = 1.0  # the fraction of the first aim that failures have left
        self._segments_made_for: Start | None = None
        self._releases_before_replays = False

    def aim_bytes(self, gradient_bytes: int, *, split: bool) -> int | None:
        if self._trust == 1 and self._memory.cache().is_expandable:
            return None
        aim = self._untried_aim(self._memory.free_bytes(), gradient_bytes, split)
        return int(self._trust * aim)

    def prepare(self, plan: Plan, mode: str) -> Start:
        start = self._start(plan, mode)

        def is_within(fraction: float) -> bool:
            most = _share(start.free_bytes, plan.estimate.gradient_bytes, fraction)
            return plan.required_bytes <= self._trust * most

        is_safe = is_within(_IN_ANY_SEGMENTS) or self._memory.cache().is_expandable
        if any(child.replayed for child in plan.children):
            self._releases_before_replays = not is_safe
        if is_safe or (is_within(_IN_FITTING_SEGMENTS) and self._segments_suit(start)):
            return start
        if self._memory.cache().releasable_bytes >= _MIN_GAIN_BYTES:
            torch.cuda.empty_cache()
        self._segments_made_for = self._start(plan, mode)
        return self._segments_made_for

    def before_replay(self) -> None:
        if self._releases_before_replays:
            torch.cuda.empty_cache()

    def learn_from_failure(self, start: Start, wanted_bytes: int) -> None:
        plan = start.plan
        was_predicted = wanted_bytes <= plan.required_bytes
        others_took_memory = self._memory.capacity_bytes() < start.capacity_bytes - RESERVE_BYTES
        if was_predicted and not others_took_memory:
            aim = self._untried_aim(start.free_bytes, plan.estimate.gradient_bytes, plan.split)
            self._trust = max(_LEAST_TRUST, min(self._trust, wanted_bytes / max(aim, 1)))
        self._segments_made_for = None

    def _untried_aim(self, free_bytes: int, gradient_bytes: int, split: bool) -> float:
        """The aim before any failure. A split's children differ in size, and share segments."""
        if self._memory.cache().is_expandable:
            return free_bytes
        fraction = _IN_ANY_SEGMENTS if split else _IN_FITTING_SEGMENTS
        return _share(free_bytes, gradient_bytes, fraction)

    def _segments_suit(self, start: Start) -> bool:
        """Whether the segments made since our release are still there, and suit `start`'s plan."""
        made = self._segments_made_for
        if made is None or (made.mode, made.driver_frees) != (start.mode, start.driver_frees):
            return False
        if start.other_bytes > made.other_bytes + _CROWDED * start.free_bytes:
            return False
        earlier, children = made.plan.children, start.plan.children
        return len(earlier) == len(children) and all(
            (old.key, old.replayed) == (new.key, new.replayed) and old.tree.rows >= new.tree.rows
            for old, new in zip(earlier, children, strict=True)
        )

    def _start(self, plan: Plan, mode: str) -> Start:
        memory, estimate = self._memory, plan.estimate
        stats = memory.stats()
        other_bytes = stats["allocated_bytes"]["all"]["current"]
        other_bytes += estimate.gradient_bytes + estimate.output_bytes + estimate.loss_bytes
        free_bytes, capacity_bytes = memory.free_bytes(), memory.capacity_bytes()
        return Start(plan, mode, free_bytes, other_bytes, capacity_bytes, stats["num_device_free"])


def _share(free_bytes: int, gradient_bytes: int, fraction: float) -> float:
    """Gradients have the same sizes in every micro-batch, so the fraction is of the rest."""
    return min(free_bytes, gradient_bytes + fraction * (free_bytes - gradient_bytes))
