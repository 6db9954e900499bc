"""Notices that weights have changed, without a copy of them."""

from collections.abc import Mapping

import torch

from trainer_rank.sharding.fsdp2_state import local

_SAMPLES = 64


class WeightGuard:
    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._parameters = parameters
        self._counters = {name: _counter(p) for name, p in parameters.items()}
        # Fused optimizers do not count their writes, so trained weights are sampled as well.
        self._sampled = [n for n, p in parameters.items() if p.requires_grad and p.is_contiguous()]
        self._samples = self._sample()

    def excuse_writes_so_far(self) -> None:
        """A forward may count as a write: a parametrization sets a weight to itself."""
        counters = self._counters.items()
        self._counters = {n: old for n, old in counters if _counter(self._parameters[n]) == old}

    def first_changed(self) -> str | None:
        counted = (n for n, old in self._counters.items() if _counter(self._parameters[n]) != old)
        samples = zip(self._sampled, self._samples, self._sample(), strict=True)
        return next(counted, None) or next((n for n, old, new in samples if old != new), None)

    @torch.no_grad()
    def _sample(self) -> list[bytes]:
        if not self._sampled:
            return []
        # An odd stride does not stay in one column.
        weights = (local(self._parameters[name]) for name in self._sampled)
        parts = [weight.view(-1)[:: weight.numel() // _SAMPLES | 1] for weight in weights]
        values = torch.cat(parts).cpu().split([len(part) for part in parts])
        return [part.view(torch.uint8).numpy().tobytes() for part in values]


def _counter(parameter: torch.Tensor) -> tuple[int, int]:
    return parameter._version, local(parameter).data_ptr()
