"""The model's head and the user's `fn`, joined into one function of some rows."""

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer_rank.head.protocol import Head
from trainer_rank.logit_map.gradient_sums import GradientSums
from trainer_rank.utils.cleanup import Undo
from trainer_rank.utils.precision import autocast_dtype, gradient_mode


@dataclass(frozen=True, eq=False)
class BoundHead:
    """A model's head as it was at the call, so that backward computes the same logits."""

    head: Head  # which applies its own adapter, train mode and transform
    precision: Callable[[], AbstractContextManager[object]]  # the model's own autocast
    sums: GradientSums
    on_backward: Callable[[], float] | None  # see `before_head_backward`

    def begin_backward(self) -> None:
        self.sums.begin_backward(1.0 if self.on_backward is None else self.on_backward())

    def logits(self, hidden: Tensor) -> Tensor:
        with self.precision(), self.sums:
            logits = self.head.logits(hidden.flatten(0, -2))
        return logits.unflatten(0, hidden.shape[:-1]) if hidden.ndim > 2 else logits


class _Running(threading.local):
    function: "RowFunction | None" = None


_running = _Running()


def enclosing_function() -> "RowFunction | None":
    """The function whose `fn` this thread is inside, if there is one."""
    return _running.function


class RowFunction:
    """Computes `fn(logits, *per_row)` for some rows, as it would have at the time of the call.

    It takes and returns tensors with one dimension of rows. `fn` is given as many dimensions as the
    caller passed, so for `[B, T, H]` hidden states it sees `[1, rows, V]` logits.

    `fn` may call `map_logits` itself, as for a teacher's logits. That inner call is already inside
    a chunk, so it runs directly, with a head that is bound once and kept here.
    """

    def __init__(
        self, fn: Callable[..., Tensor], head: BoundHead, row_dimensions: int, device: torch.device
    ) -> None:
        self.device, self.grad = device, torch.is_grad_enabled()
        self._fn, self._head, self._leading = fn, head, (None,) * (row_dimensions - 1)
        self._autocast = autocast_dtype(device)
        self._inner_heads: dict[Hashable, BoundHead] = {}
        self._inner_calls: Iterator[int] = itertools.count()

    @property
    def heads(self) -> list[BoundHead]:
        return [self._head, *self._inner_heads.values()]

    @property
    def under_autocast(self) -> bool:
        return self._autocast is not None

    def __call__(self, operands: Sequence[Tensor]) -> Tensor:
        """`operands` are the hidden states of the rows, and then their part of each `per_row`."""
        outer, self._inner_calls = _running.function, itertools.count()
        with (
            Undo(lambda: setattr(_running, "function", outer)),
            torch.autocast(self.device.type, self._autocast, self._autocast is not None),
            gradient_mode(self.grad),
        ):
            _running.function = self
            # `fn` gets copies, because it runs several times and may write to them.
            hidden, *per_row = (one[self._leading].clone() for one in operands)
            values = self._fn(self._head.logits(hidden), *per_row)
            check_values(values, hidden.shape[:-1])
            return values.flatten(0, len(self._leading))

    def inner_head(self, key: Hashable, bind: Callable[[], BoundHead]) -> BoundHead:
        """The head for the next `map_logits` that `fn` calls. It is the same in every run."""
        key = key, next(self._inner_calls)
        if key not in self._inner_heads:
            self._inner_heads[key] = bind()
        return self._inner_heads[key]

    def prepare_backward(self, result: Tensor) -> None:
        """Tells the heads whenever a backward reaches the `result` of the whole call."""
        heads = self.heads  # the hook must not keep `fn` and all that it closes over alive

        def begin(_gradient: Tensor) -> None:
            for head in heads:
                head.begin_backward()

        result.register_hook(begin)


def check_values(values: object, rows: torch.Size) -> None:
    if not isinstance(values, Tensor):
        raise TypeError(
            f"fn must return one tensor; found {type(values).__name__}. For several values in each "
            "row, return torch.stack(values, dim=-1)."
        )
    if values.shape[: len(rows)] != rows:
        raise ValueError(
            f"fn must return a value for each row. For logits of shape {[*rows, 'V']} it returned "
            f"shape {list(values.shape)}. Reduce only over the vocabulary (dim=-1, or "
            "reduction='none'), and sum over the rows after map_logits."
        )
