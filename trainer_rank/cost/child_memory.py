"""The memory of one child, from three sources.

- The model's `Peaks` are probed, because its code is somebody else's.
- The outputs and the head are counted by `OutputCost`. It mirrors `execution/runner.py`.
- The state that chunks carry is counted by `ChunkMemory`. It mirrors `carry/`. It leaves out the
  random state that attention's dropout keeps on CUDA for each layer and pair of chunks.

`child_bytes` joins the first two in the order in which a kept or a replayed child runs them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from trainer_rank.carry.carry import StateSize
from trainer_rank.cost.scaling import Peaks
from trainer_rank.head.cost import HeadBytes, HeadCost
from trainer_rank.planning.chunks import Chunk, last_readers
from trainer_rank.planning.plan import Child
from trainer_rank.requests import OutputSpec


@dataclass(frozen=True)
class OutputCost:
    """The head's cost, together with that of the scores and the router logits.

    Each of those two is made as a *table* of all the child's rows. Its requests get copies of their
    own rows, and the table is then freed.
    """

    head: HeadCost
    router_row_bytes: int

    @property
    def hidden_row_bytes(self) -> int:
        return self.head.hidden_row_bytes

    @property
    def gradient_bytes(self) -> int:
        return self.head.gradient_bytes

    def output_bytes(self, spec: OutputSpec, only: str | None = None) -> int:
        """The bytes of a request's outputs, or `only` of some, named as in `OutputSpec.kinds`."""
        return self.head.output_bytes(spec, only) + self._copied_bytes(spec, only or spec.kinds)

    def output_gradient_bytes(self, spec: OutputSpec) -> int:
        return self.head.output_gradient_bytes(spec) + self._copied_bytes(spec, spec.kinds)

    def router_table_bytes(self, specs: Iterable[OutputSpec], rows: int) -> int:
        is_wanted = self.router_row_bytes and any(spec.router_logits for spec in specs)
        return rows * self.router_row_bytes if is_wanted else 0

    def of(
        self, specs: Sequence[OutputSpec], shared: Sequence[int], rows: int, grad: bool
    ) -> HeadBytes:
        """As `HeadCost.of`. The router logits' table is included, although the model makes it."""
        if any(spec.scores for spec in specs):
            cost = self.head.of([OutputSpec(rows, logits=True), *specs], [0, *shared], rows, grad)
            copied = sum(len(spec.returned) for spec in specs if spec.scores)
            cost = self._handed_out(cost, rows, copied, self.head.logits_row_bytes, grad)
        else:
            cost = self.head.of(specs, shared, rows, grad)
        table = self.router_table_bytes(specs, rows)
        if table:
            cost = replace(
                cost,
                outputs=cost.outputs + table,
                forward=cost.forward + table,
                output_gradients=cost.output_gradients + table,
            )
            copied = sum(len(spec.returned) for spec in specs if spec.router_logits)
            cost = self._handed_out(cost, rows, copied, self.router_row_bytes, grad)
        return cost

    def _handed_out(
        self, cost: HeadBytes, rows: int, copied_rows: int, row_bytes: int, grad: bool
    ) -> HeadBytes:
        """`cost` has a table among its outputs. The result has the requests' copies instead."""
        table, copies = rows * row_bytes, copied_rows * row_bytes
        indices = copied_rows * self.head.index_bytes
        # The rows are gathered into one tensor, and then copied for each request.
        forward = max(cost.forward, cost.saved + cost.outputs + 2 * copies + indices)
        if not grad:
            return HeadBytes(cost.outputs - table + copies, forward)
        # Backward joins the copies' gradients, and spreads them into the table's.
        return HeadBytes(
            outputs=cost.outputs - table + copies,
            forward=forward,
            output_gradients=cost.output_gradients - table + copies,
            saved=cost.saved + indices,
            backward=max(copies, table, cost.backward + table - copies),
            backward_alone=table + max(copies, cost.backward_alone),
        )

    def _copied_bytes(self, spec: OutputSpec, kinds: str) -> int:
        if not (spec.scores or spec.router_logits):
            return 0
        by_kind = {"scores": self.head.logits_row_bytes, "router_logits": self.router_row_bytes}
        return len(spec.returned) * sum(by_kind.get(kind, 0) for kind in kinds.split("+"))


class ChildBytes(NamedTuple):
    """One child's memory, above the level at which its forward begins."""

    outputs: int
    forward: int  # the peak of its forward
    retained: int  # what is alive after that, outputs included
    output_gradients: int = 0
    released: int = 0  # how much of `retained` and `output_gradients` its backward frees
    # The peak of its backward, above `retained` and `output_gradients`:
    backward: int = 0  # when it adds to gradients that exist
    first_backward: int = 0  # when it creates them
    backward_alone: int = 0  # counting only its own allocations, and nothing that it frees
    # For `retained_graph.py`:
    replay: int = 0  # the peak of the model's forward, which a second backward may run again
    least_replay: int = 0  # the same, when it saves no activations
    head_saved: int = 0  # the part of `retained` that no replay can make again


