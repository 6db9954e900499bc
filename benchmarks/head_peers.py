"""Other ways to each row's target logprob. A peer that is not installed is named and left out."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Method = Callable[[Tensor, Tensor, Tensor], Tensor]  # of hidden, weight and targets


def eager(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy((hidden @ weight.T).float(), targets, reduction="none")


def checkpointed(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    rows = 512 if hidden.is_cpu else 2048
    parts = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.cat([checkpoint(eager, h, weight, t, use_reentrant=False) for h, t in parts])


def linear_cross_entropy(**options: int | None) -> Method:
    chunked = torch.nn.LinearCrossEntropyOptions(**options)
    return lambda *operands: -F.linear_cross_entropy(*operands, reduction="none", options=chunked)


def trl() -> Method:
    """With the tile that TRL's trainers give it, and none of its optional outputs."""
    from trl.kernels import ChunkedLogProbFunction

    def method(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        settings = 1.0, 32768, None, 1.0, ()
        return ChunkedLogProbFunction.apply(hidden, weight, None, targets, *settings)[0]

    return method


def liger() -> Method:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss(reduction="none", accum_dtype=torch.float32)
    return lambda hidden, weight, targets: -loss(weight, hidden, targets)


def liger_per_token() -> Method:
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import (
        LigerFusedLinearScaledCrossEntropyFunction as Function,
    )

    return lambda *operands: -Function.apply(*operands)


# Making one raises if it is not installed.
PEERS: dict[str, Callable[[], Method]] = {
    "eager": lambda: eager,
    "compiled": lambda: torch.compile(eager, dynamic=False),
    "checkpointed": lambda: checkpointed,
    "linear_cross_entropy": linear_cross_entropy,
    "linear_cross_entropy_512": partial(
        linear_cross_entropy, batch_chunk_size=512, chunking_method=None
    ),
    "trl": trl,
    "liger": liger,
    "liger_per_token": liger_per_token,
}
