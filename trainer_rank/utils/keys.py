"""Digests and descriptions that are the same in every process, and so can serve as keys."""

import functools
import hashlib
import inspect
import re
from collections.abc import Mapping, Set
from types import CodeType, FunctionType, MethodType

from torch import Tensor, nn

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MAX_DEPTH = 8  # which also ends a cycle


def digest(plain_data: object) -> str:
    """A hash of `repr(plain_data)`, the same in every process.

    Profiles store these as keys. A named tuple has another `repr` than a tuple, and an object's
    default `repr` holds its address, so pass only plain lists, tuples, numbers and strings.
    """
    return hashlib.blake2b(repr(plain_data).encode(), digest_size=16).hexdigest()


def stable_str(value: object) -> str:
    """`str(value)`, unless that holds a memory address. Then it says what the object is made of.

    Dropping the address would not do: two lambdas would get one key, whatever they computed.
    """
    text = str(value)
    return _describe(value, _MAX_DEPTH) if _ADDRESS.search(text) else text


def _describe(value: object, depth: int) -> str:
    name = type(value).__qualname__
    if depth == 0 or isinstance(value, Tensor | nn.Module):  # whose values change in training
        return name
    parts = _parts(value)
    if parts is None:
        return _ADDRESS.sub("", repr(value))
    described = [_describe(part, depth - 1) for part in parts]
    if isinstance(value, Set):
        described.sort()
    return f"{name}({', '.join(described)})"


def _parts(value: object) -> list[object] | None:
    match value:
        case Mapping():
            return [part for item in value.items() for part in item]
        case list() | tuple() | Set():
            return list(value)
        case functools.partial():
            return [value.func, *value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case FunctionType():
            captured = inspect.getclosurevars(value).nonlocals
            return [value.__qualname__, value.__code__, value.__defaults__, captured]
        case CodeType():
            return [value.co_code, value.co_names, *value.co_consts]
        case _ if hasattr(value, "__dict__") and _ADDRESS.search(repr(value)):
            return [vars(value)]
    return None
