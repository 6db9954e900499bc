"""Measures the bytes that are requested for tensors, straight from the allocator.

`PeakTracker` is the public way to do so. `MemoryMonitor` is ours, for one micro-batch: from before
its first child until the caller's loop body ends.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from trainer_rank.memory import ledgers
from trainer_rank.utils.torch_internals import backward_keeps_graph, call_after_backward


class PeakTracker:
    """Measures one device's tensor memory from its creation, relative to the level at that moment.

    Trackers nest and overlap in any order, see every thread, and stay readable after they close.
    They never synchronise the device, and neither read nor reset PyTorch's own peak counters.
    """

    def __init__(self, device: torch.device | str | int) -> None:
        resolved = ledgers.resolve(device)
        self._requested = ledgers.open_meter(resolved)
        self._reserved = None
        if resolved.type == "cuda":
            self._reserved = ledgers.open_meter(resolved, reserved=True)

    @property
    def current_bytes(self) -> int:
        """Negative once more has been freed than allocated."""
        return self._requested.read().current_bytes

    @property
    def peak_bytes(self) -> int:
        return self._requested.read().peak_bytes

    @property
    def child_peak_bytes(self) -> int:
        """The highest `current_bytes` since the last `reset_child()`."""
        return self._requested.read().child_peak_bytes

    @property
    def peak_reserved_bytes(self) -> int | None:
        """The peak of what the CUDA caching allocator holds. `None` on the CPU."""
        return None if self._reserved is None else self._reserved.read().peak_bytes

    def reset_child(self) -> None:
        """Restarts `child_peak_bytes` from `current_bytes`. `peak_bytes` keeps its maximum."""
        self._requested.reset_child()

    def close(self) -> None:
        self._requested.close()
        if self._reserved is not None:
            self._reserved.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"PeakTracker(current_bytes={self.current_bytes}, peak_bytes={self.peak_bytes})"


@dataclass(frozen=True)
class ForwardUsage:
    """What one child's forward took, above the level at which it began. The tensors of other
    threads, such as a data loader's, are not the model's and are left out."""

    peak_bytes: int
    retained_bytes: int


@dataclass(frozen=True)
class LossUsage:
    """What the caller's loop body took.

    Each figure counts only the blocks allocated in its own phase. Freeing older memory, such as
    the previous outputs or the activations, therefore cannot hide a peak.
    """

    peak_bytes: int  # of the whole micro-batch
    loss_bytes: int  # the loop body's peak until backward first reached an output
    alive_after_body_bytes: int  # what it left alive, parameter gradients included
    reached_backward: bool = False
    live_at_backward_bytes: int = 0  # what the body held when backward reached an output
    backward_bytes: int = 0  # its peak from then until backward ended
    whole_peak_in_backward_bytes: int = 0  # the micro-batch's peak by then, if backward set it
    live_after_backward_bytes: int = 0  # what it held when backward ended, gradients included
    after_backward_bytes: int = 0  # its peak from then on
    backward_count: int = 0  # how many backwards reached an output
    retains_graph: bool = False  # whether one of them retained its graph


class _Moment(NamedTuple):
    """The readings at the start or the end of backward."""

    whole: ledgers.Reading
    body: ledgers.Reading
    backward: ledgers.Reading


class MemoryMonitor:
    """Splits a micro-batch's memory into four phases, with one meter opened at the start of each.

    1. The forwards. The runner wraps each in `child()`.
    2. The loss, from `body_begins()`. It includes the loss's own backward.
    3. The model's backward, from the moment that autograd reaches an output. If the body runs
       several backwards, this lasts until the last has ended.
    4. The rest of the body, such as metrics.

    An error in a `for` loop's body never enters the generator, so only the meters can tell that the
    body ran out of memory. They see PyTorch's allocations, and not those of a library like cuBLAS.
    """

    def __init__(self, device: torch.device, on_backward: Callable[[], None]) -> None:
        self.forwards: list[ForwardUsage] = []
        self._device, self._on_backward = device, on_backward
        self._whole = ledgers.open_meter(device)
        self._body: ledgers.Meter | None = None
        self._backward: ledgers.Meter | None = None
        self._after_backward: ledgers.Meter | None = None
        self._start: _Moment | None = None  # of the first backward
        self._end: _Moment | None = None  # of the last one, unless another is running
        self._backward_count = 0
        self._retains_graph = False
        self._refusals = 0
        self._failures_before_phase = 0
        self._closed = False

    @property
    def peak_bytes(self) -> int:
        return self._whole.read().own_peak_bytes

    @property
    def live_bytes(self) -> int:
        return self._whole.read().own_bytes

    @property
    def failed_peak_bytes(self) -> int:
        """The level that the latest failed allocation would have led to, or 0."""
        return self._whole.read().failed_peak_bytes

    @property
    def body_has_begun(self) -> bool:
        return self._body is not None

    @property
    def backward_has_ended(self) -> bool:
        return self._end is not None

    @property
    def allocation_failed(self) -> bool:
        """Whether the loop body has failed to get memory in the phase that it is in now. It has
        recovered from an earlier failure, or a library has made do with less."""
        return self._failures() > self._failures_before_phase

    def note_refusal(self) -> None:
        """Counts a refused call in the loop body as a failed allocation."""
        self._refusals += 1

    @contextmanager
    def child(self) -> Iterator[None]:
        self._whole.reset_child()
        before = self._whole.read()
        yield
        after = self._whole.read()
        baseline = before.current_bytes - before.other_threads_bytes
        peak_bytes = after.child_peak_bytes - after.other_threads_child_peak_bytes - baseline
        retained_bytes = after.current_bytes - after.other_threads_bytes - baseline
        self.forwards.append(ForwardUsage(peak_bytes, retained_bytes))

    def body_begins(self) -> None:
        self._body = ledgers.open_meter(self._device)

    def backward_begins(self, _gradients: object) -> None:
        """An autograd hook for each of the outputs, which may outlive the monitor."""
        is_running = self._start is not None and self._end is None
        if self._body is None or self._closed or is_running:
            return
        self._backward_count += 1
        self._retains_graph |= backward_keeps_graph()
        # Queued from a callback, it comes after those that free what this backward did not reach.
        call_after_backward(lambda: call_after_backward(self.backward_ends))
        self._end, self._failures_before_phase = None, self._failures()
        if self._start is None:
            self._on_backward()
            self._backward = ledgers.open_meter(self._device)
            self._start = self._now()

    def backward_ends(self) -> None:
        if self._start is None or self._closed:
            return
        if self._after_backward is not None:
            self._after_backward.close()
        self._end, self._after_backward = self._now(), ledgers.open_meter(self._device)
        self._failures_before_phase = self._failures()

    def read(self, *, with_failure: bool = False) -> LossUsage:
        """`with_failure` counts the allocation that failed, as if it had succeeded."""
        assert self._body is not None

        def peak(reading: ledgers.Reading) -> int:
            if with_failure and self.allocation_failed:
                return max(reading.own_peak_bytes, reading.failed_peak_bytes)
            return reading.own_peak_bytes

        body, peak_bytes = self._body.read(), peak(self._whole.read())
        if self._start is None:
            return LossUsage(peak_bytes, peak(body), body.own_bytes)
        start, end = self._start, self._end or self._now()
        backward_set_the_peak = peak(end.whole) > start.whole.own_peak_bytes
        after = self._after_backward if self.backward_has_ended else None
        return LossUsage(
            peak_bytes=peak_bytes,
            loss_bytes=start.body.own_peak_bytes,
            alive_after_body_bytes=body.own_bytes,
            reached_backward=True,
            live_at_backward_bytes=start.body.own_bytes,
            backward_bytes=peak(end.backward),
            whole_peak_in_backward_bytes=peak(end.whole) if backward_set_the_peak else 0,
            live_after_backward_bytes=end.body.own_bytes,
            after_backward_bytes=0 if after is None else after.read().own_peak_bytes,
            backward_count=self._backward_count,
            retains_graph=self._retains_graph,
        )

    def close(self) -> None:
        self._closed = True
        for meter in (self._whole, self._body, self._backward, self._after_backward):
            if meter is not None:
                meter.close()

    def _failures(self) -> int:
        """The body's meter was opened on the loop's thread, so it sees no other thread's."""
        return 0 if self._body is None else self._body.read().failures + self._refusals

    def _now(self) -> _Moment:
        assert self._body is not None and self._backward is not None
        return _Moment(self._whole.read(), self._body.read(), self._backward.read())
