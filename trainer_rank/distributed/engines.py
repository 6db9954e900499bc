"""The coordinator that a model's engine calls for."""

from torch import nn

from trainer_rank.distributed.coordinator import Coordinator
from trainer_rank.distributed.replicas import ReplicatedForward, ReplicatedLoop
from trainer_rank.execution.wrappers import unwrap


def for_loop(module: nn.Module, replicated: bool) -> Coordinator:
    ddp = unwrap(module).ddp
    return Coordinator() if ddp is None else ReplicatedLoop(ddp, replicated)


def for_forward(module: nn.Module, replicated: bool, grad: bool) -> Coordinator:
    ddp = unwrap(module).ddp
    return Coordinator() if ddp is None else ReplicatedForward(ddp, replicated, grad)
