"""Micro-batches that fit, with exact outputs and gradients, for fine-tuning language models."""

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
    "count_targets",
    "project_head",
    "testing",
]
