"""Where TRL's calls of a model are diverted, and answered from a `TrainerRank`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from trainer_rank.utils.patching import Patch, patched, shadow
from trainer_rank.utils.torch_internals import CALL, COMPILED_CALL

# Takes the module that was called, a function that makes the call as usual, and its keywords.
Answer = Callable[[nn.Module, Callable[..., Any], dict[str, Any]], Any]


@contextmanager
def diverting_calls(models: Iterable[nn.Module], answer: Answer) -> Iterator[None]:
    """Inside the block, calling one of `models` calls `answer` instead.

    Replacing `forward` would be too late, because FSDP2's hooks have gathered weights by then.
    Calls that are made while `answer` runs are not diverted.
    """
    is_answering = False

    def divert(model: nn.Module, usual: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        nonlocal is_answering
        if is_answering:
            return usual(*args, **keywords)
        if len(args) > 1:
            raise TypeError("Pass the model's arguments after input_ids as keywords")
        is_answering = True
        try:
            return answer(model, usual, dict(zip(["input_ids"], args, strict=False), **keywords))
        finally:
            is_answering = False

    patches: list[Patch] = []
    for model in set(models):
        usual = getattr(type(model), CALL).__get__(model)
        patches += [shadow(model, CALL, partial(divert, model, usual))]
        patches += [shadow(model, COMPILED_CALL, None)]
    with patched(patches):
        yield
