"""Reads a collator's batch as the sequences that the stock `Trainer` would score, or refuses it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.requests import IGNORE, Ints
from trainer_rank.utils import validation

# These repeat what `position_ids` says, for kernels that want it in another form.
BOUNDARY_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
TOKEN_TYPE_KEYS = ("token_type_ids", "mm_token_type_ids")
_TOKEN_KEYS = ("input_ids", "labels", "attention_mask", "position_ids", "shift_labels")


@dataclass(frozen=True, eq=False)
class CollatedBatch:
    """A collator's `[B, T]` tensors, cut into sequences that have no padding.

    `attention_mask` says which tokens are padding. `position_ids` that start again say where a row
    holds several sequences, which transformers calls a flattened batch.
    """

    keys: frozenset[str]
    tokens: list[Ints]  # one array for each sequence
    targets: list[Ints]  # for each token, the one that should follow it
    has_offsets: bool  # some sequence comes after left padding, or after another in its row
    position_count: int  # the highest position in the stock forward, plus one

    @classmethod
    def read(cls, batch: Mapping[str, Any]) -> Self:
        """Raises if running each sequence alone would not give the stock loss."""
        batch = {key: batch[key] for key in keys_of(batch)}
        _check_keys(batch)
        ids = validation.padded_ids("input_ids", batch["input_ids"])
        real = np.ones(ids.shape, np.bool_)
        if "attention_mask" in batch:
            real = validation.padded_mask("attention_mask", batch["attention_mask"], ids.shape)
        starts = _run_starts(real)
        if (gapped := starts.sum(axis=1) > 1).any():
            raise _refusal(
                f"attention_mask[{gapped.argmax()}] has padding between its tokens", "Pad at an end"
            )
        position_count = ids.shape[1]
        if "position_ids" in batch:
            given = batch["position_ids"]
            shape = (
                (1, position_count) if len(given) == 1 else ids.shape
            )  # one row can serve for all
            positions = validation.padded_ids("position_ids", given, shape)
            starts = _sequence_starts(np.broadcast_to(positions, ids.shape), real, batch)
            position_count = int(positions.max()) + 1

        boundaries = np.flatnonzero(starts[real])
        _check_boundaries(batch, boundaries, ids.size)
        tokens, targets = (
            np.split(rows[real], boundaries)[1:] for rows in (ids, _targets(batch, real))
        )
        return cls(frozenset(batch), tokens, targets, bool(starts[:, 1:].any()), position_count)

    @property
    def target_count(self) -> int:
        return sum(int(np.count_nonzero(targets != IGNORE)) for targets in self.targets)


def keys_of(batch: Mapping[str, Any]) -> frozenset[str]:
    """A key whose value is `None` counts as absent, as it does for the model."""
    return frozenset(key for key, value in batch.items() if value is not None)


def without_first_labels(batch: Any) -> Any:
    """Removes the label of the first token after left padding, in a copy of `batch`.

    The stock loss predicts that label from a padding token, whose output is an accident of the
    attention kernel. A batch that has no such label is returned as it is.
    """
    if not isinstance(batch, Mapping) or batch.get("shift_labels") is not None:
        return batch
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    if not (isinstance(mask, torch.Tensor) and isinstance(labels, torch.Tensor)):
        return batch
    if mask.ndim != 2 or mask.shape != labels.shape:  # `read` refuses it
        return batch
    real = mask != 0
    first = real & (real.cumsum(1) == 1) & ~real[:, :1] & (labels != IGNORE)
    return {**batch, "labels": labels.masked_fill(first, IGNORE)} if first.any() else batch


def _check_keys(batch: Mapping[str, Any]) -> None:
    if unknown := sorted(batch.keys() - {*_TOKEN_KEYS, *BOUNDARY_KEYS, *TOKEN_TYPE_KEYS}):
        raise _refusal(
            f"The batch has {', '.join(unknown)}, and only token ids position_count the model",
            "Leave it out in the collator",
        )
    for key in ("input_ids", "labels"):
        if key not in batch:
            raise ValueError(f"The batch has no {key}; found {sorted(batch)}")
    for key in batch.keys() & TOKEN_TYPE_KEYS:
        if validation.padded_ids(key, batch[key]).any():
            raise _refusal(f"The batch's {key} are not all zero", "Leave them out in the collator")
    if getattr(batch.get("attention_mask"), "ndim", 2) > 2:
        raise _refusal(
            "attention_mask has a pattern for each query", "Mark packed sequences with position_ids"
        )


def _run_starts(real: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """True for each real token that begins its row or follows padding."""
    return real & np.diff(real, axis=1, prepend=False)


def _sequence_starts(
    positions: Ints, real: NDArray[np.bool_], batch: Mapping[str, Any]
) -> NDArray[np.bool_]:
    """transformers begins a new sequence wherever a position is not one more than the last."""
    first = _run_starts(real)
    starts: NDArray[np.bool_] = first | real & (np.diff(positions, axis=1, prepend=0) != 1)
    if "attention_mask" in batch and (starts != first).any():
        raise _refusal(
            "position_ids restart within a row that has an attention_mask, so the stock model "
            "attends across its sequences",
            "Leave the mask out to keep them apart",
        )
    if (offsets := positions[starts]).any():
        raise _refusal(
            f"A sequence's position_ids begin at {offsets[offsets != 0][0]}", "Begin each at 0"
        )
    return starts


def _check_boundaries(batch: Mapping[str, Any], boundaries: NDArray[np.intp], size: int) -> None:
    """Some kernels read `BOUNDARY_KEYS` and others `position_ids`, so the two have to agree."""
    for key in (key for key in BOUNDARY_KEYS if key in batch):
        agrees = "position_ids" in batch and "attention_mask" not in batch
        if agrees and key.startswith("cu_seq_lens"):
            agrees = np.array_equal(validation.token_ids(key, batch[key]), [*boundaries, size])
        elif agrees and key == "seq_idx":
            changes = np.diff(validation.padded_ids(key, batch[key]), axis=1, prepend=-1)
            agrees = np.array_equal(np.flatnonzero(changes), boundaries)
        if not agrees:
            raise _refusal(
                f"{key} marks sequences that position_ids do not",
                "Pass position_ids that begin at 0 for each, and no attention_mask",
            )


def _targets(batch: Mapping[str, Any], real: NDArray[np.bool_]) -> Ints:
    """The `[B, T]` labels, shifted so that each lies under the token that predicts it."""
    name = "shift_labels" if "shift_labels" in batch else "labels"
    targets = validation.padded_ids(name, batch[name], real.shape)
    if name == "labels":
        targets = np.pad(targets[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE)
    if (on_padding := (targets != IGNORE) & ~real).any():
        row, column = np.argwhere(on_padding)[0]
        if name == "labels":
            column += 1
        raise _refusal(
            f"{name}[{row}, {column}] would be predicted from padding",
            f"Set the labels of padding to {IGNORE}, as DataCollatorForLanguageModeling does",
        )
    return targets


def _refusal(found: str, cure: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"{found}. TrainerRankMixin cannot reproduce that. {cure}."
    )
