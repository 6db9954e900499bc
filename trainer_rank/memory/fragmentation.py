"""Keeps micro-batches inside what PyTorch's CUDA allocator can really give.

Without expandable segments, the allocator takes a segment from the driver for each large tensor,
and caches it for reuse. A micro-batch of another size puts its tensors into segments that are too
large for them. What is left over is often too small for any tensor, and it cannot be released while
the rest of its segment is in use. A quarter of the free memory can be lost in that way.

Releasing the cache before each micro-batch would cure that, but takes about as long as the
micro-batch. It is also needless for one that is no larger than the micro-batch for which the
segments were made, since each tensor then finds its predecessor's segment. So the cache is released
only before a micro-batch that is the largest so far, and those soon become rare.
"""

from typing import NamedTuple

import torch

from trainer_rank.memory.cuda_free import MIN_GAIN_BYTES, RESERVE_BYTES, CudaFreeMemory
from trainer_rank.planning.plan import Plan

# The fractions of the free memory that a plan may require in segments that were made for it or for
# a larger one, and in any segments. Both were found with ragged steps on the simulated card.
_IN_FITTING_SEGMENTS, _IN_ANY_SEGMENTS = 0.9, 0.75
# Segments fit no longer once other tensors have taken this fraction of the free memory from them.
_CROWDED = 0.1
# Misses lower the aim to no less than this fraction of what it was at first.
_LEAST_TRUST = 0.25


class Start(NamedTuple):
    """The state of the device before a plan's first child."""

    plan: Plan
    mode: str
    free_bytes: int
    other_bytes: int  # the tensors that exist, and the plan's that are not activations
    capacity_bytes: int  # what PyTorch holds, and what it could still get
    driver_frees: int  # how often memory has gone back to the driver


class Fragmentation:
    """What the scheduler asks about a device's allocator. These are the answers for the CPU."""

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
    """One CUDA device's. It only reads the allocator's settings, and only ever empties its cache.

    The aim refuses nothing: an item that cannot keep to it runs on its smallest plan, in segments
    that are made for it.
    """

    def __init__(self, memory: CudaFreeMemory) -> None:
        self._memory = memory
        self._trust = 1.0
        self._shaper: Start | None = None  # for which the cached segments were made
        self._releases_before_replays = False

    def aim_bytes(self, gradient_bytes: int, *, split: bool) -> int | None:
        if self._trust == 1 and self._memory.cache().is_expandable:
            return None
        return int(
            self._trust * self._untried_aim(self._memory.free_bytes(), gradient_bytes, split)
        )

    def prepare(self, plan: Plan, mode: str) -> Start:
        start = self._start(plan, mode)

        def is_within(fraction: float) -> bool:
            most = _share(start.free_bytes, plan.estimate.gradient_bytes, fraction)
            return plan.required_bytes <= self._trust * most

        is_safe = is_within(_IN_ANY_SEGMENTS) or self._memory.cache().is_expandable
        if any(child.replayed for child in plan.children):
            self._releases_before_replays = not is_safe
        if is_safe or (is_within(_IN_FITTING_SEGMENTS) and _fits_after(self._shaper, start)):
            return start
        if self._memory.cache().releasable_bytes >= MIN_GAIN_BYTES:
            torch.cuda.empty_cache()
        self._shaper = self._start(plan, mode)
        return self._shaper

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
        self._shaper = None

    def _untried_aim(self, free_bytes: int, gradient_bytes: int, split: bool) -> float:
        """The aim before any miss. A split's children differ in size, and share their segments."""
        if self._memory.cache().is_expandable:
            return free_bytes
        return _share(
            free_bytes, gradient_bytes, _IN_ANY_SEGMENTS if split else _IN_FITTING_SEGMENTS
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


def _fits_after(shaper: Start | None, start: Start) -> bool:
    """Whether the segments that were made for `shaper` are still there, and suit `start`'s plan."""
    if shaper is None or (shaper.mode, shaper.driver_frees) != (start.mode, start.driver_frees):
        return False
    if start.other_bytes > shaper.other_bytes + _CROWDED * start.free_bytes:
        return False
    earlier, children = shaper.plan.children, start.plan.children
    return len(earlier) == len(children) and all(
        (old.key, old.replayed) == (new.key, new.replayed) and old.tree.rows >= new.tree.rows
        for old, new in zip(earlier, children, strict=True)
    )
