"""Copies arrays to the device without waiting for it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """`array` as a tensor on `device`. On the CPU the two may share their memory.

    A copy from pageable memory may wait for all the work that is queued, even with `non_blocking`.
    So the array is first staged in pinned memory, which PyTorch keeps until the copy has run.
    """
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)
