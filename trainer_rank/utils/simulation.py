"""The one place where the library learns that its GPU is the simulated card.

Under `scripts/simulate-gpu`, PyTorch's argument checks, workspaces and allocator are real, but
kernels are counted and dropped, and whatever is read back is zero. A check that compares values
still runs there, and is then taken as passed. No option or environment variable can cause that: the
mark is a symbol of the library that replaces CUDA's runtime, and a process that has loaded it
cannot reach a real card.
"""

import ctypes
import functools

import torch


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