class UnshardedBytes(NamedTuple):
    """Under FSDP2, the all-gathered weights that are alive at moments which no probe shows."""

    head_forward: int
    head_backward: int
    all_gather_peak: int  # while they are gathered for a backward


def child_bytes(
    child: Child,
    peaks: Peaks,
    head_cost: OutputCost,
    head: HeadBytes,
    unsharded: UnshardedBytes | None,
    *,
    trains: bool,
) -> ChildBytes:
    """`peaks` and `head` are at this child's size. `trains` is whether it has a backward."""
    tree = child.tree
    if unsharded:
        head = _with_unsharded_weights(head, unsharded)
    hidden = tree.rows * head_cost.hidden_row_bytes
    routers = head_cost.router_table_bytes((r.spec for r in tree.requests), tree.rows)
    if routers:
        peaks = _with_router_logits(peaks, routers, hidden)
    forward = max(peaks.forward, peaks.retained + hidden + head.forward)
    if not trains:
        return ChildBytes(head.outputs, forward, head.outputs)
    if not child.replayed:
        return _with_backward(peaks, head, forward, peaks.retained + head.saved)

    graph = peaks.replayed_retained  # what a graph holds even when it saves no activation
    first_forward = max(peaks.replayed_forward, graph + hidden + head.forward)
    if child.head_replayed:
        # The whole forward runs again beside the graph and the outputs' gradients. It drops the
        # new outputs, and the head's backward then runs beside all that was saved.
        again = graph + forward + head.output_gradients
        replay = max(again, peaks.retained + head.saved + head.backward)
        return _with_backward(peaks, head, first_forward, graph, replay)
    if unsharded:
        # The model's forward runs again first, and the head's backward beside its activations.
        replay = head.saved + max(graph + peaks.forward, peaks.retained + head.backward)
    else:
        # The head's backward runs first. It frees the outputs' gradients, and leaves those of the
        # forward's results and of its own weights, which wait while that forward runs again.
        waiting = hidden + routers + head_cost.gradient_bytes
        replay = graph + peaks.forward + waiting - head.output_gradients
    return _with_backward(peaks, head, first_forward, graph + head.saved, replay)


def _with_router_logits(peaks: Peaks, table: int, hidden: int) -> Peaks:
    """A forward holds each router's logits until it ends, and then stacks them into a table. The
    table's gradient lasts until backward has reached the first layer."""
    stacking = hidden + 2 * table
    return peaks._replace(
        forward=max(peaks.forward + table, peaks.retained + stacking),
        replayed_forward=max(peaks.replayed_forward + table, peaks.replayed_retained + stacking),
        backward=peaks.backward + table,
        first_backward=peaks.first_backward + table,
        backward_alone=peaks.backward_alone + table,
    )


def _with_unsharded_weights(head: HeadBytes, unsharded: UnshardedBytes) -> HeadBytes:
    backward, alone = (
        max(peak + unsharded.head_backward, unsharded.all_gather_peak)
        for peak in (head.backward, head.backward_alone)
    )
    forward = head.forward + unsharded.head_forward
    return replace(head, forward=forward, backward=backward, backward_alone=alone)


def _with_backward(
    peaks: Peaks, head: HeadBytes, forward: int, saved: int, replay: int | None = None
) -> ChildBytes:
    """`saved` is what the child keeps for backward, and `replay` is the peak of running it again.
    Neither includes the outputs or their gradients."""
    before_the_model = max(saved + head.backward, replay or 0)
    backward, first_backward = (
        max(before_the_model, peak - head.output_gradients)
        for peak in (peaks.backward, peaks.first_backward)
    )
    alone = max(head.backward_alone, peaks.backward_alone)
    released = head.output_gradients
    if replay is None:
        released += saved - peaks.replayed_retained
    else:
        alone = max(alone, backward + head.output_gradients)
    return ChildBytes(
        outputs=head.outputs,
        forward=forward,
        retained=saved + head.outputs,
        output_gradients=head.output_gradients,
        released=released,
        backward=backward - saved,
        first_backward=first_backward - saved,
        backward_alone=alone,
        replay=peaks.forward,
        least_replay=peaks.replayed_forward,
        head_saved=min(saved, head.saved),
    )


class _StateBytes(NamedTuple):
    state: defaultdict[Chunk, int]
    gradients: defaultdict[Chunk, int]


