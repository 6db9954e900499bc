"""Cuts a range into chunks."""

from collections.abc import Iterator


def spans(total: int, step: int) -> Iterator[slice]:
    """Consecutive slices of at most `step` that cover `range(total)`."""
    return (slice(start, min(start + step, total)) for start in range(0, total, step))
