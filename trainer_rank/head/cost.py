"""The head's memory. The head is ours, so this is counted and not probed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainer_rank.requests import OutputSpec

# On the CPU, a product of up to this many rows is made apart from the sum that it joins.
FEW_ROWS = 32


@dataclass(frozen=True)
class HeadBytes:
    outputs: int
    forward: int  # the peak, with the outputs and what is saved
    output_gradients: int = 0
    saved: int = 0  # kept for backward, besides the outputs
    backward: int = 0  # the peak above those and the outputs' gradients
    backward_alone: int = 0  # the same, if nothing older were freed


# For each `variant`, the moments that can be a chunk's peak: fixed bytes, and bytes for each row.
Workspaces = Mapping[str, Sequence[Sequence[int]]]


def variant(backward: bool, entropy: bool, top_k: bool) -> str:
    return ("backward" if backward else "forward") + "+entropy" * entropy + "+top_k" * top_k


class HeadWorkload(NamedTuple):
    """A projection's work. The pools are added up as one, so that moving a request from one to
    another, by asking for a top-k, never lowers the count."""

    projections: int
    rows: int
    picks: int
    slots: int  # targets, ignored ones included
    entropies: int
    top: int  # top-k entries that are computed
    returned_top: int  # and those that are handed out
    per_row: int  # the most targets for one row
    top_k: int
    logits_rows: int


@dataclass(frozen=True)
class HeadCost:
    hidden_row_bytes: int
    logits_row_bytes: int
    sum_row_bytes: int  # a hidden row's gradient while it is being summed
    gradient_bytes: int  # of the head's own parameters
    index_bytes: int  # an index on the device. The CPU borrows NumPy's memory
    chunk_rows: int
    tile_row_bytes: int  # a tile has one size for all of a child's projections
    workspaces: Workspaces
    # A product before it joins its sum: the weight's, or that of each of a few rows.
    weight_product_bytes: int = 0
    product_row_bytes: int = 0
    logits_chunk_row_bytes: int = 0  # more in backward, when logits are returned
    logits_alone_are_linear: bool = False  # and then need none of that
    sum_bytes: int = 4
    averages: bool = False  # the forward saves a mean of the weight, and backward needs no tile
    gathered_rows: int = 0  # of the weight, which that backward takes at a time
    gathered_row_bytes: int = 0
    locating_bytes: int = 19  # offsets and masks, for each target or top-k entry of a chunk's rows
    selecting_bytes: int = 0  # candidates, for each top-k entry of a chunk's rows
    later_chunks_bytes: int = 0  # more in backward, when there are several chunks of rows
    rounded_row_bytes: int = 0  # a row's gradient in its own type, if its sum has another

    def output_bytes(self, one: OutputSpec, only: str | None = None) -> int:
        """`only` names some of the outputs, as `OutputSpec.kinds` does."""
        length, slots, _, returned, top_k = one.sizes
        kinds = one.kinds if only is None else only
        return (
            ("targets" in kinds) * 4 * slots
            + ("entropy" in kinds) * 4 * length
            + ("top_k" in kinds) * 12 * top_k * returned
            + ("logits" in kinds) * returned * self.logits_row_bytes
            + ("hidden_states" in kinds) * returned * self.hidden_row_bytes
        )

    def output_gradient_bytes(self, spec: OutputSpec) -> int:
        """The outputs that can have a gradient: all of them but the tokens of the top-k."""
        return self.output_bytes(spec) - 8 * spec.top_k * len(spec.returned)

    def of(
        self, spec: Sequence[OutputSpec], shared: Sequence[int], rows: int, grad: bool
    ) -> HeadBytes:
        """For `read_outputs` on a child of `rows` rows, whose requests each have `shared` leading
        rows in common with the one before."""
        loads = _loads(spec, shared)
        projected = _distinct((one.projected_bits for one in spec), shared)
        tile = min(projected, self.chunk_rows) * self.tile_row_bytes
        outputs = sum(map(self.output_bytes, spec))
        hidden_rows = sum(len(one.returned) for one in spec if one.hidden_states)
        hidden = hidden_rows * self.hidden_row_bytes

        forward = level = 0
        for load in loads:
            forward = max(forward, level + self._forward(load, tile, grad))
            level += self._outputs(load) + grad * self._saved(load, grad)
        forward = max(forward, level + 2 * hidden + hidden_rows * self.index_bytes)
        if not grad:
            return HeadBytes(outputs, forward)

        # Backward takes the hidden states first, and then the projections in reverse. Each spreads
        # its gradient over the child's rows, and adds that to the sum of those before it.
        spread = rows * self.hidden_row_bytes
        backward, alone = (max(hidden, spread), hidden + spread) if hidden else (0, 0)
        freed, summed = hidden, bool(hidden) * spread
        for load in reversed(loads):
            gradients = self.gradient_bytes * min(2, load.projections)
            tiles = summed + gradients + self._backward(load, tile)
            spreading = summed + gradients + spread + load.rows * self.hidden_row_bytes
            consumed = 4 * (load.returned_top + load.slots + load.picks) // load.projections
            done = self._outputs(load) - 8 * load.returned_top + self._saved(load, grad)
            joining = summed + 4 * load.returned_top
            backward = max(backward, max(joining, tiles - consumed, spreading - done) - freed)
            alone = max(alone, joining + 4 * load.top, tiles, spreading)
            freed, summed = freed + done, spread + self.gradient_bytes
        return HeadBytes(
            outputs=outputs,
            forward=forward,
            output_gradients=outputs - 8 * sum(load.returned_top for load in loads),
            saved=sum(self._saved(load, grad) for load in loads) + hidden_rows * self.index_bytes,
            backward=backward,
            backward_alone=alone,
        )

    def _outputs(self, load: HeadWorkload) -> int:
        logits = load.logits_rows * self.logits_row_bytes
        return logits + 4 * (load.slots + load.entropies) + 12 * load.returned_top

    def _averages(self, load: HeadWorkload, grad: bool) -> bool:
        return self.averages and grad and not load.logits_rows

    def _saved(self, load: HeadWorkload, grad: bool) -> int:
        row = self.hidden_row_bytes
        if self._averages(load, grad):
            row = self.sum_row_bytes + bool(load.entropies) * row
        indices = load.rows + load.picks + 2 * load.entropies + load.returned_top // load.top_k
        return (
            load.rows * (row + 3 * self.sum_bytes)
            + load.picks * (self.sum_bytes + 4)
            + load.top * (self.sum_bytes + 8)
            + load.entropies * 4
            + indices * self.index_bytes
        )

    def _chunk(self, load: HeadWorkload, tile: int, *, backward: bool) -> int:
        rows = min(load.rows, self.chunk_rows)
        moments = self.workspaces[variant(backward, load.entropies > 0, load.top > 0)]
        chunk = max(fixed_bytes + rows * row_bytes for fixed_bytes, row_bytes in moments)
        return tile + chunk + self._indices(load)

    def _indices(self, load: HeadWorkload) -> int:
        return (2 * load.picks + load.rows + 1) * self.index_bytes

    def _chunk_picks(self, load: HeadWorkload) -> int:
        """A row that several requests score has more than its own, and may be in any chunk."""
        elsewhere = max(0, load.rows - self.chunk_rows)
        return max(0, load.picks - elsewhere * min(load.per_row, load.picks // max(1, load.rows)))

    def _forward(self, load: HeadWorkload, tile: int, grad: bool) -> int:
        """It scans the tiles, sorts the top-k, and hands each request its part."""
        outputs, saved = self._outputs(load), self._saved(load, grad)
        made = outputs if load.projections > 1 else load.logits_rows * self.logits_row_bytes
        rows = min(load.rows, self.chunk_rows)
        passing = max(
            self._chunk_picks(load) * self.locating_bytes,
            bool(load.top) * rows * load.top_k * self.selecting_bytes,
            (self.averages and grad) * min(rows, FEW_ROWS) * self.product_row_bytes,
        )
        taken = 0  # the projected rows, where they are not saved
        if self._averages(load, grad):
            passing += 2 * load.rows * self.sum_bytes
            taken = (not load.entropies) * load.rows * self.hidden_row_bytes
        scan = self._chunk(load, tile, backward=False) + passing - 4 * load.picks
        sort = 16 * (load.top + load.rows) + 8 * load.picks
        hand_out = 8 * (load.returned_top + load.slots + load.entropies) + 4 * load.top
        kept = saved if grad else 8 * (load.top + load.picks)
        return max(made + saved + taken + max(scan, sort), outputs + kept + hand_out)

    def _backward(self, load: HeadWorkload, tile: int) -> int:
        """A row's gradient is summed from the tiles or from its mean, and then rounded."""
        entries = max(load.picks, load.top)
        gathering = self.averages * min(entries, self.gathered_rows) * self.gathered_row_bytes
        passing = gathering + self._indices(load)
        if load.entropies or not self._averages(load, True):
            passing = max(passing, self._backward_tiles(load, tile))
        values = (4 * load.rows + load.top + load.picks) * self.sum_bytes
        peak = max(passing + values, load.rows * self.rounded_row_bytes)
        upstream = 4 * (load.top + load.picks)
        derivatives = (not self.logits_alone_are_linear) * entries * (self.sum_bytes + 2)
        preparing = values + 5 * load.rows * self.sum_bytes + derivatives + self._indices(load)
        return upstream + max(preparing, load.rows * self.sum_row_bytes + peak)

    def _backward_tiles(self, load: HeadWorkload, tile: int) -> int:
        rows = min(load.rows, self.chunk_rows)
        linear = self.logits_alone_are_linear and not (load.picks or load.top or load.entropies)
        entries = max(self._chunk_picks(load), bool(load.top) * rows * load.top_k)
        product = max(self.weight_product_bytes, min(rows, FEW_ROWS) * self.product_row_bytes)
        return (
            self._chunk(load, tile, backward=True)
            + (load.rows > rows) * self.later_chunks_bytes
            + (load.logits_rows > 0 and not linear) * rows * self.logits_chunk_row_bytes
            + max(product, entries * self.locating_bytes)
        )


