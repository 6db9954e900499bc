"""A linear head's forward: one product and one pass for each tile."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer_rank.head.kernels.reference import initial_state
from trainer_rank.head.matmul import add_over_vocabulary
from trainer_rank.head.protocol import HeadRequest, Transform
from trainer_rank.head.tiles import Tiles, Tiling
from trainer_rank.requests import Ints


class Projection(NamedTuple):
    """All of one projection but its tensors."""

    query: HeadRequest
    transform: Transform
    tiling: Tiling
    logits_dtype: torch.dtype
    averages: bool  # the forward adds up a mean of the weight, and backward needs no tile

    @property
    def settings(self) -> tuple[float, float, float | None]:
        return self.query.temperature, self.transform.scale, self.transform.softcap


class Scan(NamedTuple):
    """What the forward keeps of the tiles. The picked and top values are logits."""

    state: Tensor
    picked: Tensor
    top: Tensor
    top_tokens: Tensor
    mean: Tensor | None  # the gradient of each row's log-sum-exp, times the temperature

    def statistics(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's maximum, the log of its sum, and its entropy."""
        row_max, total, weighted = self.state.unbind(1)
        log_sum = total.log()
        return row_max, log_sum, log_sum - weighted / total

    def outputs(self, picks: "Picks", query: HeadRequest) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """An `HeadResult` but for its logits. The maximum is taken off first: a logprob is then
        precise, and never above zero."""
        row_max, log_sum, entropy = self.statistics()
        logprobs = (self.picked - row_max[picks.rows]) / query.temperature - log_sum[picks.rows]
        top_logprobs = (self.top - row_max[:, None]) / query.temperature - log_sum[:, None]
        entropy = entropy if query.entropy else entropy.new_empty(0)
        return logprobs.float(), top_logprobs.float(), self.top_tokens, entropy.float()


class Picks:
    """A query's picks on the device. The host knows which of them a chunk of rows has."""

    def __init__(self, query: HeadRequest, row_count: int, device: torch.device) -> None:
        def on_device(indices: Ints) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(indices)).to(device, non_blocking=True)

        self._host_starts = np.searchsorted(query.pick_rows, np.arange(row_count + 1))
        self._starts = on_device(self._host_starts)
        self.rows, self.tokens = on_device(query.pick_rows), on_device(query.pick_tokens)

    def of(self, rows: slice, values: Tensor | None) -> tuple[Tensor | None, ...]:
        """As the kernels take them."""
        span = slice(*self._host_starts[[rows.start, rows.stop]].tolist())
        if values is None or span.start == span.stop:
            return None, None, None
        return self._starts[rows.start : rows.stop + 1], self.tokens[span], values[span]


def top_of(rows: slice, tokens: Tensor, values: Tensor | None) -> tuple[Tensor | None, ...]:
    if values is None or not values.shape[1]:
        return None, None
    return tokens[rows], values[rows]


def scan(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, picks: Picks, projection: Projection
) -> tuple[Scan, Tensor]:
    """Also returns all the logits, if they are asked for. The top is in no order."""
    query, transform, tiling, logits_dtype, averages = projection
    count, kernels = len(hidden), tiling.kernels_on(hidden.device)
    state = initial_state(count, hidden.device, tiling.sum_dtype)
    picked = state.new_zeros(len(picks.rows))
    top = state.new_empty(count, query.top_k)
    top_tokens = state.new_empty(count, query.top_k, dtype=torch.int64)
    logits = state.new_empty((count, len(weight)) if query.logits else 0, dtype=logits_dtype)
    mean = state.new_empty(hidden.shape) if averages else None
    # The tail of a softmax is below float16's range. A power of two leaves the rounding alone.
    gain = 2.0**14 if tiling.product_dtype == torch.float16 else 1.0

    tiles = Tiles(tiling, hidden, weight, bias, query.child_rows)
    for columns, weight_part, bias_part in tiles.weight_parts():
        for rows, hidden_part in tiles.hidden_parts():
            tile = tiles.products(hidden_part, weight_part)
            mean_part = None if mean is None else mean[rows]
            noted = *picks.of(rows, picked), *top_of(rows, top_tokens, top), mean_part
            settings = *projection.settings, bias_part, columns.start
            kernels.accumulate(tile, state[rows], *settings, *noted, gain)
            if mean_part is not None:
                add_over_vocabulary(mean_part, tile, weight_part, first=columns.start == 0)
            if query.logits:
                logits[rows, columns] = tile
    if mean is not None:
        mean.mul_((transform.scale / gain) / state[:, 1:2])
    return Scan(state, picked, top, top_tokens, mean), logits
