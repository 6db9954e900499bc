"""The type that the compiled operators and the `reference` module have in common."""

from collections.abc import Callable
from typing import Protocol


class Kernels(Protocol):
    """The two passes over a tile. `reference` has their arguments, and says what they do."""

    @property
    def accumulate(self) -> Callable[..., None]: ...

    @property
    def differentiate(self) -> Callable[..., None]: ...
