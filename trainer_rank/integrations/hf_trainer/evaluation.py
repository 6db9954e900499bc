"""The stock `prediction_step`'s loss and predictions, within the budget."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from trainer_rank.errors import TrainerRankMemoryError, TrainerRankRuntimeSupportError
from trainer_rank.inputs import ForwardInput
from trainer_rank.integrations.hf_trainer import predictions as parts
from trainer_rank.integrations.hf_trainer.batch import CollatedBatch
from trainer_rank.integrations.hf_trainer.cross_entropy import (
    Terms,
    Total,
    cross_entropy_of,
    summed_loss,
)
from trainer_rank.integrations.hf_trainer.loss_check import StockBehaviour
from trainer_rank.integrations.hf_trainer.predictions import Axis, Predictions, Preprocess
from trainer_rank.integrations.hf_trainer.refusals import REFUSALS, raising_on_every_rank
from trainer_rank.integrations.hf_trainer.row_slices import (
    Rows,
    RowSlices,
    rows_of,
    select,
)
from trainer_rank.integrations.hf_trainer.stock_loss import StockLoss
from trainer_rank.loop.budget import Budget
from trainer_rank.requests import IGNORE


class Evaluation:
    """What the steps of one evaluation loop share.

    Args:
        preprocess: The `Trainer`'s `preprocess_logits_for_metrics`, if the steps are to apply it.
        on_host: Logits that nothing preprocesses may be returned in host memory.
    """

    def __init__(self, preprocess: Preprocess | None = None, *, on_host: bool = False) -> None:
        self.preprocess, self._on_host = preprocess, on_host
        self.row_slices = RowSlices()
        self._apart: dict[Axis, bool] = {}

    def predictions(
        self, like: Tensor, axis: Axis, labels: Tensor | None, limit_bytes: int
    ) -> Predictions:
        """Holds the whole logits, which are `like` this, only if they fit or there is no choice."""
        preprocess = self.preprocess
        if preprocess is None and self._on_host:
            return parts.Assembled(parts.in_host_memory(like), axis, None, labels)
        whole_bytes = like.numel() * (like.itemsize + parts.PREPROCESS_BYTES)
        if preprocess is not None and whole_bytes > limit_bytes:
            if axis not in self._apart:
                has_labels = labels is not None
                self._apart[axis] = parts.treats_parts_apart(preprocess, like, axis, has_labels)
            if self._apart[axis]:
                return parts.PreprocessedInParts(like, axis, preprocess, labels)
        return parts.Assembled(like.new_empty(like.shape), axis, preprocess, labels)


class EvaluationStep:
    """Evaluates one batch in the first of these ways that gives the stock result.

    1. Its sequences go through the `TrainerRank`, as in training. That serves for the loss alone,
       and for the predictions of a flattened batch, which has no padding.
    2. Its rows go through the model's own forward, a few at a time (`row_slices.py`).

    Making a step computes nothing, and raises if neither way can work.
    """

    def __init__(
        self,
        evaluation: Evaluation,
        stock: StockLoss,
        model: nn.Module,
        inputs: Mapping[str, Any],
        *,
        predicts: bool,
        ignore_keys: Sequence[str],
    ) -> None:
        self._evaluation, self._stock, self._model = evaluation, stock, model
        self._inputs = {key: value for key, value in inputs.items() if value is not None}
        self._predicts, self._device = predicts, stock.trainer.args.device
        self._batch: CollatedBatch | None = None
        self.peak_over_budget_bytes: int | None = None
        self.why_over_budget = "The model's own forward ran on as few rows as it could."
        with suppress(*REFUSALS):
            self._batch, self._behaviour = self._read_sequences()
        if self._batch is None:
            with raising_on_every_rank(stock.rank):
                rows_of(self._inputs)
            self._behaviour = stock.behaviour(frozenset(self._inputs))
        others = [key for key in self._behaviour.outputs if key not in ("logits", *ignore_keys)]
        if predicts and others:
            raise TrainerRankRuntimeSupportError(
                "The model's predictions are more than its logits. If those are "
                f"all that you need, pass ignore_keys={[*ignore_keys, *others]}, which train() "
                "calls ignore_keys_for_eval."
            )

    def run(self, width: int) -> tuple[Tensor | None, Any, Tensor | None]:
        """The loss, predictions and labels. Predictions are for logits padded to `width`."""
        trainer, labels = self._stock.trainer, self._inputs.get("labels")
        targets = self._targets()
        terms, predictions = self._compute(targets, width)
        if labels is None:
            return None, predictions, None
        # Counting is a collective, and the stock method counts too. So it comes after all that can
        # be refused, and each process counts once, whichever way it evaluates this batch.
        items = trainer._get_num_items_in_batch([self._inputs], self._device)
        target_count = int((targets != IGNORE).sum())
        weight, count = self._stock.weight_and_count(self._behaviour, target_count, items)
        return weight * terms.loss(count), predictions, labels if self._predicts else None

    def _read_sequences(self) -> tuple[CollatedBatch, StockBehaviour]:
        if not self._predicts:
            return self._stock.read(self._inputs)
        with raising_on_every_rank(self._stock.rank):
            ids = self._inputs.get("input_ids")
            if not isinstance(ids, Tensor) or len(ids) != 1 or "attention_mask" in self._inputs:
                raise ValueError("The batch is not flattened.")
        unlabelled = {"labels": torch.full_like(ids, IGNORE)}
        return self._stock.read(unlabelled | self._inputs, keep_unscored=True)

    def _targets(self) -> Tensor:
        """`[B, T]`: under each token, the one that the stock loss scores after it."""
        if "labels" not in self._inputs:
            return torch.full_like(self._inputs["input_ids"], IGNORE)
        if "shift_labels" in self._inputs and self._stock.smoother is None:
            shifted: Tensor = self._inputs["shift_labels"]
            return shifted
        return pad(self._inputs["labels"][:, 1:], (0, 1), value=IGNORE)

    def _compute(self, targets: Tensor, width: int) -> tuple[Terms, Any]:
        if self._batch is not None:
            with suppress(TrainerRankMemoryError):  # rows then pass the budget, and say so
                if not self._predicts:
                    return self._loss_of_sequences(self._batch), None
                with closing(Budget(self._device, self._stock.rank.memory_budget)) as budget:
                    return self._by_sequences(self._batch, targets, width, budget)
        with closing(Budget(self._device, self._stock.rank.memory_budget)) as budget:
            return self._by_rows(targets, width, budget)

    def _loss_of_sequences(self, batch: CollatedBatch) -> Terms:
        return summed_loss(
            self._stock.rank,
            batch,
            self._stock.objective(self._behaviour),
            device=self._device,
            forward_context=self._stock.trainer.compute_loss_context_manager,
            backward=None,
        )[0]

    def _by_sequences(
        self, batch: CollatedBatch, targets: Tensor, width: int, budget: Budget
    ) -> tuple[Terms, Any]:
        rank, total = self._stock.rank, Total(self._stock.objective(self._behaviour), self._device)
        predictions = self._predictions(1, width, budget)
        fields: dict[str, Any] = {"logits": True}
        requests = [ForwardInput(input_tokens=tokens, **fields) for tokens in batch.tokens]
        try:  # the call reads the budget, of which the predictions may have taken some
            rank.memory_budget = budget.total_bytes and (budget.left_bytes() or 1)
            loop = rank.forward_micro_batches(requests, no_grad=True)
        finally:
            rank.memory_budget = budget.total_bytes

        def take(index: int, output: Any) -> None:
            logits, start = output.logits[None], int(batch.starts[index])
            own = targets.narrow(1, start, logits.shape[1])
            total.add(cross_entropy_of(logits, own, total.objective.smoothing), [])
            predictions.add(start, logits)

        with closing(loop), self._stock.trainer.compute_loss_context_manager():
            for micro_batch in loop:
                for position, index in enumerate(micro_batch.indices):
                    take(index, micro_batch.outputs[position])
                del micro_batch
        result = predictions.result()
        self.peak_over_budget_bytes = budget.take_excess_peak()
        return total.terms, result

    def _by_rows(self, targets: Tensor, width: int, budget: Budget) -> tuple[Terms, Any]:
        rows, behaviour = rows_of(self._inputs), self._behaviour
        total = Total(self._stock.objective(behaviour), self._device)
        predictions = self._predictions(0, width, budget) if self._predicts else None

        def forward(part: Rows) -> Any:
            with self._stock.trainer.compute_loss_context_manager():
                return self._model(**part, return_dict=True)

        def take(span: slice) -> None:
            part = select(rows, span)
            output = forward(part)
            logits, router_logits = output.logits, getattr(output, "router_logits", None) or ()
            del output
            if router_logits and "attention_mask" in part:
                real = part["attention_mask"].flatten() != 0
                router_logits = [layer[real] for layer in router_logits]
            cross_entropy = cross_entropy_of(logits, targets[span], total.objective.smoothing)
            total.add(cross_entropy, router_logits)
            if predictions is not None:
                predictions.add(span.start, logits)

        itemsize = behaviour.logits_dtype.itemsize
        spare_bytes = max(itemsize, 0 if predictions is None else predictions.spare_bytes)
        for span in self._evaluation.row_slices.cut(
            self._stock.rank,
            rows,
            forward,
            limit_bytes=budget.limit_bytes,
            later_row_bytes=width * behaviour.vocabulary * (itemsize + spare_bytes),
            layout=behaviour.layout,
        ):
            take(span)
        result = None if predictions is None else predictions.result()
        self.peak_over_budget_bytes = budget.take_excess_peak()
        return total.terms, result

    def _predictions(self, axis: Axis, width: int, budget: Budget) -> Predictions:
        ids, labels = self._inputs["input_ids"], self._inputs.get("labels")
        if labels is not None:
            labels = pad(labels, (0, width - labels.shape[1]), value=IGNORE)
        like = ids.new_empty((), dtype=self._behaviour.logits_dtype)
        like = like.expand(len(ids), width, self._behaviour.vocabulary)
        used_bytes = budget.used_bytes
        predictions = self._evaluation.predictions(like, axis, labels, budget.limit_bytes())
        if budget.used_bytes > used_bytes:
            self.why_over_budget = (
                "A whole batch's logits had to be on the device. Lower per_device_eval_batch_size, "
                "or pass a preprocess_logits_for_metrics that treats rows apart, as an argmax does."
            )
        return predictions