def _loads(spec: Sequence[OutputSpec], shared: Sequence[int]) -> list[HeadWorkload]:
    """In the order of `read_outputs`. A row that the requests of a pool share is counted once."""
    loads = []
    for one in spec:
        if one.logits:
            rows, alone = len(one.returned), [one] * (one.pool is None)
            loads.append(_load(alone, 1, rows, len(alone) * rows * one.top_k, rows))
    rows_by_pool = {
        pool: _distinct((one.pooled_bits * (one.pool == pool) for one in spec), shared)
        for pool in {one.pool for one in spec if one.pool is not None}
    }
    if rows_by_pool:
        top = sum(top_k * rows for (_, top_k), rows in rows_by_pool.items())
        pooled = [one for one in spec if one.pool is not None]
        loads.append(_load(pooled, len(rows_by_pool), sum(rows_by_pool.values()), top, 0))
    return loads


def _load(
    spec: list[OutputSpec], projections: int, rows: int, top: int, logits_rows: int
) -> HeadWorkload:
    return HeadWorkload(
        projections=projections,
        rows=rows,
        picks=sum(one.picks for one in spec),
        slots=sum(one.sizes[1] for one in spec),
        entropies=sum(one.length for one in spec if one.entropy),
        top=top,
        returned_top=sum(one.top_k * len(one.returned) for one in spec),
        per_row=max((one.sizes[1] // one.length for one in spec), default=0),
        top_k=max([1, *(one.top_k for one in spec)]),
        logits_rows=logits_rows,
    )


def _distinct(positions: Iterable[int], shared: Sequence[int]) -> int:
    """The rows of a tree that any request needs. Each request's positions are a set of bits."""
    count = on_path = 0
    for needed, common in zip(positions, shared, strict=True):
        on_path &= (1 << common) - 1
        count += (needed & ~on_path).bit_count()
        on_path |= needed
    return count
