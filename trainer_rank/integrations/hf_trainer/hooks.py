"""Keeps the user's gradient hooks right, although a batch has several backwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from trainer_rank.integrations.hf_trainer.module_hooks import checking_module_hooks
from trainer_rank.integrations.hf_trainer.parameter_hooks import deferring_parameter_hooks
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.rank import TrainerRank
from trainer_rank.sharding.wrappers import unwrap


@contextmanager
def guarding_hooks(model: nn.Module, rank: TrainerRank, accelerator: Any) -> Iterator[None]:
    """Around one batch's backwards, defers the parameters' hooks and checks the modules'."""
    state = accelerator.gradient_state
    syncs = state.sync_gradients or state.plugin_kwargs.get("sync_each_batch", False)
    causal_lm = CausalLM(model)
    with (
        deferring_parameter_hooks(causal_lm, unwrap(model).ddp, rank, syncs),
        checking_module_hooks(causal_lm, rank),
    ):
        yield
