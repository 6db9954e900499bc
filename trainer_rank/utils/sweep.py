"""Frees the saved tensors that a backward has passed, where they can be made again.

Autograd frees a saved tensor only when its node has run, and not even then under `retain_graph`.
Many nodes never run: those of outputs that the loss ignores, and those that `inputs=` leaves out.
A plan counts on all that memory coming back.

Backward runs the newest node first. So when it reads a saved tensor, it has finished with those of
all newer nodes, whether or not they ran. Each read therefore frees them, and the end of the
backward frees the rest. One that is needed after all, as by a second backward, is made again.
"""

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from trainer_rank.utils.torch_internals import (
    call_after_backward,
    current_backward_id,
    newest_sequence_number,
    running_node,
    sequence_number,
)


def however_backward_ends(clean_up: Callable[[], None]) -> None:
    """From inside a backward, has `clean_up` called once when that has succeeded or raised.

    A backward that raises calls none of its callbacks, but it does let go of them.
    """

    def callback() -> None:
        once()

    once = weakref.finalize(callback, clean_up)
    call_after_backward(callback)


class Placeholder:
    """Stands in the graph for one saved tensor. It dies when autograd releases that tensor."""

    __slots__ = ("__weakref__", "number")

    def __init__(self) -> None:
        self.number = newest_sequence_number()  # never lower than that of the node that saves it

    def release(self) -> None:
        """Frees the tensor, if it is there."""
        raise NotImplementedError

    def newest_needed(self) -> int:
        """The highest `number` that a backward which is reading this one has not passed.

        A checkpoint's inputs are read by the last node of its layer, which is far newer than they.
        And an operator that works in place makes one more node, for a copy that it then saves.
        """
        node = running_node()
        return self.number if node is None else max(self.number, sequence_number(node) + 1)


class Sweep:
    """The placeholders that hold a tensor for one backward, in a stack for each forward."""

    def __init__(self) -> None:
        self._stacks: list[list[tuple[int, weakref.ref[Any]]]] = []

    @classmethod
    def of_this_backward(cls) -> "Sweep":
        """Outside a backward it is a new one, which frees nothing."""
        backward = current_backward_id()
        if (sweep := _running.get(backward)) is None:
            sweep = cls()
            if backward >= 0:
                _running[backward] = sweep
                however_backward_ends(sweep._end)  # which keeps it alive for just that long
        return sweep

    def follow(self, references: Iterable[weakref.ref[Any]]) -> None:
        """Takes on the placeholders of one forward, which come oldest first."""
        alive = ((reference(), reference) for reference in references)
        self._stacks.append([(one.number, ref) for one, ref in alive if one is not None])

    def reach(self, read: Placeholder) -> None:
        """Frees all that a backward has passed when it reads this placeholder."""
        self._release_after(read.newest_needed())

    def _end(self) -> None:
        self._release_after(-math.inf)

    def _release_after(self, number: float) -> None:
        for stack in self._stacks:
            while stack and stack[-1][0] > number:
                if (placeholder := stack.pop()[1]()) is not None:
                    placeholder.release()
        if not all(self._stacks):
            self._stacks = [stack for stack in self._stacks if stack]


_running: weakref.WeakValueDictionary[int, Sweep] = weakref.WeakValueDictionary()
