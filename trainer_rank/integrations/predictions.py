"""Gives an evaluation loop the stock predictions, without a whole batch's logits on the device.

A metric may read the logits of padding, and a label may be predicted from padding. A `TrainerRank`
computes no padding, so a padded batch runs through the model's own forward, on as many rows at a
time as fit. Only a flattened batch goes through the rank. Either way the logits come in parts,
which are copied into one tensor, or else are preprocessed as they come.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer_rank.inputs import ForwardInput
from trainer_rank.integrations.batch import CollatedBatch
from trainer_rank.integrations.layout import StockLogits
from trainer_rank.integrations.rows import Rows, RowSlicer, has_rows_without_media, select
from trainer_rank.loop.budget import Budget
from trainer_rank.rank import TrainerRank
from trainer_rank.requests import IGNORE
from trainer_rank.utils.checking import attempt
from trainer_rank.utils.precision import concatenate
from trainer_rank.utils.sizes import format_bytes
from trainer_rank.utils.torch_internals import leaves_of, map_leaves

if TYPE_CHECKING:
    from transformers import Trainer

_Preprocess = Callable[[Tensor, Tensor | None], Any]  # `preprocess_logits_for_metrics`
_Axis = Literal[0, 1]  # along which a batch is cut: between rows, or between the columns of a row

# The room that preprocessing gets for each logit: a copy in float32, and a softmax of the copy.
_PREPROCESS_BYTES = 8
_PADDING_COLUMNS = 16  # that are preprocessed at a time
_SAMPLE_SHAPES = {0: (3, 5), 1: (1, 15)}  # of the made-up batch that is cut along each axis


class Wanted(NamedTuple):
    """What a batch's predictions are made with."""

    labels: Tensor | None  # for `preprocess_logits_for_metrics`
    width: int  # from `Predictor.agree`


