"""A plan for one micro-batch, and what planning needs to know about its cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from trainer_rank.planning.chunks import Chunk
from trainer_rank.planning.time_model import TimeModel
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Request

MARGIN_PERCENT = 10

# An adapter, and whether gradients are wanted. Only requests with one key can share a forward.
ForwardKey = tuple[str, bool]
# Why a micro-batch takes no more items. "items" means that none is left. The log stores these.
StopReason = Literal["items", "memory", "max_child_tokens", "padding", "speed", "loss_unknown"]


@dataclass(frozen=True, eq=False)
class Child:
    """One forward of the model, over the requests of one tree, or over one chunk of a tree."""

    tree: PrefixTree
    replayed: bool = False  # it keeps no activations, and runs again when backward reaches it
    head_replayed: bool = False  # so does its head, and it keeps nothing but its outputs
    recomputed_layers: int = 0  # how many of the model's layers we checkpoint for it
    chunk: Chunk | None = None  # if it is one, `tree` has the pieces of the requests that it covers
    offloaded: bool = False  # the state that its chunks carry waits outside the device's memory
    # If it is not 0, the child frees its activations even under `retain_graph`, and a later
    # backward makes them again in this many parts.
    replay_parts: int = 0

    @property
    def requests(self) -> tuple[Request, ...]:
        """The caller's requests whose outputs are complete when this child has run."""
        if self.chunk is None:
            return self.tree.requests
        return self.chunk.whole.requests if self.chunk.is_last else ()

    @property
    def adapter(self) -> str:
        return self.tree.requests[0].adapter

    @property
    def grad(self) -> bool:
        return self.tree.requests[0].grad

    @property
    def key(self) -> ForwardKey:
        first = self.tree.requests[0]
        return first.adapter, first.grad


def requests_of(children: Sequence[Child]) -> list[Request]:
    return [request for child in children for request in child.requests]


def with_margin(nbytes: int) -> int:
    return -(-nbytes * (100 + MARGIN_PERCENT) // 100)


@dataclass(frozen=True)
class Estimate:
    """The predicted memory of a plan, above the level before its first child."""

    peak_bytes: int  # until the end of the caller's backward
    floor_bytes: int = 0  # the peak that this very plan was measured at before, if it was
    # What the peak is made of. The rest of it is activations and temporaries.
    output_bytes: int = 0
    output_gradient_bytes: int = 0
    gradient_bytes: int = 0
    loss_bytes: int = 0
    # The forward's peak together with the previous outputs, if those are freed before the loss.
    forward_beside_outputs_bytes: int = 0
    # What the loop body's variables will still hold while the next micro-batch runs.
    leftover_bytes: int = 0
    offloaded_bytes: int = 0  # the most carried state that waits in host memory or in files
    retaining_bytes: int = 0  # the most that backward takes if it frees no activations
    # The peak of a further backward, which begins beside the gradients that the first has made.
    second_backward_bytes: int = 0
    # What admission asks for in case the loop body runs that backward, or retains the graph.
    retained_graph_room_bytes: int = 0
    # The peak without any child's activations and temporaries. Smaller chunks do not lower it.
    lasting_bytes: int = 0

    @property
    def carried_bytes(self) -> int:
        """What a `for` loop carries from this micro-batch into the next."""
        return self.output_bytes + self.leftover_bytes

    @property
    def required_bytes(self) -> int:
        """What admission asks for: the highest of the figures, plus the margin."""
        most = max(self.peak_bytes, self.floor_bytes, self.forward_beside_outputs_bytes)
        return with_margin(max(most, self.retained_graph_room_bytes))


class CostModel(Protocol):
    @property
    def time(self) -> TimeModel: ...

    @property
    def recomputable_layers(self) -> int:
        """The most layers that a child may checkpoint. It is 0 if that is not ours to choose."""
        ...

    @property
    def can_chunk(self) -> bool:
        """Whether the model gives exact results in chunks."""
        ...

    @property
    def offload_limit_bytes(self) -> int:
        """The room for carried state outside the device's memory. It is 0 if there is none."""
        ...

    def estimate(self, children: Sequence[Child]) -> Estimate:
        """The memory of running `children` in this order, then the loss and one backward."""
        ...


@dataclass(frozen=True, eq=False)
class Plan:
    """Which items a micro-batch has, and the forwards that compute them, in running order."""

    items: tuple[int, ...]
    children: tuple[Child, ...]
    estimate: Estimate
    split: bool = False  # it has more children than its forward keys demand, or replays one
    limited_by: StopReason = "memory"

    @property
    def required_bytes(self) -> int:
        return self.estimate.required_bytes

    @property
    def recomputed_layers(self) -> int:
        """The most that any child recomputes."""
        return max((child.recomputed_layers for child in self.children), default=0)

    def describe(self) -> str:
        """For a message, as in "4 children, 3 replayed, up to 2,048 tokens"."""
        if not self.children:
            return "only joining the other ranks'"
        parts = ["1 child" if len(self.children) == 1 else f"{len(self.children)} children"]
        if replayed := sum(child.replayed for child in self.children):
            parts.append(f"{replayed} replayed")
        if chunks := sum(child.chunk is not None for child in self.children):
            offloaded = any(child.offloaded for child in self.children)
            parts.append(f"{chunks} of them chunks{' with offloading' if offloaded else ''}")
        if layers := self.recomputed_layers:
            parts.append(f"{layers} {'layer' if layers == 1 else 'layers'} recomputed")
        parts.append(f"up to {max(child.tree.rows for child in self.children):,} tokens")
        return ", ".join(parts)
