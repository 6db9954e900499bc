"""What all of TRL's trainers share here: answering their calls of a model from a `TrainerRank`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from enum import Enum, auto
from functools import partial
from itertools import dropwhile
from typing import Any, ClassVar, cast

import torch
from torch import nn

from trainer_rank.errors import TrainerRankMemoryError, TrainerRankRuntimeSupportError
from trainer_rank.integrations import settings
from trainer_rank.integrations.batch import (
    CollatedBatch,
    is_flattened,
    raising_on_every_rank,
    with_media_divided,
)
from trainer_rank.integrations.core import (
    EVALUATED_POLICY,
    POLICY,
    Role,
    TrainerCore,
    explaining_memory_errors,
)
from trainer_rank.integrations.layout import StockLayout, kind_of_batch
from trainer_rank.integrations.predictions import Predictor, Wanted
from trainer_rank.integrations.rows import rows_of
from trainer_rank.integrations.trl.calls import (
    FusedCall,
    ModelCall,
    active_adapter,
    running_own_forward,
)
from trainer_rank.integrations.trl.lookahead import Lookahead
from trainer_rank.integrations.trl.update import Update
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.neftune import noise_at_width
from trainer_rank.profiling.self_checks import SelfChecks, can_run_in_advance
from trainer_rank.requests import IGNORE
from trainer_rank.sharding.fsdp2_state import is_unit
from trainer_rank.sharding.wrappers import unwrap
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.diverting import Diverted, diverting_calls
from trainer_rank.utils.patching import Patch, on_this_thread, patched, shadow

_NOT_FOR_LOGITS = ("use_cache", "output_router_logits")
_METHODS_THAT_READ_LOGITS = ("prediction_step", "compute_loss", "_compute_loss")


class Caller(Enum):
    """What is known of the code that calls a model."""

    ANY = auto()  # it may be the user's, and call more often on one rank than on another
    TRL = auto()  # every rank makes the same calls
    TRL_FOR_LOG_PROBS = auto()  # as `TRL`, and it reads nothing of an answer but the log-probs


class TrlTrainer(TrainerCore):
    """Goes before one of TRL's trainers, whose data handling, loss and metrics run unchanged.

    TRL computes a loss from per-token values, which it gets by calling a model on a whole batch.
    This class answers those calls:

    1. While TRL computes a loss or reference log-probs, calls of its models are diverted, ahead of
       DDP's and FSDP2's hooks (`diverting.py`). At any other time the models are as TRL left them.
    2. A call's tensors are read as requests without padding, each with its share of any images
       (`calls.py`).
    3. The requests run within the budget, and their outputs are padded again.
    4. A call with gradients goes to the `Update`, which may run the rows of later batches with it
       (`lookahead.py`). Its loop stays open until those batches' steps have ended. So it measures
       TRL's loss and backward, learns from them, and then sums the ranks' gradients.

    A trainer overrides only what is different for it:

    - It refuses its own settings in `_check_arguments`.
    - It names any further model, such as a teacher, in `_other_models`.
    - If a method besides `compute_loss` calls a model, it runs that inside `_diverting_calls`.
    - If it makes another call than the fused one, it overrides `_is_for_requests` and `_read`.
    - If its loss gets other batches than the data loader's, it overrides `_prepared_batches`.
    - If it gives logits to `compute_metrics`, it sets `_LABELS_KEY`.

    Args:
        memory_budget: As for `TrainerRank`. All the passes of a training step share it, and each
            pass of evaluation has the whole of it.
        rank_options: Other arguments of `TrainerRank`, such as `profile` and `log`.
    """

    # The key of the batch that TRL's `prediction_step` returns as the labels, beside the logits.
    _LABELS_KEY: ClassVar[str | None] = None
    _LOSS_IS_LIGHT = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._check_arguments(settings.by_name(super(TrainerCore, self).__init__, args, kwargs))
        # The model and the labels of the `prediction_step` under way.
        self.__evaluated: nn.Module | None = None
        self.__labels: torch.Tensor | None = None
        self.__trained_adapter: str | None = None  # of the latest training step
        self.__lookahead = Lookahead()
        self._update: Update | None = None  # that is under way
        self.__batches: list[Any] = []  # of the optimizer's step
        self.__losses: list[torch.Tensor] = []  # of those that have run before their turn
        with patched(_without_offloading(type(self))):
            super().__init__(*args, **kwargs)
        self._roles.clear()  # TRL may have dropped a reference whose log-probs it precomputed
        settings.check_engine(self)
        settings.check_model(self.model, is_placed=settings.has_placed_its_model(self))
        if _calls_reference(self.args, getattr(self, "ref_model", None)):
            settings.check_model(self.ref_model, is_placed=not self.is_fsdp_enabled)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """The `Trainer` calls this for all the batches of one step of the optimizer."""
        self.__batches, self.__losses = [], []
        self.__batches, num_items_in_batch = super().get_batch_samples(*args, **kwargs)
        return self.__batches, num_items_in_batch

    @interruptible
    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: torch.Tensor | int | None = None
    ) -> torch.Tensor:
        """Runs TRL's step, and adds the gradient that the stock trainer would.

        If later batches run together with this one, so do their steps, whose losses then wait.
        """
        if self.__losses:
            return self.__losses.pop(0)
        settings.check_engine(self)
        self.__trained_adapter = active_adapter(self.model)
        batches = list(dropwhile(lambda batch: batch is not inputs, self.__batches)) or [inputs]
        losses = []
        with self._training(self._role(POLICY, model)) as loop:
            self.__check_with_gradients(loop.role)
            update = Update(self, self.__lookahead, loop, batches, num_items_in_batch)
            backward = shadow(self.accelerator, "backward", update.backward)
            with patched([backward, shadow(self, "_update", update)]):
                while inputs is not None:
                    losses.append(super().training_step(model, inputs, num_items_in_batch))
                    inputs = update.next_batch()
                update.finish()
        if self.accelerator.sync_gradients:
            self.__batches = []
        loss, *self.__losses = losses
        return cast(torch.Tensor, loss)

    @interruptible
    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs TRL's step. `model` may be a wrapper that the trainer does not keep."""
        try:
            self.__evaluated = model
            if self._LABELS_KEY is not None:
                self.__labels = inputs.get(self._LABELS_KEY)
            return super().prediction_step(model, inputs, *args, **kwargs)
        finally:
            self.__evaluated = self.__labels = None

    def compute_loss_context_manager(self) -> ExitStack:
        """The `Trainer` enters this around every `compute_loss`, so a subclass's is covered too."""
        stack: ExitStack = super().compute_loss_context_manager()
        stack.enter_context(self._diverting_calls(Caller.ANY))
        return stack

    def _check_arguments(self, given: Mapping[str, Any]) -> None:
        """Raises for what the constructor's arguments show, before TRL loads or tokenises."""
        from transformers import TrainingArguments

        args = given.get("args")
        if isinstance(args, TrainingArguments):
            settings.check_arguments(args)
        if isinstance(given.get("model"), nn.Module):
            settings.check_model(given["model"])
        if _calls_reference(args, given.get("ref_model")):
            settings.check_model(given["ref_model"])
        settings.check_peft_config(given.get("peft_config"))

    def _other_models(self) -> dict[str, nn.Module | None]:
        """The models besides the policy whose calls are answered, by the names of their roles."""
        return {"reference": getattr(self, "ref_model", None)}

    def _is_for_requests(self, diverted: Diverted) -> bool:
        """Whether `_read` can answer the call. Any other is for the logits."""
        return bool(diverted.kwargs.get("fused_lm_head"))

    def _read(self, model: Any, keywords: Mapping[str, Any], only_log_probs: bool) -> ModelCall:
        """Reads a call of an unwrapped model as requests."""
        return FusedCall(model, self._without_first_labels(keywords), only_log_probs)

    def _prepared_batches(self, batches: Sequence[Any]) -> Sequence[Mapping[str, Any]]:
        """What the loss is expected to get for the first of these batches, whose step is under
        way, and for as many of the others as is known. With none, the loss is not rehearsed."""
        return batches

    @contextmanager
    def _diverting_calls(self, caller: Caller) -> Iterator[None]:
        """Answers calls of the models inside the block."""
        models = self.model, self.model_wrapped, self.__evaluated, *self._other_models().values()
        answer = partial(self._answer_call, caller=caller)
        with diverting_calls((model for model in models if model is not None), answer):
            yield

    def _answer_call(self, diverted: Diverted, caller: Caller) -> Any:
        """Returns what the model would have returned for this call."""
        model, loop, update = unwrap(diverted.called).module, self._training_loop, self._update
        trains = self.__is_policy(model) and torch.is_grad_enabled()
        if not trains and not self._is_for_requests(diverted):
            return self.__logits(diverted)
        if trains and update is not None:
            update.look_ahead()
        # The ranks may wait for each other only in a call that all of them are sure to make.
        on_every_rank = trains or caller is not Caller.ANY or is_unit(model)
        peers = (self._role_of(diverted.called) if loop is None else loop.role).rank
        only_log_probs = caller is Caller.TRL_FOR_LOG_PROBS
        with raising_on_every_rank(peers) if on_every_rank else nullcontext():
            if not self._is_for_requests(diverted):
                raise TrainerRankRuntimeSupportError(
                    "The loss calls the model without fused_lm_head=True, to train on a whole "
                    "batch's logits, and no budget can hold those. Compute it from the fused "
                    "call's outputs, or use the stock trainer."
                )
            known = update and update.foreseen(diverted, by_trl=caller is not Caller.ANY)
            call = known.call if known else self._read(model, diverted.keywords, only_log_probs)
        if known and not trains:
            return known.answer
        if not trains:
            return self._without_gradients(diverted.called, [call], is_old=only_log_probs)[0]
        if update is not None:
            return update.answer(call)
        raise TrainerRankRuntimeSupportError(
            "The policy was called with gradients outside trainer_rank's training_step, which "
            "reduces them. If you override that method, call it through super()."
        )

    def _without_gradients(
        self, called: nn.Module, calls: Sequence[ModelCall], *, is_old: bool = False
    ) -> list[Any]:
        """Runs these calls of one model together. The log calls the policy old if `is_old`."""
        role, name = self._role_of(called), "old policy" if is_old else "policy"
        if not self.__is_policy(called):
            name = self._name_of_other(called)
        elif active_adapter(called) != self.__trained_adapter:
            name = "reference"
        with self._running_calls(role, calls), self._step_log.naming(name):
            outputs = role.rank.forward([call.requests for call in calls], no_grad=True)
            return [call.answer(own) for call, own in zip(calls, outputs, strict=True)]

    @contextmanager
    def _running_calls(self, role: Role, calls: Sequence[ModelCall]) -> Iterator[None]:
        """The requests of these calls run inside the block."""
        model = unwrap(role.model).module
        with explaining_memory_errors(), self._running(model), ExitStack() as stack:
            fused = [call for call in calls if isinstance(call, FusedCall)]
            for call in fused:
                self._warn_of_layout(role, call.batch)
            if fused:
                stack.enter_context(fused[0].precision())
            with patched(noise_at_width(model.get_input_embeddings(), calls[0].width)):
                yield

    @contextmanager
    def _running(self, model: nn.Module) -> Iterator[None]:
        """Sets an unwrapped model up for its rank's forwards, and for their replays in backward."""
        layers = [*self._compiled_layers(model), *self._planned_layers(model)]
        with running_own_forward(model), patched(layers):
            yield

    def _owns_predictions(self) -> bool:
        return not any(map(self._is_overridden, _METHODS_THAT_READ_LOGITS))

    def _is_overridden(self, method: str) -> bool:
        """Whether the user's code, in a subclass or on this object, has replaced the method."""
        for base in type(self).__mro__:
            package = base.__module__.partition(".")[0]
            if method in vars(base) and package not in ("trainer_rank", "trl", "transformers"):
                return True
        return method in vars(self)

    def __check_with_gradients(self, role: Role) -> None:
        """Runs the update's self-check before the first step's other passes, such as that of the
        reference with the adapter off. It serves them too, while theirs would not serve it."""
        if SelfChecks in role.measured:
            return
        role.measured[SelfChecks], model = True, unwrap(role.model).module
        role.model.train()  # as the stock step is about to
        with self._running(model):
            view = CausalLM(model)
            if can_run_in_advance(view):
                with view.precision():
                    role.rank.self_checks.in_advance(view, grad=True)

    def __is_policy(self, called: nn.Module) -> bool:
        return unwrap(called).module is unwrap(self.model).module

    def _name_of_other(self, called: nn.Module) -> str:
        """A model without a name is one that the user has passed to `prediction_step`."""
        names = {model: name for name, model in self._other_models().items()}
        return names.get(called, "evaluated model")

    def _role_of(self, called: nn.Module) -> Role:
        if self.__is_policy(called):
            return self._policy_role()
        return self._role(self._name_of_other(called), called)

    def _policy_role(self) -> Role:
        """That of the training step under way, or else that of evaluation."""
        if self._training_loop is None:
            return self._role(EVALUATED_POLICY, self.model)
        return self._training_loop.role

    def __logits(self, diverted: Diverted) -> Any:
        """Answers a call without gradients that is for a whole batch's logits.

        TRL makes one for each batch with predictions. Any other is the user's, who expects plain
        logits, and so gets the stock forward.
        """
        from transformers.modeling_outputs import CausalLMOutput

        predictor, labels = self._predictor, self.__labels
        if predictor is not None and predictor.owns_step and labels is not None:
            return CausalLMOutput(logits=self.__predictions(diverted, predictor, labels))
        self._warn_once(
            "The model was called without fused_lm_head=True, for a whole batch's logits. That "
            "forward is the stock one: the batch size sets its memory, and memory_budget does not."
        )
        return diverted.pass_on()

    def __predictions(self, diverted: Diverted, predictor: Predictor, labels: torch.Tensor) -> Any:
        """Runs the batch in parts, and returns its logits, which may be preprocessed already."""
        role, given = self._role_of(diverted.called), diverted.keywords
        given = {key: value for key, value in given.items() if key not in _NOT_FOR_LOGITS}
        model = unwrap(diverted.called).module
        rows = rows_of(with_media_divided(given, model))
        ids = rows["input_ids"]
        width = predictor.agree(ids.shape[1])
        assert width is not None  # every process is here, with a width
        wanted = Wanted(labels.to(ids.device), width)

        def forward(part: dict[str, Any]) -> Any:
            return diverted.usual(**part, use_cache=False)

        # If a sequence does not fit, the rows pass the budget, and the predictor says so.
        with self._running(model), suppress(TrainerRankMemoryError):
            stock = _layout_of(role, frozenset(rows)).logits()
            if is_flattened(rows):
                unlabelled = {**rows, "labels": torch.full_like(ids, IGNORE)}
                batch = CollatedBatch.read(unlabelled, model, keep_unscored=True)
                return predictor.by_sequences(role.rank, batch, stock, wanted)
        return predictor.by_rows(role.rank, forward, rows, stock, wanted)

    def _warn_of_layout(self, role: Role, batch: CollatedBatch) -> None:
        difference = _layout_of(role, batch.keys).difference(batch)
        if difference is not None:
            self._warn_once(
                f"{difference} trainer_rank computes each sequence as if it were alone, so its "
                "results differ from the stock trainer's.",
                subject="layout",
            )


