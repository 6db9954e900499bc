"""The memory of a head that is somebody else's module. Its chunks' workspaces are measured."""

from trainer_rank.head.cost import HeadCost, HeadWorkload


class ModuleHeadCost(HeadCost):
    """It saves its rows alone, and a chunk has whole rows, so nothing has to be located."""

    def _saved(self, load: HeadWorkload, grad: bool) -> int:
        indices = load.rows + load.picks + 2 * load.entropies + load.returned_top // load.top_k
        scattered = 4 * (load.picks + load.entropies)
        return load.rows * self.hidden_row_bytes + scattered + indices * self.index_bytes

    def _forward(self, load: HeadWorkload, tile: int, grad: bool) -> int:
        outputs, saved = self._outputs(load), self._saved(load, grad)
        logits = load.logits_rows * self.logits_row_bytes
        made = outputs if load.projections > 1 else logits
        answer = 12 * load.top + 4 * bool(load.entropies) * load.rows
        # The answer is allocated after the first chunk, when its type is known.
        earlier = (made + answer) * (load.rows > self.chunk_rows or load.projections > 1)
        chunk = self._chunk(load, tile, backward=False) + self._chunk_top_bytes(load)
        hand_out = 8 * (load.returned_top + load.slots + load.entropies) + answer
        return max(saved + earlier + chunk, outputs + grad * saved + hand_out)

    def _backward(self, load: HeadWorkload, tile: int) -> int:
        rows = min(load.rows, self.chunk_rows)
        return (
            self._chunk(load, tile, backward=True)
            - (load.rows == rows) * self.gradient_bytes  # a lone chunk's gradient is the sum
            + (load.logits_rows > 0) * rows * self.logits_chunk_row_bytes
            + (load.rows - rows) * self.hidden_row_bytes
            + self._chunk_top_bytes(load)
            + 4 * (load.top + load.picks + load.entropies)
        )

    def _chunk_top_bytes(self, load: HeadWorkload) -> int:
        """Top-k is chosen after a copy of the logits is freed, and before an entropy's peak."""
        rows = min(load.rows, self.chunk_rows)
        freed = (not load.entropies) * rows * self.logits_row_bytes
        return max(0, 12 * min(load.top, rows * load.top_k) - freed)
