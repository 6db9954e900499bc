"""What a classification model does after its head: it returns one position's scores, or all."""

import numpy as np
import torch

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.head.protocol import Transform
from trainer_rank.model.logit_transform import LogitTransforms, RampResponse
from trainer_rank.utils.simulation import has_values
from trainer_rank.utils.transfer import upload


def marked_scores(shape: tuple[int, ...], labels: int, device: torch.device) -> torch.Tensor:
    """Stands in for the head's output, as the ramp does for a vocabulary's."""
    sequences, length = shape
    return upload(_marks(length, labels), device).expand(sequences, length, labels)


def _marks(length: int, labels: int) -> np.ndarray:
    """Each differs from the others, and is changed by any usual activation. The last position's
    do not depend on the length."""
    counts = np.arange(length * labels, dtype=np.float32)[::-1]
    return (-3 - counts).reshape(length, labels)


class Pooling(LogitTransforms):
    """Checks that a position's `scores` are what the model returns for a sequence that ends there.

    So the model may pick the last position, and must leave the values as they are. Only the first
    forward's values are read, which is the self-check's, because that waits for the device.
    """

    _checked = False

    def of(self, response: RampResponse) -> Transform:
        logits = response.logits
        if logits.requires_grad or not (self._checked or self._are_marks(logits)):
            raise TrainerRankRuntimeSupportError(
                f"{self._model_name} does more to its head's output than take the last position's "
                "scores. Take that step out of the model, and do it in your loss."
            )
        self._checked = True
        return Transform()

    def _are_marks(self, logits: torch.Tensor) -> bool:
        found = np.array(logits[0].tolist(), ndmin=2)
        expected = torch.from_numpy(_marks(len(found), self._vocabulary)).to(logits.dtype)
        return np.array_equal(found, expected.tolist()) or not has_values(logits.device)
