"""Reads a collator's batch as the sequences that the stock `Trainer` would score, or refuses it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from trainer_rank import reading
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.inputs import ForwardInput
from trainer_rank.integrations.padded import read_padded
from trainer_rank.model.media.batches import divide, media_names, split_by_rows
from trainer_rank.model.media.front_end import placeholder_ids
from trainer_rank.rank import TrainerRank
from trainer_rank.requests import IGNORE, Ints

# These repeat what `position_ids` says, for kernels that want it in another form.
BOUNDARY_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
TOKEN_TYPE_KEYS = ("token_type_ids", "mm_token_type_ids")
_TOKEN_KEYS = ("input_ids", "labels", "attention_mask", "position_ids", "shift_labels")
KEYS = frozenset({*_TOKEN_KEYS, *BOUNDARY_KEYS, *TOKEN_TYPE_KEYS})  # all but the media
ROW_KEYS = (*_TOKEN_KEYS, *TOKEN_TYPE_KEYS, "seq_idx")  # have a row for each row of the batch

REFUSALS = (TypeError, ValueError, TrainerRankRuntimeSupportError)

_Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class CollatedBatch:
    """A collator's `[B, T]` tensors, cut into sequences that have no padding.

    `attention_mask` says which tokens are padding. `position_ids` that start again say where a row
    holds several sequences, which transformers calls a flattened batch.

    Sequences without a target or media are left out, unless `keep_unscored` is asked for. In a
    flattened batch, padding is such a sequence.
    """

    keys: frozenset[str]
    tokens: list[Ints]  # one array for each sequence
    targets: list[Ints]  # for each token, the one that should follow it
    media: list[dict[str, Any] | None]  # each sequence's share of the images, video and audio
    starts: Ints  # where each sequence begins, as a flat index into the `[B, T]` tensors
    has_offsets: bool  # some sequence comes after left padding, or after another in its row
    width: int  # columns, padding included
    position_count: int  # the highest position in the stock forward, plus one

    @classmethod
    def read(cls, batch: Mapping[str, Any], model: Any, *, keep_unscored: bool = False) -> Self:
        """Raises unless each sequence alone would give the stock loss of the unwrapped `model`.

        With `keep_unscored`, the results of tokens without a target must be the stock ones too.
        """
        batch = {key: value for key, value in batch.items() if value is not None}
        entries = {name: batch.pop(name) for name in media_names(model, batch.keys() - KEYS)}
        _check_keys(batch, entries)
        ids, real = read_padded(batch["input_ids"], batch.get("attention_mask"))
        starts = _row_starts(real)
        targets = _targets(batch, real)
        scored = targets != IGNORE
        needed = real if keep_unscored else scored
        position_count = ids.shape[1]
        if "position_ids" in batch:
            positions = _positions(batch["position_ids"], ids.shape)
            position_count = int(positions.max()) + 1
            # transformers begins a sequence wherever a position is not one more than the last.
            restarts = real & (np.diff(positions, axis=1, prepend=0) != 1)
            if "attention_mask" in batch:
                _check_no_restarts(starts, restarts, needed)
            starts |= restarts
            _check_first_positions(positions.flat[_start_of_each(needed, starts)])
        _check_boundary_keys(batch, starts, scored)

        boundaries = np.flatnonzero(starts[real])
        tokens_of = np.split(ids[real], boundaries)[1:]
        targets_of = np.split(targets[real], boundaries)[1:]
        media: list[dict[str, Any] | None] = [
            share or None
            for share in split_by_rows(entries, tokens_of, placeholder_ids(model.config))
        ]
        for key in batch.keys() & TOKEN_TYPE_KEYS:
            types = reading.padded_ids(key, batch[key], ids.shape)
            _add_token_types(key, np.split(types[real], boundaries)[1:], media)
        # Media without a target may have been cut, which only running them shows.
        kept = [i for i, own in enumerate(targets_of) if media[i] or (own != IGNORE).any()]
        if keep_unscored or not kept:  # without targets, the stock backward still leaves zeros
            kept = list(range(len(boundaries)))
        start_columns = starts.nonzero()[1]
        return cls(
            keys=frozenset(batch),
            tokens=[tokens_of[index] for index in kept],
            targets=[targets_of[index] for index in kept],
            media=[media[index] for index in kept],
            starts=np.flatnonzero(starts)[kept],
            has_offsets=bool(start_columns[kept].any()),
            width=ids.shape[1],
            position_count=position_count,
        )

    @property
    def target_count(self) -> int:
        return sum(int(np.count_nonzero(targets != IGNORE)) for targets in self.targets)


def with_media_divided(batch: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """A copy of a padded batch for the unwrapped `model`, with a `ByRow` for each of its media."""
    entries = {name: batch[name] for name in media_names(model, batch.keys() - KEYS)}
    if not entries:
        return dict(batch)
    ids, _ = read_padded(batch["input_ids"], None)
    return {**batch, **divide(entries, list(ids), placeholder_ids(model.config))}


def is_flattened(batch: Mapping[str, Any]) -> bool:
    """Whether the batch's sequences fill its rows. Any padding is then a sequence of its own."""
    ids = batch.get("input_ids")
    if not isinstance(ids, torch.Tensor) or "attention_mask" in batch:
        return False
    return len(ids) == 1 or "position_ids" in batch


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


