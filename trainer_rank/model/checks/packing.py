"""Checks that a sequence gives the same result in a packed tree, and in chunks, as alone."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from trainer_rank.attention.layout import Layout, NotPackableError, lay_out, pack, pad
from trainer_rank.carry.carry import CarriedState, ChunkCarry, NotChunkableError, StateSize
from trainer_rank.carry.stores import DeviceStore
from trainer_rank.model.checks.scan import ScanCheck
from trainer_rank.model.checks.trials import TrialResult, Trials
from trainer_rank.model.fused_kernels import may_read_masked_rows
from trainer_rank.model.hf_internals import attention_implementation
from trainer_rank.planning.chunks import cut_into_chunks
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Ints, OutputSpec, Request
from trainer_rank.utils.checking import Tolerances, describe_error
from trainer_rank.utils.patching import Args, Function, Interceptor, Kwargs, Patch, last_hook
from trainer_rank.utils.torch_internals import (
    forward_hook_tables,
    leaves_of,
    map_leaves,
    version_counter,
)

_Change = Callable[[torch.Tensor], torch.Tensor]

MIXES_ROWS = "some layer mixes neighbouring rows (recurrence, convolution, or its own attention)"
DEPENDS_ON_ROW = "its results depend on a token's row, and not only on its position"
_NO_SOFTCAP = (
    'its "sdpa" attention leaves out the softcap that its config asks for, and "eager" does not'
)


class _Packed(NamedTuple):
    result: TrialResult  # of the sequence that is being checked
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
    expected: TrialResult  # of `sequence` alone
    scans: ScanCheck = field(default_factory=ScanCheck)

    def why_not_packed(self) -> str | None:
        """None, or what completes "The model runs as padded rows because"."""
        with self.trials.model.mixers.watched_by(self.scans.add):
            why = self._in_outputs()
        if why is not None:
            return why
        problem = self.scans.problem(self.trials.tolerance)
        return None if problem is None else f"its recurrent kernel {problem}"

    def _in_outputs(self) -> str | None:
        trials = self.trials
        with_nans = not may_read_masked_rows(trials.model.config)
        found = self._try_packed(_poisoned if with_nans else torch.clone)
        if with_nans and isinstance(found, Exception) and not isinstance(found, NotPackableError):
            if not isinstance(self._try_packed(_poisoned), Exception):
                raise found  # it does not recur, so it says nothing about the model
            with_nans = False  # the model may guard against them
            found = self._try_packed(torch.clone)

        if isinstance(found, NotPackableError):
            return str(found)
        if isinstance(found, Exception):
            # An error here has nothing to do with packing.
            trials.run(pad([self._layout.tokens.ravel()]), np.arange(1))
            return f"it does not run on transformers' attention interface ({type(found).__name__})"

        if with_nans:
            mixes_rows = not found.result.is_finite
        else:  # change the sibling, and see whether `sequence` notices
            difference = self._packed(_reversed).result.difference_from(found.result)
            mixes_rows = difference > trials.tolerance * Tolerances.LAYERS_AT_ONE_SHAPE
        if mixes_rows:
            return MIXES_ROWS
        if found.rows_used_as_positions:
            return DEPENDS_ON_ROW
        if not trials.agree(found.result, self.expected):
            return _NO_SOFTCAP if _loses_its_softcap(trials.model.config) else DEPENDS_ON_ROW
        return None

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

        patches = [*_shield_hooks(model.modules), last_hook(model.embeddings, changed)]
        row_numbers = _RowNumbers(layout.tokens.size)
        result = self.trials.run(
            layout, sequence_rows, like=self.expected, patches=patches, observer=row_numbers
        )
        return _Packed(result, row_numbers.used_as_positions)


def _loses_its_softcap(config: object) -> bool:
    """Older releases of transformers let "sdpa" ignore it, whereas tree attention applies it."""
    has_softcap = getattr(config, "attn_logit_softcapping", None) is not None
    return has_softcap and attention_implementation(config) == "sdpa"


def _poisoned(embedded: torch.Tensor) -> torch.Tensor:
    return torch.full_like(embedded, torch.nan)


def _reversed(embedded: torch.Tensor) -> torch.Tensor:
    """Other values of the same size. A norm would hide another scale, and a gate another sign."""
    return embedded.flip(-1)


class _RowNumbers(Interceptor):
    """Notices when `arange(rows)` is turned into floating-point numbers.

    Such a model takes a token's row for its position, which is wrong in a packed tree, though a
    short sample may not show it: Llama 4 does so for a scale that changes every 8,192 rows.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self._derived: dict[int, torch.Tensor] = {}
        self.used_as_positions = False

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or result.numel() != self._rows:
            return result
        if func is torch.arange or any(id(argument) in self._derived for argument in args):
            self._derived[id(result)] = result
            self.used_as_positions |= result.is_floating_point()
        return result


