"""Makes out-of-memory a real event on a machine without a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainer_rank import reading
from trainer_rank.memory import ledgers
from trainer_rank.utils.sizes import parse_bytes

__all__ = ["cpu_memory_limit"]

_MAX_LIMIT_BYTES = 2**62  # the ledger counts in 64 bits


@contextmanager
def cpu_memory_limit(nbytes: int | str) -> Iterator[None]:
    """CPU tensor allocations beyond `nbytes` above the start raise `torch.OutOfMemoryError`.

    The limit holds on every thread, and the tightest of several wins. `TrainerRank` sees what is
    left under it as the device's free memory.
    """
    if isinstance(nbytes, str | float):
        nbytes = parse_bytes("nbytes", nbytes)
    limit_bytes = reading.integer("nbytes", nbytes, 0, _MAX_LIMIT_BYTES)
    with ledgers.meter(torch.device("cpu"), limit_bytes=limit_bytes):
        yield
