"""Checks whether a sequence gives the same result inside a packed tree as it does alone."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from trainer_rank.attention.layout import Layout, pack, pad
from trainer_rank.attention.mask import NotPackableError
from trainer_rank.model.fused_kernels import may_read_masked_rows
from trainer_rank.model.nan_shield import shield_hooks
from trainer_rank.model.observers import RowNumbers
from trainer_rank.model.trials import Result, Trials
from trainer_rank.recurrence.check import ScanCheck
from trainer_rank.requests import Ints
from trainer_rank.utils.patching import last_hook

# Two forwards of the same shape round alike, unless experts get other tokens. So they may differ
# by less than a packed and a padded forward may.
_SAME_SHAPE_TOLERANCE_FRACTION = 0.25

_Change = Callable[[torch.Tensor], torch.Tensor]


class Obstacle(enum.Enum):
    """What keeps a model from running packed trees."""

    OWN_ATTENTION = enum.auto()  # its attention or its mask cannot be replaced by tree attention
    MIXES_ROWS = enum.auto()
    DEPENDS_ON_ROW = enum.auto()
    LOSES_STATE = enum.auto()


class WhyNotPacked(NamedTuple):
    obstacle: Obstacle
    explanation: str  # completes "The model runs as padded rows because"


_MIXES_ROWS = WhyNotPacked(
    Obstacle.MIXES_ROWS,
    "some layer mixes neighbouring rows (recurrence, convolution, or its own attention)",
)
DEPENDS_ON_ROW = WhyNotPacked(
    Obstacle.DEPENDS_ON_ROW, "its results depend on a token's row, and not only on its position"
)


class _Packed(NamedTuple):
    result: Result  # of the sequence that is being checked
    rows_used_as_positions: bool


@dataclass(frozen=True, eq=False)
class PackingCheck:
    """Packs `sequence` right after a sibling whose own tokens are embedded as NaN.

    If any layer lets a row see its neighbours, the NaNs spread into `sequence`. That shows in any
    precision, and even through weights that are still zero. If the model raises instead, more
    forwards tell apart a guard against NaN, a model that cannot take a tree, and a real error.

    A hybrid's sample is too short to fork a scan's state, so `scans` tries its kernels apart.
    """

    trials: Trials
    sequence: Ints
    sibling: Ints
    prefix_length: int  # that the two have in common
    expected: Result  # of `sequence` alone
    scans: ScanCheck = field(default_factory=ScanCheck)

    def why_not_packed(self) -> WhyNotPacked | None:
        with self.trials.model.mixers.watched_by(self.scans.add):
            why = self._in_outputs()
        if why is None and (problem := self.scans.problem(self.trials.tolerance)):
            return WhyNotPacked(Obstacle.LOSES_STATE, f"its recurrent kernel {problem}")
        return why

    def _in_outputs(self) -> WhyNotPacked | None:
        if may_read_masked_rows(self.trials.model.config):
            return self._with_finite_values()
        found = self._try_packed(_poisoned)
        if isinstance(found, NotPackableError):
            return WhyNotPacked(Obstacle.OWN_ATTENTION, str(found))
        if isinstance(found, Exception):
            if not isinstance(self._try_packed(_poisoned), Exception):
                raise found  # it does not recur, so it says nothing about the model
            return self._with_finite_values()
        return self._compare(found) if found.result.is_finite else _MIXES_ROWS

    def _with_finite_values(self) -> WhyNotPacked | None:
        """Changes the sibling, and sees whether `sequence` notices."""
        found = self._try_packed(torch.clone)
        if isinstance(found, NotPackableError):
            return WhyNotPacked(Obstacle.OWN_ATTENTION, str(found))
        if isinstance(found, Exception):
            # An error here has nothing to do with packing.
            self.trials.run(pad([self._layout.tokens.ravel()]), np.arange(1))
            return WhyNotPacked(
                Obstacle.OWN_ATTENTION,
                f"it does not run on transformers' attention interface ({type(found).__name__})",
            )
        difference = self._packed(_reversed).result.difference_from(found.result)
        if difference > self.trials.tolerance * _SAME_SHAPE_TOLERANCE_FRACTION:
            return _MIXES_ROWS
        return self._compare(found)

    def _compare(self, found: _Packed) -> WhyNotPacked | None:
        same = self.trials.agree(found.result, self.expected)
        return None if same and not found.rows_used_as_positions else DEPENDS_ON_ROW

    @cached_property
    def _layout(self) -> Layout:
        # The first branch is attended in one block with the prefix, so the sibling is the second.
        branches = [self.sibling[: self.prefix_length + 1], self.sibling[:-1], self.sequence]
        return pack(branches, [0, self.prefix_length, self.prefix_length])

    def _try_packed(self, change: _Change) -> _Packed | Exception:
        return self.trials.attempt(lambda: self._packed(change))

    def _packed(self, change: _Change) -> _Packed:
        """A packed forward, in which `change` replaces the sibling's own embeddings."""
        model, layout = self.trials.model, self._layout
        _, sibling_rows, sequence_rows = layout.rows
        own_rows = sibling_rows[self.prefix_length :]

        def changed(_module: object, _args: object, embedded: torch.Tensor) -> torch.Tensor:
            embedded = embedded.clone()
            embedded[:, own_rows] = change(embedded[:, own_rows])
            return embedded

        patches = [*shield_hooks(model.modules), last_hook(model.embeddings, changed)]
        row_numbers = RowNumbers(layout.tokens.size)
        result = self.trials.run(
            layout, sequence_rows, like=self.expected, patches=patches, modes=[row_numbers]
        )
        return _Packed(result, row_numbers.used_as_positions)


def _poisoned(embedded: torch.Tensor) -> torch.Tensor:
    return torch.full_like(embedded, torch.nan)


def _reversed(embedded: torch.Tensor) -> torch.Tensor:
    """Other values of the same size. A norm would hide another scale, and a gate another sign."""
    return embedded.flip(-1)
