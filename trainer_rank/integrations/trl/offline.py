"""TRL's trainers that learn from a fixed data set: SFT, DPO, KTO and reward models.

Importing this needs TRL, whose classes these derive from.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.integrations.batch import KEYS, TOKEN_TYPE_KEYS
from trainer_rank.integrations.core import MeasuredLoop
from trainer_rank.integrations.trl.base import Caller, TrlTrainer, active_adapter, stock_trainer
from trainer_rank.integrations.trl.calls import ClassifierCall, FusedCall, ModelCall
from trainer_rank.model.media.batches import media_names
from trainer_rank.outputs import ForwardOutput
from trainer_rank.sharding.wrappers import unwrap
from trainer_rank.utils.checking import Tolerances
from trainer_rank.utils.diverting import Diverted

_SUMS = ("nll", "dft")  # SFT's loss types that are known to be sums over tokens


@dataclass
class _StepLoss:
    """One step's loss, as it is added up from micro-batches."""

    num_items_in_batch: torch.Tensor | int | None
    total: torch.Tensor | None = None


class SFTTrainer(TrlTrainer, stock_trainer("SFTTrainer")):  # type: ignore[misc]
    """TRL's `SFTTrainer`, which also takes `memory_budget` and `rank_options`.

    With TRL's own loss, each token's gradient is known before the rest of the batch has run. So
    every micro-batch gets its backward at once, and TRL then computes the loss and its metrics from
    detached values. The step raises if that loss is not the one that was differentiated. Such a
    batch seldom needs recomputation, because each part's activations are freed before the next.

    A router's loss, a subclass's `compute_loss` and a newer `loss_type` may couple the rows. Those
    batches run as one item, as in the other trainers.
    """

    _LABELS_KEY = "labels"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__sum: _StepLoss | None = None
        super().__init__(*args, **kwargs)
        _check_loss(self.args, self.compute_loss_func)  # a further base may have added one

    def _check_arguments(self, given: Mapping[str, Any]) -> None:
        _check_loss(given.get("args"), given.get("compute_loss_func"))
        super()._check_arguments(given)

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: torch.Tensor | int | None = None
    ) -> torch.Tensor:
        """Runs TRL's step, and checks its loss against the one that was differentiated."""
        self.__sum = summed = _StepLoss(num_items_in_batch)
        loss = super().training_step(model, inputs, num_items_in_batch)
        if summed.total is not None and not torch.allclose(
            loss, summed.total, rtol=Tolerances.SUMMED_LOSS, atol=0, equal_nan=True
        ):
            raise TrainerRankRuntimeSupportError(
                f"TRL's loss is {loss.item()}, but the gradient is that of {summed.total.item()}: "
                f"it is not the {self.args.loss_type!r} loss that trainer_rank knows. Override "
                "compute_loss in a subclass, and whatever it returns is differentiated."
            )
        return loss

    def _train_on(self, call: ModelCall, loop: MeasuredLoop) -> Any:
        assert isinstance(call, FusedCall)
        is_known_sum = self.args.loss_type in _SUMS and not self._is_overridden("compute_loss")
        if call.has_router_loss or not is_known_sum:
            return super()._train_on(call, loop)
        summed = self.__sum
        assert summed is not None
        weight = self.__weight(summed.num_items_in_batch, call.batch.target_count)

        def backward(outputs: list[Any]) -> None:
            logprobs = torch.cat([output.target_logprobs for output in outputs])
            if self.args.loss_type == "dft":  # each token counts by its probability
                logprobs = logprobs * logprobs.detach().exp()
            loss = -weight * logprobs.sum()
            self.accelerator.backward(loss)
            summed.total = loss.detach() + (0 if summed.total is None else summed.total)

        done: dict[int, ForwardOutput] = {}
        for batch in loop.begin(call.requests):
            backward(batch.outputs)
            done.update(zip(batch.indices, map(_detached, batch.outputs), strict=True))
            del batch
        answer = call.answer([done[index] for index in range(len(done))])
        answer.log_probs.requires_grad_()  # TRL's own backward ends here
        return answer

    def __weight(self, num_items_in_batch: torch.Tensor | int | None, own_count: int) -> float:
        """The factor on each token's loss, in the loss that the stock step differentiates."""
        count = own_count if num_items_in_batch is None else float(num_items_in_batch)
        weight = 1 / max(1, count)
        if num_items_in_batch is not None and self.args.average_tokens_across_devices:
            weight *= self.accelerator.num_processes
        return weight / self._accumulation_divisor(num_items_in_batch)


def _check_loss(args: Any, compute_loss_func: object) -> None:
    """`args` may be absent, or plain `TrainingArguments`."""
    if compute_loss_func is not None:
        raise _needs_logits("compute_loss_func", "Override compute_loss, as TRL advises")
    if getattr(args, "label_smoothing_factor", 0) and getattr(args, "loss_type", "nll") == "nll":
        raise _needs_logits("label_smoothing_factor", "Set it to 0")


