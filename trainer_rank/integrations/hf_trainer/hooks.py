"""Keeps the user's gradient hooks right, although a batch has several backwards.

A parameter's hooks can wait for the batch's whole gradient (`parameter_hooks.py`). A module's
cannot, because the gradient of an activation exists only during its own backward. So they run for
each micro-batch, which gives the stock result only if they are linear, as the self-check makes
sure, and if they do not step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.execution.guards import WeightGuard
from trainer_rank.integrations.hf_trainer.parameter_hooks import deferring_parameter_hooks
from trainer_rank.integrations.hf_trainer.refusals import raising_on_every_rank
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.users_code import has_backward_hooks
from trainer_rank.rank import TrainerRank
from trainer_rank.sharding.protocol import unwrap


@contextmanager
def guarding_hooks(model: nn.Module, rank: TrainerRank, accelerator: Any) -> Iterator[None]:
    """Around one batch's backwards, defers the parameters' hooks and refuses a step."""
    state = accelerator.gradient_state
    syncs = state.sync_gradients or state.plugin_kwargs.get("sync_each_batch", False)
    causal_lm = CausalLM(model)
    with (
        deferring_parameter_hooks(causal_lm, unwrap(model).ddp, rank, syncs),
        _refusing_steps(causal_lm, rank),
    ):
        yield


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
        if (name := guard.first_changed()) is not None:
            raise _stepped(f"{name} was changed")


def _stepped(found: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"{found} in the middle of a batch. trainer_rank runs a backward for each micro-batch, "
        "so that step would use only a part of the gradient. Step in a hook from the parameter's "
        "register_post_accumulate_grad_hook(), which runs once for each batch."
    )
