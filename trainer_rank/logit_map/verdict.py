"""The result of a check that the device computes, read without holding the device up."""

from collections.abc import Callable

from torch import Tensor

from trainer_rank.utils.device import Download, has_values
from trainer_rank.utils.torch_internals import call_after_backward, current_backward_id


class Verdict:
    """Raises `error()` if the boolean `failed` is true. On the CPU it has always arrived."""

    def __init__(self, failed: Tensor, error: Callable[[], Exception]) -> None:
        self._failed, self._error = Download([failed], failed.device), error
        self._has_values = has_values(failed.device)

    def confirm(self) -> None:
        """Waits for the check if it has to, but not for any work that was queued after it."""
        [failed] = self._failed.arrays()
        if failed and self._has_values:
            raise self._error()

    def confirm_if_arrived(self) -> None:
        if self._failed.has_arrived():
            self.confirm()

    def confirm_by_the_end_of_backward(self) -> None:
        """By then the rest of the model's backward is queued, and keeps the device busy."""
        if self._failed.has_arrived() or current_backward_id() < 0:
            self.confirm()
        else:
            call_after_backward(self.confirm)
