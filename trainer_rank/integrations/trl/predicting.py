"""The logits that SFT, DPO and KTO give to `compute_metrics` and `predict()`, within the budget."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

from trainer_rank.integrations.hf_trainer.batch import CollatedBatch
from trainer_rank.integrations.hf_trainer.predictor import Predictor, Wanted
from trainer_rank.integrations.hf_trainer.row_slices import rows_of
from trainer_rank.integrations.trl.base import BudgetedTrainer
from trainer_rank.rank import TrainerRank
from trainer_rank.requests import IGNORE

_NOT_FOR_LOGITS = ("use_cache", "output_router_logits")


class PredictingTrainer(BudgetedTrainer):
    """Answers the one plain call of the model that TRL makes for each batch with predictions.

    The mixin's `Predictor` runs the batch in parts, and may return the logits already preprocessed.
    A subclass's own step or loss would expect plain logits, so it gets the stock forward.
    """

    # The key of the batch that TRL's `prediction_step` returns as the labels.
    _LABELS_KEY: ClassVar[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__predictor: Predictor | None = None
        self.__labels: torch.Tensor | None = None
        self.__warned = False
        super().__init__(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the stock loop, with one `Predictor` for all its steps."""
        if self._is_overridden("prediction_step") or self._is_overridden("compute_loss"):
            return super().evaluation_loop(*args, **kwargs)
        predictor = Predictor(self, self.__warn, owns_step=True)
        outer, self.__predictor = self.__predictor, predictor
        try:
            with predictor.during_loop():
                return super().evaluation_loop(*args, **kwargs)
        finally:
            self.__predictor, self.__labels = outer, None

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs TRL's step."""
        self.__labels = inputs.get(self._LABELS_KEY)
        return super().prediction_step(model, inputs, *args, **kwargs)

    def _logits(
        self, rank: TrainerRank, model: Any, usual: Callable[..., Any], given: dict[str, Any]
    ) -> Any:
        predictor, labels = self.__predictor, self.__labels
        if predictor is None or labels is None:
            return super()._logits(rank, model, usual, given)
        rows = rows_of({key: one for key, one in given.items() if key not in _NOT_FOR_LOGITS})
        ids, layout = rows["input_ids"], self._layout(model, frozenset(rows))
        width = predictor.agree(ids.shape[1])
        assert width is not None  # every process is here, with a width
        wanted = Wanted(labels.to(ids.device), width)
        if len(ids) == 1 and "attention_mask" not in rows:  # it is padding-free
            unlabelled = {**rows, "labels": torch.full_like(ids, IGNORE)}
            batch = CollatedBatch.read(unlabelled, keep_unscored=True)
            return CausalLMOutput(logits=predictor.by_sequences(rank, batch, layout, wanted))
        logits = predictor.by_rows(
            rank, lambda part: usual(**part, use_cache=False), rows, layout, wanted
        )
        return CausalLMOutput(logits=logits)

    def __warn(self, message: str) -> None:
        if not self.__warned:  # the message has each batch's own figures
            self.__warned = True
            self._warn_once(message)
