"""The file behind `log=`: JSON Lines, one record a micro-batch. docs/files.md describes it."""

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
            with path.open("ab+") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
                if file.read(1) not in (b"", b"\n"):  # a crash cut the last line short
                    file.write(b"\n")

    def begin_call(self) -> int:
        """The number that the records of a new call carry, counted from 0."""
        return next(self._calls)

    def write(self, fields: Mapping[str, object]) -> None:
        if self._path is None:
            return
        record = {"version": VERSION, "writer": self._writer, "time": time.time(), **fields}
        try:
            # One unbuffered append, so that the lines of several processes do not mix.
            with self._path.open("ab", buffering=0) as file:
                file.write(json.dumps(record).encode() + b"\n")
        except OSError as error:
            self._warn(f"The log {self._path} cannot be written ({error.strerror}).")
