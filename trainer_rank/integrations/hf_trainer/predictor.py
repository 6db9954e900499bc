"""Gives an evaluation loop the stock predictions, without a whole batch's logits on the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer_rank.inputs import ForwardInput
from trainer_rank.integrations.hf_trainer import predictions as parts
from trainer_rank.integrations.hf_trainer.batch import CollatedBatch
from trainer_rank.integrations.hf_trainer.layout_check import StockLayout
from trainer_rank.integrations.hf_trainer.predictions import Axis, Predictions
from trainer_rank.integrations.hf_trainer.row_slices import Rows, RowSlices, select
from trainer_rank.loop.budget import Budget
from trainer_rank.rank import TrainerRank
from trainer_rank.requests import IGNORE
from trainer_rank.utils.precision import concatenate
from trainer_rank.utils.sizes import format_bytes

if TYPE_CHECKING:
    from transformers import Trainer


class Wanted(NamedTuple):
    """What a batch's predictions are made with."""

    labels: Tensor | None  # for `preprocess_logits_for_metrics`
    width: int  # from `Predictor.agree`


class Part(NamedTuple):
    """What the model gave for some rows of a batch, or for one sequence of a flattened batch."""

    place: tuple[slice, ...]  # in the `[B, T]` tensors
    logits: Tensor
    router_logits: Sequence[Tensor]  # each `[..., experts]`, without padding


