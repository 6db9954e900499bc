"""Follows the outputs of the previous micro-batch, which the caller's loop may still hold."""

import weakref
from collections.abc import Iterable

from torch.multiprocessing.reductions import StorageWeakRef

from trainer_rank.outputs import ForwardOutput, MicroBatch, floating_tensors


class HeldOutputs:
    """Tells outputs that are about to be freed from outputs that the caller keeps.

    In `for batch in ...`, the variable holds the previous outputs while the next forward runs, and
    drops them just before the next loss. Admission may count on that memory for the loss and the
    backward, unless the caller collects outputs. This class finds out with weak references.
    """

    def __init__(self) -> None:
        # Whether the previous outputs were gone when the latest backward began.
        self.seen_freed = False
        self._batch: weakref.ref[MicroBatch] | None = None
        self._bytes = 0
        self._largest: list[StorageWeakRef] = []  # one output of each of the last two batches

    def yielded(self, batch: MicroBatch, outputs: Iterable[ForwardOutput], nbytes: int) -> None:
        self._batch, self._bytes = weakref.ref(batch), nbytes
        tensors = [tensor for output in outputs for tensor in floating_tensors(output)]
        if tensors:
            largest = max(tensors, key=lambda tensor: tensor.nbytes)
            self._largest = [*self._largest[-1:], StorageWeakRef(largest.untyped_storage())]

    def backward_begins(self) -> None:
        self.seen_freed = len(self._largest) == 2 and self._largest[0].expired()

    @property
    def freeable_bytes(self) -> int:
        """The outputs that the next yield should free. It is 0 if they are gone already, or if
        the caller has kept the outputs before them."""
        collecting = not all(reference.expired() for reference in self._largest[:-1])
        return 0 if collecting or self._batch is None or self._batch() is None else self._bytes
