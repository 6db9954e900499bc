"""The library's errors and its warning."""

from collections.abc import Sequence


class TrainerRankMemoryError(RuntimeError):
    """No plan was found that fits, or a forward ran out of memory and the retries are spent.

    `completed_indices` are the items that were yielded before; their gradients stay.
    """

    def __init__(
        self,
        message: str,
        *,
        predicted_peak_bytes: int = 0,
        usable_limit_bytes: int = 0,
        suggestion: str = "",
        completed_indices: Sequence[int] = (),
    ) -> None:
        super().__init__(message)
        self.predicted_peak_bytes = predicted_peak_bytes
        self.usable_limit_bytes = usable_limit_bytes
        self.suggestion = suggestion
        self.completed_indices = tuple(sorted(completed_indices))

    def __str__(self) -> str:
        return f"{super().__str__()} {self.suggestion}".rstrip()


class TrainerRankPartialExecutionError(TrainerRankMemoryError):
    """A forward ran out of memory after a split had begun."""


class TrainerRankRuntimeSupportError(RuntimeError):
    """A model or set-up that cannot be computed correctly."""


class TrainerRankWarning(UserWarning):
    """Results are right, but a slower path was taken or something was not learned."""
