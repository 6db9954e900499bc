"""Values in which a model's forward keeps count, such as a router's tokens for each expert.

Everything must count once. So a forward that runs again, or that nobody asked for, leaves the
tallies as they were, and a model that counts tokens shares no prefix and gets no padding.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from trainer_rank.utils.cleanup import Undo
from trainer_rank.utils.patching import Function
from trainer_rank.utils.torch_internals import buffer_table, parameter_table

_TABLES: dict[str, Callable[[nn.Module], dict[str, Any]]] = {
    "buffer": buffer_table,
    "parameter": parameter_table,
    "attribute": vars,
}


class TallyPlace(NamedTuple):
    """Where a model keeps a value. It outlives a call, and so holds no part of the model."""

    module: int  # the index among all of the model's modules
    name: str
    kind: str  # "buffer", "parameter" or "attribute"

    def namespace(self, modules: Sequence[nn.Module]) -> dict[str, Any]:
        return _TABLES[self.kind](modules[self.module])


def possible_tallies(modules: Sequence[nn.Module]) -> Iterator[tuple[TallyPlace, Any]]:
    """The modules' own numbers, and their tensors that no optimizer trains."""
    for index, module in enumerate(modules):
        for kind, table in _TABLES.items():
            for name, value in table(module).items():
                if type(value) in (torch.Tensor, nn.Parameter):
                    if not (value.is_meta or (value.requires_grad and value.is_leaf)):
                        yield TallyPlace(index, name, kind), value
                elif type(value) in (int, float):
                    yield TallyPlace(index, name, kind), value


class Tallies:
    """A model's tallies. It is false for a model that has none."""

    def __init__(self, modules: Sequence[nn.Module], places: Iterable[TallyPlace]) -> None:
        self._slots = [(place.namespace(modules), place.name) for place in places]

    def __bool__(self) -> bool:
        return bool(self._slots)

    def saved(self) -> Callable[[], None]:
        """A function that gives the tallies their present values again."""
        # One that the model makes in its first forward may not be there yet.
        kept = [(space, name, space[name]) for space, name in self._slots if name in space]
        contents = [(value, value.detach().clone()) for *_, value in kept if torch.is_tensor(value)]

        def restore() -> None:
            for namespace, name, value in kept:
                namespace[name] = value
            for tensor, values in contents:
                tensor.data.copy_(values)

        return restore

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        with Undo(self.saved()):
            yield

    def counting_once(self, function: Function) -> Function:
        """`function`, of whose calls only the first leaves a mark on the tallies."""
        if not self:
            return function
        has_run = False

        def once(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_run
            if has_run:
                with self.unchanged():
                    return function(*args, **kwargs)
            has_run = True
            return function(*args, **kwargs)

        return once

    def checkpoint(self, checkpoint: Function, layer: Function, *args: Any, **kwargs: Any) -> Any:
        """Calls the `checkpoint` function so that the layer's recomputation does not count."""
        layer = functools.partial(layer)  # it stays a partial, whose tensors a checkpoint saves
        once = functools.partial(self.counting_once(layer.func), *layer.args, **layer.keywords)
        return checkpoint(once, *args, **kwargs)
