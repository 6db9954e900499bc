"""The nested containers that a call's requests arrive in.

`NestingReader` reads whatever the caller passed into plain lists and tuples, once. `leaves` and
`map_leaves` then work on that copy, which the caller can no longer change or use up.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import Any, Final, Generic, TypeGuard, TypeVar

import torch

from trainer_rank.utils.arrays import MAX_VALUES
from trainer_rank.utils.iterators import EmptinessCheck

MAX_DEPTH: Final = 32

MAX_PARTS: Final = 5_000_000
"""The most requests and groups, counted together, in one call."""

MAX_ITERATOR_TOKENS: Final = 10**8
"""The most tokens that one call reads from iterators, which cannot be sized beforehand.

An endless stream of new requests would fill the host's memory long before `MAX_PARTS` of them.
"""

Leaf = TypeVar("Leaf")

Place = tuple[int, ...]
"""The indices that lead from `inputs` to one part of it."""


class NestingReader(Generic[Leaf]):
    """Copies the containers of one call's inputs, and refuses what is too large or used up.

    It only counts the leaves' tokens, so a refusal comes before any of those has been copied.
    """

    def __init__(self, leaf_type: type[Leaf], count_tokens: Callable[[Leaf], int]) -> None:
        self._leaf_type, self._count_tokens = leaf_type, count_tokens
        self._parts = self._tokens = self._iterator_tokens = 0

    def read(self, nested: object) -> Any:
        """A copy of `nested`, in which tuples stay tuples and other containers become lists."""
        if isinstance(nested, self._leaf_type):
            return nested
        return _like(nested, self._read_parts(nested, (), False))

    def read_items(self, inputs: object) -> tuple[list[Any], list[Any]]:
        """Each top-level item as the caller gave it, and its copy."""
        if not _is_container(inputs):
            raise TypeError(f"inputs must be a list of items; found {type(inputs).__name__}")
        given: list[Any] = []
        return given, self._read_parts(inputs, (), False, given)

    def _read_parts(
        self, container: object, place: Place, streamed: bool, given: list[Any] | None = None
    ) -> list[Any]:
        """Copies the parts of `container`. `streamed` says that it came out of an iterator."""
        if len(place) >= MAX_DEPTH:
            raise ValueError(
                f"{describe(place[:1])} is circular, or nested more than {MAX_DEPTH} levels deep"
            )
        if not _is_container(container):
            raise TypeError(
                f"{describe(place)} is a {type(container).__name__}; expected a "
                f"{self._leaf_type.__name__}, or a list or tuple of them"
            )
        is_stream = not isinstance(container, list | tuple | Sequence)
        check = EmptinessCheck(describe(place), container) if is_stream else None
        streamed = streamed or is_stream
        copies: list[object] = []
        for index, part in enumerate(container):
            self._parts += 1
            if self._parts > MAX_PARTS:
                raise ValueError(
                    f"inputs has more than {MAX_PARTS:,} requests and groups, the most for one "
                    "call. If it is endless, pass one step's items at a time."
                )
            if given is not None:
                given.append(part)
            if isinstance(part, self._leaf_type):
                self._add_tokens(self._count_tokens(part), streamed)
                copies.append(part)
            else:
                copies.append(_like(part, self._read_parts(part, (*place, index), streamed)))
        if check is not None:
            check.finish(was_empty=not copies)
        return copies

    def _add_tokens(self, count: int, streamed: bool) -> None:
        self._tokens += count
        if streamed:
            self._iterator_tokens += count
        if self._tokens > MAX_VALUES:
            raise ValueError(
                f"inputs has more than {MAX_VALUES:,} tokens, the most for one call. Divide it "
                "among several calls."
            )
        if self._iterator_tokens > MAX_ITERATOR_TOKENS:
            raise ValueError(
                f"inputs yields more than {MAX_ITERATOR_TOKENS:,} tokens, the most that a call "
                "reads from iterators. If it is endless, pass one step's items at a time. If it "
                "ends, pass it as a list."
            )


def leaves(copy: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Each leaf of a copy that `NestingReader` made, in order, with its place."""
    if isinstance(copy, list | tuple):
        for index, part in enumerate(copy):
            yield from leaves(part, (*place, index))
    else:
        yield place, copy


def map_leaves(copy: Any, function: Callable[[Any], object]) -> Any:
    """The same nesting in new containers, with `function(leaf)` in place of each leaf."""
    if isinstance(copy, list | tuple):
        return _like(copy, [map_leaves(part, function) for part in copy])
    return function(copy)


def has_iterator(nested: object) -> bool:
    """Whether reading `nested` has used up an iterator somewhere inside it."""
    if isinstance(nested, Sequence):
        return any(has_iterator(part) for part in nested)
    return isinstance(nested, Iterator)


@contextmanager
def naming(place: Place) -> Iterator[None]:
    """Puts the place, as in `inputs[3][0]`, before the message of an error about bad input."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{describe(place)}: {error}") from None


def describe(place: Place) -> str:
    return "inputs" + "".join(f"[{index}]" for index in place)


def _is_container(value: object) -> TypeGuard[Iterable[object]]:
    """Whether `value` may hold requests, in an order."""
    if isinstance(value, list | tuple):
        return True
    excluded = (str, bytes, bytearray, Mapping, Set, torch.Tensor)
    return isinstance(value, Iterable) and not isinstance(value, excluded)


def _like(container: object, parts: list[Any]) -> Sequence[Any]:
    """`parts` as a tuple or named tuple if `container` is one, and otherwise as they are."""
    if isinstance(container, tuple):
        return getattr(type(container), "_make", tuple)(parts)
    return parts
