"""Converts the padded tensors that training code holds to requests, and their outputs back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainer_rank import reading
from trainer_rank.inputs import ForwardInput, Values
from trainer_rank.outputs import ForwardOutput, TopK
from trainer_rank.requests import IGNORE, Ints
from trainer_rank.utils.precision import concatenate, split


def from_padded(
    input_ids: Values,
    attention_mask: Values | None = None,
    labels: Values | None = None,
    *,
    media: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
    **fields: Any,
) -> list[ForwardInput]:
    """One request for each row of `[B, T]` tensors, without its padding, wherever that is.

    `labels` are as transformers takes them: not shifted, and -100 is ignored. So are the labels of
    padding and of a row's first token, so `labels=input_ids` scores all that can be scored.
    `media` is a list with each row's, or one mapping for all rows. `fields` go to every request.
    """
    for name in ("input_tokens", "target_tokens", "output_mask"):
        if name in fields:
            raise TypeError(f"from_padded() does not take {name}, which differs from row to row")
    ids, real = read_padded(input_ids, attention_mask)
    filled = real.any(axis=1)
    if not filled.all():
        raise ValueError(f"input_ids[{filled.argmin()}] has no token that is not padding")
    label_ids = None if labels is None else reading.padded_ids("labels", labels, ids.shape)
    of_each: Sequence[Any] = media if isinstance(media, Sequence) else [media] * len(ids)
    if len(of_each) != len(ids):
        raise ValueError(
            f"media must have one entry for each of the {len(ids)} rows; found {len(of_each)}"
        )

    requests = []
    for row, (kept, own) in enumerate(zip(real, of_each, strict=True)):
        tokens, targets = torch.from_numpy(ids[row, kept]), None
        if label_ids is not None:
            targets = torch.from_numpy(np.append(label_ids[row, kept][1:], IGNORE))
        requests.append(
            ForwardInput(input_tokens=tokens, target_tokens=targets, media=own, **fields)
        )
    return requests


def to_padded(outputs: Sequence[ForwardOutput], attention_mask: Values) -> ForwardOutput:
    """The outputs of `from_padded`'s requests as `[B, T, ...]` tensors, with zeros for padding.

    `attention_mask` has these outputs' rows: `batch.select(attention_mask)` in a loop.
    `target_logprobs` and `entropy` line up with `labels`: column t is about `labels[:, t]`.
    The other outputs line up with `input_ids`, as the model's own do.
    """
    for output in outputs:
        if not isinstance(output, ForwardOutput):
            raise TypeError(
                f"outputs must be a flat list of ForwardOutput; found a {type(output).__name__} "
                "in it"
            )
    if not outputs:
        return ForwardOutput()
    real = reading.padded_mask("attention_mask", attention_mask)
    if len(outputs) != len(real):
        raise ValueError(
            f"attention_mask must have one row for each of the {len(outputs)} outputs; found "
            f"{len(real)}. In a loop, pass batch.select(attention_mask)."
        )

    def field(name: str, *, shifted: bool = False) -> torch.Tensor | None:
        rows = _field_of_each(outputs, name)
        return None if rows is None else _pad(name, rows, real, shifted)

    top_k, tops = None, _field_of_each(outputs, "top_k")
    if tops is not None:
        top_k = TopK(*(_pad("top_k", part, real) for part in zip(*tops, strict=True)))
    return ForwardOutput(
        target_logprobs=field("target_logprobs", shifted=True),
        entropy=field("entropy", shifted=True),
        top_k=top_k,
        logits=field("logits"),
        hidden_states=field("hidden_states"),
        router_logits=field("router_logits"),
        scores=field("scores"),
    )


def read_padded(input_ids: Values, attention_mask: Values | None) -> tuple[Ints, NDArray[np.bool_]]:
    """Returns the `[B, T]` ids on the host, and which of them are not padding."""
    ids = reading.padded_ids("input_ids", input_ids)
    if attention_mask is None:
        return ids, np.ones(ids.shape, np.bool_)
    return ids, reading.padded_mask("attention_mask", attention_mask, ids.shape)


def _field_of_each(outputs: Sequence[ForwardOutput], name: str) -> list[Any] | None:
    """Each output's value of one field, or `None` if no output has that field."""
    values = [getattr(output, name) for output in outputs]
    absent = [value is None for value in values]
    if any(absent) and not all(absent):
        raise ValueError(f"outputs[{absent.index(True)}] has no {name}, but others have")
    return None if all(absent) else values


def _pad(
    name: str, rows: Sequence[torch.Tensor], real: NDArray[np.bool_], shifted: bool = False
) -> torch.Tensor:
    """Puts each of `rows` at its real tokens' columns, in a `[B, T, ...]` tensor of zeros."""
    for index, (row, length) in enumerate(zip(rows, real.sum(axis=1), strict=True)):
        if len(row) != length:
            raise ValueError(
                f"outputs[{index}].{name} has {len(row)} positions; expected {length}, the tokens "
                f"of attention_mask[{index}]"
            )
    if shifted:  # each position's result belongs to the token after it
        rows, real = [row[:-1] for row in rows], real & (real.cumsum(axis=1) > 1)
    # One `cat` of the rows and the zeros between them writes the result with no other copy, in few
    # kernel launches. Its backward only takes views of the gradient.
    zero = rows[0].new_zeros(1, *rows[0].shape[1:])
    pieces, filled = [], 0
    for index, row in enumerate(rows):
        starts, ends = _runs(real[index]) + index * real.shape[1]
        if len(starts) == 0:  # an empty piece still ties the result to this row's graph
            pieces.append(row)
            continue
        runs = [row] if len(starts) == 1 else split(row, (ends - starts).tolist())
        for run, start, end in zip(runs, starts, ends, strict=True):
            pieces += [zero.expand(start - filled, *zero.shape[1:]), run]
            filled = end
    pieces.append(zero.expand(real.size - filled, *zero.shape[1:]))
    return concatenate(pieces).view(*real.shape, *zero.shape[1:])


def _runs(real: NDArray[np.bool_]) -> NDArray[np.intp]:
    """`[2, runs]`: the columns at which each run of real tokens in one row starts and ends."""
    return np.flatnonzero(np.diff(real, prepend=False, append=False)).reshape(-1, 2).T
