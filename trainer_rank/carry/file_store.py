"""Keeps carried state in a temporary file."""

import errno
import os
import tempfile
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from trainer_rank.carry.space import Space
from trainer_rank.carry.store import Tensors
from trainer_rank.carry.traffic import Traffic
from trainer_rank.utils.sizes import format_bytes

_PIECE_BYTES = 32 * 2**20
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class FileStore:
    """A `Store` in one file that has no name, so the system removes it however the process ends.

    The file is read and written, and never mapped. Its bytes are then no part of the process, and
    the system may cache them for as long as it has memory to spare. A GPU's tensors pass through
    one small pinned buffer, and the host waits for each of those copies.
    """

    def __init__(self, folder: Path, device: torch.device, traffic: Traffic) -> None:
        self._folder, self._device, self._traffic = folder, device, traffic
        self._space = Space(_PIECE_BYTES)
        self._staging: Tensor | None = None
        if device.type == "cuda":
            self._staging = torch.empty(
                _PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True
            )
        self._file_bytes = 0
        try:
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._explained(error) from None
        weakref.finalize(self, self._file.close)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._space

    def put(self, key: Hashable, tensors: Tensors) -> None:
        self._space.reserve(key, tensors)
        with self._using_the_file():
            for offset, piece in self._space.pieces(key, tensors):
                if self._staging is None:
                    self._write(offset, piece)
                else:
                    self._write(offset, self._staging[: len(piece)].copy_(piece))

    def prefetch(self, key: Hashable) -> None:
        """Has the system read the bytes into its cache, in the background."""
        with self._using_the_file():
            for span in self._space.spans(key):
                os.posix_fadvise(self._file.fileno(), span.start, len(span), os.POSIX_FADV_WILLNEED)

    def get(self, key: Hashable) -> Tensors:
        tensors = self._space.empty(key, self._device)
        with self._using_the_file():
            for offset, piece in self._space.pieces(key, tensors):
                if self._staging is None:
                    self._read(offset, piece)
                else:
                    piece.copy_(self._read(offset, self._staging[: len(piece)]))
        return tensors

    def drop(self, key: Hashable) -> None:
        self._space.release(key)
        if not self._space:  # the loop's variables keep a graph, and so its store, past backward
            with self._using_the_file():
                self._file_bytes = self._file.truncate(0)

    def _write(self, offset: int, source: Tensor) -> None:
        data = source.numpy().data
        while data:
            done = os.pwrite(self._file.fileno(), data, offset)
            data, offset = data[done:], offset + done
        self._file_bytes = max(self._file_bytes, offset)
        self._traffic.written_bytes += len(source)

    def _read(self, offset: int, target: Tensor) -> Tensor:
        data = target.numpy().data
        while data:
            done = os.preadv(self._file.fileno(), [data], offset)
            if not done:
                raise OSError(errno.EIO, "Part of what was written is missing")
            data, offset = data[done:], offset + done
        self._traffic.read_bytes += len(target)
        return target

    @contextmanager
    def _using_the_file(self) -> Iterator[None]:
        if self._file.closed:
            raise RuntimeError("This graph's offloaded state was lost. Run its forward again.")
        try:
            yield
        except OSError as error:
            # A failed backward's graph may live on for long, and must not keep the disk full.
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
