"""Runs a child whose requests have media.

A packed child calls the model as for text, with the placeholders as ordinary tokens. Where that
call reaches the language model, each request's own front end runs first, and the rows that the
request adds to the tree replace those of the call. That holds for every keyword, since the
embeddings alone are not enough: Qwen also passes positions on three axes, and features for later
layers.

The front ends look no token up. They get their rows of what the child's own call has looked up, so
the embeddings and their hooks run once for a child, as they do for text.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer_rank.attention.layout import NotPackableError, RequestMask, TreeMask
from trainer_rank.model.media.encoding import Encoding
from trainer_rank.model.media.front_end import Keywords, keywords_of
from trainer_rank.planning.plan import Child
from trainer_rank.requests import Ints, Media, Request
from trainer_rank.utils.diverting import answering_calls
from trainer_rank.utils.patching import Function, Patch, patched, preserved
from trainer_rank.utils.precision import concatenate, split
from trainer_rank.utils.torch_internals import map_leaves, tensors_of

if TYPE_CHECKING:
    from trainer_rank.model.causal_lm import CausalLM

EncodingOf = Callable[[Request], Encoding]
_MASK = "attention_mask"
_OF_GENERATE = (_MASK, "position_ids")


class Run(NamedTuple):
    """Consecutive rows of a forward, which are consecutive positions of one request."""

    rows: int
    start: int = 0  # the first of those positions
    media: Media | None = None  # unless none of them depends on any
    encoding: Encoding | None = None

    @property
    def placeholders(self) -> range:
        """Which of the request's placeholders it has, by their number."""
        assert self.media is not None
        return range(
            *np.searchsorted(self.media.placeholders, [self.start, self.start + self.rows])
        )


def media_patches(model: "CausalLM", child: Child, encoding_of: EncodingOf) -> list[Patch]:
    """The patches that give the model's forward for this child its media. They may be applied any
    number of times."""
    tree = child.tree
    if not tree.has_media:
        return []
    if not tree.packed:
        [request] = tree.requests
        assert request.media is not None
        call = partial(_own_forward, model, request.media, encoding_of(request))
        return answering_calls(model.module, call)
    return answering_calls(
        model.module, partial(forward_in_runs, model, runs_of(child, encoding_of))
    )


def _own_forward(
    model: "CausalLM", media: Media, encoding: Encoding, usual: Function, /, **kwargs: Any
) -> Any:
    front_end = model.front_end
    with preserved(map(vars, front_end.wrappers)), patched(encoding.patches(front_end)):
        return usual(**kwargs | encoding.arguments(media, model.device))


def runs_of(child: Child, encoding_of: EncodingOf | None = None) -> list[Run]:
    """The child's rows in the order of its layout."""
    runs: list[Run] = []
    order, shared, _ = child.tree.branching
    for index, common in zip(order, shared, strict=True):
        request = child.tree.requests[index]
        media, rows = request.media, len(request.tokens) - common
        start = common + (0 if child.chunk is None else int(child.chunk.starts[index]))
        if media is not None and rows and start + rows > media.placeholders[0]:
            runs.append(Run(rows, start, media, encoding_of(request) if encoding_of else None))
        elif runs and runs[-1].media is None:
            runs[-1] = Run(runs[-1].rows + rows)
        elif rows:
            runs.append(Run(rows))
    return runs


