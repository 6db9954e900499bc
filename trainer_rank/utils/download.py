"""Copies tensors to the host without waiting for the device."""

from collections.abc import Iterable

import numpy as np
import torch


class Download:
    """The values that some tensors have at this point of the device's work.

    From CUDA they are copied into pinned memory, behind the kernels that are already queued.
    """

    def __init__(self, tensors: Iterable[torch.Tensor], device: torch.device) -> None:
        self._copied: torch.cuda.Event | None = None
        if device.type == "cuda":
            self._arrays = [one.to("cpu", non_blocking=True).numpy() for one in tensors]
            self._copied = torch.cuda.current_stream(device).record_event()
        else:  # as tensors, they would count against the budget
            self._arrays = [one.numpy().copy() for one in tensors]

    def has_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def arrays(self) -> list[np.ndarray]:
        """Waits for the copy if it has to, but not for any work that was queued after it."""
        if self._copied is not None and not self.has_arrived():
            self._copied.synchronize()
        return self._arrays
