"""Tells an empty iterable from one that was used up.

Both yield nothing, and a used-up one that passed for empty would silently train on nothing. Most
of Python's own iterators can show that they have never been read. Any other iterator that yields
nothing, such as an `itertools.chain`, is refused.
"""

import inspect
import operator
from collections.abc import Iterable, Iterator
from typing import Any

# The iterators of lists, tuples and ranges. `__reduce__` gives their position, for pickling.
_SEQUENCE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


class EmptinessCheck:
    """Make it before reading `iterable`, and call `finish` afterwards."""

    def __init__(self, name: str, iterable: Iterable[object]) -> None:
        self._name, self._kind, self._is_unread = name, type(iterable), _is_unread(iterable)

    def finish(self, *, was_empty: bool) -> None:
        if was_empty and not self._is_unread:
            raise ValueError(
                f"{self._name} is a {self._kind.__name__} that yields nothing. It seems to be used "
                "up, perhaps by count_targets() or an earlier call. Make a list of it once and "
                "pass that, since a list can be read twice, and may be empty."
            )


def _is_unread(iterable: Iterable[object]) -> bool:
    """Whether it is known that reading `iterable` starts at its beginning."""
    if not isinstance(iterable, Iterator):
        # It may wrap an iterator, as tqdm does, and give what is left of that as its own length.
        attributes = getattr(iterable, "__dict__", {}).values()
        wrapped = [one for one in attributes if hasattr(type(one), "__length_hint__")]
        return operator.length_hint(iterable, -1) == 0 and all(map(_is_unread, wrapped))
    if inspect.isgenerator(iterable):
        return inspect.getgeneratorstate(iterable) == inspect.GEN_CREATED
    if isinstance(iterable, map | filter | zip):
        _, arguments, *_ = _pickled_form(iterable)
        return all(_is_unread(one) for one in arguments if isinstance(one, Iterator))
    if isinstance(iterable, _SEQUENCE_ITERATORS):
        if operator.length_hint(iterable) > 0:
            return True
        _, (sequence,), *position = _pickled_form(iterable)
        if position == [None]:  # since Python 3.12, a range's iterator moves the range's start
            position = [sequence.start]
        return position == [0]
    return False


def _pickled_form(iterator: Iterator[object]) -> tuple[Any, ...]:
    """A constructor, its arguments, and the state that it is then given, if it has any."""
    return tuple(iterator.__reduce__())
