"""`TrainerRankMixin`: transformers' `Trainer`, with steps and evaluation that fit in memory."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainer_rank.integrations.hf_trainer.batch import without_first_labels
from trainer_rank.integrations.hf_trainer.cross_entropy import summed_loss
from trainer_rank.integrations.hf_trainer.evaluation import EvaluationStep
from trainer_rank.integrations.hf_trainer.hooks import guarding_hooks
from trainer_rank.integrations.hf_trainer.options import rank_arguments
from trainer_rank.integrations.hf_trainer.predictor import Predictor
from trainer_rank.integrations.hf_trainer.refusals import REFUSALS, explaining_memory_errors
from trainer_rank.integrations.hf_trainer.stock_loss import Behaviours, StockLoss
from trainer_rank.integrations.hf_trainer.unsupported import check_evaluation, check_trainer
from trainer_rank.integrations.hf_trainer.usage import HighestUsage
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.neftune import noise_at_width
from trainer_rank.rank import TrainerRank
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.messages import WarnOnce, warn
from trainer_rank.utils.patching import patched

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

_CACHE_KEYS = ("cache", "past_key_values")  # the name differs between versions of transformers


class TrainerRankMixin(_Base):  # type: ignore[misc]
    """Runs each batch of a `Trainer` in micro-batches that fit, with the stock gradient and loss.

        class BudgetedTrainer(TrainerRankMixin, Trainer): ...

    For each batch it does this:

    1. It cuts the collator's tensors into sequences without padding (`batch.py`).
    2. It checks that the stock loss is the cross-entropy of those sequences, each run alone, plus
       any router's loss. That is measured once for each kind of batch (`stock_loss.py`).
    3. It runs the sequences through a `TrainerRank`, with a backward for each micro-batch, scaled
       as the `Trainer` would scale the whole batch's (`cross_entropy.py`).
    4. It runs the parameters' gradient hooks, once (`parameter_hooks.py`). Modules' backward hooks
       have run for each micro-batch, which it checks to be harmless (`module_hooks.py`).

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

    def __init__(
        self,
        *args: Any,
        memory_budget: int | float | str | None = None,
        rank_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.__options = rank_arguments(memory_budget, rank_options)
        # Training and evaluation have one each: under DDP, only training gets the wrapped model.
        self.__ranks: dict[bool, tuple[nn.Module, TrainerRank]] = {}
        self.__behaviours: Behaviours = {}
        self.__predictor: Predictor | None = None  # of the evaluation loop under way
        self.__usage = HighestUsage()
        self.__warn_once = WarnOnce()
        self.__warned_of_evaluation = False
        super().__init__(*args, **kwargs)
        check_trainer(self, TrainerRankMixin)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """Removes the labels that are not scored, before `num_items_in_batch` counts them."""
        return super().get_batch_samples(
            map(self.__without_first_labels, epoch_iterator), *args, **kwargs
        )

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
        rank = self.__rank(model, training=True)
        stock = StockLoss(self, rank, self.__behaviours, has_items=num_items_in_batch is not None)
        batch, behaviour = stock.read(self._prepare_inputs(self.__without_first_labels(inputs)))
        weight, count = stock.weight_and_count(behaviour, batch.target_count, num_items_in_batch)
        if not self.__is_scaled_for_accumulation(num_items_in_batch):
            weight /= self.current_gradient_accumulation_steps

        # The stock gradient is the mean over processes, and a TrainerRank gives their sum.
        scale = weight / self.accelerator.num_processes
        with (
            explaining_memory_errors(),
            guarding_hooks(model, rank, self.accelerator),
            patched(noise_at_width(CausalLM(model).embeddings, batch.width)),
        ):
            terms, usage = summed_loss(
                rank,
                batch,
                stock.objective(behaviour),
                device=self.args.device,
                forward_context=self.compute_loss_context_manager,
                backward=lambda part: self.accelerator.backward(scale * part.loss(count or 1)),
            )
        self.__usage.add(rank, usage, self.args.device)

        every = self.args.torch_empty_cache_steps
        if every is not None and self.state.global_step % every == 0:
            torch.cuda.empty_cache()
        return weight * terms.loss(count)  # NaN without targets, as the Trainer's logging expects

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the stock loop, with one `Predictor` for all its steps."""
        step = getattr(self.prediction_step, "__func__", None)
        is_ours = step is TrainerRankMixin.prediction_step
        predictor = Predictor(self, self.__warn_of_evaluation, owns_step=is_ours)
        outer, self.__predictor = self.__predictor, predictor
        try:
            with predictor.during_loop():
                return super().evaluation_loop(*args, **kwargs)
        finally:
            self.__predictor = outer

    def prediction_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Evaluates the batch within the budget if it can, and otherwise runs the stock method."""
        predictor = self.__predictor or Predictor(self, self.__warn_of_evaluation, owns_step=False)
        step = self.__evaluation_step(model, inputs, prediction_loss_only, ignore_keys)
        width = None if step is None else step.width
        if not prediction_loss_only:
            width = predictor.agree(width)
        if step is not None and width is not None:
            count_items = partial(self._get_num_items_in_batch, [inputs], self.args.device)
            return step.run(predictor, width, count_items)
        return super().prediction_step(
            model, inputs, prediction_loss_only, ignore_keys=ignore_keys, **kwargs
        )

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Logs, with each training loss, the highest memory figures since the previous one."""
        if "loss" in logs:
            logs.update(self.__usage.take())
        super().log(logs, *args, **kwargs)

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
            rank = self.__rank(model, training=False)
            return EvaluationStep(
                StockLoss(self, rank, self.__behaviours, has_items=True),
                model,
                self._prepare_inputs(inputs),
                predicts=not loss_only,
                ignore_keys=ignore_keys,
            )
        except REFUSALS as error:
            reason = str(error)
        self.__warn_of_evaluation(
            "Evaluation runs the stock forward on a whole batch, so per_device_eval_batch_size "
            f"sets its memory, and memory_budget does not. {reason}"
        )
        return None

    def __warn_of_evaluation(self, message: str) -> None:
        if not self.__warned_of_evaluation:
            self.__warned_of_evaluation = True
            warn(message)

    def __rank(self, model: nn.Module, *, training: bool) -> TrainerRank:
        if training not in self.__ranks or self.__ranks[training][0] is not model:
            if training:  # NEFTune draws each sequence's noise anew, also for a common prefix
                options = {"share_prefixes": self.neftune_noise_alpha is None, **self.__options}
            else:
                options = {**self.__options, "log": None}
            self.__ranks[training] = model, TrainerRank(model, data="local", **options)
            self.__behaviours.clear()
        return self.__ranks[training][1]

    def __without_first_labels(self, batch: Any) -> Any:
        cleaned = without_first_labels(batch)
        if cleaned is not batch:
            self.__warn_once(
                "The first token after left padding has a label, which the stock Trainer predicts "
                "from padding. It is left out: loss and gradient are those of right padding."
            )
        return cleaned

    def __is_scaled_for_accumulation(self, num_items_in_batch: torch.Tensor | int | None) -> bool:
        """Whether the loss is already divided by the count of all the accumulated batches."""
        declared: bool | None = getattr(self, "loss_is_scaled_for_ga", None)
        if declared is not None:
            return declared
        return self.model_accepts_loss_kwargs and num_items_in_batch is not None
