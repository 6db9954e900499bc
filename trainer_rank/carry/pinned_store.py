"""Keeps a GPU's carried state in pinned host memory, and copies it while the GPU computes."""

import errno
import functools
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from trainer_rank.carry.space import Space
from trainer_rank.carry.store import Tensors
from trainer_rank.utils.sizes import format_bytes

# PyTorch rounds pinned blocks up to a power of two. Tensors are packed into slabs of such a size,
# which wastes nothing, and lets any later store reuse the slabs that PyTorch has cached.
SLAB_BYTES = 64 * 2**20


def whole_slabs(nbytes: int) -> int:
    """The pinned memory that a store takes to hold this much."""
    return -(-nbytes // SLAB_BYTES) * SLAB_BYTES


class _Copy(NamedTuple):
    """Tensors on the device that a side stream may still be reading or writing."""

    tensors: Tensors
    done: torch.cuda.Event
    compute_stream: torch.cuda.Stream

    def finish(self) -> Tensors:
        """Queues the wait after which the model's kernels may use the tensors or their memory."""
        self.compute_stream.wait_event(self.done)
        return self.tensors


class PinnedStore:
    """A `Store` whose copies run on a side stream for each direction. The host never waits.

    Every tensor on the device belongs to the stream that the model computes on. A copy starts
    behind the work that is queued there, and the store holds its tensors until that stream has been
    told to wait for the copy. Their memory can then be reused at once. With `record_stream` it
    could not be until the copy had really run, so a host that ran ahead would fill the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._space = Space(SLAB_BYTES)
        self._slabs: list[Tensor] = []
        self._writing: dict[Hashable, _Copy] = {}  # at most one
        self._fetching: dict[Hashable, _Copy] = {}

    def __del__(self) -> None:
        for copy in (*self._writing.values(), *self._fetching.values()):
            copy.finish()
        slabs.give_back(self._slabs)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._space

    def put(self, key: Hashable, tensors: Tensors) -> None:
        self._finish_copies(key)
        while self._writing:
            self._writing.popitem()[1].finish()
        self._space.reserve(key, tensors)
        self._writing[key] = self._copy(key, tensors, to_host=True)

    def prefetch(self, key: Hashable) -> None:
        if key not in self._fetching:
            self._finish_copies(key)
            tensors = self._space.empty(key, self._device)
            self._fetching[key] = self._copy(key, tensors, to_host=False)

    def get(self, key: Hashable) -> Tensors:
        self.prefetch(key)
        return self._fetching.pop(key).finish()

    def drop(self, key: Hashable) -> None:
        self._finish_copies(key)
        self._space.release(key)
        if not self._space:  # the loop's variables keep a graph, and so its store, past backward
            slabs.give_back(self._slabs)

    def _finish_copies(self, key: Hashable) -> None:
        """Puts every later copy behind those that are under way for `key`."""
        for copies in (self._writing, self._fetching):
            if key in copies:
                copies.pop(key).finish()

    def _copy(self, key: Hashable, tensors: Tensors, *, to_host: bool) -> _Copy:
        pieces = self._space.pieces(key, tensors)
        pairs = [(piece, self._on_host(offset, piece.nbytes)) for offset, piece in pieces]
        compute_stream = torch.cuda.current_stream(self._device)
        side_stream = _side_stream(compute_stream.device, to_host)
        side_stream.wait_stream(compute_stream)
        with torch.cuda.stream(side_stream):
            for on_device, on_host in pairs:
                target, source = (on_host, on_device) if to_host else (on_device, on_host)
                target.copy_(source, non_blocking=True)
        return _Copy(tensors, side_stream.record_event(), compute_stream)

    def _on_host(self, offset: int, nbytes: int) -> Tensor:
        index, start = divmod(offset, SLAB_BYTES)
        while len(self._slabs) <= index:
            self._slabs.append(slabs.take())
        return self._slabs[index][start : start + nbytes]


class _Slabs:
    """Counts the slabs of the whole process, as PyTorch has one cache of pinned memory for it."""

    def __init__(self) -> None:
        self.in_use = 0
        self._addresses: set[int] = set()

    def take(self) -> Tensor:
        try:
            slab = torch.empty(SLAB_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            # PyTorch's error would be taken for the device's, and a smaller plan would not help.
            raise OSError(
                errno.ENOMEM,
                f"The host could pin only {format_bytes(self.in_use * SLAB_BYTES)} of a long "
                "request's state. Free some host memory, or give offload= a folder on a disk. This "
                "step's gradients may be incomplete, so zero them and repeat it.",
            ) from None
        self.in_use += 1
        self._addresses.add(slab.data_ptr())
        return slab

    def give_back(self, taken: list[Tensor]) -> None:
        """Empties the list. PyTorch reuses a slab only once the copies that use it have run."""
        self.in_use -= len(taken)
        taken.clear()

    def cached_bytes(self) -> int:
        """Slabs that wait in PyTorch's cache. The host counts them as used, but they are free."""
        if not self._addresses:
            return 0
        # The caller may have emptied that cache.
        pinned_bytes: int = torch.cuda.host_memory_stats()["allocated_bytes.current"]
        slab_bytes = min(len(self._addresses) * SLAB_BYTES, pinned_bytes)
        return max(0, slab_bytes - self.in_use * SLAB_BYTES)


slabs = _Slabs()


@functools.cache
def _side_stream(device: torch.device, to_host: bool) -> torch.cuda.Stream:
    """One for each direction, as the link to the host carries both at once."""
    return torch.cuda.Stream(device)
