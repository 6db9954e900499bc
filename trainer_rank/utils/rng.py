"""Saves and restores the random state, and leaves other threads' draws alone where it can.

All threads share the CPU's generator, so setting it back makes the others, such as a data loader's,
draw the same numbers again. It is therefore left alone unless our own work has drawn from it, which
`csrc/draws.h` counts.

A state is kept as bytes: as tensors it would count against a budget on the CPU.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainer_rank import native
from trainer_rank.utils.cleanup import Undo


class _Watch(threading.local):
    handle: int | None = None


_watch = _Watch()
_writes = 0  # how often this file has set the CPU's generator


@contextmanager
def watching_draws() -> Iterator[None]:
    """A `RandomState` that is taken inside the block knows whether this thread has drawn since.
    Any draws that it is meant to undo or to repeat must be made inside the block too."""

    def stop() -> None:
        handle, _watch.handle = _watch.handle, None
        if handle is not None:
            native.extension().stop_watching_draws(handle)

    if _watch.handle is not None:
        yield
        return
    with Undo(stop):
        _watch.handle = native.extension().watch_draws()
        yield


def _own_changes() -> tuple[int, int, int]:
    """This stays the same for as long as only unwatched threads draw from the CPU's generator."""
    return native.extension().watched_draws(), _writes, torch.initial_seed()


class RandomState:
    """A copy of the state of PyTorch's generators for the CPU and for `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._changes = None if _watch.handle is None else _own_changes()
        self._host = _host_state()
        on_cuda = device.type == "cuda"
        self._cuda = torch.cuda.get_rng_state(device).numpy().tobytes() if on_cuda else None

    def same_as(self, other: "RandomState") -> bool:
        """Whether nothing was drawn between the two, except perhaps by another thread."""
        untouched = self._changes is not None and self._changes == other._changes
        return (untouched or self._host == other._host) and self._cuda == other._cuda

    def restore(self) -> None:
        global _writes
        if self._changes != _own_changes():
            _writes += 1
            torch.set_rng_state(_tensor(self._host))
        if self._cuda is not None:
            torch.cuda.set_rng_state(_tensor(self._cuda), self._device)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Sets the saved random state inside the block, and restores the caller's after it."""
        with watching_draws(), Undo(RandomState(self._device).restore):
            self.restore()
            yield


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds the device's default generator inside the block, and restores the caller's after it."""
    global _writes
    with watching_draws(), Undo(RandomState(device).restore):
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        else:
            _writes += 1
            torch.default_generator.manual_seed(seed)
        yield


def _host_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def _tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
