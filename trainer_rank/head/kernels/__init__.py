"""Chooses between the compiled kernels and the reference. A GPU's are checked at first use."""

import functools

import torch

from trainer_rank import native
from trainer_rank.head.kernels import reference
from trainer_rank.head.kernels.check import disagreement
from trainer_rank.head.kernels.protocol import Kernels
from trainer_rank.head.matmul import describe_cpu_matmul
from trainer_rank.native import cuda_kernels
from trainer_rank.utils.messages import warn
from trainer_rank.utils.precision import no_autocast
from trainer_rank.utils.simulation import has_values

__all__ = ["Kernels", "kernels_for", "reference", "status"]

_CUDA_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def kernels_for(device: torch.device, dtype: torch.dtype) -> Kernels:
    """The fastest kernels that work for tiles of `dtype` on `device`."""
    if device.type == "cpu" and dtype == torch.float32:
        native.extension()
        return torch.ops.trainer_rank
    if device.type == "cuda" and dtype in _CUDA_DTYPES:
        return _cuda_kernels(device)
    return reference


def status(device: torch.device | str) -> str:
    """One line for a person: which kernels the head uses on `device`, and why. For a CUDA device
    it builds them if need be, and checks them if there is a GPU."""
    device = torch.device(device)
    if device.type == "cpu":
        native.extension()
        return f"C++ kernels, with {describe_cpu_matmul()}"
    if device.type != "cuda":
        return "PyTorch's operators: there are no kernels for this device"
    problem = cuda_kernels.load(simulated=not has_values(device))
    if problem is None and not torch.cuda.is_available():
        return "CUDA kernels, built but not checked: there is no GPU"
    if device.index is None and problem is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if problem := _problem(device):
        return f"PyTorch's operators: {problem}"
    return "CUDA kernels, checked against PyTorch"


@functools.cache
def _cuda_kernels(device: torch.device) -> Kernels:
    if (problem := _problem(device)) is None:
        return torch.ops.trainer_rank
    warn(f"The head uses PyTorch's operators on {device}, which are slower: {problem}")
    return reference


@functools.cache
def _problem(device: torch.device) -> str | None:
    if problem := cuda_kernels.load(simulated=not has_values(device)):
        return problem
    with torch.no_grad(), no_autocast(torch.device("cpu")):
        for dtype in _CUDA_DTYPES:
            if problem := disagreement(torch.ops.trainer_rank, device, dtype):
                return f"the CUDA kernels {problem}"
    return None