def _needs_logits(setting: str, cure: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"With {setting}, TRL trains on a whole batch's logits, and no budget can hold those. "
        f"{cure}, or use the stock trainer."
    )


def _detached(output: ForwardOutput) -> ForwardOutput:
    fields = {name: value.detach() for name, value in vars(output).items() if value is not None}
    return replace(output, **fields)


class _CallKey(NamedTuple):
    """All that decides the answer to a call without gradients, while the weights stay the same."""

    model: nn.Module
    adapter: str
    keywords: dict[str, Any]

    @classmethod
    def of(cls, diverted: Diverted) -> Self:
        model = unwrap(diverted.called).module
        keywords = diverted.keywords
        keywords.pop("use_cache", None)
        return cls(model, active_adapter(model), keywords)

    def equals(self, other: Self) -> bool:
        return (
            self.model is other.model
            and self.adapter == other.adapter
            and self.keywords.keys() == other.keywords.keys()
            and all(_equal(value, other.keywords[name]) for name, value in self.keywords.items())
        )


def _equal(first: object, second: object) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first is second or torch.equal(first, second)
    return first is second


def _with_media(diverted: Diverted, batch: Mapping[str, Any]) -> Diverted:
    """KTO's `compute_ref_log_probs` leaves the batch's media out of its calls, though its loss does
    not. Its mismatched pairs have their own token types, under names that begin with `KL_`."""
    names = media_names(unwrap(diverted.called).module, batch.keys() - KEYS)
    prefix = "" if diverted.keywords["input_ids"] is batch["input_ids"] else "KL_"
    types = {key: batch[prefix + key] for key in TOKEN_TYPE_KEYS if prefix + key in batch}
    return diverted._replace(kwargs={name: batch[name] for name in names} | types | diverted.kwargs)


class _PreferenceTrainer(TrlTrainer):
    """Has the reference's log-probs ready before the policy runs, so each has the whole budget.

    TRL's loss calls the reference while the policy's activations are alive. So just before that
    loss begins, the reference scores its batch, and the answers are kept. The loss then runs
    unchanged, and a call gets a kept answer only if it has the same model, adapter and tensors.
    Any other call runs when it is made, in what the policy has left of the budget. So do all the
    calls of a loss that a subclass has written, which may change the models between them.
    """

    _LABELS_KEY = "input_ids"
    __kept: list[tuple[_CallKey, Any]] | None = None  # while TRL's own loss runs in training
    __batch: Mapping[str, Any] = {}  # of that loss

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        """Runs TRL's method within the budget."""
        with self._diverting_calls(Caller.TRL_FOR_LOG_PROBS):
            return super().compute_ref_log_probs(*args, **kwargs)

    def _compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs the reference and then TRL's loss. A subclass has edited the batch by this time."""
        loss = super()._compute_loss
        if self._training_loop is None or not loss.__module__.startswith("trl."):
            return loss(model, inputs, *args, **kwargs)
        self.__kept, self.__batch = [], inputs
        try:
            if not self.args.precompute_ref_log_probs:
                reference = self.model if self.ref_model is None else self.ref_model
                _PreferenceTrainer.compute_ref_log_probs(self, reference, inputs)
            with self._diverting_calls(Caller.TRL):
                return loss(model, inputs, *args, **kwargs)
        finally:
            self.__kept, self.__batch = None, {}

    def _answer_call(self, diverted: Diverted, caller: Caller) -> Any:
        if self.__kept is None or torch.is_grad_enabled() or not self._is_for_requests(diverted):
            return super()._answer_call(diverted, caller)
        if caller is Caller.TRL_FOR_LOG_PROBS:
            diverted = _with_media(diverted, self.__batch)
        key = _CallKey.of(diverted)
        for earlier, answer in self.__kept:
            if earlier.equals(key):
                return answer
        answer = super()._answer_call(diverted, caller)
        if caller is Caller.TRL_FOR_LOG_PROBS:
            self.__kept.append((key, answer))
        return answer


class DPOTrainer(_PreferenceTrainer, stock_trainer("DPOTrainer")):  # type: ignore[misc]
    """TRL's `DPOTrainer`, which also takes `memory_budget` and `rank_options`."""


class KTOTrainer(_PreferenceTrainer, stock_trainer("KTOTrainer")):  # type: ignore[misc]
    """TRL's `KTOTrainer`, which also takes `memory_budget` and `rank_options`."""


class RewardTrainer(TrlTrainer, stock_trainer("RewardTrainer")):  # type: ignore[misc]
    """TRL's `RewardTrainer`, which also takes `memory_budget` and `rank_options`."""

    def _is_for_requests(self, diverted: Diverted) -> bool:
        return True

    def _read(self, model: Any, keywords: Mapping[str, Any], only_log_probs: bool) -> ModelCall:
        return ClassifierCall(model, keywords)
