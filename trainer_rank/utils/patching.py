"""Changes that last for one `with` block: patches, intercepted calls and silenced gradient hooks.

A patch of a model is seen by whoever uses that model. A library's own functions serve every model
and every thread, so they are patched only with `on_this_thread`.
"""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.utils import torch_internals
from trainer_rank.utils.cleanup import Undo, interruptible
from trainer_rank.utils.torch_internals import FORWARD_HOOKS, FORWARD_PRE_HOOKS, HookTable

# A namespace such as `vars(module)`, a name in it, and its value. Going through the namespace
# avoids setters with side effects: PEFT's change `requires_grad`.
Patch = tuple[dict[Any, Any], Any, Any]

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_ABSENT = object()
_switching = threading.RLock()


class _Shadowing(NamedTuple):
    value: Any


class _StandIn(NamedTuple):
    stand_in: Callable[..., Any]


class _Held(NamedTuple):
    namespaces: list[dict[str, Any]]
    values: list[Any]

    def changed(self, name: str) -> Iterable[tuple[dict[str, Any], Any]]:
        """Each namespace with its value, or nothing if they all still have theirs."""
        is_same = list(map(itemgetter(name), self.namespaces)) == self.values
        return () if is_same else zip(self.namespaces, self.values, strict=True)


def holding(owners: Iterable[object], name: str) -> Patch:
    """A patch that gives each of `owners` the value that this attribute has now. It is for flags
    that thousands of modules have and that seldom change, and then costs one comparison."""
    namespaces = list(map(vars, owners))
    return {}, name, _Held(namespaces, list(map(itemgetter(name), namespaces)))


def shadow(owner: object, name: str, value: Any) -> Patch:
    """A patch that hides a method or a default of `owner`'s class, for this one object."""
    if not hasattr(owner, name):
        raise _missing(name)
    return vars(owner), name, _Shadowing(value)


def last_hook(module: nn.Module, hook: Callable[..., object]) -> Patch:
    """A patch that adds a forward hook, which runs after those that the module has."""
    hooks = vars(module)[FORWARD_HOOKS]
    return hooks, RemovableHandle(hooks).id, _Shadowing(hook)


def first_pre_hook(module: nn.Module, hook: Callable[..., object]) -> Patch:
    """A patch that adds a forward pre-hook, which runs before those that the module has."""
    hooks = vars(module)[FORWARD_PRE_HOOKS]
    return vars(module), FORWARD_PRE_HOOKS, OrderedDict({RemovableHandle(hooks).id: hook, **hooks})


def on_this_thread(namespace: dict[str, Any], name: str, stand_in: Callable[..., Any]) -> Patch:
    """A patch of a function in a Python module, which acts only on the thread that applies it.

    There, `stand_in` is called with the original as a first argument. A recomputation may run on
    one of autograd's threads, and must apply the patch again.
    """
    return namespace, name, _StandIn(stand_in)


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Applies the patches inside the block, and undoes them after it.

    A name that does not exist raises. Otherwise a library could rename an attribute, and the patch
    would silently do nothing.
    """
    replaced: list[Patch] = []
    diversions: list[_Diversion] = []

    def undo() -> None:
        for diversion in diversions:
            diversion.end()
        for namespace, name, before in reversed(replaced):
            if before is _ABSENT:
                namespace.pop(name, None)
            else:
                namespace[name] = before

    with Undo(undo):
        for namespace, name, value in patches:
            if type(value) is _Held:
                for space, held in value.changed(name):
                    replaced.append((space, name, space[name]))
                    space[name] = held
                continue
            before = namespace.get(name, _ABSENT)
            if type(value) is _Shadowing:
                value = value.value
            elif before is _ABSENT:
                raise _missing(name)
            if type(value) is _StandIn:
                diversions.append(_Diversion(namespace, name, value.stand_in))
                diversions[-1].begin()
            elif before is not value:
                replaced.append((namespace, name, before))
                namespace[name] = value
        yield


class _Switch:
    """Takes a shared function's place for as long as any thread diverts it."""

    def __init__(self, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self.original = original
        self.diversions: tuple[_Diversion, ...] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for diversion in reversed(self.diversions):
            if diversion.thread == threading.get_ident():
                return diversion.stand_in(self.original, *args, **kwargs)
        return self.original(*args, **kwargs)


class _Diversion:
    """One thread's use of a `_Switch`. Threads may end theirs in any order."""

    def __init__(self, namespace: dict[str, Any], name: str, stand_in: Callable[..., Any]) -> None:
        self.thread, self.stand_in = threading.get_ident(), stand_in
        self._namespace, self._name = namespace, name
        self._switch: _Switch | None = None

    def begin(self) -> None:
        with _switching:
            found = self._namespace[self._name]
            self._switch = found if type(found) is _Switch else _Switch(found)
            self._switch.diversions += (self,)
            self._namespace[self._name] = self._switch

    def end(self) -> None:
        switch = self._switch
        if switch is None:
            return
        original = switch.original
        with _switching:
            switch.diversions = tuple(other for other in switch.diversions if other is not self)
            if not switch.diversions and self._namespace.get(self._name) is switch:
                self._namespace[self._name] = original


def _missing(name: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"trainer_rank needs to set {name!r}, which does not exist in this version of torch, "
        "transformers or PEFT. Install versions that trainer_rank supports."
    )


@contextmanager
def preserved(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Undoes whatever the block itself does to these namespaces."""
    before = [(namespace, dict(namespace)) for namespace in namespaces]

    def undo() -> None:
        for namespace, contents in before:
            for name in namespace.keys() - contents.keys():
                del namespace[name]
            namespace.update(contents)

    with Undo(undo):
        yield


@interruptible
def call_patched(
    patches: Iterable[Patch], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `function` under the patches, as one of the ways into the library."""
    with patched(patches):
        return function(*args, **kwargs)


class Interceptor(TorchFunctionMode):
    """Inside its block, this thread's calls of PyTorch go to `call`, which has to make them."""

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError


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
    """A block in which the hooks in these tables do nothing."""
    with Undo(restorer(tables)):
        silence(tables)
        yield


def silence(tables: Sequence[HookTable]) -> None:
    """Makes the hooks do nothing.

    They keep their places, so that their order and their handles stay valid.
    """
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
