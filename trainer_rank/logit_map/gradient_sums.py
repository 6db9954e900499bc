"""Adds up the gradients that all the tiles give to a head's trained weights."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer_rank.head.matmul import add_matmul, operand_dtype
from trainer_rank.utils.patching import Args, Interceptor, Kwargs
from trainer_rank.utils.precision import backward_without_autocast, matmul_dtype, sum_dtype
from trainer_rank.utils.sizes import spans
from trainer_rank.utils.torch_internals import map_leaves

# A weight that has to change type is converted in parts, within both of these limits.
_PART_ELEMENTS = {"cpu": 2**18, "cuda": 2**25}
_PART_TOKENS = 8192


class GradientSums(Interceptor):
    """Inside its block, the gradient of each of the `trained` tensors goes to a float32 sum.

    Left to itself, autograd would allocate a new `[V, H]` gradient for every tile, and add those
    up in the weight's own type, which may have 16 bits. So each use of a trained tensor is replaced
    by one whose backward adds to the sum, and `F.linear` by a matmul that does so in place. After
    the last tile, autograd gets each sum once.

    The head stays a black box. A use that this mode cannot see gets its gradient the ordinary way.
    """

    def __init__(self, trained: Iterable[Tensor]) -> None:
        super().__init__()
        self._sums = {id(tensor): _Sum(tensor) for tensor in trained}
        self._handles: dict[int, Tensor] = {}

    @property
    def nbytes(self) -> int:
        """What backward will allocate for the tensors that the head has used so far."""
        return sum(self._sums[key].nbytes for key in self._handles)

    def begin_backward(self, scale: float) -> None:
        """Starts sums that will be multiplied by `scale`. A trial's backward comes before this is
        first called, and adds nothing."""
        for gradient_sum in self._sums.values():
            gradient_sum.active, gradient_sum.scale, gradient_sum.total = True, scale, None

    def call(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if func is F.linear and not kwargs and self._improves_on_linear(*args[:2]):
            return self._linear(*args)
        if self._sums and getattr(func, "__name__", "") != "__set__":
            args, kwargs = map_leaves(self._redirected, (args, kwargs))
        return func(*args, **kwargs)

    def _improves_on_linear(self, rows: Tensor, weight: Tensor) -> bool:
        """It does for a trained weight, and for one that autocast would copy whole."""
        dtype = matmul_dtype(rows)
        ordinary = type(weight) is nn.Parameter and rows.ndim == weight.ndim == 2
        if not ordinary or matmul_dtype(weight) != dtype:
            return False
        return id(weight) in self._sums or (weight.dtype != dtype and not weight.requires_grad)

    def _linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        dtype = matmul_dtype(rows)
        if bias is not None:
            bias = self._redirected(bias).to(dtype)
        operands = rows.to(dtype), bias, self._handle(weight), weight.detach()
        result: Tensor = _Linear.apply(*operands, self._sums.get(id(weight)))
        return result

    def _redirected(self, value: Any) -> Any:
        handle = self._handle(value)
        return value if handle is None else _Use.apply(handle, self._sums[id(value)])

    def _handle(self, value: object) -> Tensor | None:
        """An empty tensor that stands for a trained one in the graph. Every use depends on it, so
        backward reaches it only when the sum is complete."""
        key = id(value)
        if key not in self._sums or not torch.is_grad_enabled():
            return None
        if key not in self._handles:
            self._handles[key] = _Total.apply(value, self._sums[key])
        return self._handles[key]


class _Sum:
    """The gradient of one tensor, while the tiles are adding to it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.scale = tensor, 1.0
        self.dtype = sum_dtype(tensor.dtype)
        self.active = False
        self.total: Tensor | None = None

    @property
    def nbytes(self) -> int:
        rounded_copy = 0 if self.tensor.dtype == self.dtype else self.tensor.nbytes
        return self.tensor.numel() * self.dtype.itemsize + rounded_copy

    def buffer(self) -> Tensor | None:
        if self.active and self.total is None:
            self.total = self.tensor.new_zeros(self.tensor.shape, dtype=self.dtype)
        return self.total


class _Total(torch.autograd.Function):
    """Makes a tensor's handle. Its backward hands the finished sum to autograd."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradient_sum: _Sum) -> Tensor:
        ctx.sum, ctx.device = gradient_sum, tensor.device
        return tensor.new_empty(0)

    @staticmethod
    @backward_without_autocast
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        total, ctx.sum.total = ctx.sum.total, None
        if total is not None and ctx.sum.scale != 1:
            total.mul_(ctx.sum.scale)
        return total, None


class _Use(torch.autograd.Function):
    """Returns the trained tensor itself. Its backward adds to the sum."""

    @staticmethod
    def forward(ctx: Any, handle: Tensor, gradient_sum: _Sum) -> Tensor:
        ctx.sum, ctx.device = gradient_sum, handle.device
        return gradient_sum.tensor.detach()

    @staticmethod
    @backward_without_autocast
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        if (total := ctx.sum.buffer()) is not None:
            total.add_(gradient)
        return None, None


class _Linear(torch.autograd.Function):
    """`F.linear(rows, weight.to(rows.dtype), bias)`, with no temporary of the weight's size."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        bias: Tensor | None,
        handle: Tensor | None,
        weight: Tensor,
        gradient_sum: _Sum | None,
    ) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.sum, ctx.device = gradient_sum, rows.device
        if weight.dtype == rows.dtype:
            return F.linear(rows, weight, bias)
        result = rows.new_empty(len(rows), len(weight))
        for part in _parts(weight):
            part_bias = None if bias is None else bias[part]
            result[:, part] = F.linear(rows, weight[part].to(rows.dtype), part_bias)
        return result

    @staticmethod
    @backward_without_autocast
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        needs_rows, needs_bias = ctx.needs_input_grad[:2]
        dtype = operand_dtype(rows.device, rows.dtype)
        rows_gradient = rows.new_zeros(rows.shape, dtype=sum_dtype(dtype)) if needs_rows else None
        total = None if ctx.sum is None else ctx.sum.buffer()
        operand = rows.to(dtype)
        parts = [slice(None)] if weight.dtype == rows.dtype == dtype else _parts(weight)
        for part in parts:
            columns = gradient[:, part].to(dtype)
            if rows_gradient is not None:
                add_matmul(
                    rows_gradient, columns, weight[part].to(rows.dtype).to(dtype), first=False
                )
            if total is not None:
                add_matmul(total[part], columns.T, operand, first=False)
        return rows_gradient, gradient.sum(0) if needs_bias else None, None, None, None


def _parts(weight: Tensor) -> Iterable[slice]:
    tokens = _PART_ELEMENTS[weight.device.type] // max(1, weight.shape[1])
    return spans(len(weight), max(1, min(tokens, _PART_TOKENS)))
