"""A forward that keeps no activations, and runs again when backward reaches it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from trainer_rank.execution.model import Model

_SAMPLES = 64


def replayed(forward: Callable[[], torch.Tensor], model: Model) -> torch.Tensor:
    parameters = model.parameters
    trained = [name for name, p in parameters.items() if p.requires_grad and p.is_contiguous()]
    first: dict[str, object] = {}

    def checked(_on_device: torch.Tensor) -> torch.Tensor:
        for name, fingerprint in _fingerprints(parameters, trained).items():
            if first.setdefault(name, fingerprint) != fingerprint:
                raise RuntimeError(
                    f"{name} changed between a replayed child's forward and its backward. Run "
                    "backward before the optimizer's step."
                )
        return forward()

    # The argument tells `checkpoint` which device's random state and autocast to put back.
    on_device = torch.empty(0, device=model.device)
    result: torch.Tensor = checkpoint(checked, on_device, use_reentrant=False)
    return result


@torch.no_grad()
def _fingerprints(
    parameters: Mapping[str, torch.Tensor], trained: Sequence[str]
) -> dict[str, object]:
    """Fused optimizers do not count their writes, so trained weights are sampled as well."""
    prints: dict[str, object] = {n: (p._version, p.data_ptr()) for n, p in parameters.items()}
    if trained:
        # An odd stride does not stay in one column.
        samples = [
            parameters[n].view(-1)[:: parameters[n].numel() // _SAMPLES | 1] for n in trained
        ]
        values = torch.cat(samples).double().cpu().numpy()
        parts = np.split(values, np.cumsum([len(sample) for sample in samples[:-1]], dtype=int))
        prints |= {n: (prints[n], part.tobytes()) for n, part in zip(trained, parts, strict=True)}
    return prints
