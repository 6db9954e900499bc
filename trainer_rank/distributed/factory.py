"""The coordinator that a model's engine calls for."""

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
    module, ddp, _ = unwrap(model)
    if is_unit(module):
        return FSDP2Loop(module, replicated, join_forward)
    return Coordinator() if ddp is None else DDPLoop(ddp, replicated)


def for_forward(model: nn.Module, replicated: bool, grad: bool) -> Coordinator:
    module, ddp, _ = unwrap(model)
    if is_unit(module):
        return FSDP2Forward(module, replicated)
    return Coordinator() if ddp is None else DDPForward(ddp, replicated, grad)
