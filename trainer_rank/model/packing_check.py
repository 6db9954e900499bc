"""Checks whether a sequence gives the same result inside a packed tree as it does alone."""

import enum
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch

from trainer_rank.attention.layout import Layout, pack, pad
from trainer_rank.attention.mask import NotPackableError
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.choices import Choices
from trainer_rank.model.nan_shield import shield_hooks
from trainer_rank.model.observers import RowNumbers
from trainer_rank.recurrence.check import ScanCheck
from trainer_rank.requests import Ints
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.patching import last_hook
from trainer_rank.utils.precision import relative_difference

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
_DEPENDS_ON_ROW = WhyNotPacked(
    Obstacle.DEPENDS_ON_ROW, "its results depend on a token's row, and not only on its position"
)
_LOSES_STATE = WhyNotPacked(
    Obstacle.LOSES_STATE,
    "its recurrent kernel does not go on from a given state with exact results and gradients",
)


class _Packed(NamedTuple):
    hidden: torch.Tensor  # of the sequence that is being checked
    rows_used_as_positions: bool


@dataclass(frozen=True, eq=False)
class PackingCheck:
    """Packs `sequence` right after a sibling whose own tokens are embedded as NaN.

    If any layer lets a row see its neighbours, the NaNs spread into `sequence`. That shows in any
    precision, and even through weights that are still zero. If the model raises instead, more
    forwards tell apart a guard against NaN, a model that cannot take a tree, and a real error.

    A hybrid's sample is too short to fork a scan's state, so `scans` tries its kernels apart.
    """

    model: CausalLM
    sequence: Ints
    sibling: Ints
    prefix_length: int  # that the two have in common
    expected: torch.Tensor  # the hidden states of `sequence` alone
    choices: Choices  # that the model made for `sequence` alone
    tolerance: float
    scans: ScanCheck = field(default_factory=ScanCheck)
    in_train_mode: bool = False  # whether its recurrent layers are

    def why_not_packed(self) -> WhyNotPacked | None:
        if not self.model.mixers:
            return self._in_outputs()
        with self.model.mixers.watched_by(self.scans.add):
            # Recurrent layers have other kernels for training.
            why = self._in_outputs() or replace(self, in_train_mode=True)._in_outputs()
        return why or (None if self.scans.continue_exactly(self.tolerance) else _LOSES_STATE)

    def _in_outputs(self) -> WhyNotPacked | None:
        found = self._try_packed(_poisoned)
        if isinstance(found, NotPackableError):
            return WhyNotPacked(Obstacle.OWN_ATTENTION, str(found))
        if isinstance(found, Exception):
            return self._after_error(found)
        return _MIXES_ROWS if found.hidden.isnan().any() else self._compare(found)

    def _after_error(self, error: Exception) -> WhyNotPacked | None:
        if not isinstance(self._try_packed(_poisoned), Exception):
            raise error  # it does not recur, so it says nothing about the model
        found = self._try_packed(torch.clone)
        if isinstance(found, NotPackableError):
            return WhyNotPacked(Obstacle.OWN_ATTENTION, str(found))
        if isinstance(found, Exception):
            with self.model.sharding.forward():  # an error here has nothing to do with packing
                plain = self.model.in_eval_mode(packed=False)
                self.model.forward(pad([self._layout.tokens.ravel()]), plain)
            return WhyNotPacked(
                Obstacle.OWN_ATTENTION,
                f"it does not run on transformers' attention interface ({type(found).__name__})",
            )
        # The model only rejects NaN. So change the sibling, and see whether `sequence` notices.
        difference = relative_difference(self._packed(_reversed).hidden, found.hidden)
        if not difference <= self.tolerance * _SAME_SHAPE_TOLERANCE_FRACTION:
            return _MIXES_ROWS
        return self._compare(found)

    def _compare(self, found: _Packed) -> WhyNotPacked | None:
        if self.in_train_mode:  # with dropout, only a leak between rows can be found
            return None
        same = relative_difference(found.hidden, self.expected) <= self.tolerance
        return None if same and not found.rows_used_as_positions else _DEPENDS_ON_ROW

    @cached_property
    def _layout(self) -> Layout:
        # The first branch is attended in one block with the prefix, so the sibling is the second.
        branches = [self.sibling[: self.prefix_length + 1], self.sibling[:-1], self.sequence]
        return pack(branches, [0, self.prefix_length, self.prefix_length])

    def _try_packed(self, change: _Change) -> _Packed | Exception:
        try:
            return self._packed(change)
        except (torch.OutOfMemoryError, Warning):
            raise
        except Exception as error:
            if self.model.sharding.interrupted:  # the error is another rank's
                raise
            traceback.clear_frames(error.__traceback__)  # they hold its activations
            return error

    @interruptible
    def _packed(self, change: _Change) -> _Packed:
        """A packed forward, in which `change` replaces the sibling's own embeddings."""
        model, layout = self.model, self._layout
        _, sibling_rows, sequence_rows = layout.rows
        own_rows = sibling_rows[self.prefix_length :]

        def changed(_module: object, _args: object, embedded: torch.Tensor) -> torch.Tensor:
            embedded = embedded.clone()
            embedded[:, own_rows] = change(embedded[:, own_rows])
            return embedded

        patches = [*model.in_eval_mode(packed=True), *shield_hooks(model.modules)]
        patches.append(last_hook(model.embeddings, changed))
        patches += model.mixers.in_train_mode() if self.in_train_mode else []
        same_choices = self.choices.repeated(layout.tokens.size, sequence_rows, self.tolerance)
        with model.sharding.forward(), RowNumbers(layout.tokens.size) as rows, same_choices:
            hidden, _ = model.forward(layout, patches)
        return _Packed(hidden[sequence_rows], rows.used_as_positions)


def _poisoned(embedded: torch.Tensor) -> torch.Tensor:
    return torch.full_like(embedded, torch.nan)


def _reversed(embedded: torch.Tensor) -> torch.Tensor:
    """Other values of the same size. A norm would hide another scale, and a gate another sign."""
    return embedded.flip(-1)
