"""Changes to a model that last for one `with` block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from trainer_rank.errors import TrainerRankRuntimeSupportError

# A namespace such as `vars(module)`, a name in it, and its value. Going through the namespace
# avoids setters with side effects: PEFT's change `requires_grad`.
Patch = tuple[dict[str, Any], str, Any]

_ABSENT = object()


class _Shadowing(NamedTuple):
    value: Any


def shadow(owner: object, name: str, value: Any) -> Patch:
    """A patch that hides a method or a default of `owner`'s class, for this one object."""
    if not hasattr(owner, name):
        raise _missing(name)
    return vars(owner), name, _Shadowing(value)


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Applies the patches inside the block, and undoes them after it.

    A name that does not exist raises. Otherwise a library could rename an attribute, and the patch
    would silently do nothing.
    """
    undo = []
    try:
        for namespace, name, value in patches:
            before = namespace.get(name, _ABSENT)
            if type(value) is _Shadowing:
                value = value.value
            elif before is _ABSENT:
                raise _missing(name)
            if before is not value:
                undo.append((namespace, name, before))
                namespace[name] = value
        yield
    finally:
        for namespace, name, before in reversed(undo):
            if before is _ABSENT:
                del namespace[name]
            else:
                namespace[name] = before


def _missing(name: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"trainer_rank needs to set {name!r}, which does not exist in this version of torch, "
        "transformers or PEFT. Install versions that trainer_rank supports."
    )


@contextmanager
def preserved(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Undoes whatever the block itself does to these namespaces."""
    before = [(namespace, dict(namespace)) for namespace in namespaces]
    try:
        yield
    finally:
        for namespace, contents in before:
            for name in namespace.keys() - contents.keys():
                del namespace[name]
            namespace.update(contents)


def call_patched(
    patches: Iterable[Patch], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with patched(patches):
        return function(*args, **kwargs)
