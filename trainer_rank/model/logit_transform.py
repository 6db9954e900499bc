"""Finds what a model does to its head's output, in every forward.

Many models scale their logits, softcap them or cut off the padding of their vocabulary, and the
chunked head has to do the same. So in place of real logits, each forward hands the model's code one
known row, the *ramp*. What comes out shows the transform, even if it has changed since the last.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.head.protocol import Cut, Transform
from trainer_rank.model.logit_trace import LogitTrace
from trainer_rank.utils.simulation import has_values

# The ramp repeats these powers of two, which every floating type holds exactly. The smallest comes
# first and shows the scale. The largest comes next and shows the softcap.
RAMP_VALUES = np.array(
    [sign * 2.0**power for power in (-10, 15, *range(-9, 15)) for sign in (1, -1)], np.float32
)
_SMALLEST, _LARGEST = 0, 2
_LEAST_TOLERANCE = 1e-5
_REMEMBERED_FITS = 64  # a scale that is annealed makes a new one at every step


class RampResponse(NamedTuple):
    """What one forward made of the ramp."""

    logits: torch.Tensor
    trace: LogitTrace


def ramp(values: torch.Tensor, vocabulary: int) -> torch.Tensor:
    """`values` are `RAMP_VALUES` on the model's device. The result is [1, 1, vocabulary]."""
    repeats = vocabulary // len(values) + 1
    return values.repeat(repeats)[:vocabulary].view(1, 1, vocabulary)


class LogitTransforms:
    """Turns each forward's `RampResponse` into the transform for that child's head.

    A fit of a scale and a softcap is kept under the signature of the operations that were traced,
    and is repeated only when they change. Reading a GPU's logits for it would wait for the device,
    so those operations are done again on the host.
    """

    def __init__(self, model_name: str, vocabulary: int) -> None:
        self._model_name, self._vocabulary = model_name, vocabulary
        self._fits: dict[str, Transform] = {}
        # Once some forward has needed a recording, all are planned for the head that can apply one.
        self.needs_recording = False

    def of(self, response: RampResponse) -> Transform:
        logits, trace = response
        if (recording := trace.recording(logits)) is not None:
            self.needs_recording = True
            return recording
        signature = trace.signature(logits)
        if signature in self._fits:
            return self._fits[signature]
        if logits.requires_grad:
            raise TrainerRankRuntimeSupportError(
                f"{self._model_name} applies trained parameters to its head's output by more than "
                "elementwise arithmetic, and they would get no gradient. Take that step out of the "
                "model, and do it in your loss with map_logits() or logits=True."
            )
        is_cut = logits.shape[:-1] == (1, 1) and logits.shape[-1] < self._vocabulary
        cut = Cut(logits.shape[-1], self._vocabulary) if is_cut and signature is not None else None
        if signature is not None and (cut is not None or logits.device.type != "cpu"):
            logits = self._repeated_on_host(response, cut)
        shape = 1, 1, self._vocabulary if cut is None else cut.kept
        transform = _fit(logits) if logits.shape == shape else None
        if transform is None:
            raise TrainerRankRuntimeSupportError(
                f"{self._model_name} does more to its head's output than scale and softcap it, "
                "and cut off its end."
            )
        transform = replace(transform, cut=cut)
        if signature is not None:
            if len(self._fits) == _REMEMBERED_FITS:
                self._fits.clear()
            self._fits[signature] = transform
        return transform

    def _repeated_on_host(self, response: RampResponse, cut: Cut | None) -> torch.Tensor:
        """The ramp repeats, so NaN marks its end here. That shows which part a cut has kept."""
        on_host = ramp(torch.from_numpy(RAMP_VALUES), self._vocabulary)
        if cut is not None:
            on_host[..., cut.kept :] = torch.nan
        try:
            return response.trace.repeat_on_host(on_host, response.logits)
        except NotImplementedError:  # an operator that only a GPU has
            return response.logits


@np.errstate(all="ignore")
def _fit(logits: torch.Tensor) -> Transform | None:
    """The scale and softcap that turn the ramp into `logits`, if there are any.

    It computes in NumPy, so that a forward allocates the same tensors with a fit as without one.
    """
    found = np.array(logits[0, 0].tolist())
    if len(found) <= _LARGEST:
        return None
    if not has_values(logits.device):
        return Transform(1.0)
    given = np.resize(RAMP_VALUES, len(found)).astype(np.float64)
    tolerance = max(_LEAST_TOLERANCE, 2 * torch.finfo(logits.dtype).eps)
    slope, softcap = float(found[_SMALLEST] / given[_SMALLEST]), float(abs(found[_LARGEST]))
    if np.allclose(given * slope, found, rtol=tolerance, atol=0):
        return Transform(slope)
    # A very tight softcap bends the ramp even at its smallest value, which this undoes.
    unbent = float(softcap * np.arctanh(found[_SMALLEST] / softcap) / given[_SMALLEST])
    for scale in (slope, unbent):
        if np.allclose(softcap * np.tanh(given * scale / softcap), found, rtol=tolerance, atol=0):
            return Transform(scale, softcap)
    return None
