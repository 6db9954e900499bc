"""`PeakTracker`: the bytes requested for tensors, straight from the allocator."""

from typing import Self

import torch

from trainer_rank.memory import ledgers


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
