"""Makes NCCL allocate its buffers before free memory is read.

NCCL takes its memory from the driver, outside PyTorch's allocator. It makes a communicator at a
process group's first collective, and connects each of its algorithms when a collective first
chooses that one. Left alone, that would be in the first backward or the first sum of gradients,
when our own micro-batches have filled the card.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from trainer_rank.distributed.rendezvous import Rendezvous
from trainer_rank.memory.free import free_bytes
from trainer_rank.sharding.steps import Step
from trainer_rank.utils import interrupts

# Runs one collective on this many float32 zeros.
Dummy = Callable[[int], object]

# NCCL chooses its algorithm by the size of the message, so the sizes run from small to large.
_LARGEST_BYTES, _SIZE_RATIO = 64 * 2**20, 8
_FREE_FRACTION = 4  # a dummy takes up to twice its size, and NCCL needs some too


def warm_up(dummies: Sequence[Dummy], rendezvous: Rendezvous, device: torch.device) -> None:
    """Runs each dummy at several sizes. Every rank must call this, with the same dummies."""
    ranks = len(rendezvous.ranks)
    room_bytes = min(_LARGEST_BYTES, free_bytes(device) // _FREE_FRACTION)
    with interrupts.held():
        largest_bytes = min(rendezvous.exchange(Step.WARM_UP, room_bytes))
        share = max(1, largest_bytes // torch.float32.itemsize // ranks)  # each rank's elements
        while share:
            for dummy in dummies:
                dummy(share * ranks)
            share //= _SIZE_RATIO


def all_reduce_dummy(group: dist.ProcessGroup, device: torch.device) -> Dummy:
    def dummy(elements: int) -> None:
        dist.all_reduce(torch.zeros(elements, dtype=torch.float32, device=device), group=group)

    return dummy
