"""A chunk's attention to the keys that earlier chunks have handed on.

They are read one block at a time, and each block's result is merged by log-sum-exp. So however long
the request is, the device needs room for only one block, and for the next while it arrives.
Each block takes a call, so a request's launches grow with the square of its chunks.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from trainer_rank.attention.backend import (
    QKV,
    Attended,
    AttentionPlan,
    Backend,
    Scoring,
    VisibleKeys,
    merge_into,
)
from trainer_rank.attention.layout import TreeMask
from trainer_rank.carry.carry import ChunkCarry, NotChunkableError
from trainer_rank.utils.device import upload


class _CarriedBlock(NamedTuple):
    """The rows that see some of one earlier chunk's keys, and those keys among the stored ones."""

    chunk: int
    rows: slice
    keys: slice
    plan: AttentionPlan


class CarriedPlan:
    """How a chunk meets the other chunks, for all the layers that have one mask and back end."""

    def __init__(self, carry: ChunkCarry, mask: TreeMask, backend: Backend) -> None:
        self.carry, self.window, self._device = carry, mask.window_size, mask.device
        chunk, layout = carry.chunk, mask.layout
        assert layout.starts is not None
        assert layout.positions is not None
        first, self._piece_rows = mask.first_positions, layout.rows[chunk.handed_on]
        if self.window and (layout.positions - first >= self.window).any():
            raise NotChunkableError("its mask rule sees further back than its window")

        self.blocks: list[_CarriedBlock] = []
        plans: dict[bytes, AttentionPlan] = {}  # most blocks are seen alike: whole, by every row
        for ancestor, leaves_at in chunk.path(self.window):
            stored = ancestor.kept(self.window)
            low, high = np.maximum(first, stored.start), np.minimum(layout.starts, leaves_at)
            seeing = np.flatnonzero(low < high)
            if not len(seeing):
                continue
            rows = slice(int(seeing[0]), int(seeing[-1]) + 1)
            start, stop = int(low[seeing].min()), int(high[seeing].max())
            visible = VisibleKeys(low[rows] - start, high[rows] - start)
            name = np.stack(visible).tobytes()
            if name not in plans:
                plans[name] = backend.plan_carried(visible, mask.device)
            keys = slice(start - stored.start, stop - stored.start)
            self.blocks.append(_CarriedBlock(ancestor.index, rows, keys, plans[name]))

    @cached_property
    def kept_rows(self) -> Tensor:
        """The rows whose keys later chunks read."""
        chunk = self.carry.chunk
        positions = np.asarray(chunk.kept(self.window))
        return upload(self._piece_rows[positions - chunk.kept().start], self._device)


@dataclass(frozen=True, eq=False)
class CarriedAttention:
    """One layer's part in a `CarriedPlan`. `layer` names its state in the store."""

    plan: CarriedPlan
    layer: Hashable

    @classmethod
    def of(cls, mask: TreeMask, backend: Backend, layer: Hashable) -> Self | None:
        """It is None unless the mask is a chunk's."""
        carry = mask.layout.carry
        if carry is None:
            return None
        if backend not in mask.carried_plans:
            mask.carried_plans[backend] = CarriedPlan(carry, mask, backend)
        return cls(mask.carried_plans[backend], layer)

    def hand_on(self, qkv: QKV) -> Tensor | None:
        """Hands this chunk's keys on. Returns the link that the layer's attention has to take."""
        _, k, v = qkv
        plan, carry = self.plan, self.plan.carry
        if carry.chunk.kept(plan.window):
            kept = [tensor.index_select(0, plan.kept_rows) for tensor in (k, v)]
            carry.hand_on_keys(self.layer, plan.window, kept)
        # This chunk's own keys do not tell: its rows may all have passed through frozen experts.
        for block in plan.blocks:
            if any(carry.state.requires_grad((block.chunk, self.layer))):
                return carry.link
        return None

    def add_blocks(self, result: Attended, q: Tensor, scoring: Scoring) -> None:
        """Turns the `result` over the chunk's own keys into that over all keys."""
        out, log_sum = result
        for block, k, v in self._fetched(with_sums=False):
            operands = q[block.rows], k[block.keys], v[block.keys]
            found = block.plan.forward(operands, _for_block(scoring, block))
            log_sum[:, block.rows] = merge_into(out[block.rows], log_sum[:, block.rows], found)
            del k, v, operands, found

    def add_gradients(
        self,
        grad_q: Tensor,
        grad: Tensor,
        q: Tensor,
        result: Attended,
        scoring: Scoring,
        *,
        trains_keys: bool,
    ) -> None:
        """Adds each block's part to `grad_q`, and to the gradients of its keys and values."""
        state = self.plan.carry.state
        state.join_backward()
        for block, k, v in self._fetched(with_sums=trains_keys):
            rows, keys, key = block.rows, block.keys, (block.chunk, self.layer)
            merged = Attended(result.out[rows], result.log_sum[:, rows])
            of_q, of_k, of_v = block.plan.backward(
                grad[rows], (q[rows], k[keys], v[keys]), merged, _for_block(scoring, block)
            )
            grad_q[rows] += of_q
            if trains_keys:
                sums = state.sums(key, (k, v))
                sums[0][keys] += of_k
                sums[1][keys] += of_v
                state.put_sums(key, sums)
                del sums
            del k, v, of_q, of_k, of_v

    def _fetched(self, *, with_sums: bool) -> Iterator[tuple[_CarriedBlock, Tensor, Tensor]]:
        """Each block with its keys and values, while those of the next are on their way."""
        state, blocks = self.plan.carry.state, self.plan.blocks
        for index, block in enumerate(blocks):
            k, v = state.get((block.chunk, self.layer))
            if with_sums:
                state.prefetch_sums((block.chunk, self.layer))
            if index + 1 < len(blocks):
                state.prefetch((blocks[index + 1].chunk, self.layer))
            yield block, k, v
            del k, v


def _for_block(scoring: Scoring, block: _CarriedBlock) -> Scoring:
    """Each block needs a dropout of its own."""
    return scoring._replace(seed=scoring.seed + 1 + block.chunk) if scoring.dropout else scoring
