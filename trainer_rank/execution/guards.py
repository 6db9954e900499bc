"""Notices that weights have changed, without a copy of them."""

import bisect
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from trainer_rank.outputs import ForwardOutput, floating_tensors
from trainer_rank.sharding.fsdp2_state import local
from trainer_rank.utils.device import Download
from trainer_rank.utils.precision import concatenate, no_autocast
from trainer_rank.utils.torch_internals import version_counter

# MERGED Notices that a replay has computed something else than the forward that it repeats.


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


_SAMPLES_PER_WEIGHT = 64


class WeightGuard:
    """Tells which parameter has been written to since this guard was made.

    It remembers each parameter's version counter and address. Fused optimizers change neither, so
    it also keeps a few values of each trained parameter. Making a guard and taking a `sample` do
    not wait for the device. Comparing a sample that has not arrived yet does.
    """

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._parameters = parameters
        self._counters = {name: _counter(p) for name, p in parameters.items()}
        self._sampled = [n for n, p in parameters.items() if p.requires_grad and p.is_contiguous()]
        self._ends: list[int] = []  # of each parameter's part of a sample, in bytes
        self._first_sample = self.sample()

    def excuse_writes_so_far(self) -> None:
        """Stops watching the counters that have moved, after a forward.

        A parametrization assigns a weight to itself in every forward, which counts as a write.
        """
        counters = self._counters.items()
        self._counters = {n: old for n, old in counters if _counter(self._parameters[n]) == old}

    def first_counted(self) -> str | None:
        """The name of a parameter whose counter or address has changed, if any has."""
        counters = self._counters.items()
        return next((n for n, old in counters if _counter(self._parameters[n]) != old), None)

    def first_changed(self) -> str | None:
        """The same, or else the name of one whose sampled values have changed."""
        return self.first_counted() or self.first_changed_in(self.sample())

    def first_changed_in(self, sample: Download) -> str | None:
        """The name of a parameter that had other values when `sample` was taken, if any had."""
        if not self._sampled:
            return None
        [old], [new] = self._first_sample.arrays(), sample.arrays()
        if old.shape != new.shape:
            return "A parameter's size or type"
        changed = np.flatnonzero(old != new)
        if not len(changed):
            return None
        return self._sampled[bisect.bisect(self._ends, changed[0])]

    @torch.no_grad()
    def sample(self) -> Download:
        """The bytes of a few values of each trained parameter."""
        if not self._sampled:
            return Download([], torch.device("cpu"))
        # The stride is odd, so that the samples do not all lie in one column.
        weights = (local(self._parameters[name]) for name in self._sampled)
        parts = [
            weight.view(-1)[:: weight.numel() // _SAMPLES_PER_WEIGHT | 1] for weight in weights
        ]
        values = concatenate(parts)
        self._ends = list(itertools.accumulate(len(part) * values.itemsize for part in parts))
        return Download([values.view(torch.uint8)], values.device)


def _counter(parameter: torch.Tensor) -> tuple[int, int]:
    return version_counter(parameter), local(parameter).data_ptr()