class LogitsPart(NamedTuple):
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
        self._trainer, self._warn, self.owns_step = trainer, warn, owns_step
        self._device = trainer.args.device
        self._preprocess = trainer.preprocess_logits_for_metrics if owns_step else None
        gathers = trainer.accelerator.num_processes > 1
        self._on_host = owns_step and not gathers and not trainer.args.batch_eval_metrics
        self._slicer = RowSlicer()
        self._apart: dict[_Axis, bool] = {}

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
            if self.owns_step:  # or the loop would keep every batch's logits on the device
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
        stock: StockLogits,
        wanted: Wanted | None,
        observe: Callable[[LogitsPart], None] = lambda _: None,
    ) -> Any:
        """Calls `forward`, the model's own, on as many `rows` at a time as fit.

        `observe` is given each part of the logits. Without `wanted`, nothing else is made of them.
        """
        count, width = rows["input_ids"].shape

        def take(span: slice) -> None:
            part = select(rows, span)
            output = forward(part)
            logits, router_logits = output.logits, getattr(output, "router_logits", None) or ()
            del output
            if router_logits and "attention_mask" in part:
                real = part["attention_mask"].flatten() != 0
                router_logits = [layer[real] for layer in router_logits]
            observe(LogitsPart((span,), logits, router_logits))
            if predictions is not None:
                predictions.add(span.start, 0, logits)

        with closing(Budget(self._device, rank.memory_budget)) as budget:
            predictions, itemsize = None, stock.dtype.itemsize
            spare_bytes = itemsize  # for each logit, which is what `observe` may take
            if wanted is not None:
                predictions = self._predictions([0], count, stock, wanted, budget)
                width, spare_bytes = wanted.width, max(spare_bytes, predictions.spare_bytes)
            holds_logits = budget.used_bytes > count * width * stock.vocabulary
            later_row_bytes = width * stock.vocabulary * (itemsize + spare_bytes)
            fewest = _fewest_rows(rows, stock)
            if self._trainer.is_fsdp_enabled and has_rows_without_media(rows):
                fewest = count  # a slice of those would not join the encoders' collectives
            for span in self._slicer.slices(forward, rows, budget, rank, fewest, later_row_bytes):
                take(span)
            return self._result(predictions, budget, holds_logits)

    @torch.no_grad()
    def by_sequences(
        self,
        rank: TrainerRank,
        batch: CollatedBatch,
        stock: StockLogits,
        wanted: Wanted,
        observe: Callable[[LogitsPart], None] = lambda _: None,
        *,
        router_logits: bool = False,
    ) -> Any:
        """Runs a flattened batch, which was read with `keep_unscored`, through `rank`."""
        places = [divmod(int(start), batch.width) for start in batch.starts]
        count = places[-1][0] + 1

        def take(group: list[int], outputs: Sequence[Any]) -> None:
            for index, output in zip(group, outputs, strict=True):
                logits = output.logits[None]
                routers = [output.router_logits] if router_logits else []
                observe(LogitsPart(_place_of(*places[index], logits), logits, routers))
            if len(group) > 1:
                logits = concatenate([output.logits for output in outputs])[None]
            predictions.add(*places[group[0]], logits)

        requests = [
            ForwardInput(input_tokens=tokens, logits=True, router_logits=router_logits, media=media)
            for tokens, media in zip(batch.tokens, batch.media, strict=True)
        ]
        with closing(Budget(self._device, rank.memory_budget)) as budget:
            axes: list[_Axis] = [1] if count == 1 else [1, 0]
            predictions = self._predictions(axes, count, stock, wanted, budget)
            groups = [[index] for index in range(len(requests))]
            if predictions.needs_whole_rows:
                rows = groupby(range(len(requests)), key=lambda index: places[index][0])
                groups = [list(indices) for _, indices in rows]
            items = [[requests[index] for index in group] for group in groups]
            holds_logits = budget.used_bytes > count * wanted.width * stock.vocabulary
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
        self, axes: list[_Axis], count: int, stock: StockLogits, wanted: Wanted, budget: Budget
    ) -> "_Predictions":
        """Holds the whole logits on the device only if they fit, or if there is no choice.

        Otherwise they are cut along the first of `axes` that the preprocessing allows.
        """
        preprocess, labels = self._preprocess, wanted.labels
        like = torch.empty((), dtype=stock.dtype, device=self._device)
        like = like.expand(count, wanted.width, stock.vocabulary)
        if preprocess is None:
            whole = _in_host_memory(like) if self._on_host else like.new_empty(like.shape)
            return _Assembled(whole, None, None)
        if labels is not None:
            labels = pad(labels, (0, wanted.width - labels.shape[1]), value=IGNORE)

        def is_apart(axis: _Axis) -> bool:
            if axis not in self._apart:
                has_labels = labels is not None
                self._apart[axis] = _treats_parts_apart(preprocess, like, axis, has_labels)
            return self._apart[axis]

        fits = like.numel() * (like.itemsize + _PREPROCESS_BYTES) <= budget.limit_bytes()
        if not fits and (count == 1 or is_apart(0)):
            for axis in axes:
                if is_apart(axis):
                    return _PreprocessedInParts(like, axis, preprocess, labels)
        return _Assembled(like.new_empty(like.shape), preprocess, labels)

    def _result(
        self, predictions: "_Predictions | None", budget: Budget, holds_logits: bool
    ) -> Any:
        result = None if predictions is None else predictions.result()
        peak_bytes = budget.take_excess_peak()
        if peak_bytes is not None:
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


def _fewest_rows(rows: Rows, stock: StockLogits) -> int:
    """How many rows a slice needs, for each to get the logits that it gets in the whole batch."""
    count, width = len(rows["input_ids"]), rows["input_ids"].shape[1]
    row_starts = set(range(0, count * width, width))
    for key, value in rows.items():
        if key.startswith("cu_seq_lens") and not row_starts <= set(value.tolist()):
            return count  # a sequence runs on into the next row
    if stock.rope_length_limit is not None and "position_ids" in rows:
        lengths = (rows["position_ids"].amax(-1) + 1).clamp(min=stock.rope_length_limit)
        if lengths.min() != lengths.max():  # the longest row sets RoPE's frequencies for all
            return count
    return 2 if stock.treats_one_row_otherwise else 1


class _Assembled:
    """Copies the parts into `whole`, which is preprocessed once."""

    spare_bytes = 0
    needs_whole_rows = False

    def __init__(
        self, whole: Tensor, preprocess: _Preprocess | None, labels: Tensor | None
    ) -> None:
        self._whole = whole.fill_(IGNORE)
        self._preprocess, self._labels = preprocess, labels

    def add(self, row: int, column: int, logits: Tensor) -> None:
        self._whole[_place_of(row, column, logits)] = logits

    def result(self) -> Any:
        if self._preprocess is None:
            return self._whole
        return self._preprocess(self._whole, self._labels)


