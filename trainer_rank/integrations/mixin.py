"""`TrainerRankMixin`: transformers' `Trainer`, with steps and evaluation that fit in memory."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from trainer_rank.errors import TrainerRankMemoryError, TrainerRankRuntimeSupportError
from trainer_rank.integrations import settings
from trainer_rank.integrations.batch import (
    KEYS,
    REFUSALS,
    CollatedBatch,
    is_flattened,
    raising_on_every_rank,
    with_media_divided,
)
from trainer_rank.integrations.core import (
    EVALUATED_POLICY,
    POLICY,
    MeasuredLoop,
    Role,
    TrainerCore,
    explaining_memory_errors,
)
from trainer_rank.integrations.layout import StockLogits
from trainer_rank.integrations.loss import LossSum, LossTerms, StockLoss, read_batch
from trainer_rank.integrations.predictions import Predictor, Wanted
from trainer_rank.integrations.rows import Rows, rows_of
from trainer_rank.integrations.trl import TRAINERS
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.discovery import without_peft
from trainer_rank.model.media.batches import media_names
from trainer_rank.model.neftune import noise_at_width
from trainer_rank.requests import IGNORE
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.patching import patched

_CACHE_KEYS = ("cache", "past_key_values")  # the name differs between versions of transformers
_OWN_LOOP = (
    "To keep that code, use the stock Trainer, or move it into a loop of your own over "
    "forward_micro_batches(from_padded(...))"
)


class TrainerRankMixin(TrainerCore):
    """Runs each batch of a `Trainer` in micro-batches that fit, with the stock gradient and loss.

        class BudgetedTrainer(TrainerRankMixin, Trainer): ...

    For each batch it does this:

    1. It cuts the collator's tensors into sequences without padding (`batch.py`).
    2. It checks that the stock loss is the cross-entropy of those sequences, each run alone, plus
       any router's loss. That is measured once for each kind of batch (`loss.py`).
    3. It runs the sequences through a `TrainerRank`, with a backward for each micro-batch, scaled
       as the `Trainer` would scale the whole batch's.
    4. It runs the parameters' gradient hooks, once (`hooks.py`).

    In training, what it cannot reproduce raises `TrainerRankRuntimeSupportError`. In evaluation,
    it warns once and runs the stock code.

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
        super().__init__(*args, **kwargs)
        _check_trainer(self)
        if self.train_dataset is not None:  # evaluation can fall back on the stock step
            settings.check_model(self.model, is_placed=settings.has_placed_its_model(self))

    @interruptible
    def training_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor:
        """Adds the batch's gradient and returns its loss, as the stock method does."""
        _check_trainer(self)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        role = self._role(POLICY, model)
        inputs = self._prepare_inputs(self._without_first_labels(inputs))
        with patched(self._planned_layers(model)):
            batch, stock = read_batch(self, role, inputs, has_items=num_items_in_batch is not None)
        weight, count = stock.weight_and_count(self, batch.target_count, num_items_in_batch)
        weight /= self._accumulation_divisor(num_items_in_batch)

        def backward(part: LossTerms) -> None:
            self.accelerator.backward(weight / loop.divisor * part.loss(count or 1))

        with (
            explaining_memory_errors(),
            self._training(role) as loop,
            patched(noise_at_width(CausalLM(model).embeddings, batch.width)),
            patched([*self._compiled_layers(model), *self._planned_layers(model)]),
        ):
            total = LossSum(stock, loop.device)
            total.add_sequences(loop, batch, self.compute_loss_context_manager, backward)

        every = self.args.torch_empty_cache_steps
        if every is not None and self.state.global_step % every == 0:
            torch.cuda.empty_cache()
        return weight * total.terms().loss(count)  # NaN without targets, as the logging expects

    def prediction_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Evaluates the batch within the budget if it can, and otherwise runs the stock method."""
        predictor = self._predictor or Predictor(self, self._warn_of_evaluation, owns_step=False)
        predicts = not prediction_loss_only
        step = width = None
        try:
            _check_evaluation(self, predicts)
            role = self._role(EVALUATED_POLICY, model)
            step = _EvaluationStep(self, role, self._prepare_inputs(inputs), predicts, ignore_keys)
            width = step.width
        except REFUSALS as error:
            self._warn_of_evaluation(
                "Evaluation runs the stock forward on a whole batch, so per_device_eval_batch_size "
                f"sets its memory, and memory_budget does not. {error}"
            )
        if predicts:
            width = predictor.agree(width)
        if step is not None and width is not None:
            count_items = partial(self._get_num_items_in_batch, [inputs], self.args.device)
            with patched(self._compiled_layers(model)):
                return step.run(predictor, width, count_items)
        return super().prediction_step(
            model, inputs, prediction_loss_only, ignore_keys=ignore_keys, **kwargs
        )

    def _owns_predictions(self) -> bool:
        return getattr(self.prediction_step, "__func__", None) is TrainerRankMixin.prediction_step


class _EvaluationStep:
    """Evaluates one batch in the first of these ways that gives the stock result.

    1. Its sequences go through the `TrainerRank`, as in training. That serves for the loss alone,
       and for the predictions of a flattened batch, which has no padding.
    2. Its rows go through the model's own forward, a few at a time (`predictions.py`).

    Making a step computes nothing of the batch, and raises if neither way can work.
    """

    def __init__(
        self,
        trainer: TrainerRankMixin,
        role: Role,
        inputs: Mapping[str, Any],
        predicts: bool,
        ignore_keys: Sequence[str] | None,
    ) -> None:
        self._trainer, self._role, self._predicts = trainer, role, predicts
        self._inputs = {key: value for key, value in inputs.items() if value is not None}
        self._batch: CollatedBatch | None = None
        with suppress(*REFUSALS):
            self._batch, self._stock = self._read_sequences()
        if self._batch is None:
            with raising_on_every_rank(role.rank):
                self._rows()
            self._stock = StockLoss.of(trainer, role, frozenset(self._inputs), has_items=True)
        if ignore_keys is None:
            ignore_keys = getattr(trainer.model.config, "keys_to_ignore_at_inference", _CACHE_KEYS)
        outputs = self._stock.outputs
        if media_names(trainer.model, self._inputs.keys() - KEYS):
            outputs += self._stock.media_outputs
        others = [key for key in outputs if key not in ("logits", *ignore_keys)]
        if predicts and others:
            raise TrainerRankRuntimeSupportError(
                "The model's predictions are more than its logits. If those are all that you "
                f"need, pass ignore_keys={[*ignore_keys, *others]}, which train() calls "
                "ignore_keys_for_eval."
            )
        self.width: int = torch.as_tensor(self._inputs["input_ids"]).shape[1]

    def run(
        self, predictor: Predictor, width: int, count_items: Callable[[], Tensor | int | None]
    ) -> tuple[Tensor | None, Any, Tensor | None]:
        """Returns the loss, predictions and labels. `width` is what the processes agreed on."""
        trainer, labels, targets = self._trainer, self._inputs.get("labels"), self._targets()
        wanted = Wanted(labels, width) if self._predicts else None
        terms, predictions = self._compute(predictor, wanted, targets)
        if labels is None:
            return None, predictions, None
        # Counting is a collective, and the stock method counts too. So it comes after all that can
        # be refused, and each process counts once, whichever way it evaluates this batch.
        items = count_items()
        weight, count = self._stock.weight_and_count(trainer, int((targets != IGNORE).sum()), items)
        return weight * terms.loss(count), predictions, labels if self._predicts else None

    def _read_sequences(self) -> tuple[CollatedBatch, StockLoss]:
        inputs = self._inputs
        if self._predicts:
            with raising_on_every_rank(self._role.rank):
                if not is_flattened(inputs):
                    raise ValueError("The batch is not flattened.")
            inputs = {"labels": torch.full_like(inputs["input_ids"], IGNORE)} | inputs
        return read_batch(
            self._trainer, self._role, inputs, has_items=True, keep_unscored=self._predicts
        )

    def _rows(self) -> Rows:
        return rows_of(with_media_divided(self._inputs, self._trainer.model))

    def _targets(self) -> Tensor:
        """Returns `[B, T]` ids: under each token, the one that the stock loss scores after it."""
        if "labels" not in self._inputs:
            return torch.full_like(self._inputs["input_ids"], IGNORE)
        if "shift_labels" in self._inputs and self._trainer.label_smoother is None:
            return torch.as_tensor(self._inputs["shift_labels"])
        return pad(torch.as_tensor(self._inputs["labels"])[:, 1:], (0, 1), value=IGNORE)

    def _compute(
        self, predictor: Predictor, wanted: Wanted | None, targets: Tensor
    ) -> tuple[LossTerms, Any]:
        """Returns the terms of the batch's loss, and its predictions if they are `wanted`."""
        role, stock, batch = self._role, self._stock, self._batch
        device, context = self._trainer.args.device, self._trainer.compute_loss_context_manager

        def forward(rows: Rows) -> Any:
            with context():
                return role.model(**rows, return_dict=True)

        def logits_like() -> StockLogits:
            with context():
                return stock.layout.logits()

        # If a sequence does not fit, the rows pass the budget, and the predictor says so.
        if batch is not None:
            # Media are tried only as they run, and the model's own forward may take refused ones.
            has_media = role.rank.reduce(torch.tensor(int(any(batch.media))))
            with suppress(TrainerRankMemoryError, *(REFUSALS if has_media else ())):
                total = LossSum(stock, device)
                if wanted is None:
                    with MeasuredLoop(role, device) as loop:
                        total.add_sequences(loop, batch, context, backward=None)
                    return total.terms(), None
                score, routers = partial(total.add_logits, targets), stock.router is not None
                with context():
                    predictions = predictor.by_sequences(
                        role.rank, batch, logits_like(), wanted, score, router_logits=routers
                    )
                    return total.terms(), predictions
        total = LossSum(stock, device)
        rows, score = self._rows(), partial(total.add_logits, targets)
        predictions = predictor.by_rows(role.rank, forward, rows, logits_like(), wanted, score)
        return total.terms(), predictions


