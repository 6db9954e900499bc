"""Changes to a model that last for one `with` block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# A namespace such as `vars(module)`, a name in it, and its value. Going through the namespace
# avoids setters with side effects: PEFT's change `requires_grad`.
Patch = tuple[dict[str, Any], str, Any]

_ABSENT = object()


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    undo = []
    try:
        for namespace, name, value in patches:
            before = namespace.get(name, _ABSENT)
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
