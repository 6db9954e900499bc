"""What differs on a GPU: copies that do not wait for it, its errors, and the simulated card.

Under `scripts/simulate-gpu`, PyTorch's argument checks, workspaces and allocator are real, but
kernels are counted and dropped, and whatever is read back is zero. Only this file learns of that.
No option or environment variable can switch the checks of values off on a real card: the mark is a
symbol of the library that replaces CUDA's runtime, and a process that has loaded it cannot reach
one.
"""

import ctypes
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# CUDA's libraries allocate outside PyTorch. Their failures have no type, only these words.
_LIBRARY_FAILURES = ("_STATUS_ALLOC_FAILED", "CUDA error: out of memory")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed: PyTorch's, or a CUDA library's, which no ledger sees."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    message = str(error) if isinstance(error, RuntimeError) else ""
    return any(words in message for words in _LIBRARY_FAILURES)


def has_values(device: torch.device) -> bool:
    """Whether tensors on `device` hold the results of their kernels."""
    return device.type != "cuda" or not _card_is_simulated()


def simulated_host_free_bytes() -> int | None:
    """What the simulated card's host pretends that it can still pin. It is None on a real one."""
    if not _card_is_simulated():
        return None
    function = ctypes.CDLL(None).simulated_host_free_bytes
    function.restype = ctypes.c_size_t
    return int(function())


@functools.cache
def _card_is_simulated() -> bool:
    return hasattr(ctypes.CDLL(None), "trainer_rank_simulated_card")


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """`array` as a tensor on `device`. On the CPU the two may share their memory.

    A copy from pageable memory may wait for all the work that is queued, even with `non_blocking`.
    So the array is first staged in pinned memory, which PyTorch keeps until the copy has run.
    """
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def untracked_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor on the host, in NumPy's memory, which no budget counts."""
    with torch.inference_mode(False):
        memory = torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8))
        return memory.view(dtype).view(shape)


class Download:
    """The values that some tensors have at this point of the device's work.

    From CUDA they are copied into pinned memory, behind the kernels that are already queued.
    """

    def __init__(self, tensors: Iterable[torch.Tensor], device: torch.device) -> None:
        self._copied: torch.cuda.Event | None = None
        if device.type == "cuda":
            self._arrays = [tensor.to("cpu", non_blocking=True).numpy() for tensor in tensors]
            self._copied = torch.cuda.current_stream(device).record_event()
        else:  # as tensors, they would count against the budget
            self._arrays = [tensor.numpy().copy() for tensor in tensors]

    def has_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def arrays(self) -> list[np.ndarray]:
        """Waits for the copy if it has to, but not for any work that was queued after it."""
        if self._copied is not None and not self.has_arrived():
            self._copied.synchronize()
        return self._arrays
