"""TRL's `DPOTrainer` and `KTOTrainer`."""

from typing import Any, ClassVar

import trl
from torch import nn

from trainer_rank.integrations.trl.predicting import PredictingTrainer
from trainer_rank.utils.patching import patched, shadow


class _PreferenceTrainer(PredictingTrainer):
    """Runs the reference before the policy, so that each has the whole budget.

    TRL runs it afterwards, while the policy's activations are alive. But it can also read the
    reference's log-probs from the batch, as it does with `precompute_ref_log_probs`.
    """

    _LABELS_KEY = "input_ids"
    # The batch's keys for what `compute_ref_log_probs` returns.
    _REFERENCE_KEYS: ClassVar[tuple[str, str]]

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's method, within the budget."""
        with self._diverting_calls(only_log_probs=True):
            return super().compute_ref_log_probs(*args, **kwargs)

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's method, on a batch that has the reference's log-probs."""
        if not self.precompute_ref_logps:
            reference = self.model if self.ref_model is None else self.ref_model
            found = self.compute_ref_log_probs(reference, inputs)
            inputs = {**inputs, **dict(zip(self._REFERENCE_KEYS, found, strict=True))}
        with patched([shadow(self, "precompute_ref_logps", True)]):
            return super().compute_loss(model, inputs, *args, **kwargs)


class DPOTrainer(_PreferenceTrainer, trl.DPOTrainer):  # type: ignore[misc]
    """TRL's `DPOTrainer`, which also takes `memory_budget` and `rank_options`."""

    _REFERENCE_KEYS = "ref_chosen_logps", "ref_rejected_logps"


class KTOTrainer(_PreferenceTrainer, trl.KTOTrainer):  # type: ignore[misc]
    """TRL's `KTOTrainer`, which also takes `memory_budget` and `rank_options`."""

    _REFERENCE_KEYS = "ref_logps", "ref_KL_logps"
