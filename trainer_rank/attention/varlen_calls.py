"""Turns a prefix tree into calls of a kernel that takes many sequences of different lengths.

Each run of consecutive rows is one causal sequence. Its queries are its own rows, and its keys are
its ancestors' rows followed by its own. The kernel aligns the causal mask to the last key, which is
right for that. The requests `a b c` and `a b d e` need one call::

    queries   a b c | d e
    keys      a b c | a b d e

The keys are gathered, so a prompt is copied for each of its branches. When that would copy too
much, the branches attend to their common ancestors together, as one unmasked sequence of another
call, and the results are merged::

    queries   a b c | d e | f g        queries   d e f g
    keys      a b c | d e | f g        keys      a b

That is repeated for as long as too much is left. Each round takes at least half of a branch's
remaining ancestors, so even a conversation that forks at each of 1,000 turns needs only a few.

The worst case is short completions of a prompt that is longer than a sliding window. Each gathers
its own window, so the calls grow with the completions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from trainer_rank.attention.backend import VisibleKeys
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Ints

# A call has at most this many keys for each row of the child. Eight completions that are half as
# long as their prompt have 2.4. A kernel that pads its sequences may pad to this many rows too.
_KEYS_PER_ROW = 3
_MAX_SEQUENCES = 65_535  # they are an axis of the kernel's grid


class Span(NamedTuple):
    """One sequence of a call: consecutive rows, and the positions on their branch that they see."""

    first_row: int
    queries: int
    first_key: int
    keys: int

    @property
    def ancestors(self) -> int:
        """For a causal span, how many of its keys come before its own rows."""
        return self.keys - self.queries


@dataclass(frozen=True, eq=False)
class KernelCall:
    """One call of the kernel. No row is a query in two of its spans."""

    spans: Sequence[Span]
    causal: bool
    window: int | None = None  # only if a span is long enough for the layer's window to hide a key
    in_place: bool = False  # whether its queries are all the child's rows, in order

    @cached_property
    def query_counts(self) -> Ints:
        return np.array([span.queries for span in self.spans])

    @cached_property
    def key_counts(self) -> Ints:
        return np.array([span.keys for span in self.spans])

    @cached_property
    def queries(self) -> int:
        return int(self.query_counts.sum())

    @cached_property
    def keys(self) -> int:
        return int(self.key_counts.sum())

    @property
    def gathers_keys(self) -> bool:
        return not self.in_place or self.keys > self.queries


def spans_of_rows(positions: Ints, first_keys: Ints) -> tuple[list[Span], int | None]:
    """The causal spans of a layout whose rows see back to `first_keys`, and their window.

    The kernels know sliding windows. Any other rule, such as chunked attention's, is served by
    starting a new span wherever the first key changes.
    """
    window = int((positions - first_keys).max()) + 1
    slides = np.array_equal(first_keys, np.maximum(0, positions + 1 - window))
    breaks = np.diff(positions) != 1
    if not slides:
        breaks |= np.diff(first_keys) != 0
    spans = []
    for start, stop in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(positions)]):
        first_key = int(first_keys[start])
        spans.append(Span(start, stop - start, first_key, int(positions[stop - 1]) + 1 - first_key))
    return spans, window if slides else None


def spans_of_tree(tree: PrefixTree, window: int | None) -> list[Span]:
    """What `spans_of_rows` gives under a sliding window, without laying the tree out."""
    order, shared, _ = tree.branching
    spans, row = [], 0
    for length, depth in zip(tree.lengths[order].tolist(), shared, strict=True):
        if length > depth:
            first_key = max(0, depth + 1 - window) if window else 0
            spans.append(Span(row, length - depth, first_key, length - first_key))
            row += length - depth
    return spans


def plan_calls(spans: Sequence[Span], window: int | None, *, padded: bool) -> list[KernelCall]:
    """Calls that cover each visible pair once. `spans` are causal, and in the order of their rows.

    `padded` is for a kernel whose buffers are as large as if every span were the longest.
    """
    rows = sum(span.queries for span in spans)
    limit = gathered_keys_limit(rows)
    calls = []
    while _keys(spans) > limit:
        shared, rest = _without_shared_ancestors(spans, window)
        if _keys(shared) + _keys(rest) > _keys(spans) - rows // 2:
            break  # it saves too little to be worth a call
        spans = rest
        calls += [KernelCall(part, causal=False) for part in _cut(shared, limit, padded)]
    for part in _cut(spans, limit, padded):
        hides = window is not None and any(span.keys > window for span in part)
        calls.append(KernelCall(part, True, window if hides else None, in_place=part is spans))
    return calls


def calls_of_carried(visible: VisibleKeys, *, padded: bool) -> list[KernelCall]:
    """Calls for a block of carried keys. The spans of a causal one must be gathered in reverse.

    Neighbouring rows that see the same keys are one unmasked span. Under a sliding window, each row
    sees one key fewer than the row before it. With the rows and keys reversed, that is causal.
    """
    first, stop = visible
    if visible.is_whole:
        return [KernelCall([Span(0, len(first), 0, int(stop[0]))], causal=False, in_place=True)]
    step = np.diff(first)
    seeing = first < stop
    breaks = (np.diff(stop) != 0) | (seeing[1:] != seeing[:-1]) | ~np.isin(step, (0, 1))
    breaks[1:] |= (step[1:] != step[:-1]) & ~breaks[:-1]
    spans: dict[bool, list[Span]] = {False: [], True: []}
    for start, end in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(first)]):
        if seeing[start]:
            span = Span(start, end - start, int(first[start]), int(stop[start] - first[start]))
            spans[bool(first[end - 1] > first[start])].append(span)
    limit = gathered_keys_limit(max(len(first), int(stop.max())))
    calls = []
    for causal, alike in spans.items():
        if alike:
            calls += [KernelCall(part, causal) for part in _cut(alike, limit, padded)]
    return calls


def gathered_keys_limit(rows: int) -> int:
    return _KEYS_PER_ROW * rows


def _without_shared_ancestors(
    spans: Sequence[Span], window: int | None
) -> tuple[list[Span], list[Span]]:
    """Unmasked spans for the ancestors that neighbours share, and the causal spans without those.

    The rows are in depth-first order, so neighbours share as many ancestors as the one with the
    fewest has. They go together if their counts lie between the same powers of two.
    """

    def kind(span: Span) -> tuple[int, int] | None:
        if not span.ancestors or (window is not None and span.keys > window):
            return None  # under a window, each of its rows sees other ancestors
        return span.first_key, span.ancestors.bit_length()

    shared, rest = [], []
    for key, members in groupby(spans, kind):
        group = list(members)
        if key is None or len(group) == 1:
            rest += group
            continue
        count, first = min(span.ancestors for span in group), group[0]
        queries = sum(span.queries for span in group)
        shared.append(Span(first.first_row, queries, first.first_key, count))
        rest += [
            span._replace(first_key=span.first_key + count, keys=span.keys - count)
            for span in group
        ]
    return shared, rest


def _cut(spans: Sequence[Span], limit: int, padded: bool) -> Iterator[Sequence[Span]]:
    """`spans` itself if one call can take it, and otherwise parts with spans of similar length."""

    def fits(count: int, longest: int, keys: int) -> bool:
        return count <= _MAX_SEQUENCES and max(keys, count * longest if padded else 0) <= limit

    if fits(len(spans), max(span.queries for span in spans), _keys(spans)):
        yield spans
        return
    part: list[Span] = []
    keys = 0
    for span in sorted(spans, key=lambda span: -span.queries):
        if part and not fits(len(part) + 1, part[0].queries, keys + span.keys):
            yield part
            part, keys = [], 0
        part.append(span)
        keys += span.keys
    yield part


def _keys(spans: Sequence[Span]) -> int:
    return sum(span.keys for span in spans)
