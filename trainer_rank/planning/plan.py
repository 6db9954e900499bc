"""A plan for one micro-batch, its predicted memory and its predicted time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple, Protocol

from trainer_rank.planning.chunks import Chunk
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Request

MARGIN_PERCENT = 10

# An adapter, and whether gradients are wanted. Only requests with one key can share a forward.
ForwardKey = tuple[str, bool]
# Why a micro-batch takes no more items. "items" means that none is left. The log stores these.
StopReason = Literal["items", "memory", "max_child_tokens", "padding", "speed", "loss_unknown"]

_HEAD_PASSES = 3  # its forward, and a backward that makes the logits again
# A chunk's backward fetches the keys of its path, and fetches and returns their gradients.
_MOVES_PER_BACKWARD = 3


class EncoderPlan(IntEnum):
    """What trained encoders keep for backward. The value is how often their forward is repeated."""

    KEPT = 0
    REPLAYED = 1  # nothing. Backward runs them again, for one image at a time
    RECOMPUTED = 2  # and then each of their layers once more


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
    encoder: EncoderPlan = EncoderPlan.KEPT  # it is the same for all the children of a plan

    @property
    def requests(self) -> tuple[Request, ...]:
        """The caller's requests whose outputs are complete when this child has run."""
        if self.chunk is None:
            return self.tree.requests
        return self.chunk.whole.requests if self.chunk.is_last else ()

    @property
    def adapter(self) -> str:
        return self.tree.key[0]

    @property
    def grad(self) -> bool:
        return self.tree.key[1]

    @property
    def key(self) -> ForwardKey:
        return self.tree.key


def requests_of(children: Sequence[Child]) -> list[Request]:
    return [request for child in children for request in child.requests]


def requests_to_encode(requests: Iterable[Request]) -> list[Request]:
    """One request for each encoding that these need."""
    return list({r.encoding_key: r for r in requests if r.media is not None}.values())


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
    offloaded_surplus_bytes: int = 0  # how much of that smaller chunks may do without
    # What admission asks for in case the loop body runs a second backward, or retains the graph.
    retained_graph_room_bytes: int = 0
    # The peak without any child's activations and temporaries. Smaller chunks do not lower it.
    lasting_bytes: int = 0

    @property
    def held_after_bytes(self) -> int:
        """What a `for` loop still holds of this micro-batch while the next one runs."""
        return self.output_bytes + self.leftover_bytes

    @property
    def required_bytes(self) -> int:
        """What admission asks for: the highest of the figures, plus the margin."""
        most = max(self.peak_bytes, self.floor_bytes, self.forward_beside_outputs_bytes)
        return with_margin(max(most, self.retained_graph_room_bytes))


@dataclass(frozen=True, eq=False)
class Plan:
    """Which items a micro-batch has, and the forwards that compute them, in running order."""

    items: tuple[int, ...]
    children: tuple[Child, ...]
    estimate: Estimate
    split: bool = False  # it is split, chunked or replayed. The log stores this name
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
        if self.children[0].encoder:
            parts.append("the encoder replayed")
        parts.append(f"up to {max(child.tree.rows for child in self.children):,} tokens")
        return ", ".join(parts)


class TimeModel(NamedTuple):
    """Predicts how long children take, in multiply-adds.

    The figures only rank one plan against another. They are whole numbers that follow from the
    model's sizes and the kind of device, and never from a clock, so one input always gives one
    plan. The defaults describe a typical model on a CPU, with every weight trained.

    `work` is the arithmetic that a tree needs however it is run. `of` is the time of a plan, which
    adds the fixed cost of each pass through the model, and all that is computed or moved again.
    Neither counts the rows with which a scan pads its blocks.
    """

    layers: int = 1
    row: int = 2**14  # one row's forward through all layers, without attention's scores
    trained_row: int = 2**14  # the part of `row` whose weights get a gradient
    pair: int = 1  # one row attending to one key, in all layers
    head_row: int = 0  # projecting one row onto the vocabulary
    # However short a pass is, it reads every weight, which takes as long as this many rows.
    overhead_rows: int = 16
    launches: int = 0  # launching a pass's kernels, which a device's own work can hide
    moved_row: int = 0  # moving one row's keys and values to or from where they are offloaded
    # A micro-batch with this much work gains nothing from growing. A GPU has no such limit.
    ample_work: int | None = None
    other_experts: int = 0  # the weights that a row is not routed to. A pass reads them too

    @property
    def overhead(self) -> int:
        """What a child with gradients takes beyond its `work`, if it computes nothing again."""
        return sum(self._with_overhead(0, 0))

    def of(self, children: Iterable[Child]) -> int:
        """The time of these children's forwards and backwards."""
        return sum(map(self._child, children))

    def work(self, trees: Iterable[PrefixTree]) -> int:
        """The time of these trees' forwards and backwards, without any overhead."""
        total = 0
        for tree in trees:
            forward, backward = self._passes(tree.rows, tree.pairs)
            head = self.head_row * tree.projected_rows
            total += forward + (backward + _HEAD_PASSES * head if tree.grad else head)
        return total

    def _child(self, child: Child) -> int:
        tree, chunk = child.tree, child.chunk
        pairs, moved = tree.pairs, 0
        if chunk is not None:  # it reads the keys of its path as it does the weights
            pairs += int(chunk.starts @ (tree.lengths - tree.shared))
            pairs += self.overhead_rows * chunk.path_length
            moved = self.moved_row * (chunk.path_length + tree.rows) if child.offloaded else 0
        forward, backward = self._with_overhead(tree.rows, pairs)
        forward, backward = max(forward, self.launches) + moved, max(backward, self.launches)
        head = self.head_row * tree.projected_rows
        if not child.grad:
            return forward + head
        again = forward * child.recomputed_layers // self.layers
        if child.replayed:
            again += forward
        if child.head_replayed:
            again += head
        return forward + backward + _HEAD_PASSES * head + _MOVES_PER_BACKWARD * moved + again

    def _with_overhead(self, rows: int, pairs: int) -> tuple[int, int]:
        forward, backward = self._passes(rows + self.overhead_rows, pairs)
        experts = self.overhead_rows * self.other_experts
        return forward + experts, backward + experts

    def _passes(self, rows: int, pairs: int) -> tuple[int, int]:
        """The forward and the backward of the layers."""
        forward = rows * self.row + pairs * self.pair
        return forward, forward + rows * self.trained_row + pairs * self.pair


class CostModel(Protocol):
    """All that planning knows about a model. `MemoryModel` is the real one.

    The searches rely on an estimate never falling when work is added. Where one does, as when
    attention on CUDA goes from one call to two, a search may stop early, but its plan still fits.
    """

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

    def encoder_plans(self, requests: Sequence[Request]) -> Sequence[tuple[EncoderPlan, int]]:
        """The ways to run the encoders for requests with media, with the time that each adds."""
        ...

    def estimate(self, children: Sequence[Child]) -> Estimate:
        """The memory of running `children` in this order, then the loss and one backward."""
        ...