def _shield_hooks(modules: Iterable[nn.Module]) -> list[Patch]:
    """Patches under which these modules' forward hooks see zeros in place of NaNs. A hook
    that guards against NaN, or that keeps statistics, should not see one that we put there."""
    return [
        (table, key, functools.partial(_call_shielded, hook))
        for table in forward_hook_tables(modules)
        for key, hook in table.items()
        # PyTorch's own, such as FSDP2's, do not mind NaNs, and must run exactly once.
        if not str(getattr(hook, "__module__", "")).startswith("torch.")
    ]


def _call_shielded(hook: Function, module: nn.Module, *values: Any) -> Any:
    """A hook that changes what it is given is part of the model, and could mix rows itself. So it
    is called a second time, on the real values."""
    if not any(map(_has_nan, leaves_of(values))):
        return hook(module, *values)
    grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad):  # so that writes are counted
        shown = map_leaves(_without_nan, values)
    leaves = leaves_of(shown)
    before = _marks(leaves)
    returned = leaves_of(hook(module, *shown))
    ids = set(map(id, [None, *leaves]))
    only_watched = _marks(leaves_of(shown)) == before and ids.issuperset(map(id, returned))
    return None if only_watched else hook(module, *values)


def _marks(leaves: list[Any]) -> list[tuple[int, int]]:
    """These change if a value is replaced, or written in place."""
    return [(id(leaf), version_counter(leaf) if torch.is_tensor(leaf) else 0) for leaf in leaves]


def _has_nan(value: object) -> bool:
    return isinstance(value, torch.Tensor) and bool(value.isnan().any())


def _without_nan(value: Any) -> Any:
    return value.masked_fill(value.isnan(), 0) if isinstance(value, torch.Tensor) else value


def carried_sizes(
    trials: Trials, sequence: Ints, expected: TrialResult
) -> tuple[StateSize, ...] | str:
    """What each layer of a model that can be packed hands on, or else why it cannot be chunked.

    `expected` is the trial of `sequence` whole.
    """
    request = Request(0, (), sequence, OutputSpec(len(sequence)), "", False)
    tree = PrefixTree((request,), np.zeros(1, np.int64), packed=True)
    state, carries = CarriedState(DeviceStore()), []

    def in_chunks() -> list[TrialResult]:
        results, link = [], None
        for chunk in cut_into_chunks(tree, tree.rows // 2 + 1):
            carry = ChunkCarry(chunk, state, link)
            carries.append(carry)
            layout, rows = lay_out(chunk.pieces, carry), np.arange(chunk.pieces.rows)
            results.append(trials.run(layout, rows, like=expected, start=chunk.path_length))
            link = carry.close()
        return results

    found = trials.attempt(in_chunks)
    if isinstance(found, NotChunkableError):
        return str(found)
    if isinstance(found, Exception):
        return f"it fails in them ({describe_error(found)})"
    # The chunks are judged together, since one row's rounding would stand out among a chunk's few.
    squares = [result.difference_from(expected) ** 2 for result in found]
    rows = [carry.chunk.pieces.rows for carry in carries]
    if np.average(squares, weights=rows) > trials.tolerance**2:
        return "a sequence gives other results in them than it does whole"
    return tuple(carries[0].handed_on.values())
