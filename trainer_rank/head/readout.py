"""From a child's hidden states to each request's outputs. Only rows that need it are projected."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from trainer_rank.detailed import DetailedOutput
from trainer_rank.head.parts import gather, scatter, select
from trainer_rank.head.protocol import HeadRequest, HeadResult, Projects
from trainer_rank.head.support import within_support
from trainer_rank.outputs import ForwardOutput, TopK
from trainer_rank.requests import IGNORE, STATISTICS, Ints, OutputSpec
from trainer_rank.utils.transfer import upload

_NONE: Ints = np.arange(0)


@dataclass(eq=False)
class _Reader:
    """One request, and the outputs that have been found for it so far."""

    spec: OutputSpec
    rows: Ints  # the child's row for each position, ascending
    found: dict[str, Any] = field(default_factory=dict)

    def output(self) -> ForwardOutput:
        return (DetailedOutput if self.spec.statistics else ForwardOutput)(**self.found)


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
        part = hidden if whole else select(hidden, rows)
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
        parts = gather(hidden, [reader.rows[reader.spec.returned] for reader in asking])
        _hand_out("hidden_states", asking, parts)
    return [reader.output() for reader in readers]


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

    # The head is given every request's targets and then every support, all sorted by row.
    tables = [(r, r.spec.targets) for r in pool] + [(r, r.spec.support) for r in pool]
    target_rows, target_tokens = [_NONE], [_NONE]
    for reader, ids in tables:
        if ids is not None:
            present = ids != IGNORE
            target_rows.append(among_projected(reader, np.nonzero(present)[0]))
            target_tokens.append(ids[present])
    order = np.argsort(np.concatenate(target_rows), kind="stable")
    request = HeadRequest(
        np.concatenate(target_rows)[order],
        np.concatenate(target_tokens)[order],
        top_k=first.top_k,
        entropy=any(reader.spec.entropy for reader in pool),
        logits=logits,
        temperature=first.temperature,
        statistics=tuple({name for reader in pool for name in reader.spec.statistics}),
    )
    result = project(rows, request)

    if logits:
        pool[0].found["logits"] = result.logits
    _hand_out_targets(pool, result.target_logprobs, order)
    for_each_row = result.entropy, *result.statistics
    for name, of_rows in zip(("entropy", *STATISTICS), for_each_row, strict=True):
        if asking := [reader for reader in pool if name in reader.spec.kinds.split("+")]:
            assert of_rows is not None
            sources = [among_projected(reader, reader.spec.scored) for reader in asking]
            _hand_out_scored(name, asking, select(of_rows, np.concatenate(sources)))
    if first.top_k:
        returned = [among_projected(reader, reader.spec.returned) for reader in pool]
        logprobs = gather(result.top_logprobs, returned)
        _hand_out("top_k", pool, list(map(TopK, logprobs, gather(result.top_tokens, returned))))


def _hand_out_targets(pool: list[_Reader], logprobs: torch.Tensor, order: Ints) -> None:
    """`logprobs` are those of the pool's targets and supports, after sorting into this `order`."""
    present = {r: r.spec.targets != IGNORE for r in pool if r.spec.targets is not None}
    if not present:
        return
    slots = np.flatnonzero(np.concatenate([mask.ravel() for mask in present.values()]))
    if len(order) == len(slots):
        slots = slots[order]
    else:
        unsorted = select(logprobs, np.argsort(order))
        targets, support = unsorted.split([len(slots), len(order) - len(slots)])
        logprobs = within_support(targets, support, [reader.spec for reader in present])
    parts = scatter(logprobs, slots, [mask.shape for mask in present.values()])
    _hand_out("target_logprobs", list(present), parts)


def _hand_out_scored(name: str, readers: list[_Reader], values: torch.Tensor) -> None:
    """`values` has one number for each scored position of these requests."""
    specs = [reader.spec for reader in readers]
    if name == "is_top1":
        values = values == upload(np.concatenate([spec.labels for spec in specs]), values.device)
    else:
        values = values.float()
    starts = np.cumsum([0] + [spec.length for spec in specs])
    slots = np.concatenate([spec.scored + starts[i] for i, spec in enumerate(specs)])
    _hand_out(name, readers, scatter(values, slots, [(spec.length,) for spec in specs]))


def _hand_out(name: str, readers: list[_Reader], values: Sequence[object]) -> None:
    for reader, value in zip(readers, values, strict=True):
        reader.found[name] = value
