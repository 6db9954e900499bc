"""A linear head, tiled over rows and vocabulary.

Backward projects each tile again, unless the head is frozen. A row's gradient is then made of a few
rows of the weight and of their mean under the row's softmax, which the forward can add up.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from trainer_rank.head.cost import HeadCost, Workspaces, variant
from trainer_rank.head.kernels import has_native_kernels, initial_state, kernels_for
from trainer_rank.head.protocol import Answer, Query, Transform
from trainer_rank.head.tiles import TileBuffer, Tiling, spans
from trainer_rank.precision import backward_without_autocast, matmul_dtype, no_autocast


@dataclass(frozen=True, eq=False)
class LinearHead:
    """Equals `log_softmax(transform.apply(F.linear(hidden, weight, bias)) / temperature)`."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    transform: Transform
    tiling: Tiling | None = None  # None suits the device

    def project(self, hidden: torch.Tensor, query: Query) -> Answer:
        averages = torch.is_grad_enabled() and hidden.requires_grad and not query.logits
        averages = averages and self._can_average(hidden)
        settings = (query, self.transform, self._tiling(hidden), matmul_dtype(hidden), averages)
        with no_autocast(hidden.device):
            return Answer(*_Projection.apply(hidden, self.weight, self.bias, *settings))

    def cost(self, hidden: torch.Tensor, measured: Workspaces) -> HeadCost:
        tiling = self._tiling(hidden)
        vocabulary, width = self.weight.shape
        columns = min(tiling.columns, vocabulary)
        wide, product = tiling.sum_dtype.itemsize, tiling.product_dtype.itemsize
        # The tile, the temporaries of PyTorch's kernels, and a narrow copy for the products.
        tiles = 1 if has_native_kernels(hidden.device, tiling.sum_dtype) else 3
        tile_row = columns * (tiles * wide + (product != wide) * product)
        weight_copy = (self.weight.dtype != tiling.product_dtype) * columns * width * product
        row_copy = (hidden.dtype != tiling.product_dtype) * width * product
        weight_sum = self.weight.requires_grad * columns * width
        widened = (self.weight.dtype != tiling.sum_dtype) * weight_sum * wide
        trained = [p for p in (self.weight, self.bias) if p is not None and p.requires_grad]
        logits_dtype = matmul_dtype(hidden)
        return HeadCost(
            hidden_row_bytes=width * hidden.element_size(),
            logits_row_bytes=vocabulary * logits_dtype.itemsize,
            sum_row_bytes=width * wide,
            gradient_bytes=sum(p.nbytes for p in trained),
            index_bytes=0 if hidden.is_cpu else 8,
            chunk_rows=tiling.rows,
            tile_row_bytes=tile_row,
            workspaces={
                variant(backward, *outputs): [(weight_copy + backward * widened, row_copy)]
                for backward, *outputs in itertools.product((False, True), repeat=3)
            },
            weight_product_bytes=weight_sum * product,
            product_row_bytes=width * product,
            logits_chunk_row_bytes=(logits_dtype != tiling.sum_dtype) * columns * wide,
            logits_alone_are_linear=self.transform.softcap is None,
            sum_bytes=wide,
            averages=self._can_average(hidden),
        )

    def _can_average(self, hidden: torch.Tensor) -> bool:
        """A confident row's gradient is a small difference from the mean: 16 bits would lose it."""
        tiling = self._tiling(hidden)
        frozen = not any(p is not None and p.requires_grad for p in (self.weight, self.bias))
        wide = self.weight.dtype == tiling.product_dtype == tiling.sum_dtype
        return frozen and wide and self.transform.softcap is None

    def _tiling(self, hidden: torch.Tensor) -> Tiling:
        return self.tiling or Tiling.for_device(hidden.device, matmul_dtype(hidden))


