"""Stands in for the all-gather or the reduce-scatter of one of FSDP2's units."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from trainer_rank.memory import ledgers

_LONGEST_WAIT = 0.1  # seconds, for Gloo's thread


@dataclass(frozen=True)
class Collective:
    """It runs once the ranks `meet`. A probe meets nobody: it only gets the allocations."""

    real: Any
    meet: Callable[[], object] | None

    def allocate(self, size: Sequence[int], **options: Any) -> Any:
        """A custom allocator may need the other ranks too."""
        return (torch.empty if self.meet is None else self.real.allocate)(size, **options)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any
    ) -> Any:
        whole = max(output_tensor, input_tensor, key=torch.numel)
        if whole.is_cpu:  # Gloo works on a copy. A probe must see it, and a failure come early.
            torch.empty_like(whole)
        if self.meet is not None:
            self.meet()
            with _let_go(whole) if whole.is_cpu and not options.get("async_op") else nullcontext():
                return self.real(output_tensor=output_tensor, input_tensor=input_tensor, **options)
        if whole is input_tensor:
            output_tensor.zero_()
        else:  # this rank's shard, repeated, is as good as any weights
            for shard in output_tensor.view(-1, input_tensor.numel()):
                shard.copy_(input_tensor)
        return None


@contextmanager
def _let_go(buffer: torch.Tensor) -> Iterator[None]:
    """Gloo's thread reports that it is done, and only then drops the buffer and its copy. On a busy
    machine the peak would now and then be a whole unit higher."""
    storage = buffer.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata)
    with ledgers.meter(buffer.device) as copies:
        yield
        deadline = time.monotonic() + _LONGEST_WAIT
        while time.monotonic() < deadline and (
            torch._C._storage_Use_Count(storage._cdata) > users
            or copies.read().own_bytes >= buffer.nbytes
        ):
            time.sleep(1e-5)
