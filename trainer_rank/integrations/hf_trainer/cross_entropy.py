"""The `Trainer`'s loss, summed over a batch's sequences in micro-batches that fit."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from typing import Any, NamedTuple

import torch

from trainer_rank.inputs import ForwardInput
from trainer_rank.integrations.hf_trainer.batch import CollatedBatch
from trainer_rank.integrations.hf_trainer.router_loss import RouterLoss
from trainer_rank.integrations.hf_trainer.usage import Usage
from trainer_rank.memory.tracker import PeakTracker
from trainer_rank.rank import TrainerRank
from trainer_rank.requests import IGNORE

_MIB = 2**20


class Objective(NamedTuple):
    """What the loss is made of."""

    smoothing: float
    router: RouterLoss | None


class Terms(NamedTuple):
    cross_entropy: torch.Tensor  # summed over the targets
    router: torch.Tensor | float  # with its coefficient

    def loss(self, count: float) -> torch.Tensor:
        return self.cross_entropy / count + self.router


class Total:
    """Adds up the terms of a batch's parts, without their graphs."""

    def __init__(self, objective: Objective, device: torch.device) -> None:
        self.objective = objective
        self._cross_entropy = torch.zeros((), device=device)
        self._router_sums: list[torch.Tensor] = []

    def add(self, cross_entropy: torch.Tensor, router_logits: Sequence[torch.Tensor]) -> Terms:
        """Returns the terms of this part, as if it were the whole batch."""
        self._cross_entropy += cross_entropy.detach()
        if (router := self.objective.router) is None:
            return Terms(cross_entropy, 0.0)
        sums = torch.stack([router.sums(logits) for logits in router_logits]).sum(0)
        self._router_sums.append(sums.detach())
        return Terms(cross_entropy, router.weighted([sums]))

    @property
    def terms(self) -> Terms:
        router = self.objective.router
        return Terms(self._cross_entropy, router.weighted(self._router_sums) if router else 0.0)


def summed_loss(
    rank: TrainerRank,
    batch: CollatedBatch,
    objective: Objective,
    *,
    device: torch.device,
    forward_context: Callable[[], AbstractContextManager[object]],
    backward: Callable[[Terms], None] | None,
) -> tuple[Terms, Usage]:
    """The terms of the whole batch's loss, detached, and what computing them took.

    `backward` is called with each micro-batch's terms. Without it there are no gradients.
    """
    total = Total(objective, device)
    predicted_bytes = count = 0
    requests = _requests(batch, objective)
    # The router's gradient for one token depends on where all the others went. So the batch is then
    # one item, which is recomputed or split if it does not fit.
    coupled = objective.router is not None and backward is not None
    loop = rank.forward_micro_batches([requests] if coupled else requests, no_grad=backward is None)
    with PeakTracker(device) as tracker, closing(loop):
        while True:
            start_bytes = tracker.current_bytes
            with forward_context():
                micro_batch = next(loop, None)
            if micro_batch is None:
                break
            outputs = micro_batch.outputs[0] if coupled else micro_batch.outputs
            terms = total.add(
                _cross_entropy(outputs, objective.smoothing),
                [output.router_logits for output in outputs],
            )
            if backward is not None:
                backward(terms)
            admitted_bytes = start_bytes + micro_batch.stats.estimated_required_bytes
            predicted_bytes = max(predicted_bytes, admitted_bytes)
            count += 1
            del micro_batch, outputs, terms
    return total.terms, Usage(tracker.peak_bytes / _MIB, predicted_bytes / _MIB, count)


def cross_entropy_of(logits: torch.Tensor, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
    """The sum for `[B, T, V]` logits. Its temporaries are no larger than one row of those."""
    total = logits.new_zeros((), dtype=torch.float32)
    for row_logits, row_targets in zip(logits, targets, strict=True):
        for part, labels in zip(row_logits.chunk(4), row_targets.chunk(4), strict=True):
            total += torch.nn.functional.cross_entropy(
                part.float(), labels, reduction="sum", label_smoothing=smoothing
            )
    return total


def _requests(batch: CollatedBatch, objective: Objective) -> list[ForwardInput]:
    """Only label smoothing needs logits, and only where there is a target."""
    return [
        ForwardInput(
            input_tokens=tokens,
            target_tokens=targets,
            logits=bool(objective.smoothing),
            output_mask=targets != IGNORE if objective.smoothing else None,
            router_logits=objective.router is not None,
        )
        for tokens, targets in zip(batch.tokens, batch.targets, strict=True)
    ]


def _cross_entropy(outputs: Sequence[Any], smoothing: float) -> torch.Tensor:
    loss = -torch.cat([output.target_logprobs for output in outputs]).sum()
    if not smoothing:
        return loss
    means = [output.logits.float().log_softmax(-1).mean(-1) for output in outputs]
    return torch.lerp(loss, -torch.cat(means).sum(), smoothing)
