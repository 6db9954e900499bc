import pytest

from simulated_card.launch import environment

_DEFAULT_ALLOCATOR = {"PYTORCH_ALLOC_CONF": "", "PYTORCH_CUDA_ALLOC_CONF": ""}


@pytest.fixture(scope="session")
def simulated_runtime():
    """The environment of a process with two devices of 16 GiB, which have memory but no kernels."""
    devices = {"CUDA_VISIBLE_DEVICES": "0,1", "SIMULATED_CARD_MIB": str(16 * 1024)}
    return environment(drops_kernels=False) | devices | _DEFAULT_ALLOCATOR


@pytest.fixture(scope="session")
def simulated_h100():
    """The environment that `scripts/simulate-gpu` gives: kernels are counted and dropped."""
    return environment(drops_kernels=True) | {"CUDA_VISIBLE_DEVICES": "0"} | _DEFAULT_ALLOCATOR
