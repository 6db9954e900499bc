"""Holds back a Ctrl-C while stopping would leave other ranks waiting in a collective.

Signal handlers belong to the whole process, and so does the state here.
"""

import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from trainer_rank.utils.cleanup import Undo

_SIGNALS = signal.SIGINT, signal.SIGTERM


@dataclass
class _Holding:
    is_holding: bool = False
    pending: BaseException | None = None


_state = _Holding()


@contextmanager
def held() -> Iterator[None]:
    """Postpones whatever the handlers of SIGINT and SIGTERM raise until the outermost block ends.

    The handlers themselves still run at once. Code that waits in the block must check `is_pending`.
    """
    if _state.is_holding or threading.current_thread() is not threading.main_thread():
        yield  # Python runs handlers only in the main thread
        return
    handlers, wrappers = {}, {}
    for number in _SIGNALS:
        handler = signal.getsignal(number)
        if callable(handler):  # and not the system's default, or ignored
            handlers[number] = handler
            wrappers[number] = functools.partial(_run_handler, handler)

    def restore() -> None:
        _state.is_holding = False
        for number, wrapper in wrappers.items():
            if signal.getsignal(number) is wrapper:  # a handler may have installed another
                signal.signal(number, handlers[number])

    try:
        with Undo(restore):
            for number, wrapper in wrappers.items():
                signal.signal(number, wrapper)
            _state.is_holding = True
            yield
    finally:
        raise_if_pending()


def is_pending() -> bool:
    return _state.pending is not None


def raise_if_pending() -> None:
    interrupt, _state.pending = _state.pending, None
    if interrupt is not None:
        raise interrupt from None


def _run_handler(
    handler: Callable[[int, FrameType | None], object], number: int, frame: FrameType | None
) -> None:
    try:
        handler(number, frame)
    except BaseException as interrupt:
        if not _state.is_holding:
            raise
        _state.pending = interrupt
