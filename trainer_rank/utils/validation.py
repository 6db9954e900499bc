"""Turns the values that people pass into checked NumPy copies."""

import math
import numbers
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainer_rank.requests import IGNORE, Ints, OutputSpec
from trainer_rank.utils.arrays import MAX_LENGTH, MAX_VALUES, as_array

_SMALLEST_DIVISOR = 1e-30


def token_ids(name: str, value: object) -> Ints:
    """`[T]` ids from a `[T]` or `[1, T]` tensor, array or list."""
    return _one_row(name, _integers(name, value, MAX_LENGTH))


def target_ids(value: object, length: int) -> Ints:
    """`[T]` or `[T, K]` ids. A leading axis of one is dropped, as it is for the input."""
    targets = _integers("target_tokens", value, MAX_VALUES)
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
    array = _one_row(name, _booleans(name, value, MAX_LENGTH))
    if len(array) != length:
        raise ValueError(f"{name} must have shape [{length}]; found {list(array.shape)}")
    return array


def padded_ids(name: str, value: object, shape: tuple[int, ...] | None = None) -> Ints:
    return _rows(name, _integers(name, value, MAX_VALUES), shape)


def padded_mask(
    name: str, value: object, shape: tuple[int, ...] | None = None
) -> NDArray[np.bool_]:
    return _rows(name, _booleans(name, value, MAX_VALUES), shape)


def check_range(name: str, ids: Ints, vocabulary: int, *, ignorable: bool = False) -> None:
    wrong = (ids < 0) | (ids >= vocabulary)
    if ignorable:
        wrong &= ids != IGNORE
    if wrong.any():
        where = tuple(np.argwhere(wrong)[0].tolist())
        raise ValueError(
            f"{name}{list(where)} is {ids[where]}; expected an id from 0 to {vocabulary - 1}"
            + (f", or {IGNORE} to ignore it" if ignorable else "")
        )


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
