"""Which keys each packed row may see: the tree's blocks, cut by the model's own mask rule."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from trainer_rank.attention.layout import Block, Layout
from trainer_rank.attention.reference import TILE_KEYS, TILE_QUERIES
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.requests import Ints
from trainer_rank.utils.spans import spans

# transformers' form: (batch, head, query position, key position) to whether the key is visible.
# A rule may look positions up in a table with one entry for each row of the model's input, so it is
# never asked about a position beyond those. On CUDA, such an index would end the process.
MaskRule = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_WHOLE_AXIS = (slice(None), slice(0, None))


class NotPackableError(TrainerRankRuntimeSupportError):
    """The model asked for attention that a packed tree cannot give.

    The self-check catches this, and the model then runs as padded rows. It reaches the user only if
    the model asks for such attention with some tokens and not with others.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.add_note("The model cannot run these tokens as a packed prefix tree.")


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

    def __init__(
        self, layout: Layout, rule: MaskRule, device: torch.device, window_size: int | None = None
    ) -> None:
        assert layout.positions is not None
        self.window_size = window_size  # only to estimate memory; the rule decides what is visible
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
    def _first_keys(self) -> Ints:
        """The first position that each row sees. It is lazy, as models also make unused masks."""
        return _first_keys(self._rule, len(self._positions), self._device)[self._positions]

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


def _first_keys(rule: MaskRule, rows: int, device: torch.device) -> Ints:
    """The first position that each of the positions up to `rows` sees.

    Causal, sliding and chunked rules all show one unbroken run that ends at the query, so a binary
    search finds it without a square mask. Every row is checked for causality, and not only those of
    the longest branch: a rule's table may let any of them look ahead, as an image's tokens do.
    """
    queries = torch.arange(rows, device=device)
    zero = queries.new_zeros(1)

    def visible(keys: torch.Tensor) -> torch.Tensor:
        return rule(zero, zero, queries, keys)

    if not visible(queries).all() or rule(zero, zero, queries[:-1], queries[1:]).any():
        raise NotPackableError("its mask rule is not causal")
    low, high = torch.zeros_like(queries), queries
    if not visible(low).all():
        for _ in range(rows.bit_length()):
            middle = (low + high) // 2
            seen = visible(middle)
            low, high = torch.where(seen, low, middle + 1), torch.where(seen, middle, high)
    return low.cpu().numpy()
