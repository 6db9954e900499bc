"""Byte counts as people write and read them, and the slices that cut a length to a size."""

import math
import numbers
import re
from collections.abc import Iterator

_PREFIXES = "kmgt"
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_TEXT = re.compile(rf"\s*({_NUMBER})\s*(?:([kmgt])(i?)b|b|bytes?|)\s*", re.IGNORECASE)


def parse_bytes(name: str, value: int | float | str) -> int:
    """A positive number of bytes. `GB` counts in powers of 1000, and `GiB` in powers of 1024."""
    expected = f"{name} must be a positive number of bytes, or text such as '1.5GiB' or '800 MB'"
    if isinstance(value, str):
        match = _TEXT.fullmatch(value)
        if match is None:
            raise ValueError(f"{expected}; found {value!r}")
        number, prefix, binary = match.groups()
        power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
        count = round(float(number) * (1024 if binary else 1000) ** power, 3)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        count = value
    else:
        raise TypeError(f"{expected}; found {type(value).__name__}")
    if not 1 <= count < math.inf:
        raise ValueError(f"{expected}; found {value!r}")
    return int(count)


def format_bytes(count: int) -> str:
    """In the largest binary unit that `count` reaches, as in "1.5 GiB"."""
    for power in range(len(_PREFIXES), 0, -1):
        if abs(count) >= 1024**power:
            return f"{count / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB"
    return f"{count} B"


def format_at_least(nbytes: int) -> str:
    """Rounded up, so that the amount is enough when it is typed in as it is printed."""
    tenth = 1024 ** int(math.log(max(1, nbytes), 1024)) / 10
    return format_bytes(math.ceil(math.ceil(nbytes / tenth) * tenth))


def spans(total: int, step: int) -> Iterator[slice]:
    """Consecutive slices of at most `step` that cover `range(total)`."""
    return (slice(start, min(start + step, total)) for start in range(0, total, step))
