"""Numbered rounds of messages through the process group's key-value store."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from trainer_rank.utils import torch_internals
from trainer_rank.utils.digest import digest

_LONGEST_SLEEP_SECONDS = 0.01
_SLEEP_FRACTION = 1 / 8  # of the time waited so far, so that a short wait ends promptly
_FIELD_BITS = 20  # for each number in a `Tally`, which allows a million ranks


class Tally(NamedTuple):
    """How many ranks have come to a round, and how many of those have failed or left.

    The store keeps it as one integer, so that a single atomic addition updates and reads it.
    """

    arrived: int = 0
    failed: int = 0
    left: int = 0

    def pack(self) -> int:
        return self.arrived | self.failed << _FIELD_BITS | self.left << 2 * _FIELD_BITS

    @classmethod
    def unpack(cls, number: int) -> "Tally":
        rest, arrived = divmod(number, 1 << _FIELD_BITS)
        left, failed = divmod(rest, 1 << _FIELD_BITS)
        return cls(arrived, failed, left)


class Rounds:
    """Carries the messages of a `Rendezvous`, without knowing what they mean.

    Every rank posts exactly one line of text in each round, so all ranks count the rounds alike. To
    post, a rank appends its line to the round's key, and then adds itself to the round's `Tally`. A
    round is over when all ranks have arrived, or as soon as one has left.

    A wait raises `TimeoutError` after the process group's timeout, and `dist.DistError` if the
    store is gone.
    """

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.next_number = 0
        self._ranks, self._rank = ranks, dist.get_rank()
        self._oldest_number = 0  # of the rounds that may still have keys in the store
        prefix = f"trainer_rank/{digest(ranks)}"
        self._common = _under(prefix, torch_internals.default_store())
        self._timeout_seconds = torch_internals.process_group_timeout().total_seconds()

    def peek(self) -> Tally:
        """The tally of the next round, which this rank has yet to post in."""
        return self._add(f"{self.next_number}/tally", Tally())

    def post(self, line: str, own: Tally) -> Tally:
        """Posts in the next round without waiting, and returns the round's tally so far."""
        number = self.next_number
        self.next_number += 1
        self._store.append(f"{number}/lines", line + "\n")
        return self._add(f"{number}/tally", own)

    def post_and_wait(self, line: str, own: Tally) -> tuple[Tally, list[bytes]]:
        """Posts in the next round, and returns its tally and its lines when it is over."""
        number, everyone = self.next_number, Tally(arrived=len(self._ranks))
        tally = self.post(line, own)
        if tally == everyone:  # this rank came last, so nobody reads the older rounds any more
            self._delete(range(self._oldest_number, number))
        tally = self._wait(f"{number}/tally", tally)
        if tally == everyone:
            self._oldest_number = number
        return tally, self._store.get(f"{number}/lines").splitlines()

    def wait_for_readers(self) -> None:
        """Holds rank 0 until all have read the latest round, because it may host the store."""
        key = f"{self.next_number - 1}/readers"
        tally = self._add(key, Tally(arrived=1))
        if self._rank == 0:
            self._wait(key, tally)

    @functools.cached_property
    def _store(self) -> Any:
        """A part of the store that no earlier processes have used. The ranks agree on it here.

        torchrun keeps its store when it restarts the workers, so old keys may be there. The first
        rank draws a new attempt number, and raises a pulse until all the others have answered. They
        read the number only after seeing the pulse change, which shows that it is not an old one.
        """
        store, others = self._common, len(self._ranks) - 1
        if self._rank == self._ranks[0]:
            attempt = store.add("attempt", 1)
            self._poll(lambda: store.add("pulse", 1) and store.add(f"{attempt}", 0) == others)
        else:
            pulse = store.add("pulse", 0)
            self._poll(lambda: store.add("pulse", 0) != pulse)
            attempt = store.add("attempt", 0)
            store.add(f"{attempt}", 1)
        return _under(f"{attempt}", store)

    def _add(self, key: str, tally: Tally) -> Tally:
        return Tally.unpack(self._store.add(key, tally.pack()))

    def _is_over(self, tally: Tally) -> bool:
        return tally.arrived >= len(self._ranks) or tally.left > 0

    def _wait(self, key: str, tally: Tally) -> Tally:
        def read_again() -> bool:
            nonlocal tally
            tally = self._add(key, Tally())
            return self._is_over(tally)

        if not self._is_over(tally):
            self._poll(read_again)
        return tally

    def _poll(self, is_done: Callable[[], bool]) -> None:
        """Used in place of the store's own wait, which blocks other threads and ignores signals."""
        started = time.monotonic()
        while not is_done():
            waited = time.monotonic() - started
            if waited > self._timeout_seconds:
                raise TimeoutError(f"no answer in {self._timeout_seconds:.0f} s")
            time.sleep(min(waited * _SLEEP_FRACTION, _LONGEST_SLEEP_SECONDS))

    def _delete(self, numbers: range) -> None:
        for number in numbers:
            for name in ("lines", "tally", "readers"):
                self._store.delete_key(f"{number}/{name}")


def _under(prefix: str, store: Any) -> Any:
    """A view of the store's keys with this prefix. It is `Any` because torch's stubs lack much."""
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
