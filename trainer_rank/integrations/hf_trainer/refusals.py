"""Makes one rank's refusal everyone's, so that no rank waits for one that has left."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.inputs import ForwardInput
from trainer_rank.rank import TrainerRank

REFUSALS = (TypeError, ValueError, TrainerRankRuntimeSupportError)


@contextmanager
def raising_on_every_rank(rank: TrainerRank) -> Iterator[None]:
    """If the block is refused on any rank, raises that error on all of them.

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
