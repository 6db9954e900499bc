"""The head's memory. The head is ours, so this is counted and not probed."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainer_rank.requests import Wanted

# Indices and float32 temporaries for each target slot or top-k entry, and for each projected row.
_SAVED_PER_ENTRY = 20
_PASSING_PER_ENTRY = 36
_SAVED_PER_ROW = 36
_PASSING_PER_ROW = 32


@dataclass(frozen=True)
class HeadBytes:
    outputs: int
    saved: int  # kept for backward, besides the outputs
    forward: int  # taken for a moment, above the outputs and what is saved
    backward: int  # likewise, and above the outputs' gradients


@dataclass(frozen=True)
class HeadCost:
    hidden_row_bytes: int
    gradient_row_bytes: int  # a hidden row's gradient while it is being summed
    logits_row_bytes: int
    chunk_rows: int
    chunk_row_bytes: int
    logits_chunk_row_bytes: int  # more in backward, when logits are returned
    fixed_bytes: int
    gradient_bytes: int
    chunk_saved_bytes: int = 0
    entropy_chunk_row_bytes: int = 0

    def of(self, wanted: Sequence[Wanted], packed_rows: int) -> HeadBytes:
        """An upper bound for `read_outputs` on a child of `packed_rows` rows."""
        outputs = picks = entries = logits = hidden_rows = own_rows = own_projections = 0
        pooled_rows: dict[object, int] = {}
        for one in wanted:
            length, slots, scored, returned, top_k = one.sizes
            picks += slots
            entries += slots + one.entropy * length + top_k * length
            hidden_rows += one.hidden_states * returned
            logits += one.logits * returned * self.logits_row_bytes
            outputs += 4 * (slots + one.entropy * length) + 12 * top_k * returned
            own_rows += one.logits * returned
            own_projections += one.logits
            if rows := min(length, scored + (returned if top_k else 0)):
                pool = one.temperature, top_k
                pooled_rows[pool] = min(packed_rows, pooled_rows.get(pool, 0) + rows)
        rows = own_rows + sum(pooled_rows.values())
        projections = own_projections + len(pooled_rows)
        hidden = hidden_rows * self.hidden_row_bytes
        chunk_rows = min(rows, packed_rows, self.chunk_rows)
        chunk = self.fixed_bytes + chunk_rows * self.chunk_row_bytes
        chunk += any(one.entropy for one in wanted) * chunk_rows * self.entropy_chunk_row_bytes
        passing = entries * _PASSING_PER_ENTRY + rows * _PASSING_PER_ROW
        # Backward makes the projected rows' gradient, spreads it over the child's rows, and adds
        # that to the sum of the other projections'.
        projected = min(rows, packed_rows) * self.gradient_row_bytes
        spread = packed_rows * self.hidden_row_bytes
        several = projections + bool(hidden) > 1
        chunk_back = chunk + bool(logits) * chunk_rows * self.logits_chunk_row_bytes
        backward = projected + passing + hidden + max(chunk_back, spread) + several * spread
        return HeadBytes(
            outputs=outputs + logits + hidden,
            saved=rows * (self.hidden_row_bytes + _SAVED_PER_ROW)
            + (entries + hidden_rows) * _SAVED_PER_ENTRY
            + (rows // self.chunk_rows + projections) * self.chunk_saved_bytes,
            forward=max(chunk + picks * _PASSING_PER_ENTRY, passing + hidden),
            backward=backward + self.gradient_bytes * (1 + (projections > 1)),
        )
