"""Watches one micro-batch, from its first child's baseline to the loop's resumption."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from trainer_rank.memory import ledgers


@dataclass(frozen=True)
class ForwardUsage:
    peak_bytes: int
    retained_bytes: int


@dataclass(frozen=True)
class LossUsage:
    """Each figure counts only what was allocated in its own stretch, so freeing older memory (the
    previous batch, or the activations) hides nothing."""

    peak_bytes: int  # the whole micro-batch
    peak_in_backward: bool
    loss_bytes: int  # the loop body's peak until backward first reached an output
    held_bytes: int  # what it held at that moment
    backward_bytes: int  # its peak from then on
    kept_bytes: int  # what it left alive


class MemoryMonitor:
    def __init__(self, device: torch.device, on_backward: Callable[[], None]) -> None:
        self._on_backward = on_backward
        self.forwards: list[ForwardUsage] = []
        self._device = device
        self._whole = ledgers.open_meter(device)
        self._body: ledgers.Meter | None = None
        self._backward: ledgers.Meter | None = None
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
        baseline = self._whole.read().current_bytes
        yield
        after = self._whole.read()
        self.forwards.append(
            ForwardUsage(after.child_peak_bytes - baseline, after.current_bytes - baseline)
        )

    def body_begins(self) -> None:
        self._body = ledgers.open_meter(self._device)

    def backward_begins(self, _gradients: object) -> None:
        """An autograd hook for the outputs. They may outlive the watch."""
        if self._body is not None and self._backward is None and not self._closed:
            self._on_backward()
            self._at_backward = self._body.read()
            self._peak_before_backward = self.peak_bytes
            self._backward = ledgers.open_meter(self._device)

    def read(self) -> LossUsage:
        assert self._body is not None
        body = self._body.read()
        return LossUsage(
            peak_bytes=self.peak_bytes,
            peak_in_backward=self._peak_before_backward not in (None, self.peak_bytes),
            loss_bytes=(self._at_backward or body).own_peak_bytes,
            held_bytes=0 if self._at_backward is None else self._at_backward.own_bytes,
            backward_bytes=0 if self._backward is None else self._backward.read().own_peak_bytes,
            kept_bytes=body.own_bytes,
        )

    def close(self) -> None:
        self._closed = True
        for meter in (self._whole, self._body, self._backward):
            if meter is not None:
                meter.close()