class _Entries:
    """(row, token) entries of the logits, sorted by row, and located without a host round trip."""

    def __init__(self, rows: torch.Tensor, tokens: torch.Tensor, row_starts: np.ndarray) -> None:
        self.rows, self.tokens, self._row_starts = rows, tokens, row_starts

    def within(self, rows: slice, columns: slice) -> tuple[slice, torch.Tensor, torch.Tensor]:
        """For the entries of `rows`: their span, offsets into the tile, and which lie inside it."""
        span = slice(self._row_starts[rows.start], self._row_starts[rows.stop])
        width = columns.stop - columns.start
        column = self.tokens[span] - columns.start
        inside = (column >= 0) & (column < width)
        offsets = column.clamp_(0, width - 1).add_(self.rows[span] - rows.start, alpha=width)
        return span, offsets, inside

    def weighted_sums(self, weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """For each row, the sum over its entries of `value * weight[token]`."""
        starts = torch.from_numpy(self._row_starts[:-1]).to(weight.device)
        return F.embedding_bag(self.tokens, weight, starts, mode="sum", per_sample_weights=values)


def _picks(query: Query, row_count: int, device: torch.device) -> _Entries:
    return _Entries(
        torch.from_numpy(query.pick_rows).to(device),
        torch.from_numpy(query.pick_tokens).to(device),
        np.searchsorted(query.pick_rows, np.arange(row_count + 1)),
    )


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        query: Query,
        transform: Transform,
        tiling: Tiling,
        logits_dtype: torch.dtype,
        averages: bool,
    ) -> tuple[torch.Tensor, ...]:
        picks = _picks(query, len(hidden), hidden.device)
        mean = weight.new_zeros(hidden.shape) if averages else None
        state, picked, top, top_tokens, logits = _scan(
            hidden, weight, bias, picks, query, transform, tiling, logits_dtype, mean
        )
        top, order = top.sort(descending=True)
        top_tokens = top_tokens.gather(1, order)
        # An entropy is mostly only logged. If it gets a gradient, the tiles are needed after all.
        kept = hidden if query.entropy or not averages else None
        ctx.save_for_backward(kept, weight, bias, state, picked, top, top_tokens, mean)
        ctx.settings, ctx.device = (query, transform, tiling), hidden.device
        ctx.mark_non_differentiable(top_tokens)
        ctx.set_materialize_grads(False)

        # The maximum is taken off first: a logprob is then precise, and never above zero.
        row_max, log_sum, entropy = _statistics(state)
        logprobs = (picked - row_max[picks.rows]) / query.temperature - log_sum[picks.rows]
        top_logprobs = (top - row_max[:, None]) / query.temperature - log_sum[:, None]
        entropy = entropy if query.entropy else entropy.new_empty(0)
        return logprobs.float(), top_logprobs.float(), top_tokens, entropy.float(), logits

    @staticmethod
    @backward_without_autocast
    def backward(
        ctx: Any,
        grad_picked: torch.Tensor | None,
        grad_top: torch.Tensor | None,
        _: None,
        grad_entropy: torch.Tensor | None,
        grad_logits: torch.Tensor | None,
    ) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, bias, state, picked, top, top_tokens, mean = ctx.saved_tensors
        query, transform, tiling = ctx.settings
        count, vocabulary, device = len(state), len(weight), ctx.device
        kernels = kernels_for(device, tiling.sum_dtype)

        chosen = []  # entries, their logits, and their logprobs' gradients
        if grad_picked is not None:
            chosen.append((_picks(query, count, device), picked, grad_picked))
        if grad_top is not None:
            top_rows = torch.arange(count, device=device).repeat_interleave(query.top_k)
            entries = _Entries(top_rows, top_tokens.flatten(), np.arange(count + 1) * query.top_k)
            chosen.append((entries, top.flatten(), grad_top.flatten()))
        coefficients, sparse = _softmax_gradient(state, chosen, grad_entropy, query, transform)
        if mean is not None and grad_entropy is None:
            through_rows = mean * coefficients[:, 2:3]
            for entries, values in sparse if count else ():
                through_rows += entries.weighted_sums(weight, values)
            return through_rows, *[None] * 7
        reprojects = bool(chosen) or grad_entropy is not None or transform.softcap is not None

        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_hidden = state.new_zeros(hidden.shape) if needs_hidden else None
        grad_weight = weight.new_zeros(weight.shape) if needs_weight else None
        grad_bias = state.new_zeros(vocabulary) if needs_bias else None

        buffer = TileBuffer(tiling, hidden, query.child_rows, vocabulary)
        for columns in spans(vocabulary if count else 0, tiling.columns):
            weight_part = weight[columns].to(tiling.product_dtype)
            bias_part = None if bias is None else bias[columns]
            total = None if grad_weight is None else grad_weight[columns].to(tiling.sum_dtype)
            for rows in spans(count, tiling.rows):
                hidden_part = hidden[rows].to(tiling.product_dtype)
                direct = None if grad_logits is None else grad_logits[rows, columns]
                if reprojects or direct is None:
                    tile = buffer.logits(hidden_part, weight_part, bias_part, transform)
                    if direct is not None and (direct.dtype != tile.dtype or direct.stride(1) != 1):
                        direct = torch.empty_like(tile).copy_(direct)
                    settings = query.temperature, transform.scale, transform.softcap
                    kernels.differentiate(tile, coefficients[rows], direct, *settings)
                    del direct
                else:
                    tile = buffer.tile(*direct.shape).copy_(direct).mul_(transform.scale)
                for entries, values in sparse:
                    span, offsets, inside = entries.within(rows, columns)
                    tile.view(-1).index_add_(0, offsets, values[span] * inside)
                    del offsets, inside
                if grad_bias is not None:
                    grad_bias[columns] += tile.sum(0)
                operand = buffer.as_operand(tile)
                # Not addmm_: for few rows, BLAS adds the whole vocabulary to the running sum term
                # by term, and rounds most of it away. The sums are wide, whatever the products are.
                if grad_hidden is not None:
                    grad_hidden[rows].add_(operand @ weight_part)
                if total is not None:
                    total.add_(operand.T @ hidden_part)
                del hidden_part
            if grad_weight is not None and total is not None and total.dtype != weight.dtype:
                grad_weight[columns] = total
            del weight_part, total
        return grad_hidden, grad_weight, grad_bias, *[None] * 5