@contextmanager
def raising_on_every_rank(rank: TrainerRank) -> Iterator[None]:
    """If the block is refused on any rank, raises that error on all, so that none waits for it.

    `forward_micro_batches()` shares an error in any rank's inputs with the others. So a rank that
    failed calls it with inputs that raise its error when they are read.
    """
    errors: list[Exception] = []

    def inputs() -> Iterator[ForwardInput]:
        yield from ()
        if errors:
            raise errors.pop()

    try:
        yield
    except REFUSALS as error:
        errors.append(error)
    if rank.reduce(torch.tensor(len(errors))):
        rank.forward_micro_batches(inputs())


def _check_keys(batch: Mapping[str, Any], media: Mapping[str, Any]) -> None:
    unknown = ", ".join(sorted(batch.keys() - KEYS))
    if unknown:
        raise _refusal(
            f"The batch has {unknown}, which is neither token ids nor media that this model takes",
            f"Use the stock Trainer, unless the model never reads {unknown}",
        )
    if media and "position_ids" in batch:
        raise _refusal(
            f"The batch has both position_ids and {', '.join(sorted(media))}",
            "Give each sequence a row of its own, and leave the positions to the model",
        )
    for key in ("input_ids", "labels"):
        if key not in batch:
            raise ValueError(
                f"The batch has no {key}; found {sorted(batch)}. The collator has to return "
                "input_ids and labels, as DataCollatorForLanguageModeling(mlm=False) does."
            )
    if getattr(batch.get("attention_mask"), "ndim", 2) > 2:
        raise _refusal(
            "attention_mask has a pattern for each query",
            "If it only keeps packed sequences apart, replace it with position_ids that begin at 0 "
            "for each. Any other pattern would be lost, and needs the stock Trainer",
        )


def _add_token_types(
    key: str, types_of: Sequence[Ints], media: Sequence[dict[str, Any] | None]
) -> None:
    """Gives each sequence's token types to its media. Those of text alone must all be zero."""
    for types, own in zip(types_of, media, strict=True):
        if own is not None:
            own[key] = types
        elif types.any():
            raise _refusal(
                f"The batch's {key} are not all zero in a sequence without media",
                "Without them, the model would lose the segments or the image tokens that they "
                "mark. Use the stock Trainer, unless the model never reads them",
            )


def _row_starts(real: _Mask) -> _Mask:
    """True for the first real token of each row."""
    starts: _Mask = real & np.diff(real, axis=1, prepend=False)
    gapped = starts.sum(axis=1) > 1
    if gapped.any():
        raise _refusal(
            f"attention_mask[{gapped.argmax()}] has padding between its tokens",
            "Move the padding to one end of the row. If those are real tokens, such as an EOS "
            "that is also the pad token, set their mask to 1 so that they are read",
        )
    return starts


