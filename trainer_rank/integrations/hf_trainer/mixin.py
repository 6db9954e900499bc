"""`TrainerRankMixin`: transformers' `Trainer`, with steps and evaluation that fit in memory."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed import ReduceOp

from trainer_rank.errors import TrainerRankMemoryError, TrainerRankRuntimeSupportError
from trainer_rank.integrations.hf_trainer import loss_check
from trainer_rank.integrations.hf_trainer.batch import CollatedBatch, without_first_labels
from trainer_rank.integrations.hf_trainer.cross_entropy import Usage, summed_cross_entropy
from trainer_rank.integrations.hf_trainer.module_hooks import checking_module_hooks
from trainer_rank.integrations.hf_trainer.parameter_hooks import deferring_parameter_hooks
from trainer_rank.integrations.hf_trainer.refusals import REFUSALS, raising_on_every_rank
from trainer_rank.integrations.hf_trainer.unsupported import check_evaluation, check_trainer
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.rank import TrainerRank
from trainer_rank.sharding.wrappers import unwrap
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.messages import WarnOnce, warn
from trainer_rank.utils.sizes import parse_bytes

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

_SET_BY_THE_MIXIN = {"model", "memory_budget", "data"}  # arguments of `TrainerRank`


class TrainerRankMixin(_Base):  # type: ignore[misc]
    """Runs each batch of a `Trainer` in micro-batches that fit, with the stock gradient and loss.

        class BudgetedTrainer(TrainerRankMixin, Trainer): ...

    For each batch it does this:

    1. It cuts the collator's tensors into sequences without padding (`batch.py`).
    2. It checks that the stock loss is the cross-entropy of those sequences, each run alone. That
       is measured once for each kind of batch, on a few tokens (`loss_check.py`).
    3. It runs the sequences through a `TrainerRank`, with a backward for each micro-batch, scaled
       as the `Trainer` would scale the whole batch's (`cross_entropy.py`).
    4. It runs the parameters' gradient hooks, once (`parameter_hooks.py`). Modules' backward hooks
       have run for each micro-batch, which it checks to be harmless (`module_hooks.py`).

    In training, what it cannot reproduce raises `TrainerRankRuntimeSupportError`. In evaluation, it
    warns once and runs the stock code.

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
        self.__options = dict(rank_options or {})
        known = inspect.signature(TrainerRank).parameters.keys() - _SET_BY_THE_MIXIN
        for name in self.__options.keys() - known:
            raise TypeError(f"rank_options may have {sorted(known)}; found {name!r}")
        if memory_budget is not None:
            self.__options["memory_budget"] = parse_bytes("memory_budget", memory_budget)
        # Training and evaluation have one each: under DDP, only training gets the wrapped model.
        self.__ranks: dict[bool, tuple[nn.Module, TrainerRank]] = {}
        self.__behaviours: dict[tuple[frozenset[str], bool, bool], loss_check.StockBehaviour] = {}
        self.__highest_usage: dict[str, float] = {}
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
        inputs = self._prepare_inputs(self.__without_first_labels(inputs))
        batch, behaviour = self.__read(rank, inputs, has_items=num_items_in_batch is not None)
        weight, count = self.__weight_and_count(batch, behaviour, num_items_in_batch)
        if not self.__is_scaled_for_accumulation(num_items_in_batch):
            weight /= self.current_gradient_accumulation_steps

        # The stock gradient is the mean over processes, and a TrainerRank gives their sum.
        scale = weight / (count or 1) / self.accelerator.num_processes
        state = self.accelerator.gradient_state
        syncs = state.sync_gradients or state.plugin_kwargs.get("sync_each_batch", False)
        causal_lm = CausalLM(model)
        with (
            deferring_parameter_hooks(causal_lm, unwrap(model).ddp, rank, syncs),
            checking_module_hooks(causal_lm, rank),
        ):
            total, usage = self.__sum(
                rank, batch, backward=lambda loss: self.accelerator.backward(loss * scale)
            )
        highest = rank.reduce(total.new_tensor(usage), ReduceOp.MAX).tolist()
        for name, value in zip(Usage._fields, highest, strict=True):
            self.__highest_usage[name] = max(value, self.__highest_usage.get(name, 0))

        every = self.args.torch_empty_cache_steps
        if every is not None and self.state.global_step % every == 0:
            torch.cuda.empty_cache()
        return total * weight / count  # NaN without targets, which the Trainer's logging expects

    def prediction_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Computes the loss within the budget if it can, and otherwise runs the stock method."""
        try:
            check_evaluation(self, TrainerRankMixin, prediction_loss_only)
            return self.__evaluation_loss(model, inputs), None, None
        except (*REFUSALS, TrainerRankMemoryError) as error:
            reason = str(error)
        if not self.__warned_of_evaluation:
            self.__warned_of_evaluation = True
            warn(
                "Evaluation runs the stock forward on a whole batch, so per_device_eval_batch_size "
                f"sets its memory, and memory_budget does not. {reason}"
            )
        return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Logs, with each training loss, the highest memory figures since the previous one."""
        if "loss" in logs:
            logs.update(self.__highest_usage)
            self.__highest_usage = {}
        super().log(logs, *args, **kwargs)

    def __evaluation_loss(self, model: nn.Module, inputs: dict[str, Any]) -> torch.Tensor:
        rank, inputs = self.__rank(model, training=False), self._prepare_inputs(inputs)
        batch, behaviour = self.__read(rank, inputs, has_items=self.model_accepts_loss_kwargs)
        total, _ = self.__sum(rank, batch, backward=None)
        # Counting is a collective, and the stock method counts too. So it comes after all that can
        # be refused, and each process counts once, whichever way it evaluates this batch.
        num_items_in_batch = self._get_num_items_in_batch([inputs], self.args.device)
        weight, count = self.__weight_and_count(batch, behaviour, num_items_in_batch)
        return total * weight / count

    def __rank(self, model: nn.Module, *, training: bool) -> TrainerRank:
        if training not in self.__ranks or self.__ranks[training][0] is not model:
            options = self.__options if training else {**self.__options, "log": None}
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

    def __read(
        self, rank: TrainerRank, inputs: Mapping[str, Any], *, has_items: bool
    ) -> tuple[CollatedBatch, loss_check.StockBehaviour]:
        """The batch's sequences, and what the model does with such a batch. Either may be refused.

        The ranks agree after each of the two, because under FSDP2 all must measure or none.
        """
        with raising_on_every_rank(rank):
            batch = CollatedBatch.read(inputs)
            if self.label_smoother is not None and "shift_labels" in batch.keys:
                raise TrainerRankRuntimeSupportError(
                    "The Trainer's label smoothing does not read shift_labels, and scores labels "
                    "instead. To train on shift_labels, set label_smoothing_factor=0. To smooth, "
                    "put the same targets in labels, not shifted, and pass no shift_labels."
                )
        with raising_on_every_rank(rank):
            kind = batch.keys, has_items and self.model_accepts_loss_kwargs, self.model.training
            if kind not in self.__behaviours:
                model = CausalLM(self.model)
                with self.compute_loss_context_manager(), model.precision():
                    self.__behaviours[kind] = loss_check.measure(model, *kind)
            self.__behaviours[kind].check(batch)
        return batch, self.__behaviours[kind]

    def __sum(
        self,
        rank: TrainerRank,
        batch: CollatedBatch,
        backward: Callable[[torch.Tensor], None] | None,
    ) -> tuple[torch.Tensor, Usage]:
        return summed_cross_entropy(
            rank,
            batch,
            device=self.args.device,
            smoothing=0.0 if self.label_smoother is None else self.label_smoother.epsilon,
            forward_context=self.compute_loss_context_manager,
            backward=backward,
        )

    def __weight_and_count(
        self,
        batch: CollatedBatch,
        behaviour: loss_check.StockBehaviour,
        num_items_in_batch: torch.Tensor | int | None,
    ) -> tuple[float, float]:
        """The stock `compute_loss` returns `weight * summed loss / count`."""
        if num_items_in_batch is None:
            return 1, batch.target_count
        counts_all_ranks = (
            self.model_accepts_loss_kwargs and self.args.average_tokens_across_devices
        )
        weight = self.accelerator.num_processes if counts_all_ranks else 1
        if behaviour.divides_by_items or self.label_smoother is not None:
            return weight, float(num_items_in_batch)
        return weight, batch.target_count

    def __is_scaled_for_accumulation(self, num_items_in_batch: torch.Tensor | int | None) -> bool:
        """Whether the loss is already divided by the count of all the accumulated batches."""
        declared: bool | None = getattr(self, "loss_is_scaled_for_ga", None)
        if declared is not None:
            return declared
        return self.model_accepts_loss_kwargs and num_items_in_batch is not None
