"""Tells the user how long it took to measure their model, which is why a first step is slower."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger("trainer_rank")


class _Stopwatch(threading.local):
    seconds = 0.0  # that have not been reported
    is_running = False
    will_report = False


_stopwatch = _Stopwatch()


@contextmanager
def timing_a_measurement() -> Iterator[None]:
    """Adds the block's time to this thread's next report."""
    was_running, start = _stopwatch.is_running, time.perf_counter()
    try:
        _stopwatch.is_running = True
        yield
    finally:
        _stopwatch.is_running = was_running
    if not was_running:
        _stopwatch.seconds += time.perf_counter() - start


@contextmanager
def reporting_measurements(report: Callable[[str], None] = logger.info) -> Iterator[None]:
    """The outermost such block ends with one line on all the measurements, if there were any."""
    is_inner = _stopwatch.will_report
    try:
        _stopwatch.will_report = True
        yield
    finally:
        _stopwatch.will_report = is_inner
    if _stopwatch.seconds and not is_inner:
        seconds, _stopwatch.seconds = _stopwatch.seconds, 0.0
        report(
            f"trainer_rank took {seconds:.1f} s to check the model and measure its memory. "
            "Later steps reuse the results."
        )