def _check_trainer(trainer: TrainerRankMixin) -> None:
    """Raises for the first setting with which the stock step cannot be reproduced."""
    from transformers import Trainer
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    bases = type(trainer).__mro__
    for base in bases:
        if base.__module__.startswith("trl.") and base.__name__ in TRAINERS:
            raise _unsupported(
                f"TRL's {base.__name__}, whose compute_loss it would not call",
                f"Use `from trainer_rank.integrations.trl import {base.__name__}` instead, without "
                "the mixin",
            )
    for name, skipped in (("compute_loss", bases), ("training_step", _bases_after_mixin(trainer))):
        for base in skipped:
            if name in vars(base) and base is not Trainer:
                found = f"the {name} of {base.__name__}, which it would not call"
                raise _unsupported(found, _OWN_LOOP)
    if "compute_loss" in vars(trainer):
        raise _unsupported("a replaced compute_loss, which it would not call", _OWN_LOOP)
    if trainer.compute_loss_func is not None:
        found = "compute_loss_func, which needs the logits of the whole batch"
        raise _unsupported(found, _OWN_LOOP)

    model = without_peft(trainer.model)
    name = type(model).__name__.removeprefix("FSDP")
    if trainer.label_smoother and name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        raise _unsupported(
            f"label smoothing for {name}, whose labels the Trainer does not shift",
            "Set label_smoothing_factor=0 to train without smoothing",
        )
    settings.check_engine(trainer)


def _check_evaluation(trainer: TrainerRankMixin, predicts: bool) -> None:
    """Raises if the stock `prediction_step` would do other than one forward and its loss."""
    from transformers import Seq2SeqTrainer, Trainer

    _check_trainer(trainer)
    if list(trainer.label_names) != ["labels"]:
        raise TrainerRankRuntimeSupportError(
            f"label_names is {trainer.label_names}, and the mixin computes a loss for ['labels']."
        )
    if predicts and getattr(trainer.args, "predict_with_generate", False):
        raise TrainerRankRuntimeSupportError("predict_with_generate=True calls generate().")
    for base in _bases_after_mixin(trainer):
        # Unless it generates, Seq2SeqTrainer's method just calls the Trainer's.
        if "prediction_step" in vars(base) and base not in (Trainer, Seq2SeqTrainer):
            raise TrainerRankRuntimeSupportError(
                f"{base.__name__} has its own prediction_step, which has to run."
            )


def _bases_after_mixin(trainer: TrainerRankMixin) -> tuple[type, ...]:
    bases = type(trainer).__mro__
    return bases[bases.index(TrainerRankMixin) + 1 :]


def _unsupported(found: str, cure: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(f"TrainerRankMixin does not support {found}. {cure}.")
