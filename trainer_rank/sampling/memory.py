"""A wave's memory at any size, from the allocations of two probes.

The idea is that of `cost/scaling.py`: each allocation is a multiple of some *term*, such as rows
times keys, so the level at every moment is a sum of terms, and the peak is the highest such sum.
A forward with a cache has more sizes to depend on than a child has, so it has its own terms.

A term *explains* an allocation of one probe if it divides its size, and the other probe has the
allocation that the term then predicts. The two differ in every size, by ratios of their own.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from trainer_rank.attention.layout import AttentionCall
from trainer_rank.attention.tiled import cpu_workspace_bytes
from trainer_rank.cost.scaling import peak_candidates_among
from trainer_rank.profiling.extrapolation import Events
from trainer_rank.requests import Ints

# `generate` holds the ids, the mask and the positions of all rows, and copies each to extend it.
INPUT_BYTES_PER_TOKEN = 6 * 8
_FEWEST_CHUNK_COLUMNS = 16

# A term is a product of one factor from each of these, as `Step.factors` names them. Where several
# terms explain a size, the first is taken.
_ROW_FACTORS = ("rows", "one")
_QUERY_FACTORS = ("queries", "blocks", "states", "pairs_of_states", "one")
_KEY_FACTORS = ("keys", "past", "most_keys", "length", "one")
_TERMS = list(product(_ROW_FACTORS, _QUERY_FACTORS, _KEY_FACTORS))
_FIXED = _TERMS.index(("one", "one", "one"))
_TOKENS = _TERMS.index(("rows", "queries", "one"))
_PAIRS = _TERMS.index(("rows", "queries", "keys"))
_SCAN_FACTORS = {"blocks", "states", "pairs_of_states"}


class Step(NamedTuple):
    """The size of one forward."""

    rows: int
    queries: int  # the new tokens in each row
    keys: int  # those and the cached ones
    length: int  # of the longest sequence that `generate` may return

    def factors(self, block_rows: int | None) -> dict[str, int]:
        """A recurrent layer's scan takes `block_rows` at once, and has a state between blocks."""
        blocks = -(-self.queries // (block_rows or self.queries))
        return self._asdict() | {
            "one": 1,
            "blocks": blocks,
            "states": blocks + 1,
            "pairs_of_states": (blocks + 1) ** 2,
            "past": self.keys - self.queries,
            "most_keys": self.length - 1,  # which a static cache has room for
        }

    def terms(self, block_rows: int | None) -> Ints:
        factors = self.factors(block_rows)
        return np.array([factors[a] * factors[b] * factors[c] for a, b, c in _TERMS])


class Span(NamedTuple):
    """One step of a probe: its size, and where it lies among the events of the whole `generate`."""

    step: Step
    events: Events
    begin: int
    end: int

    def alive_before(self) -> Counter[int]:
        sizes = self.events.sizes[: self.begin]
        return Counter(sizes[sizes > 0].tolist()) - Counter((-sizes[sizes < 0]).tolist())

    def counts(self) -> Counter[int]:
        """How many allocations of each size exist at some time in the step."""
        sizes = self.events.sizes[self.begin : self.end]
        return self.alive_before() + Counter(sizes[sizes > 0].tolist())


class StepMemory:
    """The memory of one kind of step, above the level at which `generate` began."""

    def __init__(self, span: Span, other: Span, block_rows: int | None) -> None:
        self.probed, self._block_rows = span.step, block_rows
        coefficients = _coefficients(span, other, block_rows)
        nothing = np.zeros(len(_TERMS))
        before = span.alive_before()
        self._start = sum((count * coefficients[size] for size, count in before.items()), nothing)
        sizes = span.events.sizes[span.begin : span.end].tolist()
        changes = [np.sign(size) * coefficients.get(abs(size), nothing) for size in sizes]
        levels = np.cumsum([self._start, *changes], axis=0)
        self._end = levels[-1]
        self._peak_candidates = peak_candidates_among(levels)
        self._attention = {AttentionCall(*call) for call in span.events.attention_calls.values()}

    def peak_bytes(self, step: Step) -> int:
        peak = float((self._peak_candidates @ step.terms(self._block_rows)).max())
        workspaces = (cpu_workspace_bytes(c, step.queries, step.keys) for c in self._attention)
        return round(peak) + max(workspaces, default=0)

    def start_bytes(self, step: Step) -> int:
        return round(float(self._start @ step.terms(self._block_rows)))

    def collected_bytes(self, rows: int) -> int:
        """What each step adds to the result, such as its scores."""
        without_keys = np.array([keys == "one" for *_, keys in _TERMS])
        terms = self.probed._replace(rows=rows).terms(self._block_rows) * without_keys
        return max(0, round(float((self._end - self._start) @ terms)))


def _coefficients(span: Span, other: Span, block_rows: int | None) -> dict[int, np.ndarray]:
    """Each size that the step allocates or holds, as a multiple of one term."""
    counts, other_counts, lasting = span.counts(), other.counts(), span.alive_before()
    terms, other_terms = span.step.terms(block_rows), other.step.terms(block_rows)

    def term_of(size: int) -> int:
        if other_counts[size] >= counts[size]:
            return _FIXED
        # What a recurrent layer keeps in the cache is no larger after more blocks.
        has_blocks = block_rows is not None and size not in lasting
        found = {}  # how often the other probe has the size that each term predicts
        for term, (value, other_value) in enumerate(zip(terms, other_terms, strict=True)):
            is_possible = has_blocks or _TERMS[term][1] not in _SCAN_FACTORS
            if is_possible and value and size % value == 0:
                found[term] = other_counts[size // value * other_value]
        explaining = [term for term, count in found.items() if count]
        if explaining:
            return min(explaining, key=lambda term: abs(found[term] - counts[size]))
        # A multiple of the tokens has some other count of keys, as with a sink or a padded mask.
        # Anything else is taken for a share of the tokens, such as an expert's.
        has_keys = size % terms[_TOKENS] == 0 and size not in span.events.scratch
        return _PAIRS if has_keys else _TOKENS

    coefficients = {}
    for size in counts:
        term = term_of(size)
        coefficients[size] = np.zeros(len(_TERMS))
        coefficients[size][term] = size / terms[term]
    return coefficients


@dataclass
class WaveMemory:
    """Predicts a wave's peak. Each row is taken to reach `length`, as any of them may."""

    prefill: StepMemory  # of the last chunk's forward
    decode: StepMemory  # from one token's forward to the next one's, so with the sampling
    block_rows: int | None
    # Each layer's window, and its bytes for each cached token, if the probes stayed inside it.
    windows: Sequence[tuple[int, int]]
    # The logits of rows that have finished are put among the others', which no probe does.
    logits_bytes: int
    # By how much real waves have exceeded the probes. It makes waves smaller, and refuses none.
    correction: float = 1.0

    @property
    def fewest_chunk_columns(self) -> int:
        return max(_FEWEST_CHUNK_COLUMNS, self.block_rows or 0)

    def learn(self, ratio: float, *, was_too_high: bool) -> None:
        """`ratio` is a wave's peak over its prediction. The cause may have been a one-off, so the
        correction rises only if the peak passed the limit, and then halves its way back."""
        if was_too_high:
            self.correction = max(self.correction, ratio)
        elif ratio < self.correction:
            self.correction = max(1.0, (self.correction + ratio) / 2)

    def prefill_bytes(self, rows: int, prompts: int, chunk: int, width: int, length: int) -> int:
        """The peak while `prompts` of `width` tokens are computed, `chunk` tokens at a time."""
        step = Step(prompts, chunk, width, length)
        inputs_bytes = (rows - prompts) * width * INPUT_BYTES_PER_TOKEN
        return self.prefill.peak_bytes(step) - self._outside_windows(step) + inputs_bytes

    def decode_bytes(self, rows: int, width: int, length: int) -> int:
        """The peak at the last token."""
        has_cache = self.decode.probed.queries == 1
        step = Step(rows, 1 if has_cache else length, length, length)
        peak_bytes = self.decode.peak_bytes(step) - self._outside_windows(step)
        return peak_bytes + self.collected_bytes(rows, length - width) + rows * self.logits_bytes

    def cache_bytes(self, prompts: int, width: int) -> int:
        """The state of so many prompts, once they have been computed."""
        step = Step(prompts, 1, width + 1, width + 1)
        return self.decode.start_bytes(step) - self._outside_windows(step)

    def collected_bytes(self, rows: int, steps: int) -> int:
        return steps * self.decode.collected_bytes(rows)

    def _outside_windows(self, step: Step) -> int:
        """The probes take every layer to cache all its keys. One with a window keeps that, and
        the latest chunk."""
        older = step.keys - 2 * step.queries
        return step.rows * sum(max(0, older - size) * nbytes for size, nbytes in self.windows)
