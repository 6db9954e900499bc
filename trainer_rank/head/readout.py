"""From a child's hidden states to each request's outputs. Only rows that need it are projected."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from trainer_rank.head.protocol import HeadRequest, HeadResult, Projects
from trainer_rank.outputs import ForwardOutput, TopK
from trainer_rank.requests import IGNORE, Ints, OutputSpec

_NONE: Ints = np.arange(0)


@dataclass(eq=False)
class _Reader:
    spec: OutputSpec
    rows: Ints  # the child's row for each position, ascending
    found: dict[str, Any] = field(default_factory=dict)


def read_outputs(
    head: Projects,
    hidden: torch.Tensor,
    spec: Sequence[OutputSpec],
    rows: Sequence[Ints],
    *,
    borrow: bool = False,
) -> list[ForwardOutput]:
    """Requests with one temperature and top-k are pooled: a row they share is projected once.

    Logits are projected for each request apart, straight into the tensor that it is given. Each
    projection copies its rows, unless it needs them all and may `borrow`. `head/cost.py` counts
    what is allocated here.
    """
    readers = [_Reader(*pair) for pair in zip(spec, rows, strict=True)]
    child_rows = len(_projected_rows(readers, logits=True))

    def project(rows: Ints, query: HeadRequest) -> HeadResult:
        whole = borrow and len(rows) == len(hidden)
        part = hidden if whole else hidden.index_select(0, _index(rows, hidden))
        return head.project(part, replace(query, child_rows=child_rows))

    pools: dict[tuple[float, int], list[_Reader]] = defaultdict(list)
    for reader in readers:
        one = reader.spec
        if one.logits and one.output_mask is None:
            _read_pool(project, [reader], logits=True)
        elif one.logits:
            only_logits = HeadRequest(_NONE, _NONE, logits=True)
            reader.found["logits"] = project(reader.rows[one.returned], only_logits).logits
        if one.pool is not None:
            pools[one.pool].append(reader)
    for pool in pools.values():
        _read_pool(project, pool, logits=False)
    if asking := [reader for reader in readers if reader.spec.hidden_states]:
        parts = _gather(hidden, [reader.rows[reader.spec.returned] for reader in asking])
        _hand_out("hidden_states", asking, parts)
    return [ForwardOutput(**reader.found) for reader in readers]


def _projected_rows(readers: list[_Reader], *, logits: bool) -> Ints:
    needed = [reader.rows[reader.spec.scored] for reader in readers]
    for reader in readers:
        if reader.spec.top_k or (logits and reader.spec.logits):
            needed.append(reader.rows[reader.spec.returned])
    return np.unique(np.concatenate(needed))


def _read_pool(
    project: Callable[[Ints, HeadRequest], HeadResult], pool: list[_Reader], *, logits: bool
) -> None:
    first, rows = pool[0].spec, _projected_rows(pool, logits=logits)

    def among_projected(reader: _Reader, positions: Ints) -> Ints:
        return np.searchsorted(rows, reader.rows[positions])

    scoring = [(r, r.spec.targets) for r in pool if r.spec.targets is not None]
    present = [targets != IGNORE for _, targets in scoring]
    pick_rows, pick_tokens = [_NONE], [_NONE]
    for (reader, targets), mask in zip(scoring, present, strict=True):
        pick_rows.append(among_projected(reader, np.nonzero(mask)[0]))
        pick_tokens.append(targets[mask])
    order = np.argsort(np.concatenate(pick_rows), kind="stable")
    with_entropy = [reader for reader in pool if reader.spec.entropy]
    query = HeadRequest(
        np.concatenate(pick_rows)[order],
        np.concatenate(pick_tokens)[order],
        top_k=first.top_k,
        entropy=bool(with_entropy),
        logits=logits,
        temperature=first.temperature,
    )
    answer = project(rows, query)

    if logits:
        pool[0].found["logits"] = answer.logits
    if scoring:
        slots = np.flatnonzero(np.concatenate([mask.ravel() for mask in present]))[order]
        parts = _scatter(answer.target_logprobs, slots, [mask.shape for mask in present])
        _hand_out("target_logprobs", [reader for reader, _ in scoring], parts)
    if with_entropy:
        sources = np.concatenate([among_projected(r, r.spec.scored) for r in with_entropy])
        starts = np.cumsum([0] + [reader.spec.length for reader in with_entropy])
        slots = np.concatenate([r.spec.scored + starts[i] for i, r in enumerate(with_entropy)])
        values = answer.entropy.index_select(0, _index(sources, answer.entropy))
        parts = _scatter(values, slots, [(reader.spec.length,) for reader in with_entropy])
        _hand_out("entropy", with_entropy, parts)
    if first.top_k:
        returned = [among_projected(reader, reader.spec.returned) for reader in pool]
        logprobs = _gather(answer.top_logprobs, returned)
        _hand_out("top_k", pool, list(map(TopK, logprobs, _gather(answer.top_tokens, returned))))


def _hand_out(name: str, readers: list[_Reader], values: Sequence[object]) -> None:
    for reader, value in zip(readers, values, strict=True):
        reader.found[name] = value


def _index(indices: Ints, like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(indices).to(like.device)


# Both of these end in one split, not a slice for each request: a slice's backward allocates the
# whole. The split copies, so that the caller may keep one output, or change it in place.


def _gather(values: torch.Tensor, rows: list[Ints]) -> Sequence[torch.Tensor]:
    together = values.index_select(0, _index(np.concatenate(rows), values))
    return _split(together, [len(part) for part in rows])


def _scatter(
    values: torch.Tensor, slots: Ints, shapes: Sequence[tuple[int, ...]]
) -> list[torch.Tensor]:
    sizes = [math.prod(shape) for shape in shapes]
    together = values.new_zeros(sum(sizes)).index_copy_(0, _index(slots, values), values)
    return [part.view(shape) for part, shape in zip(_split(together, sizes), shapes, strict=True)]


def _split(values: torch.Tensor, sizes: list[int]) -> Sequence[torch.Tensor]:
    parts: Sequence[torch.Tensor] = torch.ops.aten.split_with_sizes_copy(values, sizes)
    return parts
