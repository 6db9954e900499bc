"""A linear head's forward: one matmul and one pass of a kernel for each tile."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer_rank.head.kernels.reference import FLOAT16_GAIN, initial_state
from trainer_rank.head.matmul import add_over_vocabulary
from trainer_rank.head.protocol import HeadRequest, Transform
from trainer_rank.head.statistics import Statistics
from trainer_rank.head.tiles import Tiles, Tiling
from trainer_rank.utils.transfer import upload


class Projection(NamedTuple):
    """Everything about one projection except its tensors. Backward is given the same."""

    request: HeadRequest
    transform: Transform
    tiling: Tiling
    logits_dtype: torch.dtype
    saves_mean: bool  # see `LinearHead`

    @property
    def settings(self) -> tuple[float, float, float | None]:
        """The temperature, scale and softcap, in the order that the kernels take them."""
        return self.request.temperature, self.transform.scale, self.transform.softcap


class Summary(NamedTuple):
    """All that the forward keeps of the tiles. The outputs and backward are made from it."""

    state: Tensor  # each row's running softmax: see `reference.accumulate`
    target_logits: Tensor
    top_logits: Tensor
    top_tokens: Tensor
    mean: Tensor | None  # the gradient of each row's log-sum-exp, times the temperature

    def softmax(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's maximum, the log of its sum, and its entropy."""
        row_max, total, weighted = self.state.unbind(1)
        log_sum = total.log()
        return row_max, log_sum, log_sum - weighted / total

    def outputs(
        self, targets: "Targets", request: HeadRequest
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The fields of a `HeadResult`, except its logits and statistics.

        The maximum is subtracted first, which keeps a logprob precise and never above zero.
        """
        row_max, log_sum, entropy = self.softmax()
        rows, temperature = targets.rows, request.temperature
        logprobs = (self.target_logits - row_max[rows]) / temperature - log_sum[rows]
        top_logprobs = (self.top_logits - row_max[:, None]) / temperature - log_sum[:, None]
        entropy = entropy if request.entropy else entropy.new_empty(0)
        return logprobs.float(), top_logprobs.float(), self.top_tokens, entropy.float()


class Targets:
    """A projection's targets, on the device.

    The host keeps where each row's targets start, so it can cut out a chunk's without waiting.
    """

    def __init__(self, request: HeadRequest, row_count: int, device: torch.device) -> None:
        self._host_starts = np.searchsorted(request.target_rows, np.arange(row_count + 1))
        self._starts = upload(self._host_starts, device)
        self.rows = upload(request.target_rows, device)
        self.tokens = upload(request.target_tokens, device)

    def of(self, rows: slice, values: Tensor | None) -> tuple[Tensor | None, ...]:
        """The starts, tokens and `values` of the targets in `rows`, as the kernels take them."""
        span = slice(*self._host_starts[[rows.start, rows.stop]].tolist())
        if values is None or span.start == span.stop:
            return None, None, None
        return self._starts[rows.start : rows.stop + 1], self.tokens[span], values[span]


def top_of(rows: slice, tokens: Tensor, values: Tensor | None) -> tuple[Tensor | None, ...]:
    """The top-k tokens and `values` of `rows`, as the kernels take them."""
    if values is None or not values.shape[1]:
        return None, None
    return tokens[rows], values[rows]


def scan(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, projection: Projection
) -> tuple[Summary, Tensor, Statistics]:
    """Walks the tiles once. Returns their summary, whose top-k is not yet sorted, the logits, which
    are empty unless they were asked for, and the statistics."""
    request, transform, tiling, logits_dtype, saves_mean = projection
    count, kernels = len(hidden), tiling.kernels_on(hidden.device)
    state = initial_state(count, hidden.device, tiling.sum_dtype)
    target_logits = state.new_zeros(len(targets.rows))
    top = state.new_empty(count, request.top_k)
    top_tokens = state.new_empty(count, request.top_k, dtype=torch.int64)
    logits = state.new_empty((count, len(weight)) if request.logits else 0, dtype=logits_dtype)
    mean = state.new_empty(hidden.shape) if saves_mean else None
    statistics = Statistics.zeros(request.statistics, count, state.device, state.dtype)
    gain = FLOAT16_GAIN if tiling.operand_dtype == torch.float16 else 1.0

    tiles = Tiles(tiling, hidden, weight, bias, request.child_rows)
    for columns, weight_part, bias_part in tiles.weight_parts():
        for rows, hidden_part in tiles.hidden_parts():
            tile = tiles.raw_logits(hidden_part, weight_part)
            mean_part = None if mean is None else mean[rows]
            noted = *targets.of(rows, target_logits), *top_of(rows, top_tokens, top), mean_part
            settings = *projection.settings, bias_part, columns.start
            kernels.accumulate(tile, state[rows], *settings, *noted, gain, *statistics.of(rows))
            if mean_part is not None:
                add_over_vocabulary(mean_part, tile, weight_part, first=columns.start == 0)
            if request.logits:
                logits[rows, columns] = tile
    if mean is not None:
        mean.mul_((transform.scale / gain) / state[:, 1:2])
    statistics.finish_sums(state[:, 1], request.temperature, len(weight))
    return Summary(state, target_logits, top, top_tokens, mean), logits, statistics
