"""Attention to the later rows of an image, in models whose images attend both ways.

A row of such a *block* sees all that a causal row sees, and also the rest of its block. With the
block reversed, that rest is causal too: for the block `a b c d`, the queries `c b a` attend
causally to the keys `d c b`. So it takes one more call of the same fused kernel, and no mask. Its
result is merged by log-sum-exp.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from trainer_rank.attention.backend import QKV, Attended, Backend, Scoring, merge_into
from trainer_rank.attention.layout import FLOAT32_BYTES, AttentionCall, TreeMask, pack
from trainer_rank.utils.device import upload


class TwoWayPlan:
    """The call for all the blocks of one mask, which serves every layer with that mask."""

    def __init__(self, mask: TreeMask, backend: Backend) -> None:
        reversed_rows = [np.arange(block.stop - 2, block.start - 1, -1) for block in mask.two_way]
        self._queries = upload(np.concatenate(reversed_rows), mask.device)
        self._keys = self._queries + 1
        layout = pack(reversed_rows, [0] * len(reversed_rows))
        self._plan = backend.plan(TreeMask(layout, lambda _b, _h, q, k: k <= q, mask.device))

    @classmethod
    def of(cls, mask: TreeMask, backend: Backend) -> "TwoWayPlan | None":
        if mask.two_way and backend not in mask.two_way_plans:
            mask.two_way_plans[backend] = cls(mask, backend)
        return mask.two_way_plans.get(backend)

    def add_to(self, result: Attended, qkv: QKV, scoring: Scoring) -> None:
        """Turns the `result` over the earlier keys into that over all keys."""
        found = self._plan.forward(self._gathered(qkv), _other_draws(scoring))
        out, log_sum = self._of_queries(result)
        result.log_sum.index_copy_(1, self._queries, merge_into(out, log_sum, found))
        result.out.index_copy_(0, self._queries, out)

    def add_gradients(
        self, totals: Sequence[Tensor], grad: Tensor, qkv: QKV, merged: Attended, scoring: Scoring
    ) -> None:
        operands = (
            grad.index_select(0, self._queries),
            self._gathered(qkv),
            self._of_queries(merged),
        )
        parts = self._plan.backward(*operands, _other_draws(scoring))
        del operands
        for total, rows, part in zip(totals, self._rows, parts, strict=True):
            total.index_add_(0, rows, part.to(total.dtype))

    @property
    def _rows(self) -> QKV:
        return self._queries, self._keys, self._keys

    def _gathered(self, qkv: QKV) -> QKV:
        q, k, v = (x.index_select(0, rows) for x, rows in zip(qkv, self._rows, strict=True))
        return q, k, v

    def _of_queries(self, result: Attended) -> Attended:
        out, log_sum = result
        return Attended(out.index_select(0, self._queries), log_sum.index_select(1, self._queries))


def _other_draws(scoring: Scoring) -> Scoring:
    return scoring._replace(seed=scoring.seed + 1)


def two_way_bytes(call: AttentionCall, backend: Backend, block_rows: int, rows: int) -> int:
    """The temporaries of a `TwoWayPlan` whose blocks have so many of a child's `rows`."""
    outputs = call.heads * call.value_width
    operands = call.heads * call.width + call.key_heads * (call.width + call.value_width)
    own = backend.carried_bytes(call, block_rows, block_rows, whole=True)
    if call.backward:
        gathered = (operands + 2 * outputs) * call.itemsize + call.heads * FLOAT32_BYTES
        return own + block_rows * (gathered + operands * call.sum_itemsize)
    widened = rows * outputs * call.sum_itemsize if call.is_16_bit else 0
    return own + widened + block_rows * (operands * call.itemsize + 2 * outputs * call.sum_itemsize)
