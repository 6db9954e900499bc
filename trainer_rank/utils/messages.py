"""Text for the user: warnings that point at their line, others' errors, and one-line reprs."""

import sys
import warnings
from collections.abc import Mapping
from types import FrameType

import numpy as np
import torch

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

    def __call__(self, message: str, subject: str | None = None) -> None:
        """A message whose figures change needs a `subject`, to be given only once."""
        subject = subject or message
        if subject not in self._given:
            self._given.add(subject)
            warn(message)


def first_line(error: BaseException) -> str:
    """The cause of another library's error, without the stack and the advice that follow it."""
    return str(error).partition("\n")[0]


def short_repr(owner: object, fields: Mapping[str, object]) -> str:
    """For example `TopK(logprobs=<float32[12, 5] requires_grad>, tokens=<int64[12, 5]>)`.

    It never shows a tensor's values, so printing it does not wait for a GPU.
    """
    shown = ", ".join(f"{name}={_summary(value)}" for name, value in fields.items())
    return f"{type(owner).__name__}({shown})"


def _summary(value: object) -> str:
    if isinstance(value, torch.Tensor):
        shape = "[nested]" if value.is_nested else list(value.shape)
        words = [f"{str(value.dtype).removeprefix('torch.')}{shape}"]
        if value.device.type != "cpu":
            words.append(str(value.device))
        if value.requires_grad:
            words.append("requires_grad")
        return f"<{' '.join(words)}>"
    if isinstance(value, np.ndarray):
        return f"<numpy {value.dtype}{list(value.shape)}>"
    if isinstance(value, str | range) or hasattr(value, "_fields") or not hasattr(value, "__len__"):
        return repr(value)
    return f"<{type(value).__name__} of {len(value)}>"
