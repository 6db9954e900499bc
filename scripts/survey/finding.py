"""What the survey can find out about one type of model."""

import enum
from typing import NamedTuple


class Verdict(enum.Enum):
    SHARES = "shares"
    PADDED = "padded"
    OWN_FORWARD = "own forward"
    REFUSED = "refused"
    NOT_TRIED = "not tried"  # it could not be shrunk, or the plain model fails
    WRONG = "WRONG"
    CRASH = "CRASH"

    @classmethod
    def possible(cls, *, media: bool) -> list["Verdict"]:
        return [kind for kind in cls if kind is not (cls.PADDED if media else cls.OWN_FORWARD)]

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
