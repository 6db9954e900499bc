"""What `FSDP2Sharding` puts in the place of a unit's collectives.

A collective is *announced* if `Peers` hears of it before it starts, and *simulated*
if it only allocates what the real one would, for a probe. A *dummy* is a real one that carries
zeros, with which a rank joins the others after it has failed.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

import torch
import torch.distributed as dist

from trainer_rank.memory import ledgers
from trainer_rank.utils import interrupts
from trainer_rank.utils.torch_internals import storage_use_count

_LONGEST_WAIT_SECONDS = 0.1  # for Gloo's thread to release a buffer
_POLL_SECONDS = 1e-5

# The last is whatever the user has passed to FSDP2's `set_all_reduce_hook`.
Kind = Literal["all-gather", "reduce-scatter", "all-reduce", "all-reduce hook"]


class CollectiveCall(NamedTuple):
    """One collective, described well enough for another rank to join it with zeros."""

    kind: Kind
    group: int  # the index of the parameter group that it is for
    elements: int  # in the larger of its buffers
    dtype: str


class Peers:
    """The other ranks of a *pass*, which is one child's forward or backward.

    This base class has none, and serves a probe. `StorePeers`, in `distributed/fsdp2_recovery.py`,
    is the one that has, and explains how the ranks get out of a pass that fails.
    """

    are_present = False
    # Whether an error has come from another rank, and so says nothing about this rank's model.
    interrupted = False

    def on_any_rank(self, value: bool) -> bool:
        """Waits until every rank asks, between two passes, and says if any has a true `value`."""
        return value

    def begin(self, value: Any, *, is_backward: bool) -> list[Any]:
        """Opens a pass, and returns every rank's `value`. `end` or `abandon` must follow."""
        return [value]

    def announce(self, call: CollectiveCall) -> None:
        """Comes just before each collective, and raises if some rank will not join it."""

    def end(self, value: Any = None) -> list[Any]:
        """An exchange that closes the pass. It raises unless every rank has completed the pass."""
        return [value]

    def abandon(self) -> Sequence[CollectiveCall]:
        """Gives up the open pass, if any. Returns the collectives that are still to be joined."""
        return ()


class Collective(Protocol):
    """FSDP2's interface for a custom all-gather or reduce-scatter."""

    def allocate(self, size: Sequence[int], **options: Any) -> torch.Tensor: ...

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any
    ) -> "dist.Work | None": ...


@dataclass(frozen=True)
class Collectives:
    """The collectives of one parameter group, and the process groups that they run on."""

    all_gather: Collective
    reduce_scatter: Collective
    all_reduce: Callable[..., object]
    all_reduce_hook: Callable[[torch.Tensor], object] | None
    gather_group: dist.ProcessGroup
    scatter_group: dist.ProcessGroup
    replica_group: dist.ProcessGroup | None  # only a hybrid mesh has one, and an all-reduce
    device: torch.device

    def announced(self, peers: Peers, group_index: int) -> Self:
        """The same collectives, of each of which `peers` hears before it starts."""

        def announcer(kind: Kind) -> Callable[[torch.Tensor], None]:
            def announce(buffer: torch.Tensor) -> None:
                dtype = str(buffer.dtype).removeprefix("torch.")
                peers.announce(CollectiveCall(kind, group_index, buffer.numel(), dtype))

            return announce

        hook = self.all_reduce_hook
        if hook is not None:
            hook = _announced_in_place(hook, announcer("all-reduce hook"))
        return replace(
            self,
            all_gather=_AnnouncedCollective(self.all_gather, announcer("all-gather")),
            reduce_scatter=_AnnouncedCollective(self.reduce_scatter, announcer("reduce-scatter")),
            all_reduce=_announced_in_place(self.all_reduce, announcer("all-reduce")),
            all_reduce_hook=hook,
        )

    def simulated(self) -> Self:
        """Collectives that allocate as these do, and need no other rank."""
        return replace(
            self,
            all_gather=_SimulatedCollective(),
            reduce_scatter=_SimulatedCollective(),
            all_reduce=lambda *_, **__: None,
            all_reduce_hook=None,
        )

    def run_dummy(self, kind: Kind, elements: int, dtype: torch.dtype) -> None:
        """Joins one of the collectives with zeros, and throws the result away."""
        like: dict[str, Any] = {"dtype": dtype, "device": self.device}
        if kind == "all-gather":
            gather, group = _AnnouncedCollective(self.all_gather, lambda _: None), self.gather_group
            whole = gather.allocate((elements,), **like).zero_()
            gather(whole, whole.view(group.size(), -1)[group.rank()], group=group)
        elif kind == "reduce-scatter":
            scatter = _AnnouncedCollective(self.reduce_scatter, lambda _: None)
            whole = scatter.allocate((elements,), **like).zero_()
            own = scatter.allocate((elements // self.scatter_group.size(),), **like)
            scatter(own, whole, group=self.scatter_group, op=dist.ReduceOp.SUM)
        elif kind == "all-reduce":
            zeros = torch.zeros(elements, **like)
            self.all_reduce(tensor=zeros, group=self.replica_group, op=dist.ReduceOp.SUM)
        else:
            assert self.all_reduce_hook is not None
            self.all_reduce_hook(torch.zeros(elements, **like))


@dataclass(frozen=True)
class _AnnouncedCollective:
    """Runs FSDP2's own collective, after telling `announce` of its larger buffer."""

    real: Collective
    announce: Callable[[torch.Tensor], None]

    def allocate(self, size: Sequence[int], **options: Any) -> torch.Tensor:
        return self.real.allocate(size, **options)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any
    ) -> "dist.Work | None":
        whole = max(output_tensor, input_tensor, key=torch.numel)
        _allocate_as_gloo_will(whole)  # a collective that has been announced must not fail
        with interrupts.held():
            self.announce(whole)
            with nullcontext() if options.get("async_op") else until_gloo_releases(whole):
                return self.real(output_tensor=output_tensor, input_tensor=input_tensor, **options)


class _SimulatedCollective:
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


def _announced_in_place(
    function: Callable[..., object], announce: Callable[[torch.Tensor], None]
) -> Callable[..., object]:
    """Like `_AnnouncedCollective`, for a collective that works in place on its first argument."""

    @interrupts.held()
    def call(tensor: torch.Tensor, **options: Any) -> object:
        announce(tensor)
        return function(tensor, **options)

    return call


def check_room_for_a_dummy(nbytes: int, device: torch.device) -> None:
    """Raises if there is no memory for a collective of this size."""
    _allocate_as_gloo_will(torch.empty(nbytes, dtype=torch.uint8, device=device))


def _allocate_as_gloo_will(whole: torch.Tensor) -> None:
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


def union_of_masks(masks: Iterable[str]) -> int:
    """The union of the ranks' sets of parameters, which travel as bit masks in hexadecimal."""
    union = 0
    for mask in masks:
        union |= int(mask, base=16)
    return union
