"""Notices that the caller's loop body has run out of memory, and adds a note to that error.

An exception in a `for` loop's body never enters the generator, so it cannot be caught here. While
a body runs, `torch.OutOfMemoryError` therefore has a constructor of ours, which does nothing but
report the error and add the note. Its type, message and traceback stay as they are.
"""

import torch

_NOTE = (
    "trainer_rank: the loop body ran out of memory. This has been recorded, in the profile too: "
    "the next call plans smaller micro-batches, or refuses an item that failed alone. This "
    "micro-batch may have added a part of its gradient, so zero the gradients before you try again."
)


class BodyFailure:
    """Watches one loop body, from its creation until `close`."""

    def __init__(self) -> None:
        self.raised = False
        self._closed = False
        _set_watchers([*(one for one in _watchers if not one._closed), self])

    def forget(self) -> None:
        """For a body that has recovered from the error, and goes on to its backward."""
        self.raised = False

    def close(self, *, error_is_coming: bool = False) -> None:
        """Python 3.11 may leave the loop before it constructs the error of a failed allocation.
        With `error_is_coming`, the next error still gets the note."""
        self._closed = True
        if self.raised or not error_is_coming:
            _set_watchers([one for one in _watchers if one is not self])


_watchers: list[BodyFailure] = []


def report_to_open_bodies() -> None:
    """Marks the loop bodies that are running as out of memory. A refused `forward()` inside one,
    such as a teacher's, counts too: a smaller micro-batch would have left it more."""
    for watcher in _watchers:
        watcher.raised = True


def _set_watchers(watchers: list[BodyFailure]) -> None:
    _watchers[:] = watchers
    if watchers:
        torch.OutOfMemoryError.__init__ = _init_with_note  # type: ignore[method-assign,assignment]
    elif vars(torch.OutOfMemoryError).get("__init__") is _init_with_note:
        del torch.OutOfMemoryError.__init__


def _init_with_note(error: torch.OutOfMemoryError, *args: object) -> None:
    RuntimeError.__init__(error, *args)
    error.add_note(_NOTE)
    report_to_open_bodies()
    _set_watchers([one for one in _watchers if not one._closed])
