"""`TrainerRankMixin`: transformers' `Trainer`, with a `training_step` that fits in memory."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed import ReduceOp

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.inputs import ForwardInput
from trainer_rank.integrations.hf_trainer import loss_check
from trainer_rank.integrations.hf_trainer.batch import CollatedBatch, keys_of, without_first_labels
from trainer_rank.integrations.hf_trainer.unsupported import check_trainer
from trainer_rank.memory.tracker import PeakTracker
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.outputs import MicroBatch
from trainer_rank.rank import TrainerRank
from trainer_rank.requests import IGNORE
from trainer_rank.utils.messages import warn
from trainer_rank.utils.sizes import parse_bytes

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

_LOGGED_NAMES = ("memory_peak_mib", "memory_predicted_mib", "micro_batches")
_MIB = 2**20


class TrainerRankMixin(_Base):  # type: ignore[misc]
    """Runs each batch of a `Trainer` in micro-batches that fit, with the stock gradient and loss.

        class BudgetedTrainer(TrainerRankMixin, Trainer): ...

    For each batch it does this:

    1. It cuts the collator's tensors into sequences without padding (`batch.py`).
    2. It checks that the stock loss is the cross-entropy of those sequences, each run alone. That
       is measured once for each kind of batch, on a few tokens (`loss_check.py`).
    3. It runs the sequences through a `TrainerRank`, with a backward for each micro-batch, scaled
       as the `Trainer` would scale the whole batch's.

    What it cannot reproduce raises `TrainerRankRuntimeSupportError`.

    Args:
        memory_budget: As for `TrainerRank`. It applies to each `training_step`.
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
        known = inspect.signature(TrainerRank).parameters.keys() - {
            "model",
            "memory_budget",
            "data",
        }
        for name in self.__options.keys() - known:
            raise TypeError(f"rank_options may have {sorted(known)}; found {name!r}")
        if memory_budget is not None:
            self.__options["memory_budget"] = parse_bytes("memory_budget", memory_budget)
        self.__rank: tuple[nn.Module, TrainerRank] | None = None
        self.__behaviours: dict[object, loss_check.StockBehaviour] = {}
        self.__highest_logged: dict[str, float] = {}
        self.__warned_of_first_labels = False
        super().__init__(*args, **kwargs)
        check_trainer(self, TrainerRankMixin)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """Removes the labels that are not scored, before `num_items_in_batch` counts them."""
        return super().get_batch_samples(
            map(self.__without_first_labels, epoch_iterator), *args, **kwargs
        )

    def training_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        num_items_in_batch: torch.Tensor | int | None = None,
    ) -> torch.Tensor:
        check_trainer(self, TrainerRankMixin)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        if self.__rank is None or self.__rank[0] is not model:
            self.__rank = model, TrainerRank(model, data="local", **self.__options)
            self.__behaviours.clear()
        rank, has_items = self.__rank[1], num_items_in_batch is not None
        inputs = self._prepare_inputs(self.__without_first_labels(inputs))

        with _raising_on_every_rank(rank):
            behaviour = self.__behaviour(keys_of(inputs), has_items)
            batch = CollatedBatch.read(inputs)
            behaviour.check(batch)
        by_items = behaviour.divides_by_items if self.label_smoother is None else has_items
        count = float(num_items_in_batch or 0) if by_items else batch.target_count
        weight = self.__loss_weight(has_items)
        # The stock gradient is the mean over processes, and a TrainerRank gives their sum.
        scale = weight / (count or 1) / self.accelerator.num_processes
        total = self.__accumulate(rank, self.__requests(batch), scale)

        every = self.args.torch_empty_cache_steps
        if every is not None and self.state.global_step % every == 0:
            torch.cuda.empty_cache()
        return total * weight / count  # NaN without targets, which the Trainer's logging expects

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Logs, with each training loss, the highest memory figures since the previous one."""
        if "loss" in logs:
            logs.update(self.__highest_logged)
            self.__highest_logged = {}
        super().log(logs, *args, **kwargs)

    def __without_first_labels(self, batch: Any) -> Any:
        cleaned = without_first_labels(batch)
        if cleaned is not batch and not self.__warned_of_first_labels:
            self.__warned_of_first_labels = True
            warn(
                "The first token after left padding has a label, which the stock Trainer predicts "
                "from padding. It is left out: loss and gradient are those of right padding."
            )
        return cleaned

    def __behaviour(self, keys: frozenset[str], has_items: bool) -> loss_check.StockBehaviour:
        """Measures the model, once for each set of keys.

        This runs forwards, which under FSDP2 all ranks must do together. So it comes before the
        batch's values are read, where one rank alone might raise.
        """
        if self.label_smoother is not None and "shift_labels" in keys:
            raise TrainerRankRuntimeSupportError(
                "The Trainer's label smoothing does not read shift_labels, and scores labels "
                "instead. To train on shift_labels, set label_smoothing_factor=0. To smooth, put "
                "the same targets in labels, not shifted, and pass no shift_labels."
            )
        kind = keys, has_items and self.model_accepts_loss_kwargs
        if kind not in self.__behaviours:
            model = CausalLM(self.model)
            with self.compute_loss_context_manager(), model.precision():
                self.__behaviours[kind] = loss_check.measure(model, *kind)
        return self.__behaviours[kind]

    def __loss_weight(self, has_items: bool) -> float:
        """What the stock `compute_loss` and `training_step` multiply the model's loss by."""
        counted = has_items and self.model_accepts_loss_kwargs
        across = counted and self.args.average_tokens_across_devices
        weight: float = self.accelerator.num_processes if across else 1
        scaled = getattr(self, "loss_is_scaled_for_ga", None)
        if not (counted if scaled is None else scaled):
            weight /= self.current_gradient_accumulation_steps
        return weight

    def __requests(self, batch: CollatedBatch) -> list[ForwardInput]:
        smoothed = self.label_smoother is not None
        return [
            ForwardInput(
                input_tokens=tokens,
                target_tokens=targets,
                logits=smoothed,
                output_mask=targets != IGNORE if smoothed else None,
            )
            for tokens, targets in zip(batch.tokens, batch.targets, strict=True)
        ]

    def __summed_loss(self, batch: MicroBatch) -> torch.Tensor:
        loss = -torch.cat([output.target_logprobs for output in batch.outputs]).sum()
        if self.label_smoother is None:
            return loss
        means = [output.logits.float().log_softmax(-1).mean(-1) for output in batch.outputs]
        return torch.lerp(loss, -torch.cat(means).sum(), self.label_smoother.epsilon)

    def __accumulate(
        self, rank: TrainerRank, requests: list[ForwardInput], scale: float
    ) -> torch.Tensor:
        """Adds the gradient of `scale` times the summed loss, and returns that sum."""
        total = torch.zeros((), device=self.args.device)
        predicted_bytes = count = 0
        with (
            PeakTracker(self.args.device) as tracker,
            closing(rank.forward_micro_batches(requests)) as batches,
        ):
            while True:
                start_bytes = tracker.current_bytes
                with self.compute_loss_context_manager():
                    batch = next(batches, None)
                if batch is None:
                    break
                loss = self.__summed_loss(batch)
                self.accelerator.backward(loss * scale)
                total += loss.detach()
                predicted_bytes = max(
                    predicted_bytes, start_bytes + batch.stats.estimated_required_bytes
                )
                count += 1
                del batch, loss
        figures = total.new_tensor([tracker.peak_bytes / _MIB, predicted_bytes / _MIB, count])
        for name, value in zip(
            _LOGGED_NAMES, rank.reduce(figures, ReduceOp.MAX).tolist(), strict=True
        ):
            self.__highest_logged[name] = max(value, self.__highest_logged.get(name, 0))
        return total


@contextmanager
def _raising_on_every_rank(rank: TrainerRank) -> Iterator[None]:
    """Raises an error from the block on the other ranks too.

    They are waiting in `forward_micro_batches()`, which shares an error in any rank's inputs. So
    this rank joins that call, with inputs that raise the error when they are read.
    """

    def failing(error: Exception) -> Iterator[ForwardInput]:
        yield from ()
        raise error

    try:
        yield
    except (TypeError, ValueError, TrainerRankRuntimeSupportError) as error:
        rank.forward_micro_batches(failing(error))
        raise
