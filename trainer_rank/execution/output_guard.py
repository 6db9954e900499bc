"""Notices that a replay has computed something else than the forward that it repeats."""

from collections.abc import Iterator

import numpy as np
import torch

from trainer_rank.outputs import ForwardOutput, floating_tensors
from trainer_rank.utils.download import Download
from trainer_rank.utils.precision import no_autocast

# A CPU repeats a forward exactly. Some GPU kernels add in whatever order their threads finish. In
# 16 bits that can change an expert's choice, so only a gross difference is an error there.
_TOLERANCE = {"cpu": 1e-5, "cuda": 0.1}


class OutputGuard:
    """Keeps a checksum for each row of a forward's results, on the host.

    A replay's gradients are right only if it computes what the forward did. Comparing the results
    finds any cause of a difference: a write through `.data`, a changed buffer or attribute, or a
    forward that keeps state. Taking checksums does not wait for the device. Comparing some that
    have not arrived yet does.
    """

    def __init__(self, results: object, device: torch.device) -> None:
        self._device = device
        self._expected = self.checksums(results)

    @torch.no_grad()
    def checksums(self, results: object) -> Download:
        with no_autocast(self._device):
            rows = (_row_checksums(tensor).float() for tensor in _tensors_in(results))
            return Download(rows, self._device)

    def matches(self, checksums: Download) -> bool:
        found, expected = checksums.arrays(), self._expected.arrays()
        tolerance = _TOLERANCE[self._device.type]
        return len(found) == len(expected) and all(
            _close(new, old, tolerance) for new, old in zip(found, expected, strict=True)
        )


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
    tensor = tensor.flatten(1)
    weights = torch.arange(tensor.shape[1], dtype=torch.float32, device=tensor.device).cos_()
    return tensor @ weights.to(tensor.dtype)


def _close(new: np.ndarray, old: np.ndarray, tolerance: float) -> bool:
    finite = np.isfinite(old)
    if new.shape != old.shape or not np.array_equal(finite, np.isfinite(new)):
        return False
    new, old = new[finite].astype(np.float64), old[finite].astype(np.float64)
    return bool(np.square(new - old).sum() <= tolerance**2 * np.square(old).sum())
