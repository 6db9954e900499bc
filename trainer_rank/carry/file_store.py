"""Keeps carried state in a temporary file."""

import errno
import os
import tempfile
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

import torch
from torch import Tensor

from trainer_rank.carry.space import Space
from trainer_rank.carry.store import Tensors
from trainer_rank.utils.sizes import format_bytes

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
        self._space = Space(_PIECE_BYTES)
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
