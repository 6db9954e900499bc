"""Micro-batches that fit, with exact outputs and gradients, for fine-tuning language models.

Describe each sequence with a `ForwardInput`, and let a `TrainerRank` choose the micro-batches::

    rank = TrainerRank(model, memory_budget="20GiB")
    requests = [ForwardInput.from_completion(prompt, completion) for prompt, completion in data]
    total = count_targets(requests)
    for batch in rank.forward_micro_batches(requests):
        loss = -sum(output.target_logprobs.sum() for output in batch.outputs) / total
        loss.backward()
    optimizer.step()
"""

from trainer_rank import testing
from trainer_rank.errors import (
    TrainerRankMemoryError,
    TrainerRankPartialExecutionError,
    TrainerRankRuntimeSupportError,
    TrainerRankWarning,
)
from trainer_rank.head.project import project_head
from trainer_rank.inputs import ForwardInput, Unset, count_targets
from trainer_rank.memory.tracker import PeakTracker
from trainer_rank.outputs import ForwardOutput, MicroBatch, MicroBatchStats, TopK
from trainer_rank.rank import TrainerRank

__version__ = "0.1.0"  # pyproject.toml reads it from here

__all__ = [
    "ForwardInput",
    "ForwardOutput",
    "MicroBatch",
    "MicroBatchStats",
    "PeakTracker",
    "TopK",
    "TrainerRank",
    "TrainerRankMemoryError",
    "TrainerRankPartialExecutionError",
    "TrainerRankRuntimeSupportError",
    "TrainerRankWarning",
    "Unset",
    "__version__",
    "count_targets",
    "project_head",
    "testing",
]
