"""Which keys each packed row may see: the tree's blocks, cut by the model's own mask rule."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from trainer_rank.attention.layout import Block, Layout
from trainer_rank.attention.reference import TILE_KEYS, TILE_QUERIES
from trainer_rank.requests import Ints
from trainer_rank.utils.spans import spans

# transformers' form: (batch, head, query position, key position) to whether the key is visible.
MaskRule = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_FARTHEST_POSITION = 2**24  # a layer that sees the first key from here has no window
_WHOLE_AXIS = (slice(None), slice(0, None))


class NotPackableError(Exception):
    """The model asked for attention that a packed tree cannot give."""


@dataclass(frozen=True)
class Step:
    """One call of an attention kernel, for these rows of queries and these rows of keys."""

    queries: slice
    keys: slice
    fused: bool  # a fused step is causal if its queries are its keys, and otherwise unmasked
    masked: bool = False  # whether some of its pairs are not visible


class TreeMask:
    """Takes the place of the attention mask, for one kind of layer.

    A row sees an unbroken run of positions on its own branch, which ends at the row itself. So the
    mask needs only two numbers for each row: the first position that it sees, and its own. From
    those it cuts the layout's blocks into `Step`s. A block that the rule leaves whole is one fused
    step. One that a window crosses is cut into tiles, and tiles with no visible pair are skipped.
    """

    def __init__(self, layout: Layout, rule: MaskRule, device: torch.device) -> None:
        assert layout.positions is not None
        self.observer = layout.observer
        self._blocks = layout.blocks
        self._positions = layout.positions
        self._rule, self._device = rule, device
        self._steps: dict[bool, list[Step]] = {}

    def __getitem__(self, index: tuple[object, ...]) -> "TreeMask":
        """Some models cut the mask down to the rows that they keep, and here they keep all."""
        if not all(isinstance(part, slice) and part in _WHOLE_AXIS for part in index):
            raise NotPackableError("it cuts up its attention mask")
        return self

    @cached_property
    def window_size(self) -> int | None:
        """The most keys that a row can see, at any length. None if that is all of them."""
        zero = torch.zeros(1, dtype=torch.int64, device=self._device)

        def loses_the_first_key(position: int) -> bool:
            return not self._rule(zero, zero, zero + position, zero).item()

        if not loses_the_first_key(_FARTHEST_POSITION):
            return None
        return bisect_left(range(_FARTHEST_POSITION), True, key=loses_the_first_key)

    @cached_property
    def _first_keys(self) -> Ints:
        """The first position that each row sees. It is lazy, as models also make unused masks."""
        length = int(self._positions.max()) + 1
        return _first_keys(self._rule, length, self._device)[self._positions]

    @cached_property
    def _bounds(self) -> torch.Tensor:
        return torch.from_numpy(np.stack([self._first_keys, self._positions])).to(self._device)

    def steps(self, fusable: bool) -> list[Step]:
        """The steps cover each visible pair once. A row's own run comes before its ancestors'."""
        if fusable not in self._steps:
            self._steps[fusable] = [s for block in self._blocks for s in self._cut(block, fusable)]
        return self._steps[fusable]

    def masked_pairs(self, step: Step) -> torch.Tensor | None:
        """[queries, keys], true where the key may not be seen."""
        if not step.masked:
            return None
        first, last = self._bounds[:, step.queries, None]
        keys = self._bounds[1, step.keys]
        return torch.logical_or(keys < first, keys > last)

    def _cut(self, block: Block, fusable: bool) -> Iterator[Step]:
        start = int(self._positions[block.keys.start])
        if fusable and self._first_keys[block.queries].max() <= start:
            yield Step(block.queries, block.keys, fused=True)
            return
        to_row = block.keys.start - start
        for part in spans(block.queries.stop - block.queries.start, TILE_QUERIES):
            queries = _shifted(part, block.queries.start)
            first, last = self._first_keys[queries] + to_row, self._positions[queries] + to_row
            low = max(block.keys.start, int(first.min()))
            high = min(block.keys.stop, int(last.max()) + 1)
            for span in spans(high - low, TILE_KEYS):
                keys = _shifted(span, low)
                masked = bool(first.max() > keys.start or last.min() < keys.stop - 1)
                yield Step(queries, keys, fused=fusable and not masked, masked=masked)


def _shifted(span: slice, offset: int) -> slice:
    return slice(span.start + offset, span.stop + offset)


def _first_keys(rule: MaskRule, length: int, device: torch.device) -> Ints:
    """The first position that each position sees. Causal, sliding and chunked rules all show one
    unbroken run that ends at the query, so a binary search finds it without a square mask."""
    queries = torch.arange(length, device=device)
    zero = queries.new_zeros(1)

    def visible(keys: torch.Tensor) -> torch.Tensor:
        return rule(zero, zero, queries, keys)

    if not visible(queries).all() or visible(queries + 1).any():
        raise NotPackableError("its mask rule is not causal")
    low, high = torch.zeros_like(queries), queries
    if not visible(low).all():
        for _ in range(length.bit_length()):
            middle = (low + high) // 2
            seen = visible(middle)
            low, high = torch.where(seen, low, middle + 1), torch.where(seen, middle, high)
    return low.cpu().numpy()
