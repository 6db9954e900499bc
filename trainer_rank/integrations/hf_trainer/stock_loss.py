"""What the stock `compute_loss` would make of a batch: its sequences, its terms and its divisor."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.integrations.hf_trainer import loss_check
from trainer_rank.integrations.hf_trainer.batch import CollatedBatch
from trainer_rank.integrations.hf_trainer.cross_entropy import Objective
from trainer_rank.integrations.hf_trainer.loss_check import StockBehaviour
from trainer_rank.integrations.hf_trainer.refusals import raising_on_every_rank
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.rank import TrainerRank

if TYPE_CHECKING:
    from transformers import Trainer

Behaviours = dict[tuple[object, ...], StockBehaviour]  # by all that they were measured under


class StockLoss:
    """Reads one batch for a `Trainer`. Whatever one rank of `rank` refuses, all of them refuse.

    The ranks agree before and after measuring, because under FSDP2 all must measure or none.
    """

    def __init__(
        self, trainer: "Trainer", rank: TrainerRank, behaviours: Behaviours, *, has_items: bool
    ) -> None:
        self.trainer, self.rank, self._behaviours = trainer, rank, behaviours
        self._passes_items = has_items and trainer.model_accepts_loss_kwargs
        self.smoother = trainer.label_smoother
        self._router = loss_check.router_loss_of(trainer.model)

    def behaviour(self, keys: frozenset[str]) -> StockBehaviour:
        """What the model does with batches that have these keys."""
        module, passes_items = self.trainer.model, self._passes_items
        kind = keys, passes_items, module.training, module.dtype, bool(self._router)
        with raising_on_every_rank(self.rank):
            if kind not in self._behaviours:
                model = CausalLM(module)
                with self.trainer.compute_loss_context_manager(), model.precision():
                    behaviour = loss_check.measure(model, keys, passes_items)
                self._behaviours[kind] = behaviour
        return self._behaviours[kind]

    def read(
        self, inputs: Mapping[str, Any], *, keep_unscored: bool = False
    ) -> tuple[CollatedBatch, StockBehaviour]:
        """The batch's sequences, if each gives alone what it gives in the batch."""
        with raising_on_every_rank(self.rank):
            batch = CollatedBatch.read(inputs, keep_unscored=keep_unscored)
            if self.smoother is not None and "shift_labels" in batch.keys:
                raise TrainerRankRuntimeSupportError(
                    "The Trainer's label smoothing does not read shift_labels, and scores labels "
                    "instead. To train on shift_labels, set label_smoothing_factor=0. To smooth, "
                    "put the same targets in labels, not shifted, and pass no shift_labels."
                )
        behaviour = self.behaviour(batch.keys)
        with raising_on_every_rank(self.rank):
            if self.objective(behaviour).router is not None and not keep_unscored:
                batch = CollatedBatch.read(inputs, keep_unscored=True)
            behaviour.layout.check(batch)
        return batch, behaviour

    def objective(self, behaviour: StockBehaviour) -> Objective:
        """The label smoother replaces the model's own loss, and so drops the router's."""
        if self.smoother is not None:
            return Objective(smoothing=self.smoother.epsilon, router=None)
        return Objective(smoothing=0.0, router=self._router if behaviour.adds_router_loss else None)

    def weight_and_count(
        self,
        behaviour: StockBehaviour,
        target_count: int,
        num_items_in_batch: torch.Tensor | int | None,
    ) -> tuple[float, float]:
        """The stock loss is `weight * (summed cross-entropy / count + the router's loss)`."""
        if num_items_in_batch is None:
            return 1, target_count
        trainer = self.trainer
        counts_all_ranks = (
            trainer.model_accepts_loss_kwargs and trainer.args.average_tokens_across_devices
        )
        weight = trainer.accelerator.num_processes if counts_all_ranks else 1
        if behaviour.divides_by_items or self.smoother is not None:
            return weight, float(num_items_in_batch)
        return weight, target_count
