"""Runs the requests of one call of the model, in the way that suits what its caller does next.

| The pass                          | Runs as                                                   |
|-----------------------------------|-----------------------------------------------------------|
| has no gradients                  | one `forward()`                                           |
| is for any loss, which TRL takes  | a loop of one item, whose body is TRL's loss and backward |
| is for a loss that is a known sum | a loop over the sequences, with a backward for each part  |

One item is recomputed or split as far as the budget needs, and is exact for a loss that couples its
rows. A sum seldom needs that, because each part's activations are freed before the next one runs.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Protocol, Self

import torch

from trainer_rank.inputs import ForwardInput
from trainer_rank.integrations.hf_trainer.usage import Usage
from trainer_rank.memory.tracker import PeakTracker
from trainer_rank.outputs import ForwardOutput, MicroBatch
from trainer_rank.rank import TrainerRank

_MIB = 2**20


class Call(Protocol):
    """One of TRL's calls of the model, read as requests."""

    width: int  # the columns of its tensors

    @property
    def requests(self) -> Sequence[ForwardInput]: ...

    def answer(self, outputs: Sequence[ForwardOutput]) -> Any:
        """What the model would have returned, given the outputs of `requests` in their order."""


class TrainingPass:
    """The pass with gradients of one training step. It is a context manager around that step."""

    def __init__(self, rank: TrainerRank, device: torch.device) -> None:
        self._rank, self._device = rank, device
        self._open = ExitStack()
        self._loop: Iterator[MicroBatch] | None = None
        self._predicted_bytes = self._count = 0
        self._tracker: PeakTracker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Resumes the loop, which then learns from the step and sums the ranks' gradients."""
        with self._open:
            if kind is None and self._loop is not None:
                next(self._loop, None)

    @property
    def has_begun(self) -> bool:
        return self._loop is not None

    @property
    def usage(self) -> Usage:
        peak_bytes = 0 if self._tracker is None else self._tracker.peak_bytes
        return Usage(peak_bytes / _MIB, self._predicted_bytes / _MIB, self._count)

    def whole(self, requests: Sequence[ForwardInput]) -> list[ForwardOutput]:
        """Differentiable outputs for all of `requests`. The loop waits for their backward."""
        if self._loop is not None:  # a subclass's loss makes a second call, in the loop's body
            return list(self._rank.forward(requests))
        return list(next(self._begin([requests])).outputs[0])

    def in_parts(
        self, requests: Sequence[ForwardInput], backward: Callable[[list[ForwardOutput]], None]
    ) -> list[ForwardOutput]:
        """Calls `backward` with each micro-batch's outputs, and returns all of them, detached."""
        done: dict[int, ForwardOutput] = {}
        for batch in self._begin(requests):
            backward(batch.outputs)
            done.update(zip(batch.indices, map(_detached, batch.outputs), strict=True))
            del batch
        return [done[index] for index in range(len(requests))]

    def _begin(self, items: Sequence[object]) -> Iterator[MicroBatch]:
        self._loop = self._open.enter_context(closing(self._measured(items)))
        return self._loop

    def _measured(self, items: Sequence[object]) -> Generator[MicroBatch, None, None]:
        loop = self._rank.forward_micro_batches(items)
        with PeakTracker(self._device) as self._tracker, closing(loop):
            start_bytes = 0
            for batch in loop:
                admitted_bytes = start_bytes + batch.stats.estimated_required_bytes
                self._predicted_bytes = max(self._predicted_bytes, admitted_bytes)
                self._count += 1
                yield batch
                del batch
                start_bytes = self._tracker.current_bytes


def field_of(outputs: Sequence[ForwardOutput], name: str) -> list[torch.Tensor]:
    """Each output's value of a field that all the requests asked for."""
    return [getattr(output, name) for output in outputs]


def _detached(output: ForwardOutput) -> ForwardOutput:
    present = {name: one for name, one in vars(output).items() if one is not None}
    return replace(output, **{name: one.detach() for name, one in present.items()})
