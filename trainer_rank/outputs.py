"""What the caller gets back."""

from collections.abc import Iterator, Mapping, Sequence, Set, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, overload

import torch

T = TypeVar("T")


class TopK(NamedTuple):
    """The likeliest tokens at each position, likeliest first."""

    logprobs: torch.Tensor  # [T, k] float32
    tokens: torch.Tensor  # [T, k] int64


@dataclass(frozen=True, kw_only=True, eq=False)
class ForwardOutput:
    """One request's outputs, on the model's device. What was not asked for is `None`."""

    target_logprobs: torch.Tensor | None = None
    top_k: TopK | None = None
    logits: torch.Tensor | None = None
    hidden_states: torch.Tensor | None = None
    entropy: torch.Tensor | None = None


def floating_tensors(output: ForwardOutput) -> Iterator[torch.Tensor]:
    top_logprobs = output.top_k.logprobs if output.top_k else None
    fields = (output.target_logprobs, top_logprobs, output.logits, output.hidden_states)
    return (tensor for tensor in (*fields, output.entropy) if tensor is not None)


@dataclass(frozen=True, kw_only=True)
class MicroBatchStats:
    logical_tokens: int  # the requests' lengths, added up
    packed_tokens: int  # rows computed, padding included
    subforward_count: int  # children
    replayed_count: int
    estimated_required_bytes: int  # what admission asked for: margin and floor included
    floor_bytes: int  # 0 when none matched
    available_bytes: int
    cold_start: bool  # no micro-batch like it had been seen through its backward


@dataclass(frozen=True, kw_only=True, eq=False)
class MicroBatch:
    """The items of one yield. `outputs` is nested as `inputs` is."""

    inputs: list[Any]
    outputs: list[Any]
    indices: list[int]  # positions in the call's `inputs`
    stats: MicroBatchStats
    _item_count: int = field(repr=False)

    @overload
    def select(self, values: torch.Tensor) -> torch.Tensor: ...

    @overload
    def select(self, values: Sequence[T]) -> list[T]: ...

    def select(self, values: torch.Tensor | Sequence[T]) -> torch.Tensor | list[T]:
        """This micro-batch's part of `values`, which has one entry for each item of the call."""
        unordered = isinstance(values, str | Mapping | Set) or not isinstance(values, Sized)
        if unordered or getattr(values, "ndim", 1) == 0:
            raise TypeError(
                "select() expects a list, array or tensor with one value for each item; found "
                f"{type(values).__name__}"
            )
        if len(values) != self._item_count:
            raise ValueError(
                f"select() expects one value for each of the call's {self._item_count} items; "
                f"found {len(values)}"
            )
        if isinstance(values, torch.Tensor):
            return values[self.indices]
        by_position = getattr(values, "iloc", values)  # a pandas column goes by its labels
        return [by_position[index] for index in self.indices]