def _scan(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    picks: _Entries,
    query: Query,
    transform: Transform,
    tiling: Tiling,
    logits_dtype: torch.dtype,
    mean: torch.Tensor | None,
) -> tuple[torch.Tensor, ...]:
    """Each row's softmax state, the picked and top logits, the top tokens, and all logits. It fills
    `mean` with `scale * softmax @ weight`."""
    count, vocabulary = len(hidden), len(weight)
    device, dtype = hidden.device, tiling.sum_dtype
    kernels = kernels_for(device, dtype)
    state = initial_state(count, device, dtype)
    picked = state.new_zeros(len(picks.rows))
    top = state.new_empty(count, query.top_k)
    top_tokens = state.new_empty(count, query.top_k, dtype=torch.int64)
    logits = state.new_empty((count, vocabulary) if query.logits else 0, dtype=logits_dtype)

    buffer = TileBuffer(tiling, hidden, query.child_rows, vocabulary)
    for columns in spans(vocabulary if count else 0, tiling.columns):
        weight_part = weight[columns].to(tiling.product_dtype)
        bias_part = None if bias is None else bias[columns]
        for rows in spans(count, tiling.rows):
            hidden_part = hidden[rows].to(tiling.product_dtype)
            tile = buffer.logits(hidden_part, weight_part, bias_part, transform)
            old_max = None if mean is None else state[rows, :1].clone()
            kernels.accumulate(tile, state[rows], query.temperature)
            if len(picked):
                span, offsets, inside = picks.within(rows, columns)
                picked[span] = torch.where(inside, tile.take(offsets), picked[span])
                del offsets, inside
            if query.top_k:
                kernels.select_top(tile, columns.start, top[rows], top_tokens[rows])
            if query.logits:
                logits[rows, columns] = tile
            if mean is not None and old_max is not None:
                new_max = state[rows, :1]
                unnormalised = F.pad(new_max, (0, 3))
                unnormalised[:, 2] = 1
                kernels.differentiate(
                    tile, unnormalised, None, query.temperature, transform.scale, None
                )
                shrink = old_max.sub_(new_max).div_(query.temperature).exp_()
                torch.addcmul(tile @ weight_part, mean[rows], shrink, out=mean[rows])
            del hidden_part
        del weight_part
    if mean is not None:
        mean /= state[:, 1:2]
    return state, picked, top, top_tokens, logits


def _statistics(state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each row's maximum, the log of its sum, and its entropy."""
    row_max, total, weighted = state.unbind(1)
    log_sum = total.log()
    return row_max, log_sum, log_sum - weighted / total


def _softmax_gradient(
    state: torch.Tensor,
    chosen: list[tuple[_Entries, torch.Tensor, torch.Tensor]],
    grad_entropy: torch.Tensor | None,
    query: Query,
    transform: Transform,
) -> tuple[torch.Tensor, list[tuple[_Entries, torch.Tensor]]]:
    """The products' gradient in two parts: `differentiate`'s coefficients, and a few entries."""
    row_max, log_sum, entropy = _statistics(state)
    slope = torch.zeros_like(entropy) if grad_entropy is None else grad_entropy / -query.temperature
    constant = slope * entropy
    sparse = []
    for entries, logits, gradient in chosen:
        values = gradient.to(state.dtype) / query.temperature
        constant.index_add_(0, entries.rows, values, alpha=-1)
        if transform.softcap is not None:
            values *= 1 - (logits / transform.softcap).square()
        sparse.append((entries, values.mul_(transform.scale)))
    return torch.stack([row_max, log_sum, constant, slope], 1), sparse
