"""The size of what a model's layers carry from chunk to chunk, as the self-check measured it."""

from typing import NamedTuple

from trainer_rank.planning.chunks import Chunk


class StateSize(NamedTuple):
    """What one layer hands on: keys and values for each row, or a recurrent state for each exit."""

    nbytes: int
    gradient_bytes: int
    per_row: bool
    window: int | None  # the positions that a row sees, with its own

    def count(self, chunk: Chunk) -> int:
        """How many times over `chunk` hands this on."""
        return len(chunk.kept(self.window) if self.per_row else chunk.exits)
