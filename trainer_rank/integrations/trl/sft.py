"""TRL's `SFTTrainer`, whose loss is a sum over tokens and so needs no replay."""

from dataclasses import dataclass
from typing import Any

import torch
import trl
from torch import nn

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.integrations.trl.fused_call import FusedCall
from trainer_rank.integrations.trl.passes import Call, TrainingPass, field_of
from trainer_rank.integrations.trl.predicting import PredictingTrainer
from trainer_rank.outputs import ForwardOutput

_SUMS = ("nll", "dft")  # the loss types that `_train_on` knows
_TOLERANCE = 1e-3  # relative; the two losses add the same values in another order


@dataclass
class _Sum:
    """One step's loss, as it is added up from micro-batches."""

    num_items_in_batch: torch.Tensor | int | None
    total: torch.Tensor | None = None


class SFTTrainer(PredictingTrainer, trl.SFTTrainer):  # type: ignore[misc]
    """TRL's `SFTTrainer`, which also takes `memory_budget` and `rank_options`.

    With TRL's own loss, each token's gradient is known before the rest of the batch has run. So
    every micro-batch gets its backward at once, and TRL then computes the loss and its metrics from
    detached values. The step raises if that loss is not the one that was differentiated.

    A router's loss, a subclass's `compute_loss` and a newer `loss_type` may couple the rows. Those
    batches run as one item, as in the other trainers.
    """

    _LABELS_KEY = "labels"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__sum: _Sum | None = None
        super().__init__(*args, **kwargs)
        if self.compute_loss_func is not None:
            raise _needs_logits("compute_loss_func", "Override compute_loss, as TRL advises")
        if self.label_smoother is not None and self.args.loss_type == "nll":
            raise _needs_logits("label_smoothing_factor", "Set it to 0")

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: torch.Tensor | int | None = None
    ) -> torch.Tensor:
        """Runs TRL's step, and checks its loss against the one that was differentiated."""
        self.__sum = summed = _Sum(num_items_in_batch)
        loss = super().training_step(model, inputs, num_items_in_batch)
        if summed.total is not None and not torch.allclose(
            loss, summed.total, rtol=_TOLERANCE, atol=0, equal_nan=True
        ):
            raise TrainerRankRuntimeSupportError(
                f"TRL's loss is {loss.item()}, but the gradient is that of {summed.total.item()}: "
                f"it is not the {self.args.loss_type!r} loss that trainer_rank knows. Override "
                "compute_loss in a subclass, and whatever it returns is differentiated."
            )
        return loss

    def _train_on(self, call: Call, gradient_pass: TrainingPass) -> Any:
        assert isinstance(call, FusedCall)
        is_known_sum = self.args.loss_type in _SUMS and not self._is_overridden("compute_loss")
        if call.has_router_loss or not is_known_sum:
            return super()._train_on(call, gradient_pass)
        summed = self.__sum
        assert summed is not None
        weight = self.__weight(summed.num_items_in_batch, call.batch.target_count)

        def backward(outputs: list[ForwardOutput]) -> None:
            logprobs = torch.cat(field_of(outputs, "target_logprobs"))
            if self.args.loss_type == "dft":  # each token counts by its probability
                logprobs = logprobs * logprobs.detach().exp()
            loss = -weight * logprobs.sum()
            self.accelerator.backward(loss)
            summed.total = loss.detach() + (0 if summed.total is None else summed.total)

        answer = call.answer(gradient_pass.in_parts(call.requests, backward))
        answer.log_probs.requires_grad_()  # TRL's own backward ends here
        return answer

    def __weight(self, num_items_in_batch: torch.Tensor | int | None, own_count: int) -> float:
        """The factor on each token's loss, in the loss that the stock step differentiates."""
        is_counted = num_items_in_batch is not None
        weight = 1 / max(1, own_count if num_items_in_batch is None else float(num_items_in_batch))
        if is_counted and self.args.average_tokens_across_devices:
            weight *= self.accelerator.num_processes
        is_scaled = getattr(self, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            is_scaled = is_counted and self.model_accepts_loss_kwargs
        return weight if is_scaled else weight / float(self.current_gradient_accumulation_steps)


def _needs_logits(setting: str, cure: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"With {setting}, TRL trains on a whole batch's logits, and no budget can hold those. "
        f"{cure}, or use the stock trainer."
    )
