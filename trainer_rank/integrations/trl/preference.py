"""TRL's `DPOTrainer` and `KTOTrainer`."""

from typing import Any, NamedTuple, Self

import torch
from torch import nn

from trainer_rank.inputs import Unset
from trainer_rank.integrations.trl.base import Caller
from trainer_rank.integrations.trl.predicting import PredictingTrainer
from trainer_rank.integrations.trl.seam import Diverted
from trainer_rank.integrations.trl.versions import stock_trainer
from trainer_rank.model.adapters import Adapters
from trainer_rank.sharding.protocol import unwrap


class _Question(NamedTuple):
    """All that decides the answer to a call without gradients, while the weights stay the same."""

    model: nn.Module
    adapter: str
    keywords: dict[str, Any]

    @classmethod
    def of(cls, diverted: Diverted) -> Self:
        model = unwrap(diverted.called).module
        keywords = {name: one for name, one in diverted.keywords.items() if name != "use_cache"}
        return cls(model, Adapters(list(model.modules())).label(Unset), keywords)

    def equals(self, other: Self) -> bool:
        return (
            self.model is other.model
            and self.adapter == other.adapter
            and self.keywords.keys() == other.keywords.keys()
            and all(_equal(one, other.keywords[name]) for name, one in self.keywords.items())
        )


class _PreferenceTrainer(PredictingTrainer):
    """Has the reference's log-probs ready before the policy runs, so each has the whole budget.

    TRL's loss calls the reference while the policy's activations are alive. So just before that
    loss begins, the reference scores its batch, and the answers are kept. The loss then runs
    unchanged, and a call gets a kept answer only if it has the same model, adapter and tensors.
    Any other call runs when it is made, in what the policy has left of the budget. So do all the
    calls of a loss that a subclass has written, which may change the models between them.
    """

    _LABELS_KEY = "input_ids"
    __kept: list[tuple[_Question, Any]] | None = None  # while TRL's own loss runs in training

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's method, within the budget."""
        with self._diverting_calls(Caller.TRL_FOR_LOG_PROBS):
            return super().compute_ref_log_probs(*args, **kwargs)

    def _compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A subclass has made its changes to the batch by the time that it calls this."""
        loss = super()._compute_loss
        if self._step_under_way is None or not loss.__module__.startswith("trl."):
            return loss(model, inputs, *args, **kwargs)
        self.__kept = []
        try:
            if not self.args.precompute_ref_log_probs:
                reference = self.model if self.ref_model is None else self.ref_model
                _PreferenceTrainer.compute_ref_log_probs(self, reference, inputs)
            with self._diverting_calls(Caller.TRL):
                return loss(model, inputs, *args, **kwargs)
        finally:
            self.__kept = None

    def _answer_call(self, diverted: Diverted, caller: Caller) -> Any:
        if self.__kept is None or torch.is_grad_enabled() or not self._is_for_requests(diverted):
            return super()._answer_call(diverted, caller)
        question = _Question.of(diverted)
        for earlier, answer in self.__kept:
            if earlier.equals(question):
                return answer
        answer = super()._answer_call(diverted, caller)
        if caller is Caller.TRL_FOR_LOG_PROBS:
            self.__kept.append((question, answer))
        return answer


class DPOTrainer(_PreferenceTrainer, stock_trainer("DPOTrainer")):  # type: ignore[misc]
    """TRL's `DPOTrainer`, which also takes `memory_budget` and `rank_options`."""


class KTOTrainer(_PreferenceTrainer, stock_trainer("KTOTrainer")):  # type: ignore[misc]
    """TRL's `KTOTrainer`, which also takes `memory_budget` and `rank_options`."""


def _equal(first: object, second: object) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first, second)
    return first is second
