"""Memory on the simulated runtime's devices, through PyTorch and behind its back."""

import ctypes
from contextlib import contextmanager

import torch

MIB = 2**20
GIB = 2**30


def block(nbytes, device=0):
    return torch.empty(nbytes, dtype=torch.uint8, device=f"cuda:{device}")


def runtime():
    return ctypes.CDLL("libcuda.so.1")


def physical_bytes(device=0):
    return torch.cuda.mem_get_info(device)[0]


@contextmanager
def outside_torch(nbytes):
    """Holds memory as a library or another process would."""
    pointer = ctypes.c_void_p()
    if runtime().cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(nbytes)):
        raise MemoryError(f"cudaMalloc of {nbytes} bytes failed")
    yield
    runtime().cudaFree(pointer)
