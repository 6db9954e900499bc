"""From a child's hidden states to each request's outputs. Only rows that need it are projected.

Nothing here waits for the device, or launches a kernel for each request: indices are made on the
host, and one kernel copies out all the requests' parts of an output.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer_rank.head.protocol import HeadRequest, HeadResult, Projects
from trainer_rank.outputs import DetailedOutput, ForwardOutput, TopK
from trainer_rank.requests import IGNORE, STATISTICS, Ints, OutputSpec
from trainer_rank.utils.device import upload
from trainer_rank.utils.precision import concatenate

_Shapes = Sequence[tuple[int, ...]]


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
    hidden: Tensor,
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
    `hidden` itself. `cost.py` counts what is allocated here, and has to change with it.
    """
    readers = [_Reader(*pair) for pair in zip(specs, rows, strict=True)]
    child_rows = len(_projected_rows(readers, logits=True))

    def project(rows: Ints, request: HeadRequest) -> HeadResult:
        whole = borrow and len(rows) == len(hidden)
        part = hidden if whole else _select(hidden, rows)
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
    asking = [reader for reader in readers if reader.spec.hidden_states]
    if asking:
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
        asking = [reader for reader in pool if name in reader.spec.kinds.split("+")]
        if asking:
            assert of_rows is not None
            sources = [among_projected(reader, reader.spec.scored) for reader in asking]
            _hand_out_scored(name, asking, _select(of_rows, np.concatenate(sources)))
    if first.top_k:
        returned = [among_projected(reader, reader.spec.returned) for reader in pool]
        logprobs = gather(result.top_logprobs, returned)
        _hand_out("top_k", pool, list(map(TopK, logprobs, gather(result.top_tokens, returned))))


def _hand_out_targets(pool: list[_Reader], logprobs: Tensor, order: Ints) -> None:
    """`logprobs` are those of the pool's targets and supports, after sorting into this `order`."""
    present = {r: r.spec.targets != IGNORE for r in pool if r.spec.targets is not None}
    if not present:
        return
    slots = np.flatnonzero(np.concatenate([mask.ravel() for mask in present.values()]))
    if len(order) == len(slots):
        slots = slots[order]
    else:
        unsorted = _select(logprobs, np.argsort(order))
        targets, support = unsorted.split([len(slots), len(order) - len(slots)])
        logprobs = _within_support(targets, support, [reader.spec for reader in present])
    parts = _scatter(logprobs, slots, [mask.shape for mask in present.values()])
    _hand_out("target_logprobs", list(present), parts)


def _hand_out_scored(name: str, readers: list[_Reader], values: Tensor) -> None:
    """`values` has one number for each scored position of these requests."""
    specs = [reader.spec for reader in readers]
    if name == "is_top1":
        values = values == upload(np.concatenate([spec.labels for spec in specs]), values.device)
    else:
        values = values.float()
    starts = np.cumsum([0] + [spec.length for spec in specs])
    slots = np.concatenate([spec.scored + starts[i] for i, spec in enumerate(specs)])
    _hand_out(name, readers, _scatter(values, slots, [(spec.length,) for spec in specs]))


def _hand_out(name: str, readers: list[_Reader], values: Sequence[object]) -> None:
    for reader, value in zip(readers, values, strict=True):
        reader.found[name] = value


def _within_support(targets: Tensor, support: Tensor, specs: Sequence[OutputSpec]) -> Tensor:
    """The logprobs of the `targets` of these requests, given those of their `support` tokens.

    Both are in the order of the requests and their positions, without the ignored ids. A request
    that has no support keeps its logprobs.

    A support is the tokens that a sampler could draw, and they are projected as more targets. The
    vocabulary's own normaliser cancels in `logprob[target] - logsumexp(logprob[support])`, so every
    kind of head serves, in its one pass.
    """
    # The scored positions that have a support are numbered from 1. Number 0 normalises nothing.
    count, of_targets, of_support = 1, list[Ints](), list[Ints]()
    for spec in specs:
        if spec.targets is None or spec.support is None:
            of_targets.append(np.zeros(spec.target_count, np.int64))
            continue
        for numbers, ids in ((of_targets, spec.targets), (of_support, spec.support)):
            numbers.append(count + np.nonzero(ids[spec.scored] != IGNORE)[0])
        count += len(spec.scored)

    positions = upload(np.concatenate(of_support), support.device)
    maxima, sums = support.new_zeros(count), support.new_zeros(count)
    maxima.scatter_reduce_(0, positions, support.detach(), "amax", include_self=False)
    sums[:1].fill_(1)
    terms = torch.exp(support - maxima.index_select(0, positions))
    normalisers = sums.scatter_add(0, positions, terms).log() + maxima
    return targets - _select(normalisers, np.concatenate(of_targets))


def _select(values: Tensor, rows: Ints) -> Tensor:
    return values.index_select(0, upload(rows, values.device))


def gather(values: Tensor, rows: Sequence[Ints]) -> Sequence[Tensor]:
    """`[values[part] for part in rows]`."""
    shapes = [(len(part), *values.shape[1:]) for part in rows]
    parts: Sequence[Tensor] = _CopyOut.apply(_select(values, np.concatenate(rows)), shapes)
    return parts


def _scatter(values: Tensor, slots: Ints, shapes: _Shapes) -> Sequence[Tensor]:
    """Zeros of these shapes, with `values` in the `slots`, which count through all of them."""
    together = values.new_zeros(sum(map(math.prod, shapes)))
    together.index_copy_(0, upload(slots, values.device), values)
    parts: Sequence[Tensor] = _CopyOut.apply(together, shapes)
    return parts


class _CopyOut(torch.autograd.Function):
    """Cuts the elements of a tensor into copies, so that the caller may keep or change each one.

    Autograd has no formula for the one operator that makes all the copies in a single launch.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, shapes: _Shapes) -> tuple[Tensor, ...]:
        ctx.shape, ctx.sizes = values.shape, [math.prod(shape) for shape in shapes]
        ctx.set_materialize_grads(False)
        parts = tuple(values.new_empty(shape) for shape in shapes)
        if values.numel():  # CUDA's kernel cannot be launched for nothing
            flat = [part.view(-1) for part in parts]
            torch.split_with_sizes_copy(values.view(-1), ctx.sizes, out=flat)
        return parts

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None]:
        given = next((gradient for gradient in gradients if gradient is not None), None)
        if given is None:
            return None, None
        row, zero = ctx.shape[1:], given.new_zeros(())
        rows = []
        for gradient, size in zip(gradients, ctx.sizes, strict=True):
            if gradient is None:
                rows.append(zero.expand(size // math.prod(row), *row))
            else:
                rows.append(gradient.reshape(-1, *row))
        return concatenate(rows), None
