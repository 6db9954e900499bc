"""The one reader of what callers pass: it makes checked copies, which they cannot change later.

The file goes from the outside in:

1. `NestingReader` reads the containers of a call's inputs, once, into plain lists and tuples.
2. `spec` and the functions after it read the fields of one request.
3. `as_array` turns each tensor, array, sequence or iterator among those into a NumPy array.
4. `flag` and its like read single values, such as the options of `TrainerRank`.

A `range(10**9)` or an expanded tensor takes no memory until it is copied, and `itertools.cycle`
never ends. So everything is sized before it is copied, and the limits below turn such mistakes into
a quick error. What depends on the model, such as the outputs that it has, is checked in `loop/`.
"""

import inspect
import itertools
import math
import numbers
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, Sized
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Final, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray

from trainer_rank.requests import IGNORE, STATISTICS, Ints, OutputSpec

MAX_LENGTH: Final = 2**24  # tokens in one sequence, and values that are read from one iterator
_MAX_VALUES = 2**32  # values in one array of several rows, and tokens in one call
_MAX_AXES = 3  # [1, T, K] targets have the most
_MAX_DEPTH = 32  # of the containers
_MAX_PARTS = 5_000_000  # requests and groups, counted together, in one call
# The tokens that one call reads from iterators, which cannot be sized beforehand. An endless stream
# of new requests would fill the host's memory long before `_MAX_PARTS` of them.
_MAX_ITERATOR_TOKENS = 10**8

_VALUES_AT_A_TIME = 2**14  # that are held as Python objects while an iterator is read
_SMALLEST_DIVISOR = 1e-30
# The iterators of lists, tuples and ranges. `__reduce__` gives their position, for pickling.
_SEQUENCE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))

# The indices that lead from `inputs` to one part of it.
Place = tuple[int, ...]


