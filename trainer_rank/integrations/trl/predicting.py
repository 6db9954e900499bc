"""The logits that SFT, DPO and KTO give to `compute_metrics` and `predict()`, within the budget."""

from contextlib import suppress
from typing import Any, ClassVar

import torch
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.integrations.hf_trainer.batch import CollatedBatch, is_flattened
from trainer_rank.integrations.hf_trainer.predictor import Wanted
from trainer_rank.integrations.hf_trainer.row_slices import rows_of
from trainer_rank.integrations.trl.base import BudgetedTrainer
from trainer_rank.integrations.trl.seam import Diverted
from trainer_rank.requests import IGNORE
from trainer_rank.sharding.protocol import unwrap

_NOT_FOR_LOGITS = ("use_cache", "output_router_logits")
_METHODS_THAT_READ_LOGITS = ("prediction_step", "compute_loss", "_compute_loss")


class PredictingTrainer(BudgetedTrainer):
    """Answers the one plain call of the model that TRL makes for each batch with predictions.

    The `Predictor` runs the batch in parts, and may return the logits already preprocessed.
    A subclass's own step or loss would expect plain logits, so it gets the stock forward.
    """

    # The key of the batch that TRL's `prediction_step` returns as the labels.
    _LABELS_KEY: ClassVar[str]
    __labels: torch.Tensor | None = None  # of the batch that is being evaluated

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the stock loop, with one `Predictor` for all its steps."""
        if any(map(self._is_overridden, _METHODS_THAT_READ_LOGITS)):
            return super().evaluation_loop(*args, **kwargs)
        with self._predicting(owns_step=True):
            return super().evaluation_loop(*args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs TRL's step."""
        self.__labels = inputs.get(self._LABELS_KEY)
        try:
            return super().prediction_step(model, inputs, *args, **kwargs)
        finally:
            self.__labels = None

    def _logits(self, diverted: Diverted) -> Any:
        predictor, labels = self._loop_predictor, self.__labels
        if predictor is None or labels is None:
            return super()._logits(diverted)
        rank, model = self._rank_for(diverted.called), unwrap(diverted.called).module
        given = diverted.keywords
        rows = rows_of({key: one for key, one in given.items() if key not in _NOT_FOR_LOGITS})
        ids = rows["input_ids"]
        width = predictor.agree(ids.shape[1])
        assert width is not None  # every process is here, with a width
        wanted = Wanted(labels.to(ids.device), width)

        def forward(part: dict[str, Any]) -> Any:
            return diverted.usual(**part, use_cache=False)

        # If a sequence does not fit, the rows pass the budget, and the predictor says so.
        with self._running(model), suppress(TrainerRankMemoryError):
            layout = self._layout(rank, model, frozenset(rows))
            if is_flattened(rows):
                unlabelled = {**rows, "labels": torch.full_like(ids, IGNORE)}
                batch = CollatedBatch.read(unlabelled, keep_unscored=True)
                return CausalLMOutput(logits=predictor.by_sequences(rank, batch, layout, wanted))
        return CausalLMOutput(logits=predictor.by_rows(rank, forward, rows, layout, wanted))
