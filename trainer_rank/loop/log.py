"""The file behind `log=`: JSON Lines, one record a micro-batch. docs/api.md describes it."""

import contextlib
import fcntl
import itertools
import json
import os
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

VERSION = 1


class Log:
    """Appends one record for each micro-batch to a file that several processes may share.

    A write that fails gives a warning, and training goes on. Without a path, it writes nothing.
    """

    def __init__(self, path: Path | None, warn: Callable[[str], None]) -> None:
        self._path, self._warn = path, warn
        self._writer = uuid.uuid4().hex[:12]  # tells restarts and processes apart
        self._calls = itertools.count()
        if path is not None:  # a bad path raises now, and not as a warning hours later
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("ab+").close()

    def begin_call(self) -> int:
        """The number that the records of a new call carry, counted from 0."""
        return next(self._calls)

    def write(self, fields: Mapping[str, object]) -> None:
        if self._path is None:
            return
        record = {"version": VERSION, "writer": self._writer, "time": time.time(), **fields}
        try:
            _append_line(self._path, json.dumps(record).encode())
        except OSError as error:
            self._warn(
                f"The log {self._path} cannot be written ({error.strerror}). Records are lost "
                "until it can be written again."
            )


def _append_line(path: Path, line: bytes) -> None:
    """Appends `line` on a line of its own, or raises.

    A full disk or a crash can leave the last line without its end, in this process or another.
    That line is ended first, or it would spoil this one too.
    """
    with path.open("ab+", buffering=0) as file:
        # The lock keeps other processes from writing between the look and the append, and closing
        # the file releases it. Some network file systems have no locks, and must do without.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
        torn = file.read(1) not in (b"", b"\n")
        unwritten = b"\n" + line + b"\n" if torn else line + b"\n"
        while unwritten:  # after a short write, the next one completes it or raises the cause
            unwritten = unwritten[file.write(unwritten) :]
