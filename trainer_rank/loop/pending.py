"""The items of a call that this rank has still to run."""

from collections.abc import Collection, Sequence

from trainer_rank.cost.plan_memory import PlanMemory
from trainer_rank.planning.batching import Items, order_items
from trainer_rank.planning.tree import PackingOptions, PrefixIndex

# An item's outputs are bulky if they take more than this fraction of the memory limit.
_BULKY_FRACTION = 1 / 8


class PendingItems:
    """A queue of item indices, in the order in which micro-batches take them.

    `items` keeps an entry for every item of the call, so that indices mean the same everywhere.
    The entries of other ranks' items are empty.
    """

    prefixes: PrefixIndex

    def __init__(self, items: Items, own: Sequence[int]) -> None:
        self.indices, mine = list(own), set(own)
        self.items = [item if index in mine else [] for index, item in enumerate(items)]
        self.requests = [request for item in self.items for request in item]
        self.longest = max((len(request.tokens) for request in self.requests), default=0)
        self.last_count = 1  # the items in the last micro-batch, where the next search starts
        self._packing: PackingOptions | None = None

    def __bool__(self) -> bool:
        return bool(self.indices)

    def sort(self, packing: PackingOptions, memory: PlanMemory, limit_bytes: int) -> None:
        """Builds the prefix index and orders the queue, unless that was done for this `packing`.

        Items with a common prefix become neighbours. Those with bulky outputs go first, while
        there are small ones left to put between two whose outputs do not fit together.
        """
        if packing == self._packing:
            return

        def stage(index: int) -> int:
            if not self.items[index]:
                return 0
            bulky = memory.item_output_bytes(self.items[index]) > _BULKY_FRACTION * limit_bytes
            return 1 if bulky else 2

        self._packing, self.prefixes = packing, PrefixIndex(self.requests, packing)
        order = filter(set(self.indices).__contains__, order_items(self.items, self.prefixes))
        self.indices = sorted(order, key=stage)

    def remove(self, taken: Collection[int]) -> None:
        for index in taken:
            self.indices.remove(index)
        self.last_count = len(taken) or self.last_count
