"""Makes code of the user's show what it would do at sizes, or with values, that it has not met."""

from collections.abc import Callable
from typing import Any

import torch

from trainer_rank.model.users_code import OnUsersCalls

_AWAKE = 0.1
# Reshaping multiplies sizes, and tests them for equality. A threshold needs one of these.
_JUDGING = ("lt", "le", "gt", "ge", "sub", "rsub", "truediv", "rtruediv", "pow")


class AwakeZeros(OnUsersCalls):
    """Gives that code a constant in place of each trained tensor that is still all zeros.

    A steering vector starts so. It would show nothing now, and steer once it has been trained.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_zero: dict[torch.Tensor, bool] = {}

    def on_call(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        is_a_property = getattr(func, "__name__", "") == "__get__"
        return func(*(args if is_a_property else map(self._awake, args)), **kwargs)

    def _awake(self, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf):
            return value
        if value not in self._is_zero:
            self._is_zero[value] = not value.any()
        return value + _AWAKE if self._is_zero[value] else value


class Thresholds(OnUsersCalls):
    """Notices whether that code could act otherwise in a forward of more than these `rows`.

    It could if it compares or scales their number, counts them off, or slices past their end.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows, self.may_have_one = rows, False

        def noting(name: str) -> Callable[..., Any]:
            def method(*operands: Any) -> Any:
                self.may_have_one = True
                return getattr(int, name)(*operands)

            return method

        methods = {f"__{name}__": noting(f"__{name}__") for name in _JUDGING}
        self._marked_rows: int = type("Rows", (int,), methods)(rows)

    def on_call(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **kwargs)
        if name == "arange":
            self.may_have_one |= any(value is self._marked_rows for value in args)
        elif name in ("__getitem__", "__setitem__") and self._rows in args[0].shape:
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            ends = (end for p in parts if isinstance(p, slice) for end in (p.start, p.stop))
            longest_axis = max(args[0].shape)
            self.may_have_one |= any(type(end) is int and abs(end) > longest_axis for end in ends)
        elif isinstance(result, torch.Size):
            return torch.Size(map(self._marked, result))
        return self._marked(result) if name == "size" else result

    def _marked(self, size: int) -> int:
        return self._marked_rows if size == self._rows else size
