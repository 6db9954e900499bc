"""Tells an empty iterable from one that was used up.

Both yield nothing, and a used-up one that passed for empty would silently train on nothing. Python
has no general way to ask an iterator whether it has been read. So an iterable that yields nothing
is accepted only if it could show, before it was read, that it had not been used up.
"""

import inspect
import operator
from collections.abc import Iterable, Iterator
from typing import Any

# The iterators of lists, tuples and ranges. `__reduce__` gives their position, for pickling.
_SEQUENCE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


def may_be_used_up(iterable: Iterable[object]) -> bool:
    """Whether yielding nothing would be suspect. Ask before reading it."""
    if not isinstance(iterable, Iterator):
        # It may wrap an iterator, as tqdm does, and give what is left of that as its own length.
        attributes = getattr(iterable, "__dict__", {}).values()
        wrapped = (one for one in attributes if hasattr(type(one), "__length_hint__"))
        return operator.length_hint(iterable, -1) != 0 or any(map(may_be_used_up, wrapped))
    if inspect.isgenerator(iterable):
        return inspect.getgeneratorstate(iterable) != inspect.GEN_CREATED
    if isinstance(iterable, map | filter | zip):
        _, arguments, *_ = _pickled_form(iterable)
        return any(may_be_used_up(one) for one in arguments if isinstance(one, Iterator))
    if operator.length_hint(iterable) > 0 and type(iterable).__module__ == "builtins":
        return False
    if isinstance(iterable, _SEQUENCE_ITERATORS):
        _, (sequence,), *position = _pickled_form(iterable)
        if position == [None]:  # since Python 3.12, a range's iterator moves the range's start
            position = [sequence.start]
        return position != [0]
    return True


def used_up(name: str, iterable: Iterable[object]) -> ValueError:
    """The error for an iterable that `may_be_used_up`, and then yielded nothing."""
    return ValueError(
        f"{name} is a {type(iterable).__name__} that yields nothing. It seems to be used up, "
        "perhaps by count_targets() or an earlier call. Make a list of it once and pass that, "
        "since a list can be read twice, and may be empty."
    )


def _pickled_form(iterator: Iterator[object]) -> tuple[Any, ...]:
    """A constructor, its arguments, and the state that it is then given, if it has any."""
    return tuple(iterator.__reduce__())
