"""`TrainerRankMixin`: transformers' `Trainer`, with steps and evaluation that fit in memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from trainer_rank.integrations.hf_trainer.base import TrainerWithRanks
from trainer_rank.integrations.hf_trainer.cross_entropy import summed_loss
from trainer_rank.integrations.hf_trainer.evaluation import EvaluationStep
from trainer_rank.integrations.hf_trainer.hooks import guarding_hooks
from trainer_rank.integrations.hf_trainer.predictor import Predictor
from trainer_rank.integrations.hf_trainer.refusals import REFUSALS, explaining_memory_errors
from trainer_rank.integrations.hf_trainer.stock_loss import Behaviours, StockLoss
from trainer_rank.integrations.hf_trainer.unsupported import (
    check_evaluation,
    check_model,
    check_trainer,
)
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.neftune import noise_at_width
from trainer_rank.rank import TrainerRank
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.patching import patched

_CACHE_KEYS = ("cache", "past_key_values")  # the name differs between versions of transformers


class TrainerRankMixin(TrainerWithRanks):
    """Runs each batch of a `Trainer` in micro-batches that fit, with the stock gradient and loss.

        class BudgetedTrainer(TrainerRankMixin, Trainer): ...

    For each batch it does this:

    1. It cuts the collator's tensors into sequences without padding (`batch.py`).
    2. It checks that the stock loss is the cross-entropy of those sequences, each run alone, plus
       any router's loss. That is measured once for each kind of batch (`stock_loss.py`).
    3. It runs the sequences through a `TrainerRank`, with a backward for each micro-batch, scaled
       as the `Trainer` would scale the whole batch's (`cross_entropy.py`).
    4. It runs the parameters' gradient hooks, once (`hooks.py`).

    Evaluation has its own steps (`evaluation.py`). In training, what it cannot reproduce raises
    `TrainerRankRuntimeSupportError`. In evaluation, it warns once and runs the stock code.

    Args:
        memory_budget: As for `TrainerRank`. It applies to each batch, in training and evaluation.
        rank_options: Other arguments of `TrainerRank`, such as `profile` and `log`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__[: cls.__mro__.index(TrainerRankMixin)]:
            if "training_step" in vars(base) and not issubclass(base, TrainerRankMixin):
                raise TypeError(
                    f"{cls.__name__} would run the training_step of {base.__name__}. Put "
                    "TrainerRankMixin first among its bases."
                )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__behaviours: WeakKeyDictionary[TrainerRank, Behaviours] = WeakKeyDictionary()
        super().__init__(*args, **kwargs)
        check_trainer(self, TrainerRankMixin)
        if self.train_dataset is not None:  # evaluation can fall back on the stock step
            check_model(self.model)

    @interruptible
    def training_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        num_items_in_batch: torch.Tensor | int | None = None,
    ) -> torch.Tensor:
        """Adds the batch's gradient and returns its loss, as the stock method does."""
        check_trainer(self, TrainerRankMixin)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        rank = self._training_rank(model)
        stock = self.__stock_loss(rank, has_items=num_items_in_batch is not None)
        batch, behaviour = stock.read(self._prepare_inputs(self._without_first_labels(inputs)))
        weight, count = stock.weight_and_count(behaviour, batch.target_count, num_items_in_batch)
        if not self.__is_scaled_for_accumulation(num_items_in_batch):
            weight /= self.current_gradient_accumulation_steps

        # The stock gradient is the mean over processes, and a TrainerRank gives their sum.
        scale = weight / self.accelerator.num_processes
        with (
            explaining_memory_errors(),
            guarding_hooks(model, rank, self.accelerator),
            patched(noise_at_width(CausalLM(model).embeddings, batch.width)),
            patched(self._layer_compiler.patches(model)),
        ):
            terms, usage = summed_loss(
                rank,
                batch,
                stock.objective(behaviour),
                device=self.args.device,
                forward_context=self.compute_loss_context_manager,
                backward=lambda part: self.accelerator.backward(scale * part.loss(count or 1)),
            )
        self._highest_usage.add(rank, usage, self.args.device)

        every = self.args.torch_empty_cache_steps
        if every is not None and self.state.global_step % every == 0:
            torch.cuda.empty_cache()
        return weight * terms.loss(count)  # NaN without targets, as the Trainer's logging expects

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the stock loop, with one `Predictor` for all its steps."""
        step = getattr(self.prediction_step, "__func__", None)
        with self._predicting(owns_step=step is TrainerRankMixin.prediction_step):
            return super().evaluation_loop(*args, **kwargs)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Evaluates the batch within the budget if it can, and otherwise runs the stock method."""
        predictor = self._loop_predictor or Predictor(
            self, self._warn_of_evaluation, owns_step=False
        )
        step = self.__evaluation_step(model, inputs, prediction_loss_only, ignore_keys)
        width = None if step is None else step.width
        if not prediction_loss_only:
            width = predictor.agree(width)
        if step is not None and width is not None:
            count_items = partial(self._get_num_items_in_batch, [inputs], self.args.device)
            with patched(self._layer_compiler.patches(model)):
                return step.run(predictor, width, count_items)
        return super().prediction_step(
            model, inputs, prediction_loss_only, ignore_keys=ignore_keys, **kwargs
        )

    def __evaluation_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        loss_only: bool,
        ignore_keys: Sequence[str] | None,
    ) -> EvaluationStep | None:
        if ignore_keys is None:
            ignore_keys = getattr(self.model.config, "keys_to_ignore_at_inference", _CACHE_KEYS)
        try:
            check_evaluation(self, TrainerRankMixin, loss_only)
            return EvaluationStep(
                self.__stock_loss(self._ranks.get("evaluation", model), has_items=True),
                model,
                self._prepare_inputs(inputs),
                predicts=not loss_only,
                ignore_keys=ignore_keys,
            )
        except REFUSALS as error:
            reason = str(error)
        self._warn_of_evaluation(
            "Evaluation runs the stock forward on a whole batch, so per_device_eval_batch_size "
            f"sets its memory, and memory_budget does not. {reason}"
        )
        return None

    def __stock_loss(self, rank: TrainerRank, *, has_items: bool) -> StockLoss:
        return StockLoss(self, rank, self.__behaviours.setdefault(rank, {}), has_items=has_items)

    def __is_scaled_for_accumulation(self, num_items_in_batch: torch.Tensor | int | None) -> bool:
        """Whether the loss is already divided by the count of all the accumulated batches."""
        declared: bool | None = getattr(self, "loss_is_scaled_for_ga", None)
        if declared is not None:
            return declared
        return self.model_accepts_loss_kwargs and num_items_in_batch is not None
