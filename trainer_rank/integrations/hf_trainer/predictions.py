"""Makes a batch's predictions from parts of its logits, which need not all be on the device."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer_rank.requests import IGNORE
from trainer_rank.utils.precision import concatenate
from trainer_rank.utils.torch_internals import leaves_of, map_leaves

Preprocess = Callable[[Tensor, Tensor | None], Any]  # `preprocess_logits_for_metrics`
Axis = Literal[0, 1]  # along which a batch is cut: between rows, or between the columns of a row

# What is left for that function, for each logit: a copy in float32, and a softmax of the copy.
PREPROCESS_BYTES = 8
_PADDING_COLUMNS = 16  # that are preprocessed at a time
_SAMPLE_SHAPES = {0: (3, 5), 1: (1, 15)}


class Predictions(Protocol):
    """Takes the parts of a batch's `[B, T, V]` logits, in any order.

    The result may be wider than the batch, because the `Trainer` pads every process's logits to one
    width, with -100, before it preprocesses them.
    """

    spare_bytes: int  # that `add` needs for each logit of a part
    needs_whole_rows: bool

    def add(self, row: int, column: int, logits: Tensor) -> None:
        """`logits` begin at this place. They are whole rows, or some columns of one row."""

    def result(self) -> Any: ...


class Assembled:
    """Copies the parts into `whole`, which is preprocessed once."""

    spare_bytes = 0
    needs_whole_rows = False

    def __init__(self, whole: Tensor, preprocess: Preprocess | None, labels: Tensor | None) -> None:
        self._whole = whole.fill_(IGNORE)
        self._preprocess, self._labels = preprocess, labels

    def add(self, row: int, column: int, logits: Tensor) -> None:
        self._whole[place_of(row, column, logits)] = logits

    def result(self) -> Any:
        if self._preprocess is None:
            return self._whole
        return self._preprocess(self._whole, self._labels)


class PreprocessedInParts:
    """Preprocesses each part as it comes, and joins the results.

    `like` has the shape, type and device of the whole logits, and need hold no values.
    `treats_parts_apart` must hold along `axis`, and between the rows if there are several.
    """

    def __init__(
        self, like: Tensor, axis: Axis, preprocess: Preprocess, labels: Tensor | None
    ) -> None:
        self.spare_bytes = PREPROCESS_BYTES + like.itemsize
        self.needs_whole_rows = axis == 0
        self._like, self._preprocess, self._labels = like, preprocess, labels
        self._parts: defaultdict[int, dict[int, Any]] = defaultdict(dict)  # by row, then column
        self._filled: Counter[int] = Counter()  # each row's columns

    def add(self, row: int, column: int, logits: Tensor) -> None:
        logits = logits.to(self._like.dtype)
        if self.needs_whole_rows and (missing := self._like.shape[1] - logits.shape[1]):
            logits = pad(logits, (0, 0, 0, missing), value=IGNORE)
        labels = None if self._labels is None else self._labels[place_of(row, column, logits)]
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


def place_of(row: int, column: int, logits: Tensor) -> tuple[slice, slice]:
    """Where a part that begins at this row and column lies in the batch's `[B, T]` tensors."""
    return slice(row, row + logits.shape[0]), slice(column, column + logits.shape[1])


def treats_parts_apart(preprocess: Preprocess, like: Tensor, axis: Axis, has_labels: bool) -> bool:
    """Whether `preprocess` gives for a made-up batch what it gives for two parts of it, joined."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(*_SAMPLE_SHAPES[axis], like.shape[-1], generator=generator).to(like)
    # Some labels are predicted rightly, with or without a shift, and some are ignored.
    likeliest = logits.argmax(-1)
    order = torch.arange(likeliest.numel(), device=like.device).view_as(likeliest)
    labels = likeliest.where(order % 3 == 0, likeliest.roll(1)).masked_fill(order % 7 == 0, IGNORE)

    def of(start: int, end: int) -> Any:
        part = [one.narrow(axis, start, end - start).clone() for one in (logits, labels)]
        return preprocess(part[0], part[1] if has_labels else None)

    size = logits.shape[axis]
    try:
        parts = [of(0, size // 3), of(size // 3, size)]
        torch.testing.assert_close(_joined(parts, axis), of(0, size), equal_nan=True)
    except Exception:  # if the fault is in `preprocess`, it shows again on the real batch
        return False
    return True


def in_host_memory(like: Tensor) -> Tensor:
    """An empty tensor in a NumPy array's memory, where the `Trainer` keeps all its predictions."""
    memory = np.empty(math.prod(like.shape) * like.itemsize, np.uint8)
    return torch.from_numpy(memory).view(like.dtype).view(like.shape)


def _joined(parts: list[Any], axis: Axis) -> Any:
    """Concatenates tensors, or the tensors in the same places of nested tuples and dicts."""
    joined = (concatenate(leaves, axis) for leaves in zip(*map(leaves_of, parts), strict=True))
    return map_leaves(lambda _: next(joined), parts[0])
