"""What the caller gets back: a request's outputs, and the micro-batch that they come in."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, Sized
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeVar, overload

import torch

from trainer_rank.utils.messages import short_repr

T = TypeVar("T")

_INDICES_SHOWN = 8


class TopK(NamedTuple):
    """The k likeliest tokens at each position, likeliest first.

    Attributes:
        logprobs: `[T, k]` float32, at the request's temperature. They can be differentiated.
        tokens: `[T, k]` int64 token ids.
    """

    logprobs: torch.Tensor
    tokens: torch.Tensor

    def __repr__(self) -> str:
        return short_repr(self, self._asdict())


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ForwardOutput:
    """One request's outputs, on the model's device. What was not asked for is `None`.

    T is the request's length. With an `output_mask`, all but the target logprobs and the entropy
    have one row for each true position instead. Every floating output can be differentiated, once.

    Attributes:
        target_logprobs: Float32, `[T]` or `[T, K]` as `target_tokens` is. An ignored target's
            logprob is 0.0.
        top_k: The likeliest tokens and their logprobs, each `[T, k]`.
        logits: `[T, vocabulary]`, in the head's type and without the temperature.
        hidden_states: `[T, hidden size]`, the input of the model's head.
        entropy: Float32, `[T]`, in nats. If the request has targets, it is 0.0 at the positions
            that have none.
        router_logits: `[T, layers, experts]`, for the layers that have a router, as transformers
            gives them. A position that several requests share appears in each of them.
        scores: `[T, labels]`, in the head's type. Row `i` is what a classification model gives for
            `input_tokens[: i + 1]`, so the last row scores the whole sequence.
    """

    target_logprobs: torch.Tensor | None = None
    top_k: TopK | None = None
    logits: torch.Tensor | None = None
    hidden_states: torch.Tensor | None = None
    entropy: torch.Tensor | None = None
    router_logits: torch.Tensor | None = None
    scores: torch.Tensor | None = None

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        present = {name: value for name, value in values.items() if value is not None}
        return short_repr(self, present)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DetailedOutput(ForwardOutput):
    """An output with the further fields that TRL's trainers need. It is not public.

    Each statistic is `[T]`, has no gradient, and is zero at the positions with no target.

    Attributes:
        is_top1: Whether the label is `logits.argmax()`, which is the first of equal maxima.
        mean_logits: Float32, `(logits / temperature).mean()`.
        log_sum_sq_probs: Float32, `(logits / temperature).softmax().square().sum().log()`.
    """

    is_top1: torch.Tensor | None = None
    mean_logits: torch.Tensor | None = None
    log_sum_sq_probs: torch.Tensor | None = None


def floating_tensors(output: ForwardOutput) -> Iterator[torch.Tensor]:
    """The tensors of `output` that a gradient can flow through: all but the top-k token ids."""
    top_logprobs = output.top_k.logprobs if output.top_k else None
    tensors = (output.target_logprobs, top_logprobs, output.logits, output.hidden_states)
    more = (output.entropy, output.router_logits, output.scores)
    return (tensor for tensor in (*tensors, *more) if tensor is not None)


def differentiable_tensors(outputs: Iterable[ForwardOutput]) -> list[torch.Tensor]:
    """The tensors of these outputs that have a graph, in order."""
    found = []
    for output in outputs:
        found += [tensor for tensor in floating_tensors(output) if tensor.requires_grad]
    return found


@dataclass(frozen=True, kw_only=True)
class MicroBatchStats:
    """How a micro-batch was planned. Reading these never waits for the device.

    Attributes:
        logical_tokens: The lengths of its requests, added up.
        packed_tokens: The rows that the model computed. A shared prefix counts once in each
            child, and padding counts.
        subforward_count: Its children, which are forwards of the model. There are several when it
            was split, or when its requests differ in adapter or gradient mode. A chunk is one.
        replayed_count: The children that keep no activations, and run again during backward.
        estimated_required_bytes: The memory that it was admitted for: the larger of its estimate
            and its floor, with the safety margin.
        floor_bytes: The highest peak measured for an earlier micro-batch with the same children,
            or 0 if there is no such floor.
        available_bytes: What was left of the budget or of the device, whichever was less.
        cold_start: True if no loop body had yet finished for these outputs in this mode of the
            model, so that the memory of the loss was not known.
        recomputed_layers: The most layers that were checkpointed for one of its children. Those
            that the model checkpoints itself, under `recompute="model"`, do not count.
        chunk_count: The children that are chunks: parts of a request or of a prefix tree, computed
            from the keys, values and other state that earlier chunks carry over.
        offloaded_bytes: The most carried state that waits in host memory or in files.
    """

    logical_tokens: int
    packed_tokens: int
    subforward_count: int
    replayed_count: int
    estimated_required_bytes: int
    floor_bytes: int
    available_bytes: int
    cold_start: bool
    recomputed_layers: int = 0
    chunk_count: int = 0
    offloaded_bytes: int = 0


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MicroBatch:
    """The items of one yield of `forward_micro_batches`. They share a graph: run one backward.

    Attributes:
        inputs: The items as they were passed, each a `ForwardInput` or a nesting of them. An
            iterator among them has become a list.
        outputs: The same nesting, with a `ForwardOutput` in place of each `ForwardInput`.
        indices: The items' positions in the call's `inputs`, ascending.
        stats: How the micro-batch was planned.
    """

    # An entry is nested as the caller chose, which no type can say more usefully than `Any`.
    inputs: list[Any]
    outputs: list[Any]
    indices: list[int]
    stats: MicroBatchStats
    _item_count: int  # of the whole call

    def __repr__(self) -> str:
        indices = [str(index) for index in self.indices[:_INDICES_SHOWN]]
        if len(self.indices) > _INDICES_SHOWN:
            indices.append("...")
        return (
            f"MicroBatch({len(self.indices)} of {self._item_count} items, "
            f"indices=[{', '.join(indices)}], logical_tokens={self.stats.logical_tokens}, "
            f"subforward_count={self.stats.subforward_count})"
        )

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
