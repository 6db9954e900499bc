"""Where carried state waits between the chunk that makes it and the chunks that read it.

It stays on the device, or is offloaded to a file or to pinned host memory. Each chunk reads all
that came before it, so the bytes moved grow with the square of a request's length.
"""

import errno
import functools
import os
import tempfile
import weakref
from bisect import bisect_left
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from trainer_rank.utils.sizes import format_bytes

Tensors = tuple[Tensor, ...]


class Store(Protocol):
    """A table of tensors for the chunks of one tree. Dropping the store frees all that it holds.

    Tensors go in and come out on the model's device, contiguous and without a graph.
    """

    def __contains__(self, key: Hashable) -> bool: ...

    def put(self, key: Hashable, tensors: Tensors) -> None:
        """Takes the tensors over, so the caller must not write to them afterwards. If `key` has
        tensors already, these have the same shapes and types, and replace them."""
        ...

    def prefetch(self, key: Hashable) -> None:
        """Says that `get(key)` will follow soon. At most two keys are waiting for that at once."""
        ...

    def get(self, key: Hashable) -> Tensors:
        """A caller that writes to the result must `put` it back."""
        ...

    def drop(self, key: Hashable) -> None: ...


class DeviceStore:
    """Leaves the tensors where they are."""

    def __init__(self) -> None:
        self._tensors: dict[Hashable, Tensors] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._tensors

    def put(self, key: Hashable, tensors: Tensors) -> None:
        self._tensors[key] = tensors

    def prefetch(self, key: Hashable) -> None:
        pass

    def get(self, key: Hashable) -> Tensors:
        return self._tensors[key]

    def drop(self, key: Hashable) -> None:
        del self._tensors[key]


_ENDLESS = 2**62


