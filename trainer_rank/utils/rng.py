"""The random state, kept as bytes: as tensors it would count against a budget on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainer_rank.utils.cleanup import Undo


class RandomState:
    """A copy of the state of PyTorch's generators for the CPU and for `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._host = torch.get_rng_state().numpy().tobytes()
        on_cuda = device.type == "cuda"
        self._cuda = torch.cuda.get_rng_state(device).numpy().tobytes() if on_cuda else None

    def same_as(self, other: "RandomState") -> bool:
        return (self._host, self._cuda) == (other._host, other._cuda)

    def restore(self) -> None:
        torch.set_rng_state(_tensor(self._host))
        if self._cuda is not None:
            torch.cuda.set_rng_state(_tensor(self._cuda), self._device)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Sets the saved random state inside the block, and restores the caller's after it."""
        with Undo(RandomState(self._device).restore):
            self.restore()
            yield


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds the device's default generator inside the block, and restores the caller's after it."""
    with Undo(RandomState(device).restore):
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)
        yield


def _tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
