"""The items of a call that this rank has still to run."""

from collections import Counter
from collections.abc import Collection, Sequence

from trainer_rank.cost.loss_profile import signature_of
from trainer_rank.cost.memory_model import MemoryModel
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
        self.is_untouched = True  # no micro-batch has been taken yet
        self.last_count = 1  # the items in the last micro-batch, where the next search starts
        self._packing: PackingOptions | None = None
        self._signatures = {index: signature_of(items[index]) for index in own if items[index]}
        self._signature_counts = Counter(self._signatures.values())

    def __bool__(self) -> bool:
        return bool(self.indices)

    def sort(self, packing: PackingOptions, memory: PlanMemory, limit_bytes: int) -> None:
        """Builds the prefix index and orders the queue, unless that was done for this `packing`.

        Empty items come first, then those with bulky outputs, and then the small ones, which are
        saved in case one has to run between two bulky ones. Within each of these stages, items
        with a common prefix are neighbours.
        """
        if packing == self._packing:
            return

        def stage(index: int) -> int:
            if not self.items[index]:
                return 0
            return 1 if self._is_bulky(index, memory, limit_bytes) else 2

        self._packing, self.prefixes = packing, PrefixIndex(self.requests, packing)
        order = filter(set(self.indices).__contains__, order_items(self.items, self.prefixes))
        self.indices = sorted(order, key=stage)

    def with_empty_items(self, indices: Sequence[int]) -> list[int]:
        """Empty items go with the first micro-batch, whichever items that has."""
        return [*(index for index in self.indices if not self.items[index]), *indices]

    def trial_item(self, memory_model: MemoryModel, limit_bytes: int) -> int | None:
        """The item to measure an unknown loss on, or None if every pending item's is known."""
        is_known, memory = memory_model.loss_model.is_known, memory_model.plan_memory
        unknown = {
            one for one, count in self._signature_counts.items() if count and not is_known(one)
        }
        if not unknown:
            return None

        # Small items are kept back while each is needed between two bulky ones.
        bulky = {index for index in self._signatures if self._is_bulky(index, memory, limit_bytes)}
        small_ones_are_needed = len(self._signatures) - len(bulky) < len(bulky)

        def order(index: int) -> tuple[bool, bool, int, int]:
            specs = [request.spec for request in self.items[index]]
            rows = (spec.returned if spec.targets is None else spec.scored for spec in specs)
            shows_nothing = not any(map(len, rows))
            is_needed = small_ones_are_needed and index not in bulky
            output_bytes = memory.item_output_bytes(self.items[index])
            return shows_nothing, is_needed, output_bytes, sum(spec.length for spec in specs)

        return min(
            (i for i, signature in self._signatures.items() if signature in unknown), key=order
        )

    def remove(self, taken: Collection[int]) -> None:
        for index in taken:
            self.indices.remove(index)
            if self.items[index]:
                self._signature_counts[self._signatures.pop(index)] -= 1
        self.is_untouched = False
        self.last_count = len(taken) or self.last_count

    def _is_bulky(self, index: int, memory: PlanMemory, limit_bytes: int) -> bool:
        return memory.item_output_bytes(self.items[index]) > _BULKY_FRACTION * limit_bytes
