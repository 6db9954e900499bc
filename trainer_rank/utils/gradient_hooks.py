"""Finds the hooks that see a parameter's gradient, and silences them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.autograd.graph import Node

from trainer_rank.utils import torch_internals
from trainer_rank.utils.cleanup import Undo
from trainer_rank.utils.torch_internals import HookTable


def hook_tables(parameter: torch.Tensor, accumulator: Node | None = None) -> list[HookTable]:
    """The tables, if not empty, of the hooks on `parameter` and on its accumulating node."""
    tables = [
        torch_internals.gradient_hooks(parameter),
        torch_internals.post_accumulate_hooks(parameter),
    ]
    if accumulator is not None:
        for register in (accumulator.register_prehook, accumulator.register_hook):
            with register(_do_nothing) as handle:  # a node shows its table only through a handle
                tables.append(handle.hooks_dict_ref() or {})
    return [table for table in tables if table]


def any_listens(tables: Iterable[HookTable]) -> bool:
    """Whether these tables have a hook that is not silenced."""
    return any(hook is not _do_nothing for table in tables for hook in table.values())


@contextmanager
def silenced(tables: Sequence[HookTable]) -> Iterator[None]:
    with Undo(restorer(tables)):
        silence(tables)
        yield


def silence(tables: Sequence[HookTable]) -> None:
    """The hooks keep their places, so that their order and their handles stay valid."""
    for table in tables:
        table.update(dict.fromkeys(table, _do_nothing))


def restorer(tables: Sequence[HookTable]) -> Callable[[], None]:
    """A function that gives these tables their present hooks again."""
    originals = [dict(table) for table in tables]

    def restore() -> None:
        for table, hooks in zip(tables, originals, strict=True):
            table.update({key: hook for key, hook in hooks.items() if key in table})

    return restore


def _do_nothing(*_: object) -> None:
    pass
