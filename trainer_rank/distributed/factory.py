"""Chooses a call's coordinator, by what the model is wrapped in."""

from collections.abc import Callable

from torch import nn

from trainer_rank.distributed.coordinator import Coordinator
from trainer_rank.distributed.ddp import DDPForward, DDPLoop
from trainer_rank.distributed.fsdp2 import FSDP2Forward, FSDP2Loop
from trainer_rank.sharding.fsdp2_state import is_unit
from trainer_rank.sharding.wrappers import unwrap


def for_loop(
    model: nn.Module, replicated: bool, join_forward: Callable[[Coordinator], object]
) -> Coordinator:
    """For one `forward_micro_batches()`. `FSDP2Loop` explains `join_forward`."""
    module, ddp, _ = unwrap(model)
    if is_unit(module):
        return FSDP2Loop(module, replicated, join_forward)
    return Coordinator() if ddp is None else DDPLoop(ddp, replicated)


def for_forward(model: nn.Module, replicated: bool, grad: bool) -> Coordinator:
    """For one `forward()` or `reduce()`. `grad` says whether it will compute gradients."""
    module, ddp, _ = unwrap(model)
    if is_unit(module):
        return FSDP2Forward(module, replicated)
    return Coordinator() if ddp is None else DDPForward(ddp, replicated, grad)
