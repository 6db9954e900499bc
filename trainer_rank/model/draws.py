"""Takes the randomness out of a forward, and leaves the model in the mode that it is in.

Forwards can be compared only without dropout and noise. Eval mode would do that, but a model may
compute something else in it, or change for good: bitsandbytes repacks its weights for inference.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from trainer_rank.utils.patching import Args, Function, Interceptor, Kwargs, Patch, patched

_DROPOUTS = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"})
_SOME_DRAW = 0.999  # high, so that whatever is dropped with some probability is kept
_OTHER_DRAW = 0.0
_UNIT_DRAWS = frozenset(
    {"rand", "rand_like", "bernoulli", "bernoulli_", "exponential_", "randint", "randint_like"}
)
_NOISE_DRAWS = frozenset({"randn", "randn_like", "normal", "normal_", "uniform_"})


class HeldDraws(Interceptor):
    """Inside its block, this thread's dropouts do nothing and its random numbers are constants.

    With `other_unless_of_length`, a draw without an axis of that length gives another constant,
    under which whatever can be dropped is dropped.
    """

    def __init__(self, *, other_unless_of_length: int | None = None) -> None:
        super().__init__()
        self._length = other_unless_of_length
        self.shapes: set[torch.Size] = set()  # of the numbers that were drawn

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        name = getattr(func, "__name__", "")
        if name in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if name == "gumbel_softmax" and args:
            return args[0].softmax(kwargs.get("dim", -1))
        if name == "scaled_dot_product_attention" and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        result = func(*args, **kwargs)
        # The check of an attention kernel makes up its values with a generator of its own.
        if (name in _UNIT_DRAWS or name in _NOISE_DRAWS) and kwargs.get("generator") is None:
            self.shapes.add(result.shape)
            other = self._length is not None and self._length not in result.shape
            result.data[...] = _constant(name, args, kwargs, other)
        return result


class NoLayerDrop(Interceptor):
    """Inside its block, LayerDrop skips no layer: a single uniform number is always high."""

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        if getattr(func, "__name__", "") in ("rand", "rand_like") and result.numel() == 1:
            result.fill_(_SOME_DRAW)
        return result


def _constant(name: str, args: Args, kwargs: Kwargs, other: bool) -> Any:
    """A number, or a tensor where the distribution's parameters are."""
    if name.startswith("bernoulli"):
        return 0.0 if other else 1.0
    if name.startswith("randint"):  # the last number is the bound
        numbers = [value for value in args if isinstance(value, int)]
        low, high = kwargs.get("low", 0), kwargs.get("high", numbers[-1] if numbers else 1)
        return float(numbers[0] if len(numbers) > 1 else low) if other else float(high - 1)
    if name == "uniform_":
        low, high = _two_numbers(name, args, kwargs, "from", "to")
        return low if other else (low + high) / 2
    if name in _NOISE_DRAWS:
        mean, deviation = _two_numbers(name, args, kwargs, "mean", "std")
        return mean + deviation if other else mean + deviation / 2  # zeros could not be normalised
    return _OTHER_DRAW if other else _SOME_DRAW


def _two_numbers(name: str, args: Args, kwargs: Kwargs, first: str, second: str) -> tuple[Any, Any]:
    """The two parameters of a distribution, which default to 0 and 1."""
    positional = {"normal": args, "normal_": args[1:], "uniform_": args[1:]}.get(name, ())
    given = dict(zip((first, second), positional, strict=False)) | kwargs
    return given.get(first, 0.0), given.get(second, 1.0)


def dropout_off(modules: Iterable[nn.Module]) -> list[Patch]:
    """Patches that zero the modules' dropout probabilities. An attention kernel gets one as an
    argument, and draws where `HeldDraws` cannot see it."""
    patches: list[Patch] = []
    for module in modules:
        if isinstance(module, nn.Dropout):
            patches.append((vars(module), "p", 0.0))
        for namespace in vars(module), getattr(vars(module).get("config"), "__dict__", {}):
            for name, value in namespace.items():
                if type(value) is float and value and ("dropout" in name or "pdrop" in name):
                    patches.append((namespace, name, 0.0))
    return patches


@contextmanager
def without_randomness(modules: Iterable[nn.Module]) -> Iterator[None]:
    """A block in which the forwards of a model with these modules repeat."""
    with patched(dropout_off(modules)), HeldDraws():
        yield