class _PreprocessedInParts:
    """Preprocesses each part as it comes, and joins the results.

    `like` has the shape, type and device of the whole logits, and need hold no values.
    `_treats_parts_apart` must hold along `axis`, and between the rows if there are several.
    """

    def __init__(
        self, like: Tensor, axis: _Axis, preprocess: _Preprocess, labels: Tensor | None
    ) -> None:
        self.spare_bytes = _PREPROCESS_BYTES + like.itemsize
        self.needs_whole_rows = axis == 0
        self._like, self._preprocess, self._labels = like, preprocess, labels
        self._parts: defaultdict[int, dict[int, Any]] = defaultdict(dict)  # by row, then column
        self._filled: Counter[int] = Counter()  # each row's columns

    def add(self, row: int, column: int, logits: Tensor) -> None:
        logits = logits.to(self._like.dtype)
        missing = self._like.shape[1] - logits.shape[1]
        if self.needs_whole_rows and missing:
            logits = pad(logits, (0, 0, 0, missing), value=IGNORE)
        labels = None if self._labels is None else self._labels[_place_of(row, column, logits)]
        # A result that is a view would keep all of this part's logits alive.
        self._parts[row][column] = map_leaves(torch.clone, self._preprocess(logits, labels))
        self._filled[row] += logits.shape[1]

    def result(self) -> Any:
        rows = []
        for row, parts in sorted(self._parts.items()):
            for column in range(self._filled[row], self._like.shape[1], _PADDING_COLUMNS):
                padding = self._like[:1, column : column + _PADDING_COLUMNS]
                self.add(row, column, padding.new_full(padding.shape, IGNORE))
            in_order = [parts[column] for column in sorted(parts)]
            rows.append(in_order[0] if self.needs_whole_rows else _joined(in_order, 1))
        return _joined(rows, 0)


# Both take the parts of a batch's `[B, T, V]` logits in any order, each with the row and column at
# which it begins. A part is whole rows, or some columns of one row. `spare_bytes` is what `add`
# needs for each logit. The result may be wider than the batch, because the `Trainer` pads every
# process's logits to one width, with -100, before it preprocesses them.
_Predictions = _Assembled | _PreprocessedInParts


def _place_of(row: int, column: int, logits: Tensor) -> tuple[slice, slice]:
    """Where a part that begins at this row and column lies in the batch's `[B, T]` tensors."""
    return slice(row, row + logits.shape[0]), slice(column, column + logits.shape[1])


def _treats_parts_apart(
    preprocess: _Preprocess, like: Tensor, axis: _Axis, has_labels: bool
) -> bool:
    """Whether `preprocess` gives for a made-up batch what it gives for two parts of it, joined."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(*_SAMPLE_SHAPES[axis], like.shape[-1], generator=generator).to(like)
    # Some labels are predicted rightly, with or without a shift, and some are ignored.
    likeliest = logits.argmax(-1)
    order = torch.arange(likeliest.numel(), device=like.device).view_as(likeliest)
    labels = likeliest.where(order % 3 == 0, likeliest.roll(1)).masked_fill(order % 7 == 0, IGNORE)

    def of(start: int, end: int) -> Any:
        part_logits = logits.narrow(axis, start, end - start).clone()
        part_labels = labels.narrow(axis, start, end - start).clone()
        return preprocess(part_logits, part_labels if has_labels else None)

    def trial() -> None:
        size = logits.shape[axis]
        parts = [of(0, size // 3), of(size // 3, size)]
        torch.testing.assert_close(_joined(parts, axis), of(0, size), equal_nan=True)

    return attempt(trial) is None  # a fault in `preprocess` shows again on the real batch


def _in_host_memory(like: Tensor) -> Tensor:
    """An empty tensor in a NumPy array's memory, where the `Trainer` keeps all its predictions."""
    memory = np.empty(math.prod(like.shape) * like.itemsize, np.uint8)
    return torch.from_numpy(memory).view(like.dtype).view(like.shape)


def _joined(parts: list[Any], axis: _Axis) -> Any:
    """Concatenates tensors, or the tensors in the same places of nested tuples and dicts."""
    joined = (concatenate(leaves, axis) for leaves in zip(*map(leaves_of, parts), strict=True))
    return map_leaves(lambda _: next(joined), parts[0])
