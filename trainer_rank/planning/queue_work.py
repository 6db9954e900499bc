"""The work of the items in a queue, and what is lost by parting two neighbours."""

from collections.abc import Sequence

from trainer_rank.planning.time_model import TimeModel
from trainer_rank.planning.tree import PrefixIndex
from trainer_rank.requests import Request

# A micro-batch ends for speed only where that loses at most 1/32 of its time.
_NEGLIGIBLE = 32


class QueueWork:
    """`order` has the indices of `items`, with neighbours that have the most in common. Only as
    much of the queue is read as is asked about, because it may be thousands of micro-batches long.
    """

    def __init__(
        self,
        order: Sequence[int],
        items: Sequence[Sequence[Request]],
        prefixes: PrefixIndex,
        time: TimeModel,
    ) -> None:
        self._order, self._items, self._prefixes, self._time = order, items, prefixes, time
        self._alone: dict[int, int] = {}
        # How far `is_ample` has read, the work that the next item adds to, and what it has found.
        self._read = self._work_so_far = 0
        self._is_ample = False

    def alone(self, place: int) -> int:
        """The work of the item at this place in the queue."""
        if place not in self._alone:
            self._alone[place] = self._work(place, place + 1)
        return self._alone[place]

    def shared(self, place: int) -> int:
        """What an item saves by running beside the one before it. Padding makes that negative."""
        if place in (0, len(self._order)):
            return 0
        return self.alone(place - 1) + self.alone(place) - self._work(place - 1, place + 1)

    def is_ample(self, count: int) -> bool:
        """Whether a micro-batch of `count` items, or of fewer, is as fast as any larger one."""
        ample_work = self._time.ample_work
        while ample_work is not None and not self._is_ample and self._read < count:
            work = self._work_so_far + self.alone(self._read)
            self._read += 1
            shared = self.shared(self._read)
            self._work_so_far = work - shared
            self._is_ample = work >= max(ample_work, _NEGLIGIBLE * (shared + self._time.overhead))
        return self._is_ample and self._read <= count

    def end_of_group(self, place: int, last: int) -> int:
        """The first place after this one where under half as much is shared, or else `last`."""
        if (shared := self.shared(place)) <= self._time.overhead:
            return last
        return next((end for end in range(place + 1, last) if 2 * self.shared(end) < shared), last)

    def _work(self, start: int, stop: int) -> int:
        requests = (one for item in self._order[start:stop] for one in self._items[item])
        return self._time.work(self._prefixes.trees(requests))
