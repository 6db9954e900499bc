"""The library's errors and its warning."""

from collections.abc import Iterable


class TrainerRankMemoryError(RuntimeError):
    """No plan was found that fits, or a forward ran out of memory and the retries are spent.

    Attributes:
        refused_indices: The items that cannot fit. Drop them, and call again. It is empty for
            `forward()`, which takes all its inputs as one item.
        completed_indices: The items that were yielded before, whose gradients stay. It is empty
            whenever the refusal could be known at the start of the call.
        predicted_peak_bytes: What the smallest plan needs, with the margin.
        usable_limit_bytes: What there was for it.
        suggestion: What would help. It ends the error's text.
    """

    def __init__(
        self,
        message: str,
        *,
        predicted_peak_bytes: int = 0,
        usable_limit_bytes: int = 0,
        suggestion: str = "",
        completed_indices: Iterable[int] = (),
        refused_indices: Iterable[int] = (),
    ) -> None:
        super().__init__(message)
        self.predicted_peak_bytes = predicted_peak_bytes
        self.usable_limit_bytes = usable_limit_bytes
        self.suggestion = suggestion
        self.completed_indices = tuple(sorted(completed_indices))
        self.refused_indices = tuple(sorted(refused_indices))

    def __str__(self) -> str:
        return f"{super().__str__()} {self.suggestion}".rstrip()


class TrainerRankPartialExecutionError(TrainerRankMemoryError):
    """A forward ran out of memory after a split had begun."""


class TrainerRankRuntimeSupportError(RuntimeError):
    """A model or set-up that cannot be computed correctly."""


class TrainerRankWarning(UserWarning):
    """A slower path was taken, the budget was passed, or something was not learned.

    The results are still right.
    """
