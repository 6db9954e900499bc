"""What a forward or a backward under FSDP2 needs from the other ranks."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from trainer_rank.sharding.steps import Step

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

    def exchange(self, step: Step, value: Any) -> list[Any]:
        """Waits until every rank is at this step, and returns all their values."""
        return [value]

    def begin(self, step: Step, value: Any = None) -> list[Any]:
        """An exchange that opens a pass. `end` or `abandon` must follow."""
        return [value]

    def announce(self, call: Call) -> None:
        """Comes just before each collective, and raises if some rank will not join it."""

    def end(self, value: Any = None) -> list[Any]:
        """An exchange that closes the pass. It raises unless every rank has completed the pass."""
        return [value]

    def abandon(self) -> Sequence[Call]:
        """Gives up the open pass, if any. Returns the collectives that are still to be joined."""
        return ()
