"""How a refusal reaches a trainer's user: on every rank, and in a trainer's terms."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainer_rank.errors import TrainerRankMemoryError, TrainerRankRuntimeSupportError
from trainer_rank.inputs import ForwardInput
from trainer_rank.rank import TrainerRank

REFUSALS = (TypeError, ValueError, TrainerRankRuntimeSupportError)


@contextmanager
def raising_on_every_rank(rank: TrainerRank) -> Iterator[None]:
    """If the block is refused on any rank, raises that error on all, so that none waits for it.

    `forward_micro_batches()` shares an error in any rank's inputs with the others. So a rank that
    failed calls it with inputs that raise its error when they are read.
    """
    errors: list[Exception] = []

    def inputs() -> Iterator[ForwardInput]:
        yield from ()
        if errors:
            raise errors.pop()

    try:
        yield
    except REFUSALS as error:
        errors.append(error)
    if rank.reduce(torch.tensor(len(errors))):
        rank.forward_micro_batches(inputs())


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    """The error speaks of items and requests, which a trainer's user has never seen."""
    try:
        yield
    except TrainerRankMemoryError as error:
        error.add_note(
            "In a trainer, a request is one sequence, and an item is one sequence or the whole "
            "batch. To cut or drop them, shorten the longest examples, as max_length and "
            "max_completion_length do in TRL, or take them out of the data set."
        )
        raise
