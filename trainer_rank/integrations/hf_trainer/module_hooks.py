"""Refuses a batch in which a module's backward hook does something that depends on the split.

A parameter's hooks can wait for the batch's whole gradient. A module's cannot, because the gradient
of an activation exists only during its own backward. So they run for each micro-batch, which gives
the stock result only if they are linear in the gradient and do not step.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.execution.weight_guard import WeightGuard
from trainer_rank.integrations.hf_trainer.refusals import raising_on_every_rank
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.rank import TrainerRank
from trainer_rank.utils.patching import patched
from trainer_rank.utils.torch_internals import backward_hook_tables

_FACTOR = 256  # a power of two, so that multiplying by it rounds nothing
_TOLERANCE = 0.01

_Gradients = Sequence[torch.Tensor | None]


@contextmanager
def checking_module_hooks(model: CausalLM, rank: TrainerRank) -> Iterator[None]:
    """Watches the backwards in the block, and raises before the Trainer's optimizer can step.

    An optimizer that steps inside the block is stopped before it does. A hook that writes to the
    weights by hand can be noticed only afterwards.
    """
    trained = {name: p for name, p in model.parameters.items() if p.requires_grad}
    trained_set = set(trained.values())

    def refuse_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if any(p in trained_set for group in optimizer.param_groups for p in group["params"]):
            raise _stepped(f"{type(optimizer).__name__} was about to step")

    patches = [
        (table, key, _CheckedHook(hook, name, model.device))
        for name, module in model.module.named_modules()
        for table in backward_hook_tables(module)
        for key, hook in table.items()
    ]
    guard = WeightGuard(trained if patches else {})
    with patched(patches), register_optimizer_step_pre_hook(refuse_step):
        yield
    with raising_on_every_rank(rank):
        guard.excuse_writes_so_far()
        if (name := guard.first_changed()) is not None:
            raise _stepped(f"{name} was changed")
        for _, _, hook in patches:
            hook.raise_if_not_linear()


class _CheckedHook:
    """Calls a backward hook. If it replaces the gradients, calls it again on a multiple of them.

    A linear hook then returns that multiple of its first result. The finding stays on the device
    until it is asked for, so that the backward never waits.
    """

    def __init__(self, hook: Callable[..., Any], module_name: str, device: torch.device) -> None:
        self._hook, self._module_name = hook, module_name
        self._not_linear = torch.zeros((), dtype=torch.bool, device=device)

    def __call__(self, module: nn.Module, *gradients: _Gradients) -> _Gradients | None:
        result: _Gradients | None = self._hook(module, *gradients)
        if result is None or list(map(id, result)) == list(map(id, gradients[0])):
            return result
        scaled = [tuple(g if g is None else g * _FACTOR for g in group) for group in gradients]
        second = self._hook(module, *scaled)
        for one, multiple in zip(result, scaled[0] if second is None else second, strict=True):
            if one is not None and multiple is not None:
                error = (multiple / _FACTOR - one).norm(dtype=torch.float32)
                allowed = _TOLERANCE * one.norm(dtype=torch.float32)
                self._not_linear |= error.isfinite() & (error > allowed)  # float16 may overflow
        return result

    def raise_if_not_linear(self) -> None:
        if self._not_linear:
            raise TrainerRankRuntimeSupportError(
                f"A backward hook on {self._module_name or 'the model'} is not linear in the "
                "gradient, as clamping and clipping are not. trainer_rank runs it for each "
                "micro-batch, which gives another update. Use the stock Trainer to keep it. Hooks "
                "on parameters, and max_grad_norm, do see the whole batch's gradient."
            )


def _stepped(found: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"{found} in the middle of a batch. trainer_rank runs a backward for each micro-batch, "
        "so that step would use only a part of the gradient. Step in a hook from the parameter's "
        "register_post_accumulate_grad_hook(), which runs once for each batch."
    )
