"""Finds the largest count that works, in few tries. Each try costs an estimate of a whole plan."""

from bisect import bisect_left
from collections.abc import Callable

_AIMED_TRIES = 7
_MOST_GROWTH = 8  # from one try to the next, so that no try is much larger than the result


def largest_count(
    works: Callable[[int], bool],
    spare_bytes: Callable[[int], int],
    good: int,
    bad: int,
    guess: int,
) -> int:
    """A count that works, while the next does not. `good` is known to work, and `bad` not to.

    Memory is nearly linear in the count. So after the `guess`, each try aims at where a straight
    line would have no `spare_bytes` left. If a few of those do not settle it, or something other
    than memory is in the way, a plain search takes over.
    """
    first, count = good, guess
    for _ in range(_AIMED_TRIES):
        if bad - good == 1:
            return good
        count = min(max(count, good + 1), bad - 1)
        if works(count):
            good = count
        else:
            bad = count
            if spare_bytes(count) >= 0:
                break
        each_bytes = max(1, (spare_bytes(first) - spare_bytes(count)) / (count - first))
        count = min(count + int(spare_bytes(count) // each_bytes), _MOST_GROWTH * count)

    step = 1
    while good + step < bad and works(good + step):
        good, step = good + step, 2 * step
    untried = range(good + 1, min(good + step, bad))
    return good + bisect_left(untried, True, key=lambda count: not works(count))
