"""The outputs that a `for` loop holds through the next forward, and lets go before its body."""

import weakref
from collections.abc import Iterable

from torch.multiprocessing.reductions import StorageWeakRef

from trainer_rank.outputs import ForwardOutput, MicroBatch, floating_tensors


class HeldOutputs:
    """Has weak references only."""

    def __init__(self) -> None:
        self._batch: weakref.ref[MicroBatch] | None = None
        self._bytes = 0
        self.seen_to_pass = False  # the last time, they were gone before backward
        self._largest: list[StorageWeakRef] = []  # one output of each of the last two batches

    def yielded(self, batch: MicroBatch, outputs: Iterable[ForwardOutput], nbytes: int) -> None:
        self._batch, self._bytes = weakref.ref(batch), nbytes
        tensors = [tensor for output in outputs for tensor in floating_tensors(output)]
        if tensors:
            largest = max(tensors, key=lambda tensor: tensor.nbytes)
            self._largest = [*self._largest[-1:], StorageWeakRef(largest.untyped_storage())]

    def backward_begins(self) -> None:
        self.seen_to_pass = len(self._largest) == 2 and self._largest[0].expired()

    @property
    def passing_bytes(self) -> int:
        """0 if they are gone already, or if the caller has kept the outputs before them."""
        collecting = not all(reference.expired() for reference in self._largest[:-1])
        return 0 if collecting or self._batch is None or self._batch() is None else self._bytes