def stock_trainer(name: str) -> Any:
    """TRL's class, to derive ours from. If it has gone, the others must still be importable."""
    import trl

    return getattr(trl, name, object)


def _calls_reference(args: Any, reference: object) -> bool:
    """One whose log-probs are precomputed runs in the constructor, or not at all."""
    return isinstance(reference, nn.Module) and not getattr(args, "precompute_ref_log_probs", False)


def _without_offloading(kind: type) -> list[Patch]:
    """Patches under which TRL's constructor sets up nothing for `activation_offloading`.

    That expects one forward and then one backward, and a step here has several of each. What does
    not fit is recomputed instead. The config stays as it is, and so does its copy in a checkpoint.
    """
    name = "get_act_offloading_ctx_manager"
    modules = {base.__module__ for base in kind.__mro__ if base.__module__.startswith("trl.")}
    namespaces = [vars(sys.modules[module]) for module in modules]
    return [
        on_this_thread(namespace, name, lambda *_, **__: nullcontext())
        for namespace in namespaces
        if name in namespace
    ]


def _layout_of(role: Role, keys: frozenset[str]) -> StockLayout:
    """What the stock forward makes of padding and packing, in batches that have these keys."""
    module = unwrap(role.model).module
    keys = kind_of_batch(keys, module) - {"labels", "shift_labels"}
    if keys not in role.measured:
        checks = role.rank.self_checks
        role.measured[keys] = StockLayout(CausalLM(module), checks, keys, use_cache=False)
    layout: StockLayout = role.measured[keys]
    return layout
