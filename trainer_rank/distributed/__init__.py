"""Chooses a call's coordinator, by what the model is wrapped in."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from trainer_rank.distributed.coordinator import Coordinator
from trainer_rank.distributed.ddp import DDPCoordinator, DDPForward, DDPLoop
from trainer_rank.distributed.fsdp2 import FSDP2Coordinator, FSDP2Forward, FSDP2Loop
from trainer_rank.inputs import ForwardInput
from trainer_rank.sharding.fsdp2_state import is_unit
from trainer_rank.sharding.protocol import unwrap


def for_loop(
    model: nn.Module, replicated: bool, join_forward: Callable[[Coordinator], object]
) -> Coordinator:
    """For one `forward_micro_batches()`. `FSDP2Loop` explains `join_forward`."""
    module, ddp = unwrap(model)
    if is_unit(module):
        return FSDP2Loop(module, replicated, join_forward)
    return Coordinator() if ddp is None else DDPLoop(ddp, replicated)


def for_forward(model: nn.Module, replicated: bool, inputs: object, no_grad: object) -> Coordinator:
    """For one `forward(inputs, no_grad=no_grad)`, whose arguments have not been checked yet."""
    module, ddp = unwrap(model)
    if is_unit(module):
        return FSDP2Forward(module, replicated)
    if ddp is None:
        return Coordinator()
    return DDPForward(ddp, replicated, _seems_to_need_gradients(inputs, no_grad))


def for_reduce(model: nn.Module) -> Coordinator:
    module, ddp = unwrap(model)
    if is_unit(module):
        return FSDP2Coordinator(module, replicated=False)
    return Coordinator() if ddp is None else DDPCoordinator(ddp, replicated=False)


def _seems_to_need_gradients(inputs: object, no_grad: object) -> bool:
    """Goes by the requests that can be seen without raising, and without using up an iterator."""

    def grad(flag: object, default: bool) -> bool:
        return not flag if isinstance(flag, int | np.bool_) else default

    default = grad(no_grad, torch.is_grad_enabled())
    modes: list[bool] = []
    waiting, visited = [inputs], set()
    while waiting:
        one = waiting.pop()
        if isinstance(one, ForwardInput):
            modes.append(grad(one.no_grad, default))
        elif isinstance(one, list | tuple) and id(one) not in visited:  # a list may contain itself
            visited.add(id(one))
            waiting += one
    return any(modes) if modes else default
