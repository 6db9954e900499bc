"""TRL's trainers that learn from a fixed data set: SFT, DPO, KTO and reward models.

Importing this needs TRL, whose classes these derive from.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.integrations.trl.base import Caller, TrlTrainer, stock_trainer
from trainer_rank.integrations.trl.calls import ClassifierCall, ModelCall
from trainer_rank.utils.diverting import Diverted


class SFTTrainer(TrlTrainer, stock_trainer("SFTTrainer")):  # type: ignore[misc]
    """TRL's `SFTTrainer`, which also takes `memory_budget` and `rank_options`."""

    _LABELS_KEY = "labels"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _check_loss(self.args, self.compute_loss_func)  # a further base may have added one

    def _check_arguments(self, given: Mapping[str, Any]) -> None:
        _check_loss(given.get("args"), given.get("compute_loss_func"))
        super()._check_arguments(given)


def _check_loss(args: Any, compute_loss_func: object) -> None:
    """`args` may be absent, or plain `TrainingArguments`."""
    if compute_loss_func is not None:
        raise _needs_logits("compute_loss_func", "Override compute_loss, as TRL advises")
    if getattr(args, "label_smoothing_factor", 0) and getattr(args, "loss_type", "nll") == "nll":
        raise _needs_logits("label_smoothing_factor", "Set it to 0")


def _needs_logits(setting: str, cure: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"With {setting}, TRL trains on a whole batch's logits, and no budget can hold those. "
        f"{cure}, or use the stock trainer."
    )


class _PreferenceTrainer(TrlTrainer):
    """Has the reference's log-probs ready before the policy runs, so each has the whole budget.

    TRL's loss calls the reference while the policy's activations are alive. So the `Update` looks
    ahead just before that loss begins. If a subclass has written that loss or a part of it, the
    calls run when they are made, since it may change the models between them.
    """

    _LABELS_KEY = "input_ids"

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        """Runs TRL's method within the budget."""
        with self._diverting_calls(Caller.TRL_FOR_LOG_PROBS):
            return super().compute_ref_log_probs(*args, **kwargs)

    def _compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs the reference and then TRL's loss. A subclass has edited the batch by this time."""
        loss = super()._compute_loss
        if self._update is None or not loss.__module__.startswith("trl."):
            return loss(model, inputs, *args, **kwargs)
        self._update.look_ahead(inputs)
        with self._diverting_calls(Caller.TRL):
            return loss(model, inputs, *args, **kwargs)


class DPOTrainer(_PreferenceTrainer, stock_trainer("DPOTrainer")):  # type: ignore[misc]
    """TRL's `DPOTrainer`, which also takes `memory_budget` and `rank_options`."""


class KTOTrainer(_PreferenceTrainer, stock_trainer("KTOTrainer")):  # type: ignore[misc]
    """TRL's `KTOTrainer`, which also takes `memory_budget` and `rank_options`."""


class RewardTrainer(TrlTrainer, stock_trainer("RewardTrainer")):  # type: ignore[misc]
    """TRL's `RewardTrainer`, which also takes `memory_budget` and `rank_options`."""

    def _is_for_requests(self, diverted: Diverted) -> bool:
        return True

    def _read(self, model: Any, keywords: Mapping[str, Any], only_log_probs: bool) -> ModelCall:
        return ClassifierCall(model, keywords)
