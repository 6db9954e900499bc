"""What `FSDP2Sharding` puts in the place of a unit's all-gather and reduce-scatter."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist

from trainer_rank.memory import ledgers
from trainer_rank.utils import interrupts
from trainer_rank.utils.torch_internals import storage_use_count

_LONGEST_WAIT_SECONDS = 0.1  # for Gloo's thread to release a buffer
_POLL_SECONDS = 1e-5


class Collective(Protocol):
    """FSDP2's interface for a custom all-gather or reduce-scatter."""

    def allocate(self, size: Sequence[int], **options: Any) -> torch.Tensor: ...

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any
    ) -> "dist.Work | None": ...


@dataclass(frozen=True)
class GuardedCollective:
    """Runs FSDP2's own collective, but only after `wait_for_ranks` has shown that all will come."""

    real: Collective
    wait_for_ranks: Callable[[], object]

    def allocate(self, size: Sequence[int], **options: Any) -> torch.Tensor:
        return self.real.allocate(size, **options)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any
    ) -> "dist.Work | None":
        whole = max(output_tensor, input_tensor, key=torch.numel)
        _allocate_as_gloo_will(whole)  # if that fails, the other ranks can still be told
        gloo_finishes_here = whole.is_cpu and not options.get("async_op")
        with interrupts.held():
            self.wait_for_ranks()
            with _until_gloo_releases(whole) if gloo_finishes_here else nullcontext():
                return self.real(output_tensor=output_tensor, input_tensor=input_tensor, **options)


class SimulatedCollective:
    """Makes a collective's allocations without any other rank, for a probe to measure."""

    def allocate(self, size: Sequence[int], **options: Any) -> torch.Tensor:
        """Avoids the real collective's allocator, which may itself need the other ranks."""
        return torch.empty(size, **options)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any
    ) -> None:
        whole = max(output_tensor, input_tensor, key=torch.numel)
        _allocate_as_gloo_will(whole)
        if whole is input_tensor:  # a reduce-scatter
            output_tensor.zero_()
        else:  # for measuring memory, this rank's shard repeated is as good as the real weights
            for shard in output_tensor.view(-1, input_tensor.numel()):
                shard.copy_(input_tensor)


def _allocate_as_gloo_will(whole: torch.Tensor) -> None:
    """Gloo works on a copy of the larger buffer. This allocates as much, and frees it at once."""
    if whole.is_cpu:
        torch.empty_like(whole)


@contextmanager
def _until_gloo_releases(buffer: torch.Tensor) -> Iterator[None]:
    """Waits after the block until Gloo's thread has dropped `buffer` and its copy of it.

    That thread reports a collective as done before it drops them. On a busy machine, the peak would
    otherwise sometimes be higher by a whole unit.
    """
    storage = buffer.untyped_storage()
    users = storage_use_count(storage)
    with ledgers.meter(buffer.device) as copies:
        yield
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while time.monotonic() < deadline and (
            storage_use_count(storage) > users or copies.read().own_bytes >= buffer.nbytes
        ):
            time.sleep(_POLL_SECONDS)
