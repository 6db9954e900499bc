"""What the caller's loop carries from one micro-batch into the next.

                         micro-batch 1               micro-batch 2
                     forward | loss, backward    forward | loss, backward
    held outputs             |---------------------------|
    leftovers                    |-----------------------------|
    gradients                          |-------------------------------------

*Held outputs* are the last micro-batch's. In `for batch in ...` the variable keeps them through the
next forward, and drops them at the next yield. *Leftovers* are whatever else a loop body leaves
alive, mostly its own variables, which the next body replaces. Parameter gradients stay.
"""

import weakref
from collections.abc import Iterable

from torch.multiprocessing.reductions import StorageWeakRef

from trainer_rank.cost.learning import FirstLeftovers
from trainer_rank.outputs import ForwardOutput, MicroBatch, floating_tensors


class Carryover:
    """Follows those three for one call. It has only weak references.

    Admission may count on the held outputs' memory for the next loss and backward, unless the
    caller collects outputs. Watching one output of each micro-batch shows whether they do.
    """

    def __init__(self) -> None:
        self.outputs_were_freed = False  # by the time that the latest backward began
        self.last_leftover_bytes = 0
        self.largest_leftover_bytes = 0  # of any loop body in this call
        self.first_leftovers: FirstLeftovers = {}
        self.gradient_bytes = 0  # that this call has made
        self._batch: weakref.ref[MicroBatch] | None = None
        self._output_bytes = 0
        self._watched: list[StorageWeakRef] = []  # the largest output of the last two batches

    @property
    def held_bytes(self) -> int:
        """The outputs that the next yield should free. It is 0 if they are gone already, or if
        the caller has kept the outputs before them."""
        collects = not all(reference.expired() for reference in self._watched[:-1])
        return 0 if collects or self._batch is None or self._batch() is None else self._output_bytes

    def yielded(self, batch: MicroBatch, outputs: Iterable[ForwardOutput], nbytes: int) -> None:
        self._batch, self._output_bytes = weakref.ref(batch), nbytes
        tensors = [tensor for output in outputs for tensor in floating_tensors(output)]
        if tensors:
            largest = max(tensors, key=lambda tensor: tensor.nbytes)
            self._watched = [*self._watched[-1:], StorageWeakRef(largest.untyped_storage())]

    def backward_begins(self) -> None:
        self.outputs_were_freed = len(self._watched) == 2 and self._watched[0].expired()

    def body_ended(self, leftover_bytes: int, gradient_bytes: int) -> None:
        self.last_leftover_bytes = leftover_bytes
        self.largest_leftover_bytes = max(self.largest_leftover_bytes, leftover_bytes)
        self.gradient_bytes += gradient_bytes
