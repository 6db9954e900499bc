"""Where carried state waits between the chunk that makes it and the chunks that read it."""

from collections.abc import Hashable
from typing import Protocol

from torch import Tensor

Tensors = tuple[Tensor, ...]


class Store(Protocol):
    """A table of tensors for the chunks of one tree. Dropping the store frees all that it holds.

    Tensors go in and come out on the model's device, contiguous and without a graph.
    """

    def __contains__(self, key: Hashable) -> bool: ...

    def put(self, key: Hashable, tensors: Tensors) -> None:
        """Takes the tensors over, so the caller must not write to them afterwards. If `key` has
        tensors already, these have the same shapes and types, and replace them."""
        ...

    def prefetch(self, key: Hashable) -> None:
        """Says that `get(key)` will follow soon. At most two keys are waiting for that at once."""
        ...

    def get(self, key: Hashable) -> Tensors:
        """A caller that writes to the result must `put` it back."""
        ...

    def drop(self, key: Hashable) -> None: ...


class DeviceStore:
    """Leaves the tensors where they are."""

    def __init__(self) -> None:
        self._tensors: dict[Hashable, Tensors] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._tensors

    def put(self, key: Hashable, tensors: Tensors) -> None:
        self._tensors[key] = tensors

    def prefetch(self, key: Hashable) -> None:
        pass

    def get(self, key: Hashable) -> Tensors:
        return self._tensors[key]

    def drop(self, key: Hashable) -> None:
        del self._tensors[key]