class NestingReader:
    """Copies the containers of one call's inputs, and refuses what is too large or used up.

    The leaves are requests, whose class lies above this module and is passed as `leaf_type`. Their
    tokens are only counted here, so a refusal comes before any of those has been copied.
    """

    def __init__(self, leaf_type: type) -> None:
        self._leaf_type = leaf_type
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
        if len(place) >= _MAX_DEPTH:
            raise ValueError(
                f"{_describe(place[:1])} is circular, or nested more than {_MAX_DEPTH} levels deep"
            )
        if not _is_container(container):
            raise TypeError(
                f"{_describe(place)} is a {type(container).__name__}; expected a "
                f"{self._leaf_type.__name__}, or a list or tuple of them"
            )
        is_stream = not isinstance(container, list | tuple | Sequence)
        may_be_used_up = is_stream and not _is_unread(container)
        streamed = streamed or is_stream
        copies: list[object] = []
        for index, part in enumerate(container):
            self._parts += 1
            if self._parts > _MAX_PARTS:
                raise ValueError(
                    f"inputs has more than {_MAX_PARTS:,} requests and groups, the most for one "
                    "call. If it is endless, pass one step's items at a time."
                )
            if given is not None:
                given.append(part)
            if isinstance(part, self._leaf_type):
                self._add_tokens(_token_count(part), streamed)
                copies.append(part)
            else:
                copies.append(_like(part, self._read_parts(part, (*place, index), streamed)))
        if may_be_used_up and not copies:
            raise _used_up(_describe(place), container)
        return copies

    def _add_tokens(self, count: int, streamed: bool) -> None:
        self._tokens += count
        if streamed:
            self._iterator_tokens += count
        if self._tokens > _MAX_VALUES:
            raise ValueError(
                f"inputs has more than {_MAX_VALUES:,} tokens, the most for one call. Divide it "
                "among several calls."
            )
        if self._iterator_tokens > _MAX_ITERATOR_TOKENS:
            raise ValueError(
                f"inputs yields more than {_MAX_ITERATOR_TOKENS:,} tokens, the most that a call "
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
        raise kind(f"{_describe(place)}: {error}") from None


def _describe(place: Place) -> str:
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


def _token_count(request: Any) -> int:
    tokens = request.input_tokens
    if isinstance(tokens, torch.Tensor):
        count = tokens.numel()
    elif type(tokens) is list and tokens and type(tokens[0]) is int:
        count = len(tokens)  # as below, but several times as fast
    else:
        count = math.prod(_first_shape(tokens))
    return min(count, MAX_LENGTH)  # a request that is too long by itself gets an error of its own


def spec(
    length: int,
    vocabulary: int,
    *,
    target_tokens: object,
    top_k: object,
    logits: object,
    entropy: object,
    temperature: object,
    hidden_states: object = False,
    router_logits: object = False,
    scores: object = False,
    output_mask: object = None,
) -> OutputSpec:
    """Checks the output fields of a `ForwardInput`, for a sequence of `length` tokens."""
    targets = None
    if target_tokens is not None:
        targets = target_ids(target_tokens, length)
        check_range("target_tokens", targets, vocabulary, ignorable=True)
    return OutputSpec(
        length=length,
        targets=targets,
        top_k=0 if top_k is None else integer("top_k", top_k, 1, vocabulary),
        logits=flag("logits", logits),
        hidden_states=flag("hidden_states", hidden_states),
        entropy=flag("entropy", entropy),
        router_logits=flag("router_logits", router_logits),
        scores=flag("scores", scores),
        temperature=positive("temperature", temperature),
        output_mask=None if output_mask is None else mask("output_mask", output_mask, length),
    )


def with_details(
    spec: OutputSpec, vocabulary: int, statistics: Sequence[str], support_tokens: object
) -> OutputSpec:
    """Checks the further fields of a `DetailedInput`, and adds them to its `spec`."""
    if not set(statistics) <= set(STATISTICS):
        raise ValueError(f"statistics must be among {STATISTICS}; found {statistics!r}")
    if spec.targets is None:
        if statistics or support_tokens is not None:
            raise ValueError("statistics and support_tokens need target_tokens; found none")
        return spec
    spec = replace(spec, statistics=tuple(name for name in STATISTICS if name in statistics))
    if support_tokens is None:
        return spec
    ids = padded_ids("support_tokens", support_tokens)
    if len(ids) != spec.length:
        raise ValueError(
            f"support_tokens must have shape [{spec.length}, S], one row for each input position; "
            f"found {list(ids.shape)}"
        )
    ids[ids < 0] = IGNORE
    check_range("support_tokens", ids, vocabulary, ignorable=True)
    return replace(spec, support=_support(spec, ids))


def _support(spec: OutputSpec, ids: Ints) -> Ints:
    """Each scored position's label and `ids`, with `IGNORE` in place of the repeats."""
    rows = np.sort(np.column_stack([spec.labels, ids[spec.scored]]), axis=1)
    rows[:, 1:][rows[:, 1:] == rows[:, :-1]] = IGNORE
    empty = (rows == IGNORE).all(axis=1)
    if empty.any():
        raise ValueError(
            f"support_tokens[{spec.scored[empty.argmax()]}] is all padding, and the position has "
            "no label; expected a token to normalise its targets over"
        )
    support = np.full((spec.length, rows.shape[1]), IGNORE)
    support[spec.scored] = rows
    return support


def token_ids(name: str, value: object) -> Ints:
    """`[T]` ids from a `[T]` or `[1, T]` tensor, array or list."""
    return _one_row(name, _integers(name, value, MAX_LENGTH))


def target_ids(value: object, length: int) -> Ints:
    """`[T]` or `[T, K]` ids. A leading axis of one is dropped, as it is for the input."""
    targets = _integers("target_tokens", value, _MAX_VALUES)
    found = list(targets.shape)
    if targets.ndim > 1 and len(targets) == 1 and (length != 1 or targets.ndim == 3):
        targets = targets[0]
    if targets.ndim not in (1, 2) or len(targets) != length:
        raise ValueError(
            f"target_tokens must have shape [{length}] or [{length}, K], one row for each input "
            f"position; found {found}"
        )
    return targets


def mask(name: str, value: object, length: int) -> NDArray[np.bool_]:
    """`[length]` booleans, with or without a leading axis of one."""
    array = _one_row(name, _booleans(name, value, MAX_LENGTH))
    if len(array) != length:
        raise ValueError(f"{name} must have shape [{length}]; found {list(array.shape)}")
    return array


def padded_ids(name: str, value: object, shape: tuple[int, ...] | None = None) -> Ints:
    """`[B, T]` ids, which must have `shape` if that is given."""
    return _rows(name, _integers(name, value, _MAX_VALUES), shape)


def padded_mask(
    name: str, value: object, shape: tuple[int, ...] | None = None
) -> NDArray[np.bool_]:
    return _rows(name, _booleans(name, value, _MAX_VALUES), shape)


def check_range(name: str, ids: Ints, vocabulary: int, *, ignorable: bool = False) -> None:
    wrong = ids.view(np.uint64) >= vocabulary  # which takes in the negative ones
    if ignorable:
        wrong &= ids != IGNORE
    if wrong.any():
        where = tuple(np.argwhere(wrong)[0].tolist())
        raise ValueError(
            f"{name}{list(where)} is {ids[where]}; expected an id from 0 to {vocabulary - 1}"
            + (f", or {IGNORE} to ignore it" if ignorable else "")
        )


def _integers(name: str, value: object, max_values: int) -> Ints:
    array = as_array(name, value, max_values)
    if array.size and array.dtype.kind not in "iu":
        found = value.dtype if isinstance(value, torch.Tensor) else array.dtype
        raise TypeError(f"{name} must hold integer token ids; found {found}")
    if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:  # it would wrap around
        raise ValueError(f"{name} must hold token ids; found {array.max()}")
    return array.astype(np.int64)  # always a copy, so later changes by the caller do not reach it


def _booleans(name: str, value: object, max_values: int) -> NDArray[np.bool_]:
    array = as_array(name, value, max_values)
    if array.dtype.kind not in "biuf" or not np.isin(array, (0, 1)).all():
        raise ValueError(f"{name} must hold booleans, or 0 and 1; found other {array.dtype} values")
    return array.astype(np.bool_)


def _rows(name: str, array: NDArray[Any], shape: tuple[int, ...] | None) -> NDArray[Any]:
    if array.ndim != 2 or shape not in (None, array.shape):
        expected = "[B, T]" if shape is None else f"{list(shape)}, as input_ids has"
        raise ValueError(f"{name} must have shape {expected}; found {list(array.shape)}")
    return array


def _one_row(name: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim == 2 and len(array) == 1:
        array = array[0]
    if array.ndim != 1:
        raise ValueError(f"{name} must have shape [T] or [1, T]; found {list(array.shape)}")
    return array


def as_array(name: str, value: Any, max_values: int) -> NDArray[Any]:
    """`value` on the host. The result may share its memory."""
    if isinstance(value, torch.Tensor):
        if value.is_meta or value.is_nested:
            raise TypeError(f"{name} must be an ordinary tensor; found a meta or nested one")
        _check_size(name, value.shape, max_values)
        host = value.detach().cpu().to_dense()
        return (host.float() if host.is_floating_point() else host).numpy()
    if np.ma.is_masked(value):
        raise TypeError(f"{name} is a masked array; expected its compressed() or filled() values")
    if hasattr(value, "__array__"):  # pandas and Arrow columns too
        _check_size(name, _first_shape(value), max_values)
        array = np.asarray(value)
        if array.dtype != object or array.ndim == 0:
            return array
        value = list(array)
    if isinstance(value, Iterator):
        return _read_iterator(name, value)
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise TypeError(f"{name} must be a tensor, array or list; found {type(value).__name__}")
    return _read_sequence(name, value, max_values)


def _first_shape(value: object) -> tuple[int, ...]:
    """The shape that `value` has if all its rows are like its first. Nothing is copied."""
    shape: list[int] = []
    while len(shape) <= _MAX_AXES:  # a list may contain itself
        if isinstance(value, torch.Tensor):
            return (*shape, *((value.numel(),) if value.is_nested else value.shape))
        own = getattr(value, "shape", None)
        if isinstance(own, tuple):
            return (*shape, *own)
        if not isinstance(value, Sized) or isinstance(value, str | bytes):
            break
        shape.append(_length(value))
        if not isinstance(value, Sequence) or shape[-1] == 0:
            break
        value = value[0]
    return tuple(shape)


def _read_sequence(name: str, values: Sequence[object], max_values: int) -> NDArray[Any]:
    shape = _first_shape(values)
    _check_size(name, shape, max_values)
    if not _rows_match(values, shape):
        raise _ragged(name)
    elements = list(values)
    if elements and isinstance(elements[0], torch.Tensor):
        elements = [row.tolist() if isinstance(row, torch.Tensor) else row for row in elements]
    try:
        return np.asarray(elements)
    except ValueError:
        raise _ragged(name) from None


def _read_iterator(name: str, values: Iterator[object]) -> NDArray[Any]:
    """Converts a few rows at a time, because a Python object is far larger than 8 bytes."""
    may_be_used_up = not _is_unread(values)
    arrays: list[NDArray[Any]] = []
    row_count, value_count = 1, 0
    while rows := list(itertools.islice(values, row_count)):
        arrays.append(_read_sequence(name, rows, MAX_LENGTH))
        if arrays[-1].shape[1:] != arrays[0].shape[1:]:
            raise _ragged(name)
        row_size = max(1, arrays[0].size)
        row_count = max(1, _VALUES_AT_A_TIME // row_size)
        value_count += len(rows) * row_size
        if value_count > MAX_LENGTH:
            raise ValueError(
                f"{name} is a {type(values).__name__} that yields more than {MAX_LENGTH:,} values, "
                "the most that are read from an iterator. Is it endless?"
            )
    if may_be_used_up and not arrays:
        raise _used_up(name, values)
    return np.concatenate(arrays) if arrays else np.empty(0, np.int64)


def _rows_match(values: object, shape: tuple[int, ...]) -> bool:
    """NumPy would copy a row in full before it saw that the row is longer than the others."""
    if len(shape) < 2 or not isinstance(values, Sequence):
        return True
    try:
        lengths = set(map(len, values))
    except (TypeError, OverflowError):  # one is a number, or a range that is too long for `len`
        return False
    if len(shape) == 2:
        return lengths == {shape[1]}
    return lengths == {shape[1]} and all(_rows_match(row, shape[1:]) for row in values)


def _check_size(name: str, shape: Sequence[int], max_values: int) -> None:
    if len(shape) > _MAX_AXES:
        raise ValueError(f"{name} is circular, or has more than {_MAX_AXES} axes")
    if max(shape, default=0) > MAX_LENGTH:
        raise ValueError(
            f"{name} has shape {list(shape)}; expected at most {MAX_LENGTH:,} along any axis"
        )
    if math.prod(shape) > max_values:
        raise ValueError(f"{name} has shape {list(shape)}; expected at most {max_values:,} values")


def _length(value: Sized) -> int:
    try:
        return len(value)
    except OverflowError:  # a range can be longer than `len` can say
        return sys.maxsize


def _ragged(name: str) -> ValueError:
    return ValueError(f"{name} must be rectangular; found rows of different lengths")


def _used_up(name: str, iterable: object) -> ValueError:
    return ValueError(
        f"{name} is a {type(iterable).__name__} that yields nothing. It seems to be used up, "
        "perhaps by count_targets() or an earlier call. Make a list of it once and pass that, "
        "since a list can be read twice, and may be empty."
    )


def _is_unread(iterable: Iterable[object]) -> bool:
    """Whether it is known that reading `iterable` starts at its beginning.

    An empty iterable and a used-up one both yield nothing, and a used-up one that passed for empty
    would silently train on nothing. Most of Python's own iterators can show that they have never
    been read. Any other iterator that yields nothing, such as an `itertools.chain`, is refused.
    """
    if not isinstance(iterable, Iterator):
        # It may wrap an iterator, as tqdm does, and give what is left of that as its own length.
        attributes = getattr(iterable, "__dict__", {}).values()
        wrapped = [value for value in attributes if hasattr(type(value), "__length_hint__")]
        return operator.length_hint(iterable, -1) == 0 and all(map(_is_unread, wrapped))
    if inspect.isgenerator(iterable):
        return inspect.getgeneratorstate(iterable) == inspect.GEN_CREATED
    if isinstance(iterable, map | filter | zip):
        _, arguments, *_ = _pickled_form(iterable)
        return all(_is_unread(source) for source in arguments if isinstance(source, Iterator))
    if isinstance(iterable, _SEQUENCE_ITERATORS):
        if operator.length_hint(iterable) > 0:
            return True
        _, (sequence,), *position = _pickled_form(iterable)
        if position == [None]:  # since Python 3.12, a range's iterator moves the range's start
            position = [sequence.start]
        return position == [0]
    return False


def _pickled_form(iterator: Iterator[object]) -> tuple[Any, ...]:
    """A constructor, its arguments, and the state that it is then given, if it has any."""
    return tuple(iterator.__reduce__())


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False; found {type(value).__name__}")
    return bool(value)


def integer(name: str, value: object, lowest: int, highest: int | None = None) -> int:
    expected = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer {expected}; found {value!r}")
    if int(value) < lowest or (highest is not None and int(value) > highest):
        raise ValueError(f"{name} must be {expected}; found {value}")
    return int(value)


def finite(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number; found {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite; found {value}")
    return float(value)


def positive(name: str, value: object) -> float:
    """A divisor that float32 kernels can invert."""
    number = finite(name, value)
    if number < _SMALLEST_DIVISOR:
        raise ValueError(f"{name} must be positive (at least {_SMALLEST_DIVISOR}); found {value}")
    return number


def file(name: str, value: object) -> Path | None:
    """The absolute path with links resolved, which a later change of directory does not affect."""
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be the path of a file; found {type(value).__name__}")
    path = Path(value).expanduser().resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"{name} must be the path of a regular file; found {os.fspath(value)!r}")
    return path
