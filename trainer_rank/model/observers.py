"""Watches a forward's operations for behaviour that a short sample's results would not show."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _Observer(TorchFunctionMode):
    """Inside its `with` block, `saw` gets every operation of a forward of `rows` rows."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.saw(func, args, result)
        return result

    def saw(self, func: object, args: tuple[Any, ...], result: torch.Tensor) -> None:
        raise NotImplementedError


class RowNumbers(_Observer):
    """Notices when `arange(rows)` is turned into floating-point numbers.

    Such a model takes a token's row for its position, which is wrong in a packed tree. Llama 4 does
    so for a scale that changes only every 8,192 rows.
    """

    def __init__(self, rows: int) -> None:
        super().__init__(rows)
        self.used_as_positions = False
        self._derived: dict[int, torch.Tensor] = {}

    def saw(self, func: object, args: tuple[Any, ...], result: torch.Tensor) -> None:
        one_per_row = result.numel() == self._rows
        if one_per_row and (func is torch.arange or any(id(a) in self._derived for a in args)):
            self._derived[id(result)] = result
            self.used_as_positions |= result.is_floating_point()


class Rounding(_Observer):
    """Notices a sequence being padded to a power of two, as a recurrent layer fills its blocks."""

    chunk_rows = 0

    def saw(self, func: object, args: tuple[Any, ...], result: torch.Tensor) -> None:
        if func is torch.nn.functional.pad:
            for before, after in zip(args[0].shape, result.shape, strict=True):
                if before == self._rows and after.bit_count() == 1:
                    self.chunk_rows = max(self.chunk_rows, after)
