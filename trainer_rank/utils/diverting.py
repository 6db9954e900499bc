"""Diverts the calls that another library makes of a model, so that we can answer them."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from trainer_rank.utils.patching import Patch, patched, shadow
from trainer_rank.utils.torch_internals import CALL, COMPILED_CALL, current_backward_id


class Diverted(NamedTuple):
    """One call of a model."""

    called: nn.Module  # with any wrappers that the caller went through
    usual: Callable[..., Any]  # makes a call as if nothing were diverted
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def pass_on(self) -> Any:
        return self.usual(*self.args, **self.kwargs)

    @property
    def keywords(self) -> dict[str, Any]:
        """All the arguments that are not `None`, by name."""
        if len(self.args) > 1:
            raise TypeError("Pass the model's arguments after input_ids as keywords")
        named = dict(zip(["input_ids"], self.args, strict=False), **self.kwargs)
        return {name: value for name, value in named.items() if value is not None}


@contextmanager
def diverting_calls(
    models: Iterable[nn.Module], answer: Callable[[Diverted], Any]
) -> Iterator[None]:
    """Inside the block, this thread's calls of one of `models` go to `answer` instead.

    Replacing `forward` would be too late, because FSDP2's hooks have gathered weights by then.
    The calls that `answer` makes are not diverted, and nor are those of a replay in backward.
    """
    thread, is_answering = threading.current_thread(), False

    def divert(model: nn.Module, usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_answering
        if is_answering or threading.current_thread() is not thread or current_backward_id() >= 0:
            return usual(*args, **kwargs)
        is_answering = True
        try:
            return answer(Diverted(model, usual, args, kwargs))
        finally:
            is_answering = False

    patches: list[Patch] = []
    for model in set(models):
        patches += answering_calls(model, partial(divert, model))
    with patched(patches):
        yield


def answering_calls(module: nn.Module, answer: Callable[..., Any]) -> list[Patch]:
    """Patches under which every call of `module` goes to `answer`, before any of its hooks. That
    gets the function that would have made the call, and then the arguments."""
    answering = partial(answer, usual_call(module))
    return [shadow(module, CALL, answering), shadow(module, COMPILED_CALL, None)]


def usual_call(module: nn.Module) -> Callable[..., Any]:
    """What calls `module` with its hooks, even where its calls are diverted."""
    usual: Callable[..., Any] = getattr(type(module), CALL).__get__(module)
    return usual
