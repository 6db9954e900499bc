"""Makes the several backwards of one batch look like a single one to gradient hooks.

The stock `Trainer` runs one backward for each batch, and hooks rely on that. A layer-wise optimizer
steps in a hook, and a hook that clamps gives another result for the parts than for their sum.

So, whatever they do, the hooks of parameters are silenced while the micro-batches run. The batch's
whole gradient is then sent through them once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.rank import TrainerRank
from trainer_rank.sharding.fsdp2_state import is_unit
from trainer_rank.utils import torch_internals
from trainer_rank.utils.patching import hook_tables, patched, silenced
from trainer_rank.utils.torch_internals import HookTable

_Gradients = dict[nn.Parameter, torch.Tensor]


def deferring_parameter_hooks(
    model: CausalLM, ddp: DistributedDataParallel | None, rank: TrainerRank, syncs: bool
) -> AbstractContextManager[None]:
    """Runs the parameters' hooks once, after the block, on the gradient that the block added.

    The block runs one loop of `rank`, with its loss divided by the number of processes. `syncs` is
    whether the stock backward would reduce this batch's gradient over them.
    """
    parameters = [p for p in model.parameters.values() if p.requires_grad]
    if is_unit(model.module):
        return _deferred_under_fsdp2(parameters, syncs)
    if ddp is not None:
        return _deferred_under_ddp(parameters, ddp, rank, syncs)
    return _deferred([p for p in parameters if _hook_tables(p)])


@contextmanager
def _deferred(hooked: Sequence[nn.Parameter], scale: int = 1) -> Iterator[None]:
    """Keeps the block's gradient apart from earlier ones, and gives the hooks `scale` times it."""
    # Earlier gradients wait on the host, so that a GPU never holds two for each parameter.
    earlier = {p: gradient.cpu() for p, gradient in _taken(hooked)}
    try:
        try:
            with silenced([table for p in hooked for table in _hook_tables(p)]):
                yield
        finally:
            added = dict(_taken(hooked))
        _send_through_hooks(added, earlier, scale)
    finally:
        for parameter, gradient in earlier.items():
            parameter.grad = gradient.to(parameter.device)


@contextmanager
def _deferred_under_ddp(
    parameters: Sequence[nn.Parameter], ddp: DistributedDataParallel, rank: TrainerRank, syncs: bool
) -> Iterator[None]:
    """Under DDP, a hook sees its own rank's gradient, before the ranks' are averaged.

    So hooked parameters are kept out of the loop's sum, and averaged here. A hook may exist on one
    rank only, as a logger's does, and then all the ranks treat that parameter alike.
    """
    hooked = _on_any_rank(rank, parameters, lambda p: bool(_hook_tables(p)))
    ignored, hooked_set = ddp.parameters_to_ignore, set(hooked)
    averaged = {name: p for name, p in ddp.module.named_parameters() if p in hooked_set}
    averaged = {name: p for name, p in averaged.items() if name not in ignored}
    world_size = dist.get_world_size(ddp.process_group)
    with (
        _deferred(hooked, scale=world_size),
        patched([(vars(ddp), "parameters_to_ignore", {*ignored, *averaged})]),
    ):
        yield
    if syncs and averaged:
        for p in _on_any_rank(rank, list(averaged.values()), lambda p: p.grad is not None):
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
            dist.all_reduce(p.grad.div_(world_size), group=ddp.process_group)


@contextmanager
def _deferred_under_fsdp2(parameters: Sequence[nn.Parameter], syncs: bool) -> Iterator[None]:
    """Under FSDP2, only post-accumulate hooks run, and only when a gradient has been reduced.

    Autograd never sees a sharded parameter, so FSDP2 calls those hooks itself, and so does this.
    """
    tables = {p: torch_internals.post_accumulate_hooks(p) for p in parameters}
    with silenced(list(tables.values())):
        yield
    if syncs:
        with torch.no_grad():
            for parameter in [p for p in reversed(parameters) if p.grad is not None]:
                for hook in list(tables[parameter].values()):
                    hook(parameter)


def _hook_tables(parameter: nn.Parameter) -> list[HookTable]:
    return hook_tables(parameter, get_gradient_edge(parameter).node)


def _taken(parameters: Sequence[nn.Parameter]) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
    """Takes each gradient off its parameter."""
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            parameter.grad = None
            yield parameter, gradient


def _send_through_hooks(added: _Gradients, earlier: _Gradients, scale: int) -> None:
    """Runs one backward that adds `added` to `earlier`, last layer first, and uses both up."""

    def gradient_of(parameter: nn.Parameter) -> torch.Tensor:
        if parameter in earlier:
            parameter.grad = earlier.pop(parameter).to(parameter.device)
        gradient = added.pop(parameter)
        return gradient if scale == 1 else gradient.mul_(scale)

    if added:
        torch.autograd.backward([_GivenGradient.apply(p, partial(gradient_of, p)) for p in added])


class _GivenGradient(torch.autograd.Function):
    """A scalar whose gradient for `parameter` is whatever `gradient()` returns.

    Nothing else holds that tensor, so autograd makes it `.grad` without a copy, and a hook that
    clears it frees its memory.
    """

    @staticmethod
    def forward(
        ctx: Any, parameter: nn.Parameter, gradient: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        ctx.gradient = gradient
        return torch.zeros((), device=parameter.device)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.gradient(), None


def _on_any_rank(
    rank: TrainerRank, parameters: Sequence[nn.Parameter], test: Callable[[nn.Parameter], bool]
) -> list[nn.Parameter]:
    """The parameters that pass `test` on at least one rank."""
    counts = rank.reduce(torch.tensor([test(p) for p in parameters], dtype=torch.int32))
    return [p for p, count in zip(parameters, counts.tolist(), strict=True) if count]
