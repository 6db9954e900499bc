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
    """One request, and the outputs that have been found for it so far."""

    spec: OutputSpec
    rows: Ints  # the child's row for each position, ascending
    found: dict[str, Any] = field(default_factory=dict)


def read_outputs(
    head: Projects,
    hidden: torch.Tensor,
    specs: Sequence[OutputSpec],
    rows: Sequence[Ints],
    *,
    borrow: bool = False,
) -> list[ForwardOutput]:
    """Makes each request's outputs from its `rows` of a child's `hidden` states.

    Requests with the same temperature and top-k form a pool. A pool is one projection, so a row
    that its requests share is projected once. Logits are projected for each request apart, straight
    into the tensor that it is given.

    Each projection works on a copy of its rows. With `borrow`, one that needs all the rows uses
    `hidden` itself. `head/cost/` counts what is allocated here, and has to change with it.
    """
    readers = [_Reader(*pair) for pair in zip(specs, rows, strict=True)]
    child_rows = len(_projected_rows(readers, logits=True))

    def project(rows: Ints, request: HeadRequest) -> HeadResult:
        whole = borrow and len(rows) == len(hidden)
        part = hidden if whole else hidden.index_select(0, _index(rows, hidden))
        return head.project(part, replace(request, child_rows=child_rows))

    pools: dict[tuple[float, int], list[_Reader]] = defaultdict(list)
    for reader in readers:
        spec = reader.spec
        if spec.logits and spec.output_mask is None:
            _read_pool(project, [reader], logits=True)
        elif spec.logits:
            only_logits = HeadRequest(_NONE, _NONE, logits=True)
            reader.found["logits"] = project(reader.rows[spec.returned], only_logits).logits
        if spec.pool is not None:
            pools[spec.pool].append(reader)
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
    """Runs one projection for the requests of `pool`, and hands each its part of the result."""
    first, rows = pool[0].spec, _projected_rows(pool, logits=logits)

    def among_projected(reader: _Reader, positions: Ints) -> Ints:
        return np.searchsorted(rows, reader.rows[positions])

    scoring = [(r, r.spec.targets) for r in pool if r.spec.targets is not None]
    present = [targets != IGNORE for _, targets in scoring]
    target_rows, target_tokens = [_NONE], [_NONE]
    for (reader, targets), mask in zip(scoring, present, strict=True):
        target_rows.append(among_projected(reader, np.nonzero(mask)[0]))
        target_tokens.append(targets[mask])
    order = np.argsort(np.concatenate(target_rows), kind="stable")
    with_entropy = [reader for reader in pool if reader.spec.entropy]
    request = HeadRequest(
        np.concatenate(target_rows)[order],
        np.concatenate(target_tokens)[order],
        top_k=first.top_k,
        entropy=bool(with_entropy),
        logits=logits,
        temperature=first.temperature,
    )
    result = project(rows, request)

    if logits:
        pool[0].found["logits"] = result.logits
    if scoring:
        slots = np.flatnonzero(np.concatenate([mask.ravel() for mask in present]))[order]
        parts = _scatter(result.target_logprobs, slots, [mask.shape for mask in present])
        _hand_out("target_logprobs", [reader for reader, _ in scoring], parts)
    if with_entropy:
        sources = np.concatenate([among_projected(r, r.spec.scored) for r in with_entropy])
        starts = np.cumsum([0] + [reader.spec.length for reader in with_entropy])
        slots = np.concatenate([r.spec.scored + starts[i] for i, r in enumerate(with_entropy)])
        values = result.entropy.index_select(0, _index(sources, result.entropy))
        parts = _scatter(values, slots, [(reader.spec.length,) for reader in with_entropy])
        _hand_out("entropy", with_entropy, parts)
    if first.top_k:
        returned = [among_projected(reader, reader.spec.returned) for reader in pool]
        logprobs = _gather(result.top_logprobs, returned)
        _hand_out("top_k", pool, list(map(TopK, logprobs, _gather(result.top_tokens, returned))))


def _hand_out(name: str, readers: list[_Reader], values: Sequence[object]) -> None:
    for reader, value in zip(readers, values, strict=True):
        reader.found[name] = value


def _index(indices: Ints, like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(indices).to(like.device)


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
    """Copies each request's part, so that the caller may keep one or change it in place.

    It is one operator, because the backward of every separate slice would allocate the whole.
    """
    parts: Sequence[torch.Tensor] = torch.ops.aten.split_with_sizes_copy(values, sizes)
    return parts
