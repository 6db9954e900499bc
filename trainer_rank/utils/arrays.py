"""Reads tensors, arrays, sequences and iterators as NumPy arrays, sizing them before any copy.

A `range(10**9)` or an expanded tensor takes no memory until it is copied, and `itertools.cycle`
never ends. The limits here turn such mistakes into a quick error.
"""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence, Sized
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray

from trainer_rank.utils.iterators import EmptinessCheck

MAX_LENGTH: Final = 2**24
"""The most tokens in one sequence, and the most values that are read from one iterator."""

MAX_VALUES: Final = 2**32
"""The most values in one array of several rows, and the most tokens in one call."""

_MAX_AXES = 3  # [1, T, K] targets have the most
_CHUNK_VALUES = 2**14  # so many are held as Python objects at a time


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
        _check_size(name, first_shape(value), max_values)
        array = np.asarray(value)
        if array.dtype != object or array.ndim == 0:
            return array
        value = list(array)
    if isinstance(value, Iterator):
        return _read_iterator(name, value)
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise TypeError(f"{name} must be a tensor, array or list; found {type(value).__name__}")
    return _read_sequence(name, value, max_values)


def first_shape(value: object) -> tuple[int, ...]:
    """The shape that `value` has if all its rows are like its first. Nothing is copied."""
    shape: list[int] = []
    while len(shape) <= _MAX_AXES:  # a list may contain itself
        if isinstance(value, torch.Tensor):
            return (*shape, *((value.numel(),) if value.is_nested else value.shape))
        if isinstance(own := getattr(value, "shape", None), tuple):
            return (*shape, *own)
        if not isinstance(value, Sized) or isinstance(value, str | bytes):
            break
        shape.append(_length(value))
        if not isinstance(value, Sequence) or shape[-1] == 0:
            break
        value = value[0]
    return tuple(shape)


def _read_sequence(name: str, values: Sequence[object], max_values: int) -> NDArray[Any]:
    shape = first_shape(values)
    _check_size(name, shape, max_values)
    if not _rows_match(values, shape):
        raise _ragged(name)
    elements = list(values)
    if elements and isinstance(elements[0], torch.Tensor):
        elements = [one.tolist() if isinstance(one, torch.Tensor) else one for one in elements]
    try:
        return np.asarray(elements)
    except ValueError:
        raise _ragged(name) from None


def _read_iterator(name: str, values: Iterator[object]) -> NDArray[Any]:
    """Converts a chunk at a time, because a Python object takes many times an array's 8 bytes."""
    check = EmptinessCheck(name, values)
    chunks: list[NDArray[Any]] = []
    rows, count = 1, 0
    while chunk := list(itertools.islice(values, rows)):
        chunks.append(_read_sequence(name, chunk, MAX_LENGTH))
        if chunks[-1].shape[1:] != chunks[0].shape[1:]:
            raise _ragged(name)
        row_size = max(1, chunks[0].size)
        rows = max(1, _CHUNK_VALUES // row_size)
        count += len(chunk) * row_size
        if count > MAX_LENGTH:
            raise ValueError(
                f"{name} is a {type(values).__name__} that yields more than {MAX_LENGTH:,} values, "
                "the most that are read from an iterator. Is it endless?"
            )
    check.finish(was_empty=not chunks)
    return np.concatenate(chunks) if chunks else np.empty(0, np.int64)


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
