"""Which keys each packed row may see: its own branch, as far back as the model's mask rule says."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from trainer_rank.attention.layout import Layout
from trainer_rank.carry.carry import NotChunkableError
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.requests import Ints
from trainer_rank.utils.simulation import has_values

if TYPE_CHECKING:
    from trainer_rank.attention.backend import AttentionPlan, Backend
    from trainer_rank.attention.carried import CarriedPlan

# transformers' form: (batch, head, query position, key position) to whether the key is visible.
# A rule may look positions up in a table with one entry for each row of the model's input, so only
# the host asks it about a position beyond those. On CUDA, such an index would end the process.
MaskRule = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_WHOLE_AXIS = (slice(None), slice(0, None))
_HAS_A_TABLE = "its mask rule looks each row up in a table"
_CPU = torch.device("cpu")


class NotPackableError(TrainerRankRuntimeSupportError):
    """The model asked for attention that a packed tree cannot give.

    The self-check catches this, and the model then runs as padded rows. It reaches the user only if
    the model asks for such attention with some tokens and not with others.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.add_note("The model cannot run these tokens as a packed prefix tree.")


class TreeMask:
    """Takes the place of the attention mask, for one kind of layer in one child.

    A row sees an unbroken run of positions on its own branch, which ends at the row itself. So the
    mask needs only two numbers for each row: the first position that it sees, and its own. It also
    keeps the plan that a back end makes from those, for all the layers that are given this mask.

    In a chunk, `positions` and `first_keys` count from the start of each piece, so that a back end
    sees an ordinary tree. `carried.py` adds the attention to what lies before those starts.
    """

    ndim = 4  # it passes for [batch, head, query, key], which transformers takes as finished

    def __init__(
        self, layout: Layout, rule: MaskRule, device: torch.device, window_size: int | None = None
    ) -> None:
        assert layout.positions is not None
        self.layout, self.device = layout, device
        self._starts = np.zeros_like(layout.positions) if layout.starts is None else layout.starts
        self.positions: Ints = layout.positions - self._starts
        self.window_size = window_size  # the most keys that a row sees. The rule decides which
        self._rule = rule
        self._plans: dict[Backend, AttentionPlan] = {}
        self.carried_plans: dict[Backend, CarriedPlan] = {}

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return 1, 1, len(self.positions), len(self.positions)

    def __getitem__(self, index: tuple[object, ...]) -> "TreeMask":
        """Some models cut the mask down to the rows that they keep, and here they keep all."""
        if not all(isinstance(part, slice) and part in _WHOLE_AXIS for part in index):
            raise NotPackableError("it cuts up its attention mask")
        return self

    @cached_property
    def first_keys(self) -> Ints:
        """The first position that each row sees. It is lazy, as models also make unused masks."""
        first: Ints = np.maximum(0, self.first_positions - self._starts)
        return first

    @cached_property
    def first_positions(self) -> Ints:
        """The same, counted from the start of the request even in a chunk."""
        rows, is_chunk = np.arange(len(self.positions)), self.layout.carry is not None
        try:
            first = _first_keys(self._rule, rows, _CPU)
        except NotPackableError:
            raise
        except RuntimeError:  # the rule has a table on the device, so the host has to wait for it
            if is_chunk:
                raise NotChunkableError(_HAS_A_TABLE) from None
            if not has_values(self.device):
                return np.maximum(0, self.positions + 1 - (self.window_size or len(rows)))
            first = _first_keys(self._rule, rows, self.device)
        if is_chunk:
            positions, of_row = np.unique(self.positions + self._starts, return_inverse=True)
            try:
                return _first_keys(self._rule, positions, _CPU)[of_row]
            except IndexError:
                raise NotChunkableError(_HAS_A_TABLE) from None
        return first[self.positions]

    @cached_property
    def has_window(self) -> bool:
        """Whether layers of this kind hide early keys, in this child or in a longer one."""
        return self.window_size is not None or bool(self.first_positions.any())

    def plan(self, backend: "Backend") -> "AttentionPlan":
        if backend not in self._plans:
            self._plans[backend] = backend.plan(self)
        return self._plans[backend]


def _first_keys(rule: MaskRule, positions: Ints, device: torch.device) -> Ints:
    """The first position that each of these ascending positions sees.

    Causal, sliding and chunked rules all show one unbroken run that ends at the query, so a binary
    search finds it without a square mask. Every row is checked for causality, and not only those of
    the longest branch: a rule's table may let any of them look ahead, as an image's tokens do.
    """
    queries = torch.from_numpy(positions).to(device)
    zero = queries.new_zeros(1)

    def visible(keys: torch.Tensor) -> torch.Tensor:
        return rule(zero, zero, queries, keys)

    if not visible(queries).all() or rule(zero, zero, queries[:-1], queries[1:]).any():
        raise NotPackableError("its mask rule is not causal")
    low, high = torch.zeros_like(queries), queries
    if not visible(low).all():
        for _ in range((int(positions[-1]) + 1).bit_length()):
            middle = (low + high) // 2
            seen = visible(middle)
            low, high = torch.where(seen, low, middle + 1), torch.where(seen, middle, high)
    return low.cpu().numpy()
