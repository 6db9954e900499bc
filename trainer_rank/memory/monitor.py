"""Measures one micro-batch, from before its first child until the caller's loop body ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from trainer_rank.memory import ledgers
from trainer_rank.utils.torch_internals import call_after_backward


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

    peak_bytes: int  # the whole micro-batch
    reached_backward: bool
    peak_in_backward: bool
    loss_bytes: int  # the loop body's peak until backward first reached an output
    live_at_backward_bytes: int  # what it held at that moment
    backward_bytes: int  # its peak from then on
    live_after_backward_bytes: int  # what it held when backward ended, gradients included
    after_backward_bytes: int  # its peak from then on
    alive_after_body_bytes: int  # what it left alive, parameter gradients included


class MemoryMonitor:
    """Splits a micro-batch's memory into four phases, with one meter opened at the start of each.

    1. The forwards. The runner wraps each in `child()`.
    2. The loss, from `body_begins()`. It includes the loss's own backward.
    3. The model's backward, from the moment that autograd reaches an output.
    4. Whatever follows that backward, such as metrics.
    """

    def __init__(self, device: torch.device, on_backward: Callable[[], None]) -> None:
        self._on_backward = on_backward
        self.forwards: list[ForwardUsage] = []
        self._device = device
        self._whole = ledgers.open_meter(device)
        self._body: ledgers.Meter | None = None
        self._backward: ledgers.Meter | None = None
        self._after_backward: ledgers.Meter | None = None
        self._in_backward, self._live_after_backward_bytes = False, 0
        self._at_backward: ledgers.Reading | None = None
        self._peak_before_backward: int | None = None
        self._closed = False

    @property
    def peak_bytes(self) -> int:
        return self._whole.read().own_peak_bytes

    @property
    def live_bytes(self) -> int:
        return self._whole.read().own_bytes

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
        """An autograd hook for the outputs. They may outlive the monitor."""
        if self._body is None or self._closed or self._in_backward:
            return
        self._in_backward = True
        call_after_backward(self.backward_ends)
        if self._backward is None:
            self._on_backward()
            self._at_backward = self._body.read()
            self._peak_before_backward = self.peak_bytes
            self._backward = ledgers.open_meter(self._device)

    def backward_ends(self) -> None:
        """Starts the last phase, or starts it again if the body has run another backward."""
        if self._body is None or self._backward is None or self._closed:
            return
        if self._after_backward is not None:
            self._after_backward.close()
        self._in_backward, self._live_after_backward_bytes = False, self._body.read().own_bytes
        self._after_backward = ledgers.open_meter(self._device)

    @property
    def backward_has_ended(self) -> bool:
        return self._after_backward is not None and not self._in_backward

    @property
    def allocation_failed(self) -> bool:
        """Whether an allocation has failed since backward began or, before that, in the loss."""
        meter = self._backward or self._body
        return meter is not None and meter.read().failed_peak_bytes > 0

    def read(self, *, with_failure: bool = False) -> LossUsage:
        """`with_failure` counts the allocation that failed, as if it had succeeded."""
        assert self._body is not None
        body, after = self._body.read(), self._after_backward

        def peak(reading: ledgers.Reading) -> int:
            if with_failure and self.allocation_failed:
                return max(reading.own_peak_bytes, reading.failed_peak_bytes)
            return reading.own_peak_bytes

        peak_bytes, at_backward = peak(self._whole.read()), self._at_backward
        return LossUsage(
            peak_bytes=peak_bytes,
            reached_backward=at_backward is not None,
            peak_in_backward=self._peak_before_backward not in (None, peak_bytes),
            loss_bytes=peak(body) if at_backward is None else at_backward.own_peak_bytes,
            live_at_backward_bytes=0 if at_backward is None else at_backward.own_bytes,
            backward_bytes=0 if self._backward is None else peak(self._backward.read()),
            live_after_backward_bytes=self._live_after_backward_bytes,
            after_backward_bytes=0 if after is None else after.read().own_peak_bytes,
            alive_after_body_bytes=body.own_bytes,
        )

    def close(self) -> None:
        self._closed = True
        for meter in (self._whole, self._body, self._backward, self._after_backward):
            if meter is not None:
                meter.close()
