"""Tensors in which a model's forward keeps count, such as a router's tokens for each expert.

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
from trainer_rank.utils.patching import Patch
from trainer_rank.utils.torch_internals import buffer_table

Function = Callable[..., Any]


class Place(NamedTuple):
    """Where a model keeps a tensor. It outlives a call, and so holds no part of the model."""

    module: int  # the index among all of the model's modules
    name: str
    is_buffer: bool  # or else a plain attribute

    def namespace(self, modules: Sequence[nn.Module]) -> dict[str, Any]:
        module = modules[self.module]
        return buffer_table(module) if self.is_buffer else vars(module)


def places_of_tensors(modules: Sequence[nn.Module]) -> Iterator[tuple[Place, torch.Tensor]]:
    for index, module in enumerate(modules):
        for is_buffer, namespace in (True, buffer_table(module)), (False, vars(module)):
            for name, value in namespace.items():
                if type(value) is torch.Tensor and not value.is_meta:
                    yield Place(index, name, is_buffer), value


class Tallies:
    """A model's tallies. It is false for a model that has none."""

    def __init__(self, modules: Sequence[nn.Module], places: Iterable[Place]) -> None:
        self._slots = [(place.namespace(modules), place.name) for place in places]

    def __bool__(self) -> bool:
        return bool(self._slots)

    def saved(self) -> Callable[[], None]:
        """A function that gives the tallies their present values again."""
        # One that the model makes in its first forward may not be there yet.
        tensors = [namespace.get(name) for namespace, name in self._slots]
        values = [None if tensor is None else tensor.detach().clone() for tensor in tensors]

        def restore() -> None:
            for (namespace, name), tensor, value in zip(self._slots, tensors, values, strict=True):
                if tensor is not None:
                    namespace[name] = tensor
                    tensor.data.copy_(value)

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

    def through_checkpoints(self, checkpoints: Iterable[Patch]) -> list[Patch]:
        """Wraps the checkpoint function that each of these patches sets."""
        return [
            (namespace, name, functools.partial(self._checkpoint, checkpoint))
            for namespace, name, checkpoint in checkpoints
        ]

    def _checkpoint(self, checkpoint: Function, layer: Function, *args: Any, **kwargs: Any) -> Any:
        layer = functools.partial(layer)  # it stays a partial, whose tensors a checkpoint saves
        once = functools.partial(self.counting_once(layer.func), *layer.args, **layer.keywords)
        return checkpoint(once, *args, **kwargs)
