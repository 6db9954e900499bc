"""Lets the CPU take the path that the head takes on a GPU: 16-bit tiles, with float32 sums."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trainer_rank.head import reference

KERNELS = {"compiled": torch.ops.trainer_rank, "plain": reference}
aten = torch.ops.aten


def untracked(*shape):
    """In NumPy's memory, which no tracker sees: a GPU has these values only in registers."""
    return torch.from_numpy(np.empty(shape, np.float32))


def widened(tensor):
    return untracked(*tensor.shape).copy_(tensor) if tensor.itemsize == 2 else tensor


class AsCuda(TorchDispatchMode):
    """Multiplies and sums 16-bit tensors as a GPU does."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten.mm.out:
            result = torch.mm(*map(widened, args), out=untracked(*kwargs["out"].shape))
            return kwargs["out"].copy_(result)
        if func in (aten.addmm.out, aten.addmm.dtype_out):
            assert args[1].dtype == args[2].dtype
            assert kwargs["out"].dtype == (args[3] if len(args) > 3 else args[1].dtype)
            total, left, right = map(widened, args[:3])
            return kwargs["out"].copy_(total.addmm_(left, right, beta=kwargs.get("beta", 1)))
        if func is aten.sum.dim_IntList and kwargs.get("dtype") == torch.float32:
            return func(widened(args[0]), *args[1:], **kwargs)
        if func is aten.index_add.default:  # autograd works in place, except under a mode
            return args[0].index_add_(*args[1:], **kwargs)
        return func(*args, **kwargs)
