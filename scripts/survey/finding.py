"""What the survey can find out about one type of model."""

import enum
from typing import NamedTuple


class Verdict(enum.Enum):
    SHARES = "shares"
    PADDED = "padded"
    REFUSED = "refused"
    NOT_TRIED = "not tried"  # it could not be shrunk, or the plain model fails
    WRONG = "WRONG"
    CRASH = "CRASH"

    @property
    def is_our_fault(self) -> bool:
        return self in (Verdict.WRONG, Verdict.CRASH)


class Finding(NamedTuple):
    verdict: Verdict
    reason: str = ""
    chunked: bool = False  # a tight budget ran it in chunks

    def __str__(self) -> str:
        verdict = self.verdict.value + (", in chunks too" if self.chunked else "")
        return f"{verdict}: {self.reason}" if self.reason else verdict