class Predictor:
    """Runs batches in parts for one `evaluation_loop`, which goes inside `during_loop()`.

    A step first calls `agree`, and then `by_rows` or `by_sequences`. It returns their result in
    place of the logits.

    Args:
        trainer: The one whose loop this is.
        warn: Is told when a batch passes the budget.
        owns_step: What the step returns goes straight to the loop. The logits are then preprocessed
            here, or else kept in host memory. A subclass's step would expect plain logits.
    """

    def __init__(self, trainer: "Trainer", warn: Callable[[str], None], *, owns_step: bool) -> None:
        self._trainer, self._warn, self._owns_step = trainer, warn, owns_step
        self._device = trainer.args.device
        self._preprocess = trainer.preprocess_logits_for_metrics if owns_step else None
        gathers = trainer.accelerator.num_processes > 1
        self._on_host = owns_step and not gathers and not trainer.args.batch_eval_metrics
        self._row_slices = RowSlices()
        self._apart: dict[Axis, bool] = {}

    @contextmanager
    def during_loop(self) -> Iterator[None]:
        """Undoes what `agree` does to the trainer."""
        trainer, args = self._trainer, self._trainer.args
        before = trainer.preprocess_logits_for_metrics, args.eval_accumulation_steps
        try:
            yield
        finally:
            trainer.preprocess_logits_for_metrics, args.eval_accumulation_steps = before

    def agree(self, width: int | None) -> int | None:
        """The width to which this batch's logits are padded, or `None` to run the stock step.

        Every process calls it for every batch with predictions, with `None` if it needs the stock
        step. The loop gathers what they return, so either all of them preprocess or none does.
        """
        trainer = self._trainer
        if self._preprocess is None:
            if self._owns_step:  # or the loop would keep every batch's logits on the device
                trainer.args.eval_accumulation_steps = trainer.args.eval_accumulation_steps or 1
            return width
        widths = trainer.accelerator.gather(torch.tensor([width or 0], device=self._device))
        width = int(widths.max()) if widths.all() else None
        trainer.preprocess_logits_for_metrics = self._preprocess if width is None else None
        return width

    @torch.no_grad()
    def by_rows(
        self,
        rank: TrainerRank,
        forward: Callable[[Rows], Any],
        rows: Rows,
        layout: StockLayout,
        wanted: Wanted | None,
        observe: Callable[[Part], None] = lambda _: None,
    ) -> Any:
        """Calls `forward`, the model's own, on as many `rows` at a time as fit."""
        count, width = rows["input_ids"].shape

        def take(span: slice) -> None:
            part = select(rows, span)
            output = forward(part)
            logits, router_logits = output.logits, getattr(output, "router_logits", None) or ()
            del output
            if router_logits and "attention_mask" in part:
                real = part["attention_mask"].flatten() != 0
                router_logits = [layer[real] for layer in router_logits]
            observe(Part((span,), logits, router_logits))
            if predictions is not None:
                predictions.add(span.start, 0, logits)

        with closing(Budget(self._device, rank.memory_budget)) as budget:
            predictions, itemsize = None, layout.logits_dtype.itemsize
            spare_bytes = itemsize  # for each logit, which is what `observe` may take
            if wanted is not None:
                predictions = self._predictions([0], count, layout, wanted, budget)
                width, spare_bytes = wanted.width, max(spare_bytes, predictions.spare_bytes)
            holds_logits = budget.used_bytes > count * width * layout.vocabulary
            for span in self._row_slices.cut(
                rank,
                rows,
                forward,
                layout,
                limit_bytes=budget.limit_bytes,
                later_row_bytes=width * layout.vocabulary * (itemsize + spare_bytes),
            ):
                take(span)
            return self._result(predictions, budget, holds_logits)

    @torch.no_grad()
    def by_sequences(
        self,
        rank: TrainerRank,
        batch: CollatedBatch,
        layout: StockLayout,
        wanted: Wanted,
        observe: Callable[[Part], None] = lambda _: None,
        *,
        router_logits: bool = False,
    ) -> Any:
        """For a flattened batch, read with `keep_unscored`. It goes through `rank`."""
        places = [divmod(int(start), batch.width) for start in batch.starts]
        count = places[-1][0] + 1

        def take(group: list[int], outputs: Sequence[Any]) -> None:
            for index, output in zip(group, outputs, strict=True):
                logits = output.logits[None]
                routers = [output.router_logits] if router_logits else []
                observe(Part(parts.place_of(*places[index], logits), logits, routers))
            if len(group) > 1:
                logits = concatenate([output.logits for output in outputs])[None]
            predictions.add(*places[group[0]], logits)

        requests = [
            ForwardInput(input_tokens=tokens, logits=True, router_logits=router_logits)
            for tokens in batch.tokens
        ]
        with closing(Budget(self._device, rank.memory_budget)) as budget:
            axes: list[Axis] = [1] if count == 1 else [1, 0]
            predictions = self._predictions(axes, count, layout, wanted, budget)
            groups = [[index] for index in range(len(requests))]
            if predictions.needs_whole_rows:
                rows = groupby(range(len(requests)), key=lambda index: places[index][0])
                groups = [list(indices) for _, indices in rows]
            items = [[requests[index] for index in group] for group in groups]
            holds_logits = budget.used_bytes > count * wanted.width * layout.vocabulary
            try:  # the call reads the budget, of which the predictions may have taken some
                rank.memory_budget = budget.left_bytes() or budget.total_bytes
                loop = rank.forward_micro_batches(items)
            finally:
                rank.memory_budget = budget.total_bytes
            with closing(loop):
                for micro_batch in loop:
                    for position, index in enumerate(micro_batch.indices):
                        take(groups[index], micro_batch.outputs[position])
                    del micro_batch
            return self._result(predictions, budget, holds_logits)

    def _predictions(
        self, axes: list[Axis], count: int, layout: StockLayout, wanted: Wanted, budget: Budget
    ) -> Predictions:
        """Holds the whole logits on the device only if they fit, or if there is no choice.

        Otherwise they are cut along the first of `axes` that the preprocessing allows.
        """
        preprocess, labels = self._preprocess, wanted.labels
        like = torch.empty((), dtype=layout.logits_dtype, device=self._device)
        like = like.expand(count, wanted.width, layout.vocabulary)
        if preprocess is None:
            whole = parts.in_host_memory(like) if self._on_host else like.new_empty(like.shape)
            return parts.Assembled(whole, None, None)
        if labels is not None:
            labels = pad(labels, (0, wanted.width - labels.shape[1]), value=IGNORE)

        def is_apart(axis: Axis) -> bool:
            if axis not in self._apart:
                has_labels = labels is not None
                self._apart[axis] = parts.treats_parts_apart(preprocess, like, axis, has_labels)
            return self._apart[axis]

        fits = like.numel() * (like.itemsize + parts.PREPROCESS_BYTES) <= budget.limit_bytes()
        if not fits and (count == 1 or is_apart(0)):
            for axis in axes:
                if is_apart(axis):
                    return parts.PreprocessedInParts(like, axis, preprocess, labels)
        return parts.Assembled(like.new_empty(like.shape), preprocess, labels)

    def _result(self, predictions: Predictions | None, budget: Budget, holds_logits: bool) -> Any:
        result = None if predictions is None else predictions.result()
        if (peak_bytes := budget.take_excess_peak()) is not None:
            reason = "The model's own forward ran on as few rows as it could."
            if holds_logits:
                reason = (
                    "A whole batch's logits had to be on the device. Lower "
                    "per_device_eval_batch_size, or pass a preprocess_logits_for_metrics that "
                    "treats rows apart, as an argmax does."
                )
            self._warn(
                f"Evaluation took {format_bytes(peak_bytes)}, which memory_budget does not cover. "
                + reason
            )
        return result
