"""Makes the memory of Gloo's collectives, which run in a thread of their own, predictable."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainer_rank.memory import ledgers
from trainer_rank.utils.torch_internals import storage_use_count

_LONGEST_WAIT_SECONDS = 0.1  # for Gloo's thread to release a buffer
_POLL_SECONDS = 1e-5


def allocate_as_gloo_will(whole: torch.Tensor) -> None:
    """Gloo works on a copy of the larger buffer. This allocates as much, and frees it at once."""
    if whole.is_cpu:
        torch.empty_like(whole)


@contextmanager
def until_gloo_releases(buffer: torch.Tensor) -> Iterator[None]:
    """On the CPU, waits after the block until Gloo's thread has dropped `buffer` and its copy.

    That thread reports a collective as done before it drops them. On a busy machine, the memory in
    use would otherwise sometimes be higher by a whole buffer.
    """
    if not buffer.is_cpu:
        yield
        return
    storage = buffer.untyped_storage()
    users = storage_use_count(storage)
    with ledgers.meter(buffer.device) as copies:
        yield
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while time.monotonic() < deadline and (
            storage_use_count(storage) > users or copies.read().own_bytes >= buffer.nbytes
        ):
            time.sleep(_POLL_SECONDS)
