"""Warnings that point at the user's line, and the wording of other libraries' errors."""

import sys
import warnings
from types import FrameType

from trainer_rank.errors import TrainerRankWarning

# The packages whose frames can lie between the user's code and a warning.
_LIBRARIES = {"trainer_rank", "torch", "transformers", "peft", "accelerate", "trl"}
_LIBRARIES |= {"contextlib", "functools"}


def warn(message: str) -> None:
    """Gives a `TrainerRankWarning` at the innermost line that is the user's own."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, TrainerRankWarning, stacklevel=level)


class WarnOnce:
    """A `warn` that gives each message once, whatever Python's warning filters say."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warn(message)


def first_line(error: BaseException) -> str:
    """The cause of another library's error, without the stack and the advice that follow it."""
    return str(error).partition("\n")[0]
