"""The coordinator that a model's engine calls for."""

from collections.abc import Callable

from torch import nn

from trainer_rank.distributed.coordinator import Coordinator
from trainer_rank.distributed.replicas import ReplicatedForward, ReplicatedLoop
from trainer_rank.distributed.shards import ShardedForward, ShardedLoop
from trainer_rank.execution.units import is_unit
from trainer_rank.execution.wrappers import unwrap


def for_loop(
    model: nn.Module, replicated: bool, join_forward: Callable[[Coordinator], object]
) -> Coordinator:
    module, ddp, _ = unwrap(model)
    if is_unit(module):
        return ShardedLoop(module, replicated, join_forward)
    return Coordinator() if ddp is None else ReplicatedLoop(ddp, replicated)


def for_forward(model: nn.Module, replicated: bool, grad: bool) -> Coordinator:
    module, ddp, _ = unwrap(model)
    if is_unit(module):
        return ShardedForward(module, replicated)
    return Coordinator() if ddp is None else ReplicatedForward(ddp, replicated, grad)
