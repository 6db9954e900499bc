"""TRL's `GRPOTrainer` and `RLOOTrainer`, which train on groups of completions that they sample.

Importing this needs TRL, whose classes these derive from. Those import vLLM if it is installed, so
these have a module of their own, and the other trainers do not wait for it.
"""

import inspect
from typing import Any

import torch
from torch import nn

from trainer_rank.integrations.trl.base import Caller, stock_trainer
from trainer_rank.integrations.trl.reward_models import RewardModel
from trainer_rank.integrations.trl.sampling import SamplingTrainer
from trainer_rank.utils.diverting import Diverted, diverting_calls


class _OnlineTrainer(SamplingTrainer):
    """Scores a whole generation batch at once, so that each group's prompt is computed once.

    It also answers TRL's calls of the models in `reward_funcs` (`reward_models.py`).
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__reward_models: dict[nn.Module, RewardModel] = {}
        super().__init__(*args, **kwargs)

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        models = [function for function in self.reward_funcs if isinstance(function, nn.Module)]
        with diverting_calls(models, self.__score):
            return super()._calculate_rewards(*args, **kwargs)

    def __score(self, diverted: Diverted) -> Any:
        model, known = diverted.called, self.__reward_models
        if model not in known:
            name = f"reward model {len(known)}"
            known[model] = RewardModel(
                model,
                lambda: self._role(name, model).rank,
                self._rank_options(name).get("memory_budget"),
                self._step_log,
                self._warn_once,
            )
        with self._step_log.naming("reward"):
            return known[model].answer(diverted, self._policy_role().rank)

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        method = super()._get_per_token_logps_and_entropies
        call = inspect.signature(method).bind(*args, **kwargs)
        call.apply_defaults()
        # If a later release renames one of these, it counts as asked for.
        wants_router_loss = call.arguments.get("compute_aux_loss", True)
        wants_more = wants_router_loss or call.arguments.get("compute_entropy", True)
        if not wants_router_loss:  # which TRL averages over its slices of `batch_size` rows
            call.arguments.pop("batch_size", None)
        caller = Caller.TRL if wants_more else Caller.TRL_FOR_LOG_PROBS
        if self._update is not None and torch.is_grad_enabled():
            self._update.look_ahead()
        with self._diverting_calls(caller), self._sharing_images():
            return method(*call.args, **call.kwargs)


class GRPOTrainer(_OnlineTrainer, stock_trainer("GRPOTrainer")):  # type: ignore[misc]
    """TRL's `GRPOTrainer`, which also takes `memory_budget` and `rank_options`."""


class RLOOTrainer(_OnlineTrainer, stock_trainer("RLOOTrainer")):  # type: ignore[misc]
    """TRL's `RLOOTrainer`, which also takes `memory_budget` and `rank_options`."""
