"""Numbered rounds of messages through the process group's key-value store."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from trainer_rank.utils import interrupts, torch_internals
from trainer_rank.utils.keys import digest

_LONGEST_SLEEP_SECONDS = 0.01
_SLEEP_FRACTION = 1 / 8  # of the time waited so far, so that a short wait ends promptly
_FIELD_BITS = 15  # for each number in an `Attendance`, which allows 32,767 ranks


class Attendance(NamedTuple):
    """How many ranks have come to a round, and how many of those differ, failed or left.

    The store keeps it as one integer, so that a single atomic addition updates and reads it.
    """

    arrived: int = 0
    differ: int = 0  # from the first to arrive, in what they say
    failed: int = 0
    left: int = 0

    def pack(self) -> int:
        return sum(count << index * _FIELD_BITS for index, count in enumerate(self))

    @classmethod
    def unpack(cls, number: int) -> "Attendance":
        shifts = (index * _FIELD_BITS for index in range(len(cls._fields)))
        return cls(*((number >> shift) % (1 << _FIELD_BITS) for shift in shifts))


class Line(NamedTuple):
    """What one rank has posted."""

    rank: int
    text: str

    def encode(self) -> str:
        return f"{self.rank} {self.text}\n"

    @classmethod
    def decode(cls, encoded: bytes) -> "Line":
        rank, _, text = encoded.decode().rstrip("\n").partition(" ")
        return cls(int(rank), text)


class Rounds:
    """Carries the messages of a `Rendezvous`, without knowing what they mean.

    Every rank posts exactly once in each round, so all ranks count the rounds alike. To post, a
    rank stores a line of text, and then adds itself to the round's `Attendance`. A round is over
    when all ranks have arrived, or as soon as one has left. Post only inside `interrupts.held()`,
    because half a post would put this rank out of count.

    In most rounds all ranks say the same. So only the first line is stored, and those that differ
    from it. Otherwise the bytes that the store sends would grow with the square of the ranks.

    A wait raises `TimeoutError` after the process group's timeout, and `dist.DistError` if the
    store is gone.
    """

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.next_number = 0
        self._ranks, self._rank = ranks, dist.get_rank()
        self._old_keys: list[str] = []  # that can go when all ranks have come to a later round
        self._attempt: int | None = None
        self._attempt_store: Any = None
        prefix = f"trainer_rank/{digest(ranks)}"
        self._common = _under(prefix, torch_internals.default_store())
        self._timeout_seconds = torch_internals.process_group_timeout().total_seconds()

    def peek(self) -> Attendance:
        """The attendance of the next round, which this rank has yet to post in."""
        return self._add(f"{self.next_number}/attendance", Attendance())

    def post(self, text: str, own: Attendance) -> tuple[Attendance, Line]:
        """Posts in the next round without waiting. Returns its attendance and its first line."""
        store, number = self._store, self.next_number
        self.next_number += 1
        line = Line(self._rank, text).encode()
        first = Line.decode(store.compare_set(f"{number}/first", "", line))
        if first.text != text:
            store.append(f"{number}/lines", line)
            own = own._replace(differ=1)
        for name in ("first", "lines", "attendance", "readers"):
            self._old_keys.append(f"{number}/{name}")
        return self._add(f"{number}/attendance", own), first

    def post_and_wait(
        self, text: str, own: Attendance, farewell: Callable[[], str]
    ) -> tuple[Attendance, list[Line]]:
        """Posts in the next round, and returns its attendance and its lines when it is over.

        A rank that has arrived and has no line said the same as the first. If an interrupt comes
        before the end, this rank adds the line from `farewell` and leaves the round. That line
        counts only if the attendance says that a rank has left.
        """
        lines_key, attendance_key = f"{self.next_number}/lines", f"{self.next_number}/attendance"
        earlier_keys = self._old_keys[:]
        attendance, first = self.post(text, own)
        if self._went_well(attendance):  # this rank came last, so it does the cleaning
            for key in earlier_keys:
                self._store.delete_key(key)
        attendance = self._wait(attendance_key, attendance)
        if not self._is_over(attendance):
            self._store.append(lines_key, Line(self._rank, farewell()).encode())
            attendance = self._withdraw(attendance_key, attendance)
        if self._went_well(attendance):
            del self._old_keys[: len(earlier_keys)]
        others = self._store.get(lines_key).splitlines() if attendance.differ else []
        return attendance, [first, *map(Line.decode, others)]

    def wait_for_readers(self) -> None:
        """Holds rank 0 until all have read the latest round, because it may host the store."""
        key = f"{self.next_number - 1}/readers"
        attendance = self._add(key, Attendance(arrived=1))
        if self._rank == 0:
            self._wait(key, attendance)

    def post_note(self, number: int, line: str) -> None:
        """Notes are deleted when all ranks have next come to a round, so read them before that."""
        self._store.append(f"{number}/notes", line + "\n")
        self._old_keys += [f"{number}/notes", f"{number}/writers"]
        self._add(f"{number}/writers", Attendance(arrived=1))

    def has_notes(self, number: int) -> bool:
        return bool(self._store.check([f"{number}/notes"]))

    def wait_for_notes(self, number: int) -> list[bytes]:
        """An interrupt does not end this wait, because other ranks are in a collective."""
        key = f"{number}/writers"
        self._poll(lambda: self._is_over(self._add(key, Attendance())), interruptible=False)
        lines: list[bytes] = self._store.get(f"{number}/notes").splitlines()
        return lines

    def cancel_start(self, loop_number: int) -> None:
        """Says that this rank will never start that loop.

        This uses no round, because a generator can be dropped at any time, even by the garbage
        collector in the middle of one.
        """
        self._store.set(f"start/{loop_number}/cancelled_by", str(self._rank))
        self._add(f"start/{loop_number}", Attendance(arrived=1, left=1))

    def wait_for_start(self, loop_number: int) -> int | None:
        """Waits for all ranks to start that loop. Returns a rank that has cancelled it, if any.

        It also stops waiting if a rank has posted in the next round, which will show the reason.
        """
        key = f"start/{loop_number}"
        attendance = self._add(key, Attendance(arrived=1))

        def read_again() -> bool:
            nonlocal attendance
            any_went_on = self.peek().arrived > 0  # first, so that its cancellation is not missed
            attendance = self._add(key, Attendance())
            return any_went_on or self._is_over(attendance)

        self._poll(read_again)
        if attendance.left:
            return int(self._store.get(f"{key}/cancelled_by"))
        if self._is_over(attendance):
            self._old_keys.append(key)
        return None

    @property
    def _store(self) -> Any:
        if self._attempt_store is None:
            with interrupts.held():
                self._attempt_store = _under(f"{self._agree_on_attempt()}", self._common)
        return self._attempt_store

    def _agree_on_attempt(self) -> int:
        """Finds a number under which no earlier processes have stored anything.

        torchrun keeps its store when it restarts the workers, so old keys may be there. The first
        rank draws a new attempt number, and raises a pulse until all the others have answered. They
        read the number only after seeing the pulse change, which shows that it is not an old one.
        """
        store, others = self._common, len(self._ranks) - 1
        if self._rank == self._ranks[0]:
            if self._attempt is None:  # or an earlier wait was interrupted
                self._attempt = int(store.add("attempt", 1))

            def all_have_answered() -> bool:
                store.add("pulse", 1)
                return bool(store.add(f"{self._attempt}", 0) == others)

            if not self._poll(all_have_answered):
                interrupts.raise_if_pending()
        else:
            pulse = store.add("pulse", 0)
            if not self._poll(lambda: store.add("pulse", 0) != pulse):
                interrupts.raise_if_pending()
            self._attempt = int(store.add("attempt", 0))
            store.add(f"{self._attempt}", 1)
        return self._attempt

    def _withdraw(self, key: str, attendance: Attendance) -> Attendance:
        """Marks this rank as having left a round, unless the round is over.

        If it is over, others may be starting a collective, and this rank must join that first.
        """
        while not self._is_over(attendance):
            wanted = attendance._replace(differ=1, left=1)
            found = self._store.compare_set(key, str(attendance.pack()), str(wanted.pack()))
            attendance = Attendance.unpack(int(found))
        return attendance

    def _add(self, key: str, attendance: Attendance) -> Attendance:
        return Attendance.unpack(self._store.add(key, attendance.pack()))

    def _is_over(self, attendance: Attendance) -> bool:
        return attendance.arrived >= len(self._ranks) or attendance.left > 0

    def _went_well(self, attendance: Attendance) -> bool:
        return (
            attendance.arrived == len(self._ranks) and not attendance.failed and not attendance.left
        )

    def _wait(self, key: str, attendance: Attendance) -> Attendance:
        """The attendance under `key` when it is final, or sooner if an interrupt is pending."""

        def read_again() -> bool:
            nonlocal attendance
            attendance = self._add(key, Attendance())
            return self._is_over(attendance)

        if not self._is_over(attendance):
            self._poll(read_again)
        return attendance

    def _poll(self, is_done: Callable[[], bool], *, interruptible: bool = True) -> bool:
        """Waits until `is_done`, or returns False as soon as an interrupt is pending.

        The store's own wait would block other threads and ignore signals.
        """
        started = time.monotonic()
        while not is_done():
            if interruptible and interrupts.is_pending():
                return False
            waited = time.monotonic() - started
            if waited > self._timeout_seconds:
                raise TimeoutError(f"no answer in {self._timeout_seconds:.0f} s")
            time.sleep(min(waited * _SLEEP_FRACTION, _LONGEST_SLEEP_SECONDS))
        return True


def _under(prefix: str, store: Any) -> Any:
    """A view of the store's keys with this prefix. It is `Any` because torch's stubs lack much."""
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