class _Place(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    spans: list[range]


class _Space:
    """Gives tensors their places in one long run of bytes, such as a file. It holds no data.

    A tensor takes the lowest bytes that are free, in several spans if need be. So nothing is lost
    between tensors, and the run is never longer than the most that it has held at once.
    """

    def __init__(self, page_bytes: int) -> None:
        self._page_bytes = page_bytes
        self._places: dict[Hashable, list[_Place]] = {}
        self._free = [range(_ENDLESS)]  # ascending, and no two of them touch

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def __len__(self) -> int:
        return len(self._places)

    def reserve(self, key: Hashable, tensors: Tensors) -> None:
        """Makes a place for the tensors, unless `key` has one already."""
        if key not in self._places:
            self._places[key] = [
                _Place(tensor.shape, tensor.dtype, self._take(tensor.nbytes)) for tensor in tensors
            ]

    def release(self, key: Hashable) -> None:
        for span in self.spans(key):
            self._give_back(span)
        del self._places[key]

    def spans(self, key: Hashable) -> list[range]:
        return [span for place in self._places[key] for span in place.spans]

    def empty(self, key: Hashable, device: torch.device) -> Tensors:
        """Uninitialised tensors like those of `key`."""
        places = self._places[key]
        return tuple(torch.empty(place.shape, dtype=place.dtype, device=device) for place in places)

    def pieces(self, key: Hashable, tensors: Tensors) -> Iterator[tuple[int, Tensor]]:
        """Views of the tensors' bytes, each with its offset in the run. None crosses a page."""
        for place, tensor in zip(self._places[key], tensors, strict=True):
            assert (tensor.shape, tensor.dtype) == (place.shape, place.dtype)
            data, done = _bytes_of(tensor), 0
            for span in place.spans:
                offset = span.start
                while offset < span.stop:
                    size = min(span.stop - offset, self._page_bytes - offset % self._page_bytes)
                    yield offset, data[done : done + size]
                    offset, done = offset + size, done + size

    def _take(self, nbytes: int) -> list[range]:
        spans = []
        while nbytes:
            lowest = self._free.pop(0)
            spans.append(lowest[:nbytes])
            if len(lowest) > nbytes:
                self._free.insert(0, lowest[nbytes:])
            nbytes -= len(spans[-1])
        return spans

    def _give_back(self, span: range) -> None:
        free, start, stop = self._free, span.start, span.stop
        index = bisect_left(free, start, key=lambda gap: gap.start)
        if free[index].start == stop:
            stop = free.pop(index).stop
        if index and free[index - 1].stop == start:
            index -= 1
            start = free.pop(index).start
        free.insert(index, range(start, stop))


def _bytes_of(tensor: Tensor) -> Tensor:
    assert tensor.is_contiguous()
    # `view(-1)` would keep the stride of a single element, which need not be 1.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


_PIECE_BYTES = 32 * 2**20
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class FileStore:
    """A `Store` in one file that has no name, so the system removes it however the process ends.

    The file is read and written, and never mapped. Its bytes are then no part of the process, and
    the system may cache them for as long as it has memory to spare. A GPU's tensors pass through
    one small pinned buffer, and the host waits for each of those copies.
    """

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._device = folder, device
        self._space = _Space(_PIECE_BYTES)
        self._file_bytes = 0
        self._file: FileIO | None = None  # only while it holds something

    def __contains__(self, key: Hashable) -> bool:
        return key in self._space

    def put(self, key: Hashable, tensors: Tensors) -> None:
        self._space.reserve(key, tensors)
        with self._open_file() as file:
            for offset, piece in self._space.pieces(key, tensors):
                self._write(file, offset, _pinned(piece).copy_(piece) if piece.is_cuda else piece)

    def prefetch(self, key: Hashable) -> None:
        """Has the system read the bytes into its cache, in the background."""
        with self._open_file() as file:
            for span in self._space.spans(key):
                os.posix_fadvise(file, span.start, len(span), os.POSIX_FADV_WILLNEED)

    def get(self, key: Hashable) -> Tensors:
        tensors = self._space.empty(key, self._device)
        with self._open_file() as file:
            for offset, piece in self._space.pieces(key, tensors):
                if piece.is_cuda:
                    piece.copy_(_read(file, offset, _pinned(piece)))
                else:
                    _read(file, offset, piece)
        return tensors

    def drop(self, key: Hashable) -> None:
        self._space.release(key)
        # The loop's variables keep a graph, and so its store, past backward.
        if not self._space and self._file is not None:
            self._file.close()
            self._file, self._file_bytes = None, 0

    def _write(self, file: int, offset: int, source: Tensor) -> None:
        data = source.numpy().data
        while data:
            done = os.pwrite(file, data, offset)
            data, offset = data[done:], offset + done
        self._file_bytes = max(self._file_bytes, offset)

    @contextmanager
    def _open_file(self) -> Iterator[int]:
        """Gives the file's descriptor."""
        if self._file is not None and self._file.closed:
            raise RuntimeError("This graph's offloaded state was lost. Run its forward again.")
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            yield self._file.fileno()
        except OSError as error:
            # A failed backward's graph may live on for long, and must not keep the disk full.
            if self._file is not None:
                self._file.close()
            raise self._explained(error) from None

    def _explained(self, error: OSError) -> OSError:
        problem, cure = "Cannot keep a long request's state", "a folder that works"
        if error.errno in _NO_ROOM:
            problem = f"The disk is full after {format_bytes(self._file_bytes)} of state"
            cure = "a folder with more room, or free some space there"
        return OSError(
            error.errno,
            f"{problem} in the offload folder {self._folder} ({error.strerror}). Give offload= "
            f"{cure}. This step's gradients may be incomplete, so zero them and repeat it.",
        )


def _read(file: int, offset: int, target: Tensor) -> Tensor:
    data = target.numpy().data
    while data:
        done = os.preadv(file, [data], offset)
        if not done:
            raise OSError(errno.EIO, "Part of what was written is missing")
        data, offset = data[done:], offset + done
    return target


def _pinned(like: Tensor) -> Tensor:
    """Always of one size, so that PyTorch's cache needs only one block for all of them."""
    return torch.empty(_PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)[: len(like)]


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
        self._space = _Space(SLAB_BYTES)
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
