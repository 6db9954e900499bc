"""A linear head, tiled over rows and vocabulary.

Backward projects each tile again, unless the head is frozen. A row's gradient is then made of a few
rows of the weight and of their mean under the row's softmax, which the forward can add up.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer_rank.head import backward as gradients
from trainer_rank.head.cost import HeadCost, Workspaces, variant
from trainer_rank.head.forward import Picks, Projection, Scan, scan
from trainer_rank.head.kernels import reference as reference_kernels
from trainer_rank.head.protocol import HeadRequest, HeadResult, Transform
from trainer_rank.head.tiles import Tiling, bytes_per_logit, padded
from trainer_rank.utils.precision import backward_without_autocast, matmul_dtype, no_autocast


@dataclass(frozen=True, eq=False)
class LinearHead:
    """Equals `log_softmax(transform.apply(F.linear(hidden, weight, bias)) / temperature)`."""

    weight: Tensor
    bias: Tensor | None
    transform: Transform
    tiling: Tiling | None = None  # None suits the device

    def __post_init__(self) -> None:
        if self.weight.is_cuda:  # a GPU's first-use checks, before anything measures a projection
            self._tiling(self.weight)

    def project(self, hidden: Tensor, query: HeadRequest) -> HeadResult:
        projection = self.projection(hidden, query)
        with no_autocast(hidden.device):
            return HeadResult(*_Project.apply(hidden, self.weight, self.bias, projection))

    def projection(self, hidden: Tensor, query: HeadRequest) -> Projection:
        tiling, dtype = self._tiling(hidden), matmul_dtype(hidden)
        averages = torch.is_grad_enabled() and hidden.requires_grad and not query.logits
        averages = averages and self._can_average(tiling, dtype)
        return Projection(query, self.transform, tiling, dtype, averages)

    def cost(self, hidden: Tensor, measured: Workspaces) -> HeadCost:
        tiling, logits_dtype = self._tiling(hidden), matmul_dtype(hidden)
        weight, bias, kernels = self.weight, self.bias, tiling.kernels_on(hidden.device)
        vocabulary, width = weight.shape
        columns, plain = min(tiling.columns, vocabulary), kernels is reference_kernels
        wide, product = tiling.sum_dtype.itemsize, tiling.product_dtype.itemsize

        # What `Tiles` holds besides the tile, and the sums of the parameters' gradients.
        converted = weight.dtype != tiling.product_dtype
        copies = columns * (converted * width * product + (bias is not None) * wide)
        row_bytes = (hidden.dtype != tiling.product_dtype) * width * product + plain * 8 * wide
        weight_sum = weight.requires_grad * columns * width * wide
        sums = tiling.sums_apart(weight, 1) * weight_sum
        later_sums = tiling.sums_apart(weight, tiling.rows + 1) * weight_sum - sums
        if bias is not None and bias.requires_grad:
            sums += (columns + (bias.dtype != tiling.sum_dtype) * vocabulary) * wide
        # A gathered row of the weight is in two types at a time, at most.
        gathered = [weight.element_size(), *[product] * converted, *[wide] * (product != wide)]
        gathered_bytes = max(map(sum, itertools.pairwise([*gathered, 0])))

        return HeadCost(
            hidden_row_bytes=width * hidden.element_size(),
            logits_row_bytes=vocabulary * logits_dtype.itemsize,
            sum_row_bytes=width * wide,
            gradient_bytes=sum(p.nbytes for p in self._trained()),
            index_bytes=0 if hidden.is_cpu else 8,
            chunk_rows=tiling.rows,
            tile_row_bytes=padded(columns) * bytes_per_logit(tiling.product_dtype, kernels),
            workspaces={
                variant(backward, *outputs): [(copies + backward * sums, row_bytes)]
                for backward, *outputs in itertools.product((False, True), repeat=3)
            },
            product_row_bytes=(hidden.is_cpu and product == wide) * width * wide,
            logits_chunk_row_bytes=(logits_dtype != tiling.product_dtype) * columns * product,
            logits_alone_are_linear=self.transform.softcap is None,
            sum_bytes=wide,
            averages=self._can_average(tiling, logits_dtype),
            locating_bytes=plain * (20 + 2 * wide),
            selecting_bytes=plain * (40 + 4 * wide),
            later_chunks_bytes=later_sums,
            rounded_row_bytes=(hidden.dtype != tiling.sum_dtype) * width * hidden.element_size(),
            gathered_rows=tiling.gathered_rows,
            gathered_row_bytes=width * gathered_bytes + 8,
        )

    def _trained(self) -> list[Tensor]:
        return [p for p in (self.weight, self.bias) if p is not None and p.requires_grad]

    def _can_average(self, tiling: Tiling, logits_dtype: torch.dtype) -> bool:
        """A mean that outweighed a row's logits would make memory fall when they are asked for."""
        vocabulary, width = self.weight.shape
        small = width * tiling.sum_dtype.itemsize <= vocabulary * logits_dtype.itemsize
        return small and not self._trained()

    def _tiling(self, hidden: Tensor) -> Tiling:
        return self.tiling or Tiling.for_device(hidden.device, matmul_dtype(hidden))


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, projection: Projection
    ) -> tuple[Tensor, ...]:
        query = projection.query
        picks = Picks(query, len(hidden), hidden.device)
        kept, logits = scan(hidden, weight, bias, picks, projection)
        top, order = kept.top.sort(descending=True)
        kept = kept._replace(top=top)
        kept = kept._replace(top_tokens=kept.top_tokens.gather(1, order))
        # An entropy is mostly only logged. If it gets a gradient, the tiles are needed after all.
        needs_rows = query.entropy or not projection.averages
        ctx.save_for_backward(hidden if needs_rows else None, weight, bias, *kept)
        ctx.projection, ctx.device = projection, hidden.device
        ctx.mark_non_differentiable(kept.top_tokens)
        ctx.set_materialize_grads(False)
        return *kept.outputs(picks, query), logits

    @staticmethod
    @backward_without_autocast
    def backward(
        ctx: Any,
        picked: Tensor | None,
        top: Tensor | None,
        _: None,
        entropy: Tensor | None,
        logits: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, *saved = ctx.saved_tensors
        projection, kept = ctx.projection, Scan(*saved)
        query, tiling = projection.query, projection.tiling
        upstream = gradients.Upstream(
            picked, top, entropy if query.entropy else None, logits if query.logits else None
        )
        if kept.mean is not None and upstream.entropy is None:
            gradient = gradients.softmax_gradient(kept, upstream, projection, tiling.product_dtype)
            return gradients.from_mean(kept.mean, weight, gradient, tiling), None, None, None
        gradient = gradients.softmax_gradient(kept, upstream, projection, tiling.sum_dtype)
        operands = hidden, weight, bias, ctx.needs_input_grad[:3]
        return *gradients.from_tiles(*operands, gradient, upstream, projection), None
