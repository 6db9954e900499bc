"""What `FSDP2Sharding` puts in the place of a unit's collectives."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
import torch.distributed as dist

from trainer_rank.memory import ledgers
from trainer_rank.utils import interrupts
from trainer_rank.utils.torch_internals import storage_use_count

# MERGED Makes the memory of Gloo's collectives, which run in a thread of their own, predictable.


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


# MERGED What a forward or a backward under FSDP2 needs from the other ranks.


# The last is whatever the user has passed to FSDP2's `set_all_reduce_hook`.
Kind = Literal["all-gather", "reduce-scatter", "all-reduce", "all-reduce hook"]


class Call(NamedTuple):
    """One collective, described well enough for another rank to join it with zeros."""

    kind: Kind
    group: int  # the index of the parameter group that it is for
    elements: int  # in the larger of its buffers
    dtype: str


class Peers:
    """The other ranks of a *pass*, which is one child's forward or backward.

    This base class has none, and serves a probe. `StorePeers` is the one that has.
    """

    are_present = False
    # Whether an error has come from another rank, and so says nothing about this rank's model.
    interrupted = False

    def on_any_rank(self, value: bool) -> bool:
        """Waits until every rank is at the self-check, and says whether any has a true `value`."""
        return value

    def begin(self, value: Any, *, is_backward: bool) -> list[Any]:
        """Opens a pass, and returns every rank's `value`. `end` or `abandon` must follow."""
        return [value]

    def announce(self, call: Call) -> None:
        """Comes just before each collective, and raises if some rank will not join it."""

    def end(self, value: Any = None) -> list[Any]:
        """An exchange that closes the pass. It raises unless every rank has completed the pass."""
        return [value]

    def abandon(self) -> Sequence[Call]:
        """Gives up the open pass, if any. Returns the collectives that are still to be joined."""
        return ()


class Collective(Protocol):
    """FSDP2's interface for a custom all-gather or reduce-scatter."""

    def allocate(self, size: Sequence[int], **options: Any) -> torch.Tensor: ...

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any
    ) -> "dist.Work | None": ...


@dataclass(frozen=True)
class AnnouncedCollective:
    """Runs FSDP2's own collective, after telling `announce` of its larger buffer."""

    real: Collective
    announce: Callable[[torch.Tensor], None]

    def allocate(self, size: Sequence[int], **options: Any) -> torch.Tensor:
        return self.real.allocate(size, **options)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any
    ) -> "dist.Work | None":
        whole = max(output_tensor, input_tensor, key=torch.numel)
        allocate_as_gloo_will(whole)  # a collective that has been announced must not fail
        with interrupts.held():
            self.announce(whole)
            with nullcontext() if options.get("async_op") else until_gloo_releases(whole):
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
        allocate_as_gloo_will(whole)
        if whole is input_tensor:  # a reduce-scatter
            output_tensor.zero_()
        else:  # for measuring memory, this rank's shard repeated is as good as the real weights
            for shard in output_tensor.view(-1, input_tensor.numel()):
                shard.copy_(input_tensor)


def announced(
    function: Callable[..., object], announce: Callable[[torch.Tensor], None]
) -> Callable[..., object]:
    """The same for a collective that works in place on its first argument."""

    @interrupts.held()
    def call(tensor: torch.Tensor, **options: Any) -> object:
        announce(tensor)
        return function(tensor, **options)

    return call


@dataclass(frozen=True)
class Collectives:
    """The real collectives of one parameter group, with the process group that each runs on."""

    all_gather: tuple[Collective, dist.ProcessGroup]
    reduce_scatter: tuple[Collective, dist.ProcessGroup]
    all_reduce: tuple[Callable[..., object], dist.ProcessGroup | None]  # on a hybrid mesh
    all_reduce_hook: Callable[[torch.Tensor], None] | None
    device: torch.device

    def run_dummy(self, kind: Kind, elements: int, dtype: torch.dtype) -> None:
        """Joins one of the collectives with zeros, and throws the result away."""
        like: dict[str, Any] = {"dtype": dtype, "device": self.device}
        if kind == "all-reduce":
            all_reduce, replicas = self.all_reduce
            all_reduce(tensor=torch.zeros(elements, **like), group=replicas, op=dist.ReduceOp.SUM)
        elif kind == "all-reduce hook":
            assert self.all_reduce_hook is not None
            self.all_reduce_hook(torch.zeros(elements, **like))
        else:
            real, group = self.all_gather if kind == "all-gather" else self.reduce_scatter
            collective = AnnouncedCollective(real, lambda _: None)
            whole = collective.allocate((elements,), **like).zero_()
            own = whole.view(group.size(), -1)[group.rank()]
            if kind == "all-gather":
                collective(whole, own, group=group)
            else:
                own = collective.allocate((len(own),), **like)
                collective(own, whole, group=group, op=dist.ReduceOp.SUM)


def check_room_for_a_dummy(nbytes: int, device: torch.device) -> None:
    """Raises if there is no memory for a collective of this size."""
    allocate_as_gloo_will(torch.empty(nbytes, dtype=torch.uint8, device=device))
