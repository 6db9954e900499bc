"""Notices that weights have changed, without a copy of them."""

import bisect
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from trainer_rank.sharding.fsdp2_state import local
from trainer_rank.utils.device import Download
from trainer_rank.utils.precision import concatenate
from trainer_rank.utils.torch_internals import version_counter

_SAMPLES_PER_WEIGHT = 64


class WeightGuard:
    """Tells which parameter has been written to since this guard was made.

    It remembers each parameter's version counter and address. Fused optimizers change neither, so
    it also keeps a few values of each trained parameter. Making a guard and taking a `sample` do
    not wait for the device. Comparing a sample that has not arrived yet does.
    """

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._parameters = parameters
        self._counters = {name: _counter(weight) for name, weight in parameters.items()}
        self._sampled = [
            name
            for name, weight in parameters.items()
            if weight.requires_grad and weight.is_contiguous()
        ]
        self._ends: list[int] = []  # of each parameter's part of a sample, in bytes
        self._first_sample = self.sample()

    def excuse_writes_so_far(self) -> None:
        """Stops watching the counters that have moved, after a forward.

        A parametrization assigns a weight to itself in every forward, which counts as a write.
        """
        for name in list(self._counted()):
            del self._counters[name]

    def first_counted(self) -> str | None:
        """The name of a parameter whose counter or address has changed, if any has."""
        return next(self._counted(), None)

    def first_changed(self) -> str | None:
        """The name of a parameter whose counter, address or sampled values have changed."""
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

    def _counted(self) -> Iterator[str]:
        for name, old in self._counters.items():
            if _counter(self._parameters[name]) != old:
                yield name


def _counter(parameter: torch.Tensor) -> tuple[int, int]:
    return version_counter(parameter), local(parameter).data_ptr()
