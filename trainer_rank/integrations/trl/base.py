"""What all the trainers share: answering TRL's calls of the model from a `TrainerRank`."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.integrations.hf_trainer import layout_check
from trainer_rank.integrations.hf_trainer.base import TrainerWithRanks
from trainer_rank.integrations.hf_trainer.hooks import guarding_hooks
from trainer_rank.integrations.hf_trainer.layout_check import StockLayout
from trainer_rank.integrations.hf_trainer.refusals import (
    explaining_memory_errors,
    raising_on_every_rank,
)
from trainer_rank.integrations.hf_trainer.unsupported import check_engine, check_model
from trainer_rank.integrations.trl.fused_call import FusedCall
from trainer_rank.integrations.trl.fused_head import running_own_forward
from trainer_rank.integrations.trl.passes import Call, TrainingPass
from trainer_rank.integrations.trl.seam import Diverted, diverting_calls
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.neftune import noise_at_width
from trainer_rank.rank import TrainerRank
from trainer_rank.sharding.fsdp2_state import is_unit
from trainer_rank.sharding.protocol import unwrap
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.patching import patched, shadow

_Layouts = dict[frozenset[str], StockLayout]  # by the batch's keys


class Caller(Enum):
    """What is known of the code that calls a model."""

    ANY = auto()  # it may be the user's, and call more often on one rank than on another
    TRL = auto()  # every rank makes the same calls
    TRL_FOR_LOG_PROBS = auto()  # as `TRL`, and it reads nothing of an answer but the log-probs


class _Step(NamedTuple):
    """The training step that is under way."""

    rank: TrainerRank
    gradient_pass: TrainingPass


class BudgetedTrainer(TrainerWithRanks):
    """Goes before one of TRL's trainers, whose data handling, loss and metrics run unchanged.

    TRL computes a loss from per-token values, which it gets by calling the model on a whole batch.
    This class answers those calls:

    1. While TRL computes a loss or reference log-probs, calls of the policy and the reference are
       diverted, ahead of DDP's and FSDP2's hooks. At any other time the models are as TRL left
       them, so generation is TRL's own.
    2. A call's tensors are read as requests without padding (`fused_call.py`, `reward.py`).
    3. The requests run within the budget (`passes.py`), and their outputs are padded again.
    4. The loop of a pass with gradients stays open until the training step ends. So it measures
       TRL's loss and backward, learns from them, and then sums the ranks' gradients.

    Args:
        memory_budget: As for `TrainerRank`. It applies to each pass: the policy's, the reference's,
            the old policy's and evaluation's.
        rank_options: Other arguments of `TrainerRank`, such as `profile` and `log`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if any(getattr(one, "activation_offloading", False) for one in (*args, kwargs.get("args"))):
            raise TrainerRankRuntimeSupportError(
                "activation_offloading expects one forward and then one backward, and a step here "
                "has several of each. Set it to False: what does not fit is recomputed instead."
            )
        self._step_under_way: _Step | None = None
        self.__evaluated: nn.Module | None = None  # the model that `prediction_step` was given
        self.__layouts: WeakKeyDictionary[TrainerRank, _Layouts] = WeakKeyDictionary()
        super().__init__(*args, **kwargs)
        self._ranks.clear()  # TRL may have dropped a reference whose log-probs it precomputed
        check_engine(self)
        check_model(self.model)

    @interruptible
    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: torch.Tensor | int | None = None
    ) -> torch.Tensor:
        """Runs TRL's step, and adds the gradient that the stock trainer would."""
        check_engine(self)
        rank = self._training_rank(model)
        gradient_pass = TrainingPass(rank, self.args.device)
        stock_backward = self.accelerator.backward

        def backward(loss: torch.Tensor, **options: Any) -> None:
            if not gradient_pass.has_begun:
                self._warn_once(
                    "The loss was computed without a call of the policy that has gradients. The "
                    "step is the stock one: the batch size sets its memory, and memory_budget "
                    "does not."
                )
                stock_backward(loss, **options)
                return
            # The stock gradient is the mean over processes, and a TrainerRank gives their sum.
            with self._running(unwrap(model).module):
                stock_backward(loss / self.accelerator.num_processes, **options)

        self._step_under_way = _Step(rank, gradient_pass)
        try:
            with (
                guarding_hooks(model, rank, self.accelerator),
                patched([shadow(self.accelerator, "backward", backward)]),
                gradient_pass,
            ):
                loss: torch.Tensor = super().training_step(model, inputs, num_items_in_batch)
        finally:
            self._step_under_way = None
        self._highest_usage.add(rank, gradient_pass.usage, self.args.device)
        return loss

    @interruptible
    def prediction_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Runs TRL's step. `model` may be a wrapper that the trainer does not keep."""
        self.__evaluated = model
        try:
            return super().prediction_step(model, *args, **kwargs)
        finally:
            self.__evaluated = None

    def compute_loss_context_manager(self) -> ExitStack:
        """The `Trainer` enters this around every `compute_loss`, so a subclass's is covered too."""
        stack: ExitStack = super().compute_loss_context_manager()
        stack.enter_context(self._diverting_calls(Caller.ANY))
        return stack

    @contextmanager
    def _diverting_calls(self, caller: Caller) -> Iterator[None]:
        """Answers calls of the models inside the block."""
        models = self.model, self.model_wrapped, self.__evaluated, getattr(self, "ref_model", None)
        answer = partial(self._answer_call, caller=caller)
        with diverting_calls((model for model in models if model is not None), answer):
            yield

    def _answer_call(self, diverted: Diverted, caller: Caller) -> Any:
        """What a call of the policy or the reference returns."""
        model, step = unwrap(diverted.called).module, self._step_under_way
        trains = self.__is_policy(model) and torch.is_grad_enabled()
        if not trains and not self._is_for_requests(diverted):
            return self._logits(diverted)
        rank = self._rank_for(diverted.called)
        # The ranks may wait for each other only in a call that all of them are sure to make.
        on_every_rank = trains or caller is not Caller.ANY or is_unit(model)
        peers = rank if step is None else step.rank
        with raising_on_every_rank(peers) if on_every_rank else nullcontext():
            if not self._is_for_requests(diverted):
                raise TrainerRankRuntimeSupportError(
                    "The loss calls the model without fused_lm_head=True, to train on a whole "
                    "batch's logits, and no budget can hold those. Compute it from the fused "
                    "call's outputs, or use the stock trainer."
                )
            call = self._read(model, diverted.keywords, caller is Caller.TRL_FOR_LOG_PROBS)
        with explaining_memory_errors(), self._running(model), ExitStack() as stack:
            if isinstance(call, FusedCall):
                self.__warn_of_layout(self._layout(rank, model, call.batch.keys), call)
                stack.enter_context(call.precision())
            stack.enter_context(patched(noise_at_width(model.get_input_embeddings(), call.width)))
            if not trains:
                return call.answer(rank.forward(call.requests, no_grad=True))
            if step is not None:
                return self._train_on(call, step.gradient_pass)
        raise TrainerRankRuntimeSupportError(
            "The policy was called with gradients outside trainer_rank's training_step, which "
            "reduces them. If you override that method, call it through super()."
        )

    def _is_for_requests(self, diverted: Diverted) -> bool:
        """Whether `_read` can answer the call. Any other is for the logits."""
        return bool(diverted.kwargs.get("fused_lm_head"))

    def _read(self, model: Any, keywords: Mapping[str, Any], only_log_probs: bool) -> Call:
        """The call of an unwrapped model, as requests."""
        return FusedCall(model, self._without_first_labels(keywords), only_log_probs)

    def _train_on(self, call: Call, gradient_pass: TrainingPass) -> Any:
        """Answers a call that needs gradients."""
        return call.answer(gradient_pass.whole(call.requests))

    def _logits(self, diverted: Diverted) -> Any:
        """Answers a call without gradients that is for a whole batch's logits."""
        self._warn_once(
            "The model was called without fused_lm_head=True, for a whole batch's logits. That "
            "forward is the stock one: the batch size sets its memory, and memory_budget does not."
        )
        return diverted.pass_on()

    def _rank_for(self, called: nn.Module) -> TrainerRank:
        if not self.__is_policy(called):
            return self._ranks.get("reference", called)
        if self._step_under_way is None:
            return self._ranks.get("evaluation", self.model)
        return self._step_under_way.rank

    @contextmanager
    def _running(self, model: nn.Module) -> Iterator[None]:
        """Sets an unwrapped model up for its rank's forwards, and for their replays in backward."""
        with running_own_forward(model), patched(self._layer_compiler.patches(model)):
            yield

    def _layout(self, rank: TrainerRank, model: Any, keys: frozenset[str]) -> StockLayout:
        """What the stock forward makes of padding and packing."""
        layouts, keys = self.__layouts.setdefault(rank, {}), keys - {"labels", "shift_labels"}
        if keys not in layouts:
            view = CausalLM(model)
            with view.precision():
                layouts[keys] = layout_check.measure(view, keys, use_cache=False)
        return layouts[keys]

    def _is_overridden(self, method: str) -> bool:
        """Whether the user's code, in a subclass or on this object, has replaced the method."""
        owners = (one for one in type(self).__mro__ if method in vars(one))
        return method in vars(self) or any(
            one.__module__.partition(".")[0] not in ("trainer_rank", "trl", "transformers")
            for one in owners
        )

    def __is_policy(self, called: nn.Module) -> bool:
        return unwrap(called).module is unwrap(self.model).module

    def __warn_of_layout(self, layout: StockLayout, call: FusedCall) -> None:
        if (difference := layout.difference(call.batch)) is not None:
            self._warn_of(
                "layout",
                f"{difference} trainer_rank computes each sequence as if it were alone, so its "
                "results differ from the stock trainer's.",
            )
