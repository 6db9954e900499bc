"""The memory of the state that chunks carry, and of its gradients. It mirrors `carry/`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from trainer_rank.carry.sizes import StateSize
from trainer_rank.cost.child_memory import ChildBytes
from trainer_rank.planning.chunks import Chunk, last_readers
from trainer_rank.planning.plan import Child


class ChunkMemory:
    """Adds the carried state to the bytes of the children that are chunks.

    Without gradients, a chunk's state lasts until its last reader has run. With them it is counted
    to the end, because a backward that retains the graph keeps it. The state's gradients appear in
    the backward of that last reader, which is the first to run, and last through the chunk's own.
    """

    def __init__(self, sizes: Iterable[StateSize]) -> None:
        self._layers = Counter(sizes)

    def alone(self, child: Child, cost: ChildBytes) -> ChildBytes:
        """`cost` with the part that does not depend on the other chunks."""
        assert child.chunk is not None
        kept, in_forward, in_backward = self._state_bytes(child.chunk), 0, 0
        if child.offloaded:
            kept, (in_forward, in_backward) = 0, self._passing_bytes(child)
        # Its outputs' gradients are views of the whole requests', so its backward frees none.
        backward = in_backward + cost.output_gradients
        return replace(
            cost,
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
        chunks = [child.chunk for child in children if child.chunk is not None]
        # What each chunk is the last to read: the state's bytes, and those of its gradients.
        spent: defaultdict[Chunk, int] = defaultdict(int)
        summed: defaultdict[Chunk, int] = defaultdict(int)
        for size, layers in self._layers.items():
            for read, reader in last_readers(chunks, size.window).items():
                count = layers * size.count(read)
                spent[reader] += count * size.nbytes
                summed[reader] += count * size.gradient_bytes

        result, outside, most_outside = list(costs), 0, 0
        for index, child in enumerate(children):
            if (chunk := child.chunk) is not None:
                dropped = 0 if child.grad else spent[chunk]
                if child.offloaded:
                    most_outside = max(most_outside, outside := outside + self._state_bytes(chunk))
                    outside -= dropped
                else:
                    result[index] = replace(costs[index], retained=costs[index].retained - dropped)

        sums = 0  # on the device
        for index, child in reversed(list(enumerate(children))):
            if (chunk := child.chunk) is not None and child.grad:
                added, own_sums = summed[chunk], self._gradient_bytes(chunk)
                if child.offloaded:
                    most_outside = max(most_outside, outside := outside + added)
                    outside -= own_sums
                    continue
                sums += added
                cost = result[index]
                result[index] = replace(
                    cost,
                    backward=cost.backward + added,
                    first_backward=cost.first_backward + added,
                    backward_alone=cost.backward_alone + sums,
                    released=cost.released + own_sums - added,
                )
                sums -= own_sums
        return result, most_outside

    def _state_bytes(self, chunk: Chunk) -> int:
        return sum(n * size.count(chunk) * size.nbytes for size, n in self._layers.items())

    def _gradient_bytes(self, chunk: Chunk) -> int:
        return sum(n * size.count(chunk) * size.gradient_bytes for size, n in self._layers.items())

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
