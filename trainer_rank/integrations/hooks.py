"""Makes the several backwards of one batch look like a single one to the user's gradient hooks.

The stock `Trainer` runs one backward for each batch, and hooks rely on that. A layer-wise optimizer
steps in a hook, and a hook that clamps gives another result for the parts than for their sum. So,
whatever they do, the hooks of parameters are silenced while the micro-batches run. The batch's
whole gradient is then sent through them once.

A module's hooks cannot wait, because the gradient of an activation exists only during its own
backward. They run for each micro-batch, which gives the stock result only if they are linear, as
the self-check makes sure, and if they do not step.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.execution.guards import WeightGuard
from trainer_rank.integrations.batch import raising_on_every_rank
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.users_code import has_backward_hooks
from trainer_rank.rank import TrainerRank
from trainer_rank.sharding.fsdp2_state import is_unit
from trainer_rank.sharding.wrappers import unwrap
from trainer_rank.utils import torch_internals
from trainer_rank.utils.patching import hook_tables, patched, silenced
from trainer_rank.utils.torch_internals import HookTable

_Gradients = dict[nn.Parameter, torch.Tensor]


@contextmanager
def guarding_hooks(model: nn.Module, rank: TrainerRank, syncs: bool) -> Iterator[bool]:
    """Runs the parameters' hooks once, after the block, and refuses a step inside it. The block
    runs one loop of `rank`, and is told whether there are any such hooks.

    `syncs` is whether the stock backward would reduce the gradient over the processes.
    """
    causal_lm, ddp = CausalLM(model), unwrap(model).ddp
    parameters = [p for p in causal_lm.parameters.values() if p.requires_grad]
    if is_unit(causal_lm.module):
        deferred = _deferred_under_fsdp2(parameters, syncs)
    elif ddp is not None:
        deferred = _deferred_under_ddp(parameters, ddp, rank, syncs)
    else:
        deferred = _deferred([p for p in parameters if _hook_tables(p)])
    with deferred as has_hooks, _refusing_steps(causal_lm, rank):
        yield has_hooks


def left_out_of_sums(
    ddp: DistributedDataParallel, parameters: Iterable[nn.Parameter]
) -> AbstractContextManager[None]:
    """A loop that begins inside the block does not sum these parameters' gradients."""
    chosen = set(parameters)
    names = {name for name, p in ddp.module.named_parameters() if p in chosen}
    return patched([(vars(ddp), "parameters_to_ignore", {*ddp.parameters_to_ignore, *names})])


@contextmanager
def _refusing_steps(model: CausalLM, rank: TrainerRank) -> Iterator[None]:
    """Watches the backwards in the block, and raises before the Trainer's optimizer can step.

    An optimizer that steps inside the block is stopped before it does. A hook that writes to the
    weights by hand can be noticed only afterwards.
    """
    trained = {name: p for name, p in model.parameters.items() if p.requires_grad}
    trained_set = set(trained.values())

    def refuse_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if any(p in trained_set for group in optimizer.param_groups for p in group["params"]):
            raise _stepped(f"{type(optimizer).__name__} was about to step")

    guard = WeightGuard(trained if has_backward_hooks(model.modules) else {})
    with register_optimizer_step_pre_hook(refuse_step):
        yield
    with raising_on_every_rank(rank):
        guard.excuse_writes_so_far()
        name = guard.first_changed()
        if name is not None:
            raise _stepped(f"{name} was changed")


def _stepped(found: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"{found} in the middle of a batch. trainer_rank runs a backward for each micro-batch, "
        "so that step would use only a part of the gradient. Step in a hook from the parameter's "
        "register_post_accumulate_grad_hook(), which runs once for each batch."
    )


@contextmanager
def _deferred(hooked: Sequence[nn.Parameter], scale: int = 1) -> Iterator[bool]:
    """Keeps the block's gradient apart from earlier ones, and gives the hooks `scale` times it."""
    # Earlier gradients wait on the host, so that a GPU never holds two for each parameter.
    earlier = {p: gradient.cpu() for p, gradient in _taken(hooked)}
    try:
        try:
            with silenced([table for p in hooked for table in _hook_tables(p)]):
                yield bool(hooked)
        finally:
            added = dict(_taken(hooked))
        _send_through_hooks(added, earlier, scale)
    finally:
        for parameter, gradient in earlier.items():
            parameter.grad = gradient.to(parameter.device)


@contextmanager
def _deferred_under_ddp(
    parameters: Sequence[nn.Parameter], ddp: DistributedDataParallel, rank: TrainerRank, syncs: bool
) -> Iterator[bool]:
    """Under DDP, a hook sees its own rank's gradient, before the ranks' are averaged.

    So hooked parameters are kept out of the loop's sum, and averaged here. A hook may exist on one
    rank only, as a logger's does, and then all the ranks treat that parameter alike.
    """
    hooked = _on_any_rank(rank, parameters, lambda p: bool(_hook_tables(p)))
    ignored, hooked_set = ddp.parameters_to_ignore, set(hooked)
    named = ddp.module.named_parameters()
    averaged = [p for name, p in named if p in hooked_set and name not in ignored]
    world_size = dist.get_world_size(ddp.process_group)
    with _deferred(hooked, scale=world_size if syncs else 1), left_out_of_sums(ddp, hooked):
        yield bool(hooked)
    if syncs and averaged:
        for p in _on_any_rank(rank, averaged, lambda p: p.grad is not None):
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
            dist.all_reduce(p.grad.div_(world_size), group=ddp.process_group)


@contextmanager
def _deferred_under_fsdp2(parameters: Sequence[nn.Parameter], syncs: bool) -> Iterator[bool]:
    """Under FSDP2, only post-accumulate hooks run, and only when a gradient has been reduced.

    Autograd never sees a sharded parameter, so FSDP2 calls those hooks itself, and so does this.
    """
    tables = {p: torch_internals.post_accumulate_hooks(p) for p in parameters}
    with silenced(list(tables.values())):
        yield any(tables.values())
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
        gradient = parameter.grad
        if gradient is not None:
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
