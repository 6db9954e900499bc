"""Tells an empty iterable from one that was used up.

Both yield nothing, and a used-up one that passed for empty would silently train on nothing. Most
of Python's own iterators can show whether they have been read. Others, such as `itertools.chain`,
cannot. One of those is refused if this library has read it before, and otherwise gets a warning.
"""

import enum
import inspect
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainer_rank.utils.messages import warn

# The iterators of lists, tuples and ranges. `__reduce__` gives their position, for pickling.
_SEQUENCE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_ADVICE = "Make a list of it once and pass that, since a list can be read twice, and may be empty."

# The latest iterators that were read to their end here, and cannot show that themselves.
_drained: deque[Callable[[], object]] = deque(maxlen=1024)


class _History(enum.IntEnum):
    UNREAD = 0
    UNKNOWN = 1
    READ = 2


class EmptinessCheck:
    """Make it before reading `iterable`, and call `finish` afterwards."""

    def __init__(self, name: str, iterable: Iterable[object]) -> None:
        self._name, self._iterable, self._history = name, iterable, _history(iterable)

    def finish(self, *, was_empty: bool) -> None:
        if self._history is _History.UNREAD:
            return
        if not was_empty:
            _drained.append(_reference(self._iterable))
            return
        found = f"{self._name} is a {type(self._iterable).__name__} that yields nothing."
        if self._history is _History.READ or any(one() is self._iterable for one in _drained):
            cause = "It seems to be used up, perhaps by count_targets() or an earlier call."
            raise ValueError(f"{found} {cause} {_ADVICE}")
        warn(f"{found} It is taken to be empty, but may have been used up. {_ADVICE}")


def _history(iterable: Iterable[object]) -> _History:
    if not isinstance(iterable, Iterator):
        # It may wrap an iterator, as tqdm does, and give what is left of that as its own length.
        attributes = getattr(iterable, "__dict__", {}).values()
        wrapped = [_history(one) for one in attributes if hasattr(type(one), "__length_hint__")]
        is_empty = operator.length_hint(iterable, -1) == 0
        return max([_History.UNREAD if is_empty else _History.UNKNOWN, *wrapped])
    if inspect.isgenerator(iterable):
        is_new = inspect.getgeneratorstate(iterable) == inspect.GEN_CREATED
        return _History.UNREAD if is_new else _History.READ
    if isinstance(iterable, map | filter | zip):
        _, arguments, *_ = _pickled_form(iterable)
        sources = (_history(one) for one in arguments if isinstance(one, Iterator))
        return max(sources, default=_History.UNREAD)
    if isinstance(iterable, _SEQUENCE_ITERATORS):
        if operator.length_hint(iterable) > 0:
            return _History.UNREAD
        _, (sequence,), *position = _pickled_form(iterable)
        if position == [None]:  # since Python 3.12, a range's iterator moves the range's start
            position = [sequence.start]
        return _History.UNREAD if position == [0] else _History.READ
    return _History.UNKNOWN


def _reference(iterable: object) -> Callable[[], object]:
    """itertools' objects allow no weak reference. A spent one holds next to nothing."""
    try:
        return weakref.ref(iterable)
    except TypeError:
        return lambda: iterable


def _pickled_form(iterator: Iterator[object]) -> tuple[Any, ...]:
    """A constructor, its arguments, and the state that it is then given, if it has any."""
    return tuple(iterator.__reduce__())
