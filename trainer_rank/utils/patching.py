"""Changes to a model that last for one `with` block."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.utils.cleanup import Undo, interruptible
from trainer_rank.utils.torch_internals import FORWARD_HOOKS, FORWARD_PRE_HOOKS

# A namespace such as `vars(module)`, a name in it, and its value. Going through the namespace
# avoids setters with side effects: PEFT's change `requires_grad`.
Patch = tuple[dict[Any, Any], Any, Any]

_ABSENT = object()


class _Shadowing(NamedTuple):
    value: Any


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


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Applies the patches inside the block, and undoes them after it.

    A name that does not exist raises. Otherwise a library could rename an attribute, and the patch
    would silently do nothing.
    """
    replaced: list[Patch] = []

    def undo() -> None:
        for namespace, name, before in reversed(replaced):
            if before is _ABSENT:
                namespace.pop(name, None)
            else:
                namespace[name] = before

    with Undo(undo):
        for namespace, name, value in patches:
            before = namespace.get(name, _ABSENT)
            if type(value) is _Shadowing:
                value = value.value
            elif before is _ABSENT:
                raise _missing(name)
            if before is not value:
                replaced.append((namespace, name, before))
                namespace[name] = value
        yield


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
    with patched(patches):
        return function(*args, **kwargs)
