"""Notices that a replay has computed something else than the forward that it repeats."""

from collections.abc import Iterator

import numpy as np
import torch

from trainer_rank.outputs import ForwardOutput, floating_tensors
from trainer_rank.utils.precision import no_autocast

# A CPU repeats a forward exactly. Some GPU kernels add in whatever order their threads finish. In
# 16 bits that can change an expert's choice, so only a gross difference is an error there.
_TOLERANCE = {"cpu": 1e-5, "cuda": 0.1}


class OutputGuard:
    """Keeps a checksum for each row of a forward's results, on the host.

    A replay's gradients are right only if it computes what the forward did. Comparing the results
    finds any cause of a difference: a write through `.data`, a changed buffer or attribute, or a
    forward that keeps state. Making a guard does not wait for the device, but `matches` does.
    """

    def __init__(self, results: object, device: torch.device) -> None:
        self._device = device
        self._checksums = self._checksums_of(results)

    def matches(self, results: object) -> bool:
        checksums = self._checksums_of(results)
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        tolerance = _TOLERANCE[self._device.type]
        return len(checksums) == len(self._checksums) and all(
            _close(new, old, tolerance) for new, old in zip(checksums, self._checksums, strict=True)
        )

    @torch.no_grad()
    def _checksums_of(self, results: object) -> list[np.ndarray]:
        with no_autocast(self._device):
            checksums = [_row_checksums(tensor).float() for tensor in _tensors_in(results)]
        if self._device.type == "cuda":  # the arrays are filled when the device gets there
            return [one.to("cpu", non_blocking=True).numpy() for one in checksums]
        return [one.numpy().copy() for one in checksums]  # a tensor would count against the budget


def _tensors_in(results: object) -> Iterator[torch.Tensor]:
    if isinstance(results, torch.Tensor):
        yield results.detach()
    elif isinstance(results, ForwardOutput):
        yield from map(torch.Tensor.detach, floating_tensors(results))
    elif isinstance(results, tuple | list):
        for part in results:
            yield from _tensors_in(part)


def _row_checksums(tensor: torch.Tensor) -> torch.Tensor:
    """The weights are irregular, because a plain sum is the same for every normalised row."""
    if tensor.ndim == 1:
        return tensor
    weights = torch.arange(tensor.shape[1], dtype=torch.float32, device=tensor.device).cos_()
    return tensor @ weights.to(tensor.dtype)


def _close(new: np.ndarray, old: np.ndarray, tolerance: float) -> bool:
    finite = np.isfinite(old)
    if new.shape != old.shape or not np.array_equal(finite, np.isfinite(new)):
        return False
    new, old = new[finite].astype(np.float64), old[finite].astype(np.float64)
    return bool(np.square(new - old).sum() <= tolerance**2 * np.square(old).sum())
