"""The stock `prediction_step`'s loss and predictions, within the budget."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from trainer_rank.errors import TrainerRankMemoryError, TrainerRankRuntimeSupportError
from trainer_rank.integrations.hf_trainer.batch import CollatedBatch, is_flattened
from trainer_rank.integrations.hf_trainer.cross_entropy import (
    Terms,
    Total,
    cross_entropy_of,
    summed_loss,
)
from trainer_rank.integrations.hf_trainer.loss_check import StockBehaviour
from trainer_rank.integrations.hf_trainer.predictor import Part, Predictor, Wanted
from trainer_rank.integrations.hf_trainer.refusals import REFUSALS, raising_on_every_rank
from trainer_rank.integrations.hf_trainer.row_slices import Rows, rows_of
from trainer_rank.integrations.hf_trainer.stock_loss import StockLoss
from trainer_rank.requests import IGNORE


class EvaluationStep:
    """Evaluates one batch in the first of these ways that gives the stock result.

    1. Its sequences go through the `TrainerRank`, as in training. That serves for the loss alone,
       and for the predictions of a flattened batch, which has no padding.
    2. Its rows go through the model's own forward, a few at a time (`row_slices.py`).

    Making a step computes nothing of the batch, and raises if neither way can work.
    """

    def __init__(
        self,
        stock: StockLoss,
        model: nn.Module,
        inputs: Mapping[str, Any],
        *,
        predicts: bool,
        ignore_keys: Sequence[str],
    ) -> None:
        self._stock, self._model, self._predicts = stock, model, predicts
        self._inputs = {key: value for key, value in inputs.items() if value is not None}
        self._batch: CollatedBatch | None = None
        with suppress(*REFUSALS):
            self._batch, self._behaviour = self._read_sequences()
        if self._batch is None:
            with raising_on_every_rank(stock.rank):
                rows_of(self._inputs)
            self._behaviour = stock.behaviour(frozenset(self._inputs))
        others = [key for key in self._behaviour.outputs if key not in ("logits", *ignore_keys)]
        if predicts and others:
            raise TrainerRankRuntimeSupportError(
                "The model's predictions are more than its logits. If those are all that you "
                f"need, pass ignore_keys={[*ignore_keys, *others]}, which train() calls "
                "ignore_keys_for_eval."
            )
        self._objective = stock.objective(self._behaviour)
        self.width: int = torch.as_tensor(self._inputs["input_ids"]).shape[1]

    def run(
        self, predictor: Predictor, width: int, count_items: Callable[[], Tensor | int | None]
    ) -> tuple[Tensor | None, Any, Tensor | None]:
        """The loss, predictions and labels. `width` is what the processes agreed on."""
        labels, targets = self._inputs.get("labels"), self._targets()
        wanted = Wanted(labels, width) if self._predicts else None
        terms, predictions = self._compute(predictor, wanted, targets)
        if labels is None:
            return None, predictions, None
        # Counting is a collective, and the stock method counts too. So it comes after all that can
        # be refused, and each process counts once, whichever way it evaluates this batch.
        items = count_items()
        target_count = int((targets != IGNORE).sum())
        weight, count = self._stock.weight_and_count(self._behaviour, target_count, items)
        return weight * terms.loss(count), predictions, labels if self._predicts else None

    def _read_sequences(self) -> tuple[CollatedBatch, StockBehaviour]:
        if not self._predicts:
            return self._stock.read(self._inputs)
        with raising_on_every_rank(self._stock.rank):
            if not is_flattened(self._inputs):
                raise ValueError("The batch is not flattened.")
        unlabelled = {"labels": torch.full_like(self._inputs["input_ids"], IGNORE)}
        return self._stock.read(unlabelled | self._inputs, keep_unscored=True)

    def _targets(self) -> Tensor:
        """`[B, T]`: under each token, the one that the stock loss scores after it."""
        if "labels" not in self._inputs:
            return torch.full_like(self._inputs["input_ids"], IGNORE)
        if "shift_labels" in self._inputs and self._stock.smoother is None:
            return torch.as_tensor(self._inputs["shift_labels"])
        return pad(torch.as_tensor(self._inputs["labels"])[:, 1:], (0, 1), value=IGNORE)

    def _compute(
        self, predictor: Predictor, wanted: Wanted | None, targets: Tensor
    ) -> tuple[Terms, Any]:
        trainer, rank, layout = self._stock.trainer, self._stock.rank, self._behaviour.layout

        def scoring(way: Callable[[Callable[[Part], None]], Any]) -> tuple[Terms, Any]:
            def score(part: Part) -> None:
                smoothing = self._objective.smoothing
                cross_entropy = cross_entropy_of(part.logits, targets[part.place], smoothing)
                total.add(cross_entropy, part.router_logits)

            total = Total(self._objective, trainer.args.device)
            predictions = way(score)
            return total.terms, predictions

        # If a sequence does not fit, the rows pass the budget, and the predictor says so.
        with suppress(TrainerRankMemoryError):
            if self._batch is not None and wanted is None:
                return self._loss_of_sequences(self._batch), None
            if self._batch is not None and wanted is not None:
                way = partial(predictor.by_sequences, rank, self._batch, layout, wanted)
                with trainer.compute_loss_context_manager():
                    return scoring(partial(way, router_logits=self._objective.router is not None))
        rows = rows_of(self._inputs)
        return scoring(partial(predictor.by_rows, rank, self._forward, rows, layout, wanted))

    def _loss_of_sequences(self, batch: CollatedBatch) -> Terms:
        trainer = self._stock.trainer
        return summed_loss(
            self._stock.rank,
            batch,
            self._objective,
            device=trainer.args.device,
            forward_context=trainer.compute_loss_context_manager,
            backward=None,
        )[0]

    def _forward(self, rows: Rows) -> Any:
        with self._stock.trainer.compute_loss_context_manager():
            return self._model(**rows, return_dict=True)