class ChunkMemory:
    """Adds the carried state to the bytes of the children that are chunks.

    Without gradients, a chunk's state lasts until its last reader has run. With them it is counted
    to the end, because a backward that retains the graph keeps it. The state's gradients appear in
    the backward of that last reader, which is the first to run, and last through the chunk's own.
    Every layer's are counted, so the result is too high if the lower layers are frozen.
    """

    def __init__(self, sizes: Iterable[StateSize]) -> None:
        self._layers = Counter(sizes)
        self.widest_window = max((size.window or 0 for size in self._layers), default=0)
        self._states: dict[tuple[Chunk, ...], tuple[_StateBytes, _StateBytes]] = {}

    def alone(self, child: Child, cost: ChildBytes) -> ChildBytes:
        """`cost` with the part that does not depend on the other chunks."""
        assert child.chunk is not None
        kept, in_forward, in_backward = self._state_bytes(child.chunk), 0, 0
        if child.offloaded:
            kept, (in_forward, in_backward) = 0, self._passing_bytes(child)
        # Its outputs' gradients are views of the whole requests', so its backward frees none.
        backward = in_backward + cost.output_gradients
        return cost._replace(
            forward=cost.forward + kept + in_forward,
            retained=cost.retained + kept,
            released=cost.released - cost.output_gradients,
            backward=cost.backward + backward,
            first_backward=cost.first_backward + backward,
            backward_alone=cost.backward_alone + backward,
        )

    def together(
        self, children: Sequence[Child], costs: Sequence[ChildBytes]
    ) -> tuple[list[ChildBytes], int]:
        """The `costs` from `alone` with the rest, and the most bytes that are offloaded at once."""
        chunks = tuple(child.chunk for child in children if child.chunk is not None)
        if chunks not in self._states:
            self._states[chunks] = self._handed_on_and_spent(chunks)
        handed_on, spent = self._states[chunks]
        result, outside, most_outside = list(costs), 0, 0
        for index, child in enumerate(children):
            if child.chunk is None:
                continue
            dropped = 0 if child.grad else spent.state[child.chunk]
            if child.offloaded:
                outside += handed_on.state[child.chunk]
                most_outside = max(most_outside, outside)
                outside -= dropped
            elif dropped:
                result[index] = costs[index]._replace(retained=costs[index].retained - dropped)

        sums = 0  # the state's gradients that are on the device
        for index in reversed(range(len(children))):
            child = children[index]
            if child.chunk is None or not child.grad:
                continue
            added, own_sums = spent.gradients[child.chunk], handed_on.gradients[child.chunk]
            if child.offloaded:
                most_outside = max(most_outside, outside + added)
                outside += added - own_sums
                continue
            cost = result[index]
            result[index] = cost._replace(
                backward=cost.backward + added,
                first_backward=cost.first_backward + added,
                backward_alone=cost.backward_alone + sums + added,
                released=cost.released + own_sums - added,
            )
            sums += added - own_sums
        return result, most_outside

    def surplus(self, children: Iterable[Child]) -> tuple[int, int]:
        """The most state that smaller chunks may do without, on the device and offloaded.

        It is handed on at the forks. A chunk that ends one branch and begins another carries more
        or less by where the cuts happen to fall. One with several exits keeps all that lies between
        them, of which smaller ones drop some sooner, or leave out what no window reaches.
        """
        nbytes = [0, 0]
        for child in children:
            if (chunk := child.chunk) and (chunk.handed_on or len(chunk.exits) > 1):
                for size, layers in self._layers.items():
                    if chunk.handed_on or size.window or not child.grad:
                        each_bytes = size.nbytes + (size.gradient_bytes if child.grad else 0)
                        nbytes[child.offloaded] += layers * size.count(chunk) * each_bytes
        return nbytes[False], nbytes[True]

    def _handed_on_and_spent(self, chunks: Sequence[Chunk]) -> tuple[_StateBytes, _StateBytes]:
        """The state that each chunk hands on, and that which it is the last to read."""
        handed_on, spent = (_StateBytes(defaultdict(int), defaultdict(int)) for _ in range(2))
        for size, layers in self._layers.items():
            for read, reader in last_readers(chunks, size.window).items():
                count = layers * size.count(read)
                for chunk, (state, gradients) in (read, handed_on), (reader, spent):
                    state[chunk] += count * size.nbytes
                    gradients[chunk] += count * size.gradient_bytes
        return handed_on, spent

    def _state_bytes(self, chunk: Chunk) -> int:
        return sum(n * size.count(chunk) * size.nbytes for size, n in self._layers.items())

    def _passing_bytes(self, child: Child) -> tuple[int, int]:
        """The offloaded state that the device may hold at any moment of a forward, and of a
        backward: a block that is still being written. Attention counts the blocks that it reads."""
        rows = child.tree.rows
        counts = {size: min(rows, size.window or rows) for size in self._layers if size.per_row}
        state = max((count * size.nbytes for size, count in counts.items()), default=0)
        sums = max((count * size.gradient_bytes for size, count in counts.items()), default=0)
        # Autograd saves a recurrent layer's initial states, so a chunk has those of all its layers.
        assert child.chunk is not None
        starts = len(set(child.chunk.starts.tolist()) - {0})
        saved = sum(n * size.nbytes for size, n in self._layers.items() if not size.per_row)
        return state + starts * saved, sums + starts * saved