def forward_in_runs(
    model: "CausalLM", runs: Sequence[Run], usual: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """Makes the `usual` call of the model, on one sequence that consists of these runs."""
    with patched(patches_for_runs(model, runs)):
        return usual(*args, **kwargs)


def patches_for_runs(
    model: "CausalLM", runs: Sequence[Run], sequences: int | None = None
) -> list[Patch]:
    """The patches for one such call. If it is that of `generate`, the runs fill so many `sequences`
    in turn, and the call keeps its own positions and masks, which know of padding and a cache."""
    front_end, counts = model.front_end, [run.rows for run in runs]
    shape = sequences or 1, sum(counts) // (sequences or 1)
    looked_up: defaultdict[nn.Module, list[Sequence[Tensor]]] | None = defaultdict(list)

    def look_up(table: nn.Module, usual: Function, /, *args: Any, **kwargs: Any) -> Any:
        rows = usual(*args, **kwargs)
        if looked_up is not None and rows.shape[:2] == shape:
            looked_up[table].append([part[None] for part in split(rows.flatten(0, 1), counts)])
        return rows

    def with_media(usual: Function, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal looked_up
        assert looked_up is not None
        of_text = keywords_of(args, kwargs)
        if front_end.first_layer is not None:
            of_text["inputs_embeds"] = model.embeddings(of_text.pop("input_ids"))
        keywords = _joined(model, runs, of_text, looked_up, sequences)
        looked_up = None
        return usual(**keywords)

    patches = answering_calls(front_end.language_model, with_media)
    for table in front_end.tables:
        patches += answering_calls(table, partial(look_up, table))
    return patches


class _Part(NamedTuple):
    """One run's share of a tensor that the front end has made."""

    values: Tensor
    axis: int
    is_by_row: bool  # or else it has an entry for each placeholder, or for some


def _joined(
    model: "CausalLM",
    runs: Sequence[Run],
    of_text: Keywords,
    looked_up: Mapping[nn.Module, Sequence[Sequence[Tensor]]],
    sequences: int | None,
) -> Keywords:
    """The language model's keywords for all the runs. `of_text` are those without any media."""
    parts: defaultdict[str, dict[int, Any]] = defaultdict(dict)  # by keyword, and then by run
    first_row = 0
    for index, run in enumerate(runs):
        if run.media is not None:
            own = {table: [rows[index] for rows in found] for table, found in looked_up.items()}
            keywords = _front_end_of(model, run, own)
            if sequences is None:
                _look_ahead(of_text.get(_MASK), keywords.pop(_MASK, None), run, first_row)
            else:
                keywords = {name: keywords[name] for name in keywords if name not in _OF_GENERATE}
            for name, value in keywords.items():
                if tensors_of(value):
                    parts[name][index] = map_leaves(partial(_part, name, run, keywords), value)
            del keywords
        first_row += run.rows
    joined, join_runs = dict(of_text), partial(_join_in, sequences) if sequences else _join
    for name in list(parts):
        by_run = parts.pop(name)
        join = partial(join_runs, runs, list(by_run), of_text.get(name))
        joined[name] = map_leaves(join, *by_run.values(), is_leaf=lambda x: type(x) is _Part)
    return joined


def _front_end_of(
    model: "CausalLM", run: Run, looked_up: Mapping[nn.Module, Sequence[Tensor]]
) -> Keywords:
    assert run.media is not None and run.encoding is not None
    length, counts = len(run.media.tokens), Counter[nn.Module]()

    def look_up(
        table: nn.Module, usual: Function, ids: Tensor, /, *args: Any, **kwargs: Any
    ) -> Any:
        found = looked_up.get(table, ())
        if ids.shape != (1, length) or counts[table] == len(found):
            return usual(ids, *args, **kwargs)
        rows = found[counts[table]]
        counts[table] += 1
        return F.pad(rows, (0, 0) * (rows.ndim - 2) + (run.start, length - run.start - run.rows))

    # The token on either side of the placeholders may be a marker that gets a feature too.
    is_near = run._replace(rows=run.rows + 2, start=run.start - 1).placeholders
    encoding = run.encoding if is_near else run.encoding.with_features(Tensor.detach)
    patches = [*encoding.patches(model.front_end), *model.sharding.without_collectives()]
    for table in model.front_end.tables:
        patches += answering_calls(table, partial(look_up, table))
    return model.front_end.run(encoding.arguments(run.media, model.device), patches)


def axis_of_rows(value: Tensor, length: int) -> int | None:
    """The axis with an entry for each token. It follows that of the batch, if there is one."""
    if value.shape == (length,):
        return 0
    axes = range(1, value.ndim)
    return next((axis for axis in axes if value.shape[axis - 1 : axis + 1] == (1, length)), None)


def marked_positions(value: Tensor, media: Media, keywords: Keywords) -> Ints | None:
    """The positions that the rows of `value` belong to, if it is features for a later layer. Those
    are the placeholders, or else what a mask among the language model's `keywords` marks."""
    if value.ndim != 2:
        return None
    if len(value) == len(media.placeholders):
        return media.placeholders
    for mask in filter(torch.is_tensor, keywords.values()):
        if mask.dtype == torch.bool and mask.shape[:2] == (1, len(media.tokens)):
            positions = np.flatnonzero(mask.reshape(len(media.tokens), -1).any(1).cpu())
            if len(positions) == len(value):
                return positions
    return None


def _part(name: str, run: Run, keywords: Keywords, value: Any) -> _Part:
    assert run.media is not None
    if isinstance(value, Tensor):
        # A copy lets the rest of the request go.
        if (axis := axis_of_rows(value, len(run.media.tokens))) is not None:
            return _Part(value.narrow(axis, run.start, run.rows).clone(), axis, is_by_row=True)
        if (positions := marked_positions(value, run.media, keywords)) is not None:
            start, stop = np.searchsorted(positions, [run.start, run.start + run.rows])
            return _Part(value[start:stop].clone(), 0, is_by_row=False)
    raise NotPackableError(f"its language model takes {name!r} for a request as a whole")


def _join(runs: Sequence[Run], having: Sequence[int], of_text: object, *parts: _Part) -> Tensor:
    """`having` are the runs that the `parts` belong to. The others get their rows of `of_text`, or
    zeros if text alone has no such keyword."""
    sample, axis, is_by_row = parts[0]
    if not is_by_row or len(parts) == len(runs):
        return concatenate([part.values for part in parts], axis)
    counts = [run.rows for run in runs]
    shape = *sample.shape[:axis], sum(counts), *sample.shape[axis + 1 :]
    whole = of_text.to(sample.dtype) if isinstance(of_text, Tensor) else sample.new_zeros(())
    pieces = list(whole.expand(shape).split(counts, axis))
    for index, part in zip(having, parts, strict=True):
        pieces[index] = part.values
    return concatenate(pieces, axis)


def _join_in(
    sequences: int, runs: Sequence[Run], having: Sequence[int], of_text: object, *parts: _Part
) -> Tensor:
    """The same for a batch of so many sequences."""
    sample, axis, is_by_row = parts[0]
    if not is_by_row:
        return _join(runs, having, of_text, *parts)
    if not axis:
        raise NotPackableError("its language model takes rows without an axis for the batch")
    if isinstance(of_text, Tensor):
        of_text = of_text.expand(*sample.shape[: axis - 1], sequences, *of_text.shape[axis:])
        of_text = of_text.flatten(axis - 1, axis).unsqueeze(axis - 1)
    joined: Tensor = _join(runs, having, of_text, *parts).squeeze(axis - 1)
    return joined.reshape(*sample.shape[: axis - 1], sequences, -1, *sample.shape[axis + 1 :])


def _look_ahead(of_text: Any, own: Any, run: Run, first_row: int) -> None:
    """Tells the child's masks which of this run's rows attend both ways."""
    if not run.placeholders:
        return
    for kind, mask in masks_in(own):
        tree_mask = of_text if kind is None else getattr(of_text, "get", lambda _: None)(kind)
        if not isinstance(mask, RequestMask) or not isinstance(tree_mask, TreeMask):
            raise NotPackableError("it builds its own attention mask for media")
        assert run.media is not None
        positions = np.arange(run.start, run.start + run.rows)
        first_positions = tree_mask.first_positions[first_row : first_row + run.rows]
        for block in mask.blocks(positions, first_positions, run.media):
            tree_mask.two_way.append(range(block.start + first_row, block.stop + first_row))


def masks_in(given: Any) -> Iterator[tuple[str | None, object]]:
    """The finished masks in a language model's `attention_mask`, each with its kind of layer."""
    for kind, mask in given.items() if isinstance(given, dict) else [(None, given)]:
        if getattr(mask, "ndim", 0) == 4:
            yield kind, mask