def _positions(position_ids: Any, shape: tuple[int, ...]) -> Ints:
    """`[B, T]` positions. A collator may give one row of them for all the rows."""
    expected = (1, shape[1]) if len(position_ids) == 1 else shape
    return np.broadcast_to(reading.padded_ids("position_ids", position_ids, expected), shape)


def _start_of_each(tokens: _Mask, starts: _Mask) -> NDArray[np.intp]:
    """For each of `tokens`, the flat index at which its sequence begins."""
    indices = np.where(starts.ravel(), np.arange(starts.size), 0)
    return np.maximum.accumulate(indices)[tokens.ravel()]


def _same_context(starts: _Mask, other_starts: _Mask, scored: _Mask) -> bool:
    """Whether two ways to cut a batch leave the same tokens before each scored token.

    They may differ in everything else, such as how they cut up the padding.
    """
    return np.array_equal(_start_of_each(scored, starts), _start_of_each(scored, other_starts))


def _check_no_restarts(row_starts: _Mask, restarts: _Mask, scored: _Mask) -> None:
    if not _same_context(row_starts, row_starts | restarts, scored):
        raise _refusal(
            "position_ids restart within a row that has an attention_mask, so the stock model "
            "attends across its sequences",
            "If they are meant to be kept apart, pad on the right and pass no attention_mask. If "
            "they are meant to see each other, use the stock Trainer",
        )


def _check_first_positions(first_positions: Ints) -> None:
    if first_positions.any():
        raise _refusal(
            f"A sequence's position_ids begin at {first_positions[first_positions != 0][0]}",
            "Begin each at 0, which changes the positions that the model sees. If it needs these "
            "ones, use the stock Trainer",
        )


def _check_boundary_keys(batch: Mapping[str, Any], starts: _Mask, scored: _Mask) -> None:
    """Some kernels read `BOUNDARY_KEYS` and others `position_ids`, so the two have to agree."""
    for key in BOUNDARY_KEYS:
        if key not in batch:
            continue
        agrees = "position_ids" in batch and "attention_mask" not in batch
        if agrees and key.startswith("cu_seq_lens"):
            agrees = _cumulative_lengths_agree(reading.token_ids(key, batch[key]), starts, scored)
        elif agrees and key == "seq_idx":
            numbers = reading.padded_ids(key, batch[key], starts.shape)
            changes = np.diff(numbers, axis=1, prepend=numbers[:, :1] - 1) != 0
            agrees = _same_context(starts, changes, scored)
        if not agrees:
            raise _refusal(
                f"{key} marks sequences that position_ids do not",
                "Pass position_ids that begin at 0 for each of those sequences, and no "
                "attention_mask",
            )


def _cumulative_lengths_agree(lengths: Ints, starts: _Mask, scored: _Mask) -> bool:
    """A repeated value is an empty sequence. TRL adds some, so that the list keeps its shape."""
    if len(lengths) == 0 or lengths[0] != 0 or (np.diff(lengths) < 0).any():
        return False
    if lengths[-1] > starts.size or scored.ravel()[lengths[-1] :].any():
        return False
    return _same_context(starts, np.isin(np.arange(starts.size), lengths), scored)


def _targets(batch: Mapping[str, Any], real: _Mask) -> Ints:
    """The `[B, T]` labels, shifted so that each lies under the token that predicts it."""
    name = "shift_labels" if "shift_labels" in batch else "labels"
    targets = reading.padded_ids(name, batch[name], real.shape)
    if name == "labels":
        targets = np.pad(targets[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE)
    on_padding = (targets != IGNORE) & ~real
    if on_padding.any():
        row, column = np.argwhere(on_padding)[0]
        if name == "labels":
            column += 1
        raise _refusal(
            f"{name}[{row}, {column}] would be predicted from padding",
            f"Set the labels of padding, and of the first token after left padding, to {IGNORE}",
        )
    return targets


def _refusal(found: str, cure: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(f"{found}. trainer_rank cannot reproduce that. {cure}.")
