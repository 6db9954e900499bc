"""What the ranks agree on under DDP or FSDP2, and when.

This package lies above `execution`, and decides which items, forwards and backwards each rank runs.
`sharding` lies below `model`, and runs one such forward or backward under FSDP2. In reading order:

- `coordinator.py`: what a call asks of the other ranks, and the part that both engines share.
- `ddp.py`: each rank goes at its own pace, and the gradients are summed at the end.
- `fsdp2.py` and `fsdp2_backward.py`: all ranks run the same forwards and backwards together.
- `fsdp2_recovery.py`: how they get out of FSDP2's collectives when one of them fails.
- `rendezvous.py` and `rounds.py`: the messages by which all of these agree, and hear of failures.

The functions here make the coordinator for one call, by what the model is wrapped in.
"""

from collections.abc import Callable

from torch import nn

from trainer_rank.distributed.coordinator import Coordinator
from trainer_rank.distributed.ddp import (
    DDPCoordinator,
    DDPForward,
    DDPLoop,
    seems_to_need_gradients,
)
from trainer_rank.distributed.fsdp2 import FSDP2Coordinator, FSDP2Forward, FSDP2Generate, FSDP2Loop
from trainer_rank.sharding.fsdp2_state import is_unit
from trainer_rank.sharding.wrappers import unwrap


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
    return DDPForward(ddp, replicated, seems_to_need_gradients(inputs, no_grad))


def for_generate(model: nn.Module) -> Coordinator:
    """For one `generate()`. Under DDP each rank has all the weights, and samples alone."""
    module = unwrap(model).module
    return FSDP2Generate(module, replicated=False) if is_unit(module) else Coordinator()


def for_reduce(model: nn.Module) -> Coordinator:
    """For one `reduce()`."""
    module, ddp = unwrap(model)
    if is_unit(module):
        return FSDP2Coordinator(module, replicated=False)
    return Coordinator() if ddp is None else DDPCoordinator(ddp, replicated=False)
