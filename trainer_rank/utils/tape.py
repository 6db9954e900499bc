"""Records the operations that another library's code does on some tensors, to do them again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from trainer_rank.utils.patching import Args, Function, Interceptor, Kwargs
from trainer_rank.utils.torch_internals import leaves_of, map_leaves, tensors_of

_FLAT = (torch.Tensor, int, float, str, type(None), torch.dtype, torch.device)


@dataclass(frozen=True)
class Traced:
    """Stands for a tensor that a `Tape` follows."""

    number: int


class Operation(NamedTuple):
    function: Function
    arguments: Any  # (args, kwargs), with a `Traced` for each tensor that is followed
    results: Sequence[Traced]
    grad: bool  # whether gradients were on


class Tape(Interceptor):
    """Inside its block, notes each operation on a tensor that it follows, and follows the results.

    It keeps none of those tensors alive, but it does keep the operations' other arguments.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self._names: Any = WeakIdKeyDictionary()
        self._count = 0

    def follow(self, tensors: Iterable[torch.Tensor]) -> list[Traced]:
        """Gives each tensor a new name. One that is changed in place needs that too."""
        names = []
        for tensor in tensors:
            names.append(Traced(self._count))
            self._names[tensor] = names[-1]
            self._count += 1
        return names

    def name(self, value: object) -> Any:
        """A `Traced` for a tensor that is followed, and otherwise the value itself."""
        return self._names.get(value, value) if isinstance(value, torch.Tensor) else value

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        # Switching an adapter makes thousands of calls, which have to pass quickly.
        if all(isinstance(v, _FLAT) and self.name(v) is v for v in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        arguments = map_leaves(self.name, (args, kwargs))
        returned = func(*args, **kwargs)
        if traced_among(arguments):
            self.record(func, arguments, returned)
        return returned

    def record(self, function: Function, arguments: Any, returned: object) -> None:
        results = self.follow(tensors_of(returned))
        self.operations.append(Operation(function, arguments, results, torch.is_grad_enabled()))


def traced_among(arguments: object) -> set[Traced]:
    return {leaf for leaf in leaves_of(arguments) if isinstance(leaf, Traced)}


def leading_to(
    result: Traced, operations: Sequence[Operation]
) -> tuple[list[Operation], set[Traced]]:
    """The operations that `result` comes from, and all the tensors that they involve. The others
    fed a metric or a check."""
    kept, needed = [], {result}
    for operation in reversed(operations):
        if not needed.isdisjoint(operation.results):
            kept.append(operation)
            needed |= traced_among(operation.arguments)
    return kept[::-1], needed


def repeat(operations: Sequence[Operation], values: dict[Traced, torch.Tensor]) -> None:
    """Does the operations again, starting from `values`, and adds their results to those."""

    def resolve(argument: object) -> object:
        return values[argument] if isinstance(argument, Traced) else argument

    for operation in operations:
        args, kwargs = map_leaves(resolve, operation.arguments)
        with torch.set_grad_enabled(operation.grad and torch.is_grad_enabled()):
            returned = operation.function(*args, **kwargs)
        values.update(zip(operation.results, tensors_of(returned), strict=True))
