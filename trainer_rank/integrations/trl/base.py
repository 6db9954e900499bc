"""What all the trainers share: answering TRL's calls of the model from a `TrainerRank`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.integrations.hf_trainer import layout_check
from trainer_rank.integrations.hf_trainer.hooks import guarding_hooks
from trainer_rank.integrations.hf_trainer.options import rank_arguments
from trainer_rank.integrations.hf_trainer.refusals import (
    explaining_memory_errors,
    raising_on_every_rank,
)
from trainer_rank.integrations.hf_trainer.unsupported import check_engine
from trainer_rank.integrations.hf_trainer.usage import HighestUsage
from trainer_rank.integrations.trl.fused_call import FusedCall
from trainer_rank.integrations.trl.passes import Call, TrainingPass
from trainer_rank.integrations.trl.ranks import Ranks
from trainer_rank.integrations.trl.seam import diverting_calls
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.neftune import noise_at_width
from trainer_rank.rank import TrainerRank
from trainer_rank.sharding.wrappers import unwrap
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.messages import WarnOnce, warn
from trainer_rank.utils.patching import patched, shadow

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class _Step(NamedTuple):
    """The training step that is under way."""

    rank: TrainerRank
    gradient_pass: TrainingPass


class BudgetedTrainer(_Base):  # type: ignore[misc]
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

    def __init__(
        self,
        *args: Any,
        memory_budget: int | float | str | None = None,
        rank_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if any(getattr(one, "activation_offloading", False) for one in (*args, kwargs.get("args"))):
            raise TrainerRankRuntimeSupportError(
                "activation_offloading expects one forward and then one backward, and a step here "
                "has several of each. Set it to False: what does not fit is recomputed instead."
            )
        self._ranks = Ranks(rank_arguments(memory_budget, rank_options))
        self._warn_once = WarnOnce()
        self.__step: _Step | None = None
        self.__evaluated: nn.Module | None = None  # the model that `prediction_step` was given
        self.__layouts: dict[frozenset[str], layout_check.StockLayout] = {}
        self.__warned_of_layout = False
        self.__highest_usage = HighestUsage()
        super().__init__(*args, **kwargs)
        self._ranks.clear()  # TRL may have dropped a reference whose log-probs it precomputed
        check_engine(self)

    @interruptible
    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: torch.Tensor | int | None = None
    ) -> torch.Tensor:
        """Runs TRL's step, and adds the gradient that the stock trainer would."""
        check_engine(self)
        rank = self._ranks.get("training", model, has_noise=self.neftune_noise_alpha is not None)
        stock_backward = self.accelerator.backward

        def backward(loss: torch.Tensor, **options: Any) -> None:
            # The stock gradient is the mean over processes, and a TrainerRank gives their sum.
            stock_backward(loss / self.accelerator.num_processes, **options)

        gradient_pass = TrainingPass(rank, self.args.device)
        self.__step = _Step(rank, gradient_pass)
        try:
            with (
                guarding_hooks(model, rank, self.accelerator),
                patched([shadow(self.accelerator, "backward", backward)]),
                gradient_pass,
            ):
                loss: torch.Tensor = super().training_step(model, inputs, num_items_in_batch)
        finally:
            self.__step = None
        self.__highest_usage.add(rank, gradient_pass.usage, self.args.device)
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
        stack.enter_context(self._diverting_calls())
        return stack

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Logs, with each training loss, the highest memory figures since the previous one."""
        if "loss" in logs:
            logs.update(self.__highest_usage.take())
        super().log(logs, *args, **kwargs)

    @contextmanager
    def _diverting_calls(self, *, only_log_probs: bool = False) -> Iterator[None]:
        """Answers calls of the models inside the block. `only_log_probs` is as for `FusedCall`."""
        models = self.model, self.model_wrapped, self.__evaluated, getattr(self, "ref_model", None)
        answer = partial(self.__answer, only_log_probs=only_log_probs)
        with diverting_calls((model for model in models if model is not None), answer):
            yield

    def _read(self, model: Any, keywords: Mapping[str, Any], only_log_probs: bool) -> Call | None:
        """The call of an unwrapped model as requests, or `None` if it is for the logits."""
        if not keywords.get("fused_lm_head"):
            return None
        return FusedCall(model, keywords, only_log_probs)

    def _train_on(self, call: Call, gradient_pass: TrainingPass) -> Any:
        """Answers a call that needs gradients."""
        return call.answer(gradient_pass.whole(call.requests))

    def _logits(
        self, rank: TrainerRank, model: Any, usual: Callable[..., Any], given: dict[str, Any]
    ) -> Any:
        """Answers a call without gradients that is for a whole batch's logits."""
        self._warn_once(
            "The model was called without fused_lm_head=True, for a whole batch's logits. That "
            "forward is the stock one: the batch size sets its memory, and memory_budget does not."
        )
        return usual(**given)

    def _layout(self, model: Any, keys: frozenset[str]) -> layout_check.StockLayout:
        """What the stock forward makes of padding and packing. Every rank measures it, or none."""
        keys -= {"labels", "shift_labels"}
        if keys not in self.__layouts:
            view = CausalLM(model)
            with view.precision():
                self.__layouts[keys] = layout_check.measure(view, keys, use_cache=False)
        return self.__layouts[keys]

    def _is_overridden(self, method: str) -> bool:
        """Whether the user's code, in a subclass or on this object, has replaced the method."""
        owners = (one for one in type(self).__mro__ if method in vars(one))
        return method in vars(self) or any(
            one.__module__.partition(".")[0] not in ("trainer_rank", "trl", "transformers")
            for one in owners
        )

    def __answer(
        self,
        called: nn.Module,
        usual: Callable[..., Any],
        keywords: dict[str, Any],
        only_log_probs: bool,
    ) -> Any:
        model, step = unwrap(called).module, self.__step
        is_policy = model is unwrap(self.model).module
        trains = is_policy and torch.is_grad_enabled()
        if not is_policy:
            rank = self._ranks.get("reference", called)
        else:
            rank = self._ranks.get("evaluation", self.model) if step is None else step.rank
        with raising_on_every_rank(rank):
            call = self._read(model, keywords, only_log_probs)
        if call is None:
            if trains:
                raise TrainerRankRuntimeSupportError(
                    "The loss calls the model without fused_lm_head=True, to train on a whole "
                    "batch's logits, and no budget can hold those. Compute it from the fused "
                    "call's outputs, or use the stock trainer."
                )
            return self._logits(rank, model, usual, keywords)
        with explaining_memory_errors(), ExitStack() as stack:
            if isinstance(call, FusedCall):
                self.__warn_of_layout(self._layout(model, call.batch.keys).difference(call.batch))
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

    def __warn_of_layout(self, difference: str | None) -> None:
        if difference is not None and not self.__warned_of_layout:
            self.__warned_of_layout = True  # the message may differ from batch to batch
            warn(
                f"{difference} trainer_rank computes each sequence as if it were alone, so its "
                "results differ from the stock trainer's."
            )
