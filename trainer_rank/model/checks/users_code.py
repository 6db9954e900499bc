"""Notices code of the user's in a model: a hook, a replaced function, or a module of their own.

The libraries' own layers have been compared with the plain model at length (`scripts/survey`), and
declare where their results depend on a length. Nothing is known of other code, so a model that runs
any gets the dearer parts of the self-check, and gets them again when that code changes.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import compress, count, repeat
from types import FrameType
from typing import Any

import torch
from torch import nn

from trainer_rank.utils.dynamo import COMPILING_MODULE
from trainer_rank.utils.patching import Args, Function, Interceptor, Kwargs
from trainer_rank.utils.torch_internals import (
    all_backward_hook_tables,
    forward_before_accelerate,
    forward_hook_tables,
    module_hook_tables,
)

_LIBRARIES = frozenset(
    {"trainer_rank", "transformers", "peft", "accelerate", "trl", "bitsandbytes"}
    | {"kernels", "liger_kernel", "fla", "mamba_ssm", "causal_conv1d", "flash_attn"}
)
# These only pass a call on, so whoever called them is asked.
_MIDDLEMEN = frozenset({"torch", "einops", "triton", *sys.stdlib_module_names}) - {"__main__"}
_NOT_THE_USERS = _LIBRARIES | _MIDDLEMEN


class UsersCalls(Interceptor):
    """Sees whether such code touches a tensor inside its block, and lets a subclass change what its
    calls do. Enter it last, or it will take the other modes for the callers."""

    ran = False

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if torch.compiler.is_compiling():  # there are no frames, so it may be anybody's
            self.ran = True
        elif _is_called_by_the_user(sys._getframe(2)):  # the caller of `__torch_function__`
            self.ran = True
            return self.users_call(func, args, kwargs)
        return func(*args, **kwargs)

    def users_call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)


def _is_called_by_the_user(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") != COMPILING_MODULE:
        package = _package(frame.f_globals.get("__name__"))
        if package not in _MIDDLEMEN and not _is_tritons_binder(frame):
            return package not in _LIBRARIES
        frame = frame.f_back
    return False


def has_backward_hooks(modules: Iterable[nn.Module]) -> bool:
    return any(all_backward_hook_tables(modules))


def has_users_forward(modules: Sequence[nn.Module]) -> bool:
    """Whether a module, a `forward` or a forward hook is the user's, inside autocast too."""
    functions: list[object] = [type(module).forward for module in modules]
    functions += [vars(module).get("forward") for module in modules]
    functions += [forward_before_accelerate(module) for module in modules]
    functions += [hook for table in forward_hook_tables(modules) for hook in table.values()]
    return any(code and _is_the_users(code) for code in functions)


def fingerprint(modules: Sequence[nn.Module]) -> Hashable:
    """Changes when a module, a `forward` or a hook of the user's is added, removed or replaced.

    It keeps none of them alive. A hook that is removed and registered again counts as the same.
    """
    kinds: tuple[Any, ...] = tuple(map(type, modules))
    namespaces = list(map(vars, modules))
    tables = module_hook_tables(namespaces)
    functions: list[object] = [kind.forward for kind in dict.fromkeys(kinds)]
    functions += map(dict.get, namespaces, repeat("forward"))
    places = [(place, functions[place]) for place in compress(count(), functions)]
    for place in compress(count(), tables):
        places += [(len(functions) + place, hook) for hook in tables[place].values()]
    users = [(place, _identity(code)) for place, code in places if code and _is_the_users(code)]
    return hash(kinds), *users


def _is_tritons_binder(frame: FrameType) -> bool:
    """Triton generates a function for each kernel, in no module, which looks at its tensors."""
    if "__name__" in frame.f_globals or frame.f_back is None:
        return False
    return _package(frame.f_back.f_globals.get("__name__")) == "triton"


def _is_the_users(function: object) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    # `functools.wraps` copies `__module__`, and cannot copy the globals.
    name = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return _package(name) not in _NOT_THE_USERS


def _identity(function: object) -> Hashable:
    """A bound method is made anew each time that it is asked for, so its two parts stand for it.
    An id may be used again after its object has gone, which the weak reference then shows."""
    parts = getattr(function, "__func__", function), getattr(function, "__self__", function)
    return tuple(_Reference(part) for part in parts)


class _Reference:
    """Equal to another while both refer to one living object, which need not be hashable."""

    def __init__(self, target: object) -> None:
        self._id = id(target)
        self._get: Callable[[], object] = (
            weakref.ref(target) if type(target).__weakrefoffset__ else lambda: target
        )

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        target = self._get()
        return isinstance(other, _Reference) and target is not None and target is other._get()


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]
