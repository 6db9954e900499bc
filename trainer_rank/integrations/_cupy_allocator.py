"""A CuPy allocator whose blocks are PyTorch storages. Importing this needs CuPy."""

from collections.abc import Callable
from typing import Any

import cupy
import torch

from trainer_rank.errors import TrainerRankRuntimeSupportError

# PyTorch keeps a stream's handle with its cached blocks, and synchronises on it to unmap them.
# CuPy destroys a stream with its last reference, so every stream that allocates is kept here.
_streams: dict[tuple[int, int], tuple[torch.cuda.Stream, Any]] = {}


class OutOfMemoryError(torch.OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
    """Code that recovers from a full device catches one library's error or the other's."""

    # CuPy's versions of these methods take byte counts, and not a message.
    __init__ = BaseException.__init__
    __reduce__ = BaseException.__reduce__


def install() -> Callable[[], None]:
    """Makes CuPy allocate from PyTorch, and returns a function that undoes that."""
    previous = cupy.cuda.get_allocator()
    if isinstance(previous, _Allocator):
        return lambda: None
    allocator = _Allocator(getattr(previous, "__self__", None))
    cupy.cuda.set_allocator(allocator)
    allocator.drain_old_pool()

    def restore() -> None:
        if cupy.cuda.get_allocator() is allocator:
            cupy.cuda.set_allocator(previous)

    return restore


class _Allocator:
    """What CuPy calls for each block. `old_pool` is the memory pool that CuPy used before."""

    def __init__(self, old_pool: object) -> None:
        self._old_pool = old_pool if isinstance(old_pool, cupy.cuda.MemoryPool) else None

    def __call__(self, nbytes: int) -> Any:
        # Older arrays still return to the old pool when they die, and one draining reaches only
        # the current device. So the pool is drained at every allocation.
        self.drain_old_pool()
        index = cupy.cuda.Device().id
        try:
            with torch.cuda.stream(_current_stream(index)):
                # A storage, unlike a tensor, escapes dispatch modes and deterministic filling.
                storage = torch.UntypedStorage(nbytes, device=torch.device("cuda", index))
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError(f"While allocating for CuPy: {error}") from None
        # The storage frees the block without running Python code, so also at interpreter exit.
        memory = cupy.cuda.UnownedMemory(storage.data_ptr(), nbytes, storage, index)
        return cupy.cuda.MemoryPointer(memory, 0)

    def drain_old_pool(self) -> None:
        if self._old_pool is not None and self._old_pool.free_bytes():
            self._old_pool.free_all_blocks()


def _current_stream(index: int) -> torch.cuda.Stream:
    """CuPy's current stream, as a PyTorch stream.

    The block has to belong to it: once freed, it is safe to reuse only on the stream that used it.
    """
    stream = cupy.cuda.get_current_stream(index)
    if stream.ptr in (0, cupy.cuda.runtime.streamLegacy):
        return torch.cuda.default_stream(index)
    if stream.ptr == cupy.cuda.runtime.streamPerThread:
        raise TrainerRankRuntimeSupportError(
            "CuPy's current stream is the per-thread default stream, which PyTorch's allocator "
            "cannot tell from another thread's. Use a cupy.cuda.Stream(), or unset "
            "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM."
        )
    if (index, stream.ptr) not in _streams:
        _streams[index, stream.ptr] = torch.cuda.ExternalStream(stream.ptr, index), stream
    return _streams[index, stream.ptr][0]
