"""What has to outlive a call, kept in one object for each process group."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch.distributed as dist
from torch import nn

from trainer_rank.distributed.fsdp2_backward import DeferredBackward
from trainer_rank.distributed.fsdp2_peers import EarlierCalls
from trainer_rank.distributed.rendezvous import Rendezvous


@dataclass(frozen=True)
class GroupState:
    """The state of one set of ranks, which all their models and `TrainerRank`s have in common.

    A coordinator lasts for one call, but a backward can come after its call has returned, and two
    `TrainerRank`s can train one model. Nothing here keeps a model or a graph alive.
    """

    rendezvous: Rendezvous
    # The models whose collectives have all been run once.
    warmed_up: WeakSet[nn.Module] = field(default_factory=WeakSet)
    # DDP: the models whose gradients are still each rank's own part of a sum.
    unsummed: WeakSet[nn.Module] = field(default_factory=WeakSet)
    # DDP: for each model, the id of the latest backward that will sum its gradients when it ends.
    summing_backward: WeakKeyDictionary[nn.Module, int] = field(default_factory=WeakKeyDictionary)
    # FSDP2: the graphs that await a backward, by the rendezvous round in which their forwards
    # began. That number is the same on every rank.
    deferred: WeakValueDictionary[int, DeferredBackward] = field(
        default_factory=WeakValueDictionary
    )
    # FSDP2: for each model, the collectives that its next passes are expected to make.
    earlier_calls: WeakKeyDictionary[nn.Module, EarlierCalls] = field(
        default_factory=WeakKeyDictionary
    )


# By the default process group first, so that `destroy_process_group()` lets the states go.
_states: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], GroupState]]
_states = WeakKeyDictionary()


def group_state(ranks: Sequence[int]) -> GroupState:
    """The state of these global ranks, which is made on first use."""
    assert dist.group.WORLD is not None
    known, key = _states.setdefault(dist.group.WORLD, {}), tuple(sorted(ranks))
    if key not in known:
        known[key] = GroupState(Rendezvous(key))
    return known[key]
