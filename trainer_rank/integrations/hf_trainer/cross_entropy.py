"""The `Trainer`'s loss, summed over a batch's sequences in micro-batches that fit."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from typing import NamedTuple

import torch

from trainer_rank.inputs import ForwardInput
from trainer_rank.integrations.hf_trainer.batch import CollatedBatch
from trainer_rank.memory.tracker import PeakTracker
from trainer_rank.outputs import MicroBatch
from trainer_rank.rank import TrainerRank
from trainer_rank.requests import IGNORE

_MIB = 2**20


class Usage(NamedTuple):
    """What one batch took. The `Trainer` logs these under the same names."""

    memory_peak_mib: float
    memory_predicted_mib: float
    micro_batches: float


def summed_cross_entropy(
    rank: TrainerRank,
    batch: CollatedBatch,
    *,
    device: torch.device,
    smoothing: float,
    forward_context: Callable[[], AbstractContextManager[object]],
    backward: Callable[[torch.Tensor], None] | None,
) -> tuple[torch.Tensor, Usage]:
    """The sum of the loss over all the batch's targets, detached, and what computing it took.

    `backward` is called with each micro-batch's part of the sum. Without it there are no gradients.
    """
    total = torch.zeros((), device=device)
    predicted_bytes = count = 0
    loop = rank.forward_micro_batches(_requests(batch, smoothing), no_grad=backward is None)
    with PeakTracker(device) as tracker, closing(loop):
        while True:
            start_bytes = tracker.current_bytes
            with forward_context():
                micro_batch = next(loop, None)
            if micro_batch is None:
                break
            loss = _summed_loss(micro_batch, smoothing)
            if backward is not None:
                backward(loss)
            total += loss.detach()
            admitted_bytes = start_bytes + micro_batch.stats.estimated_required_bytes
            predicted_bytes = max(predicted_bytes, admitted_bytes)
            count += 1
            del micro_batch, loss
    return total, Usage(tracker.peak_bytes / _MIB, predicted_bytes / _MIB, count)


def _requests(batch: CollatedBatch, smoothing: float) -> list[ForwardInput]:
    """Only label smoothing needs logits, and only where there is a target."""
    return [
        ForwardInput(
            input_tokens=tokens,
            target_tokens=targets,
            logits=bool(smoothing),
            output_mask=targets != IGNORE if smoothing else None,
        )
        for tokens, targets in zip(batch.tokens, batch.targets, strict=True)
    ]


def _summed_loss(micro_batch: MicroBatch, smoothing: float) -> torch.Tensor:
    loss = -torch.cat([output.target_logprobs for output in micro_batch.outputs]).sum()
    if not smoothing:
        return loss
    means = [output.logits.float().log_softmax(-1).mean(-1) for output in micro_batch.outputs]
    return torch.lerp(loss, -torch.cat(means).sum(), smoothing)
