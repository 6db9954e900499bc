"""How ranks agree: small messages through the process group's store, in numbered rounds.

These are not collectives, because a collective cannot be left or looked into. Here a rank can say
that it has gone without waiting, a busy one can ask whether another has failed, and ranks that are
at different steps find that out. A collective runs only after a round has shown that all will come.
"""

import functools
import json
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from trainer_rank.distributed import remote_errors
from trainer_rank.utils.digest import digest

_FAILED, _LEFT = "failed", "left"
# A round's counter has the arrivals in its low bits, and these above them.
_HAS_FAILED, _HAS_LEFT = 2**20, 2**40
_LONGEST_SLEEP = 0.01  # seconds

_channels: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], "Rendezvous"]]
_channels = weakref.WeakKeyDictionary()


class Message(NamedTuple):
    rank: int  # global
    step: str
    value: Any
    loops: int  # that it has open
    last: bool  # its process may exit after this round


class OpenLoop(Protocol):
    def settle(self, error: Exception) -> None:
        """Every rank is about to raise, and all are here to put things in order."""


class Rendezvous:
    """One for each set of ranks, whatever the number of models. A failure ends all its loops."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks, self.rank = ranks, dist.get_rank()
        self.loops: list[OpenLoop] = []
        c10d: Any = dist.distributed_c10d  # whose stubs lack half of a store
        store, world = c10d._get_default_store(), c10d._get_default_group()
        self._shared: Any = c10d.PrefixStore(f"trainer_rank/{digest(ranks)}", store)
        options = getattr(world._get_backend(world._device_types[0]), "options", None)
        self._timeout = getattr(options, "_timeout", store.timeout).total_seconds()
        self.round = self._oldest = self._endings = 0

    @classmethod
    def of(cls, ranks: Sequence[int]) -> "Rendezvous":
        known, key = _channels.setdefault(dist.group.WORLD, {}), tuple(sorted(ranks))
        if key not in known:
            known[key] = cls(key)
        return known[key]

    def exchange(self, step: str, value: Any = None, *, last: bool = False) -> list[Any]:
        """Every rank's value. All must be at this step; `last` if the process may then exit."""
        messages = self.gather(step, value, last=last)
        self.expect_one_step(messages)
        return [message.value for message in messages]

    def gather(self, step: str, value: Any = None, *, last: bool = False) -> list[Message]:
        """Every rank's message, unless one has failed or left."""
        messages = self._meet(step, value, 1, last)
        for message in messages:
            if message.step == _FAILED:
                raise self._ended(remote_errors.rebuilt(message.rank, message.value), messages)
        for message in messages:
            if message.step == _LEFT:
                raise self._ended(remote_errors.left_early(message.rank), messages)
        return messages

    def expect_one_step(self, messages: Sequence[Message]) -> None:
        if any(message.step != messages[0].step for message in messages):
            self._wait_for_readers(self.round - 1)
            steps = {message.step: message.rank for message in reversed(messages)}
            raise self._ended(remote_errors.out_of_step(steps), messages)

    def check(self) -> None:
        """Raises if a rank has failed or left. It waits for nobody otherwise."""
        if self._store.add(f"{self.round}/count", 0) >= _HAS_FAILED:
            self.gather("working")

    @contextmanager
    def propagating_errors(self) -> Iterator[None]:
        """An error of this rank's own is raised on the others too."""
        endings = self._endings
        try:
            yield
        except Exception as error:
            if self._endings == endings:
                # If the others are gone, this error says more than that one.
                with suppress(RuntimeError), remote_errors.shown_if_slow(self.rank, error):
                    report = remote_errors.describe(error)
                    self._ended(error, self._meet(_FAILED, report, 1 + _HAS_FAILED, True))
            raise

    def leave(self) -> None:
        """Waits for nobody: the others may be in a collective of the caller's."""
        self._endings += 1
        self.loops.clear()
        with suppress(RuntimeError):
            self._post(_LEFT, None, 1 + _HAS_LEFT, False)

    @functools.cached_property
    def _store(self) -> Any:
        """Keys that no earlier processes have used: torchrun keeps its store over a restart. The
        first rank picks their number, and its pulse shows that the number is not an old one."""
        store, others = self._shared, len(self.ranks) - 1
        if self.rank == self.ranks[0]:
            number = store.add("number", 1)
            self._poll(lambda: store.add("pulse", 1) and store.add(f"{number}", 0) == others)
        else:
            pulse = store.add("pulse", 0)
            self._poll(lambda: store.add("pulse", 0) != pulse)
            number = store.add("number", 0)
            store.add(f"{number}", 1)
        return type(store)(f"{number}", store)

    def _ended(self, error: Exception, messages: Sequence[Message]) -> Exception:
        self._endings += 1
        loops, self.loops = self.loops, []
        if all(one.step != _LEFT and one.loops == len(loops) for one in messages):
            for loop in loops:
                loop.settle(error)
        return error

    def _post(self, step: str, value: Any, weight: int, last: bool) -> int:
        number, self.round = self.round, self.round + 1
        message = Message(self.rank, step, value, len(self.loops), last)
        self._store.append(f"{number}/messages", json.dumps(message) + "\n")
        return int(self._store.add(f"{number}/count", weight))

    def _meet(self, step: str, value: Any, weight: int, last: bool) -> list[Message]:
        number = self.round
        try:
            count = self._post(step, value, weight, last)
            if count == len(self.ranks):  # the last to come: nobody reads older rounds any more
                self._forget(range(self._oldest, number))
            count = self._wait(f"{number}/count", count)
            lines = self._store.get(f"{number}/messages").splitlines()
        except (dist.DistError, TimeoutError) as error:
            self._endings += 1
            self.loops.clear()
            raise remote_errors.out_of_reach(step, error) from error
        if count == len(self.ranks):
            self._oldest = number
        messages = sorted((Message(*json.loads(line)) for line in lines), key=lambda one: one.rank)
        if count < _HAS_LEFT and (count >= _HAS_FAILED or all(one.last for one in messages)):
            self._wait_for_readers(number)
        return messages

    def _wait_for_readers(self, number: int) -> None:
        """Rank 0 may be the store's host, so it must not exit while the others still read."""
        with suppress(dist.DistError, TimeoutError):
            count = self._store.add(f"{number}/read", 1)
            if self.rank == 0:
                self._wait(f"{number}/read", count)

    def _wait(self, key: str, count: int) -> int:
        def is_final(count: int) -> bool:
            return count % _HAS_FAILED >= len(self.ranks) or count >= _HAS_LEFT

        def read_again() -> bool:
            nonlocal count
            count = self._store.add(key, 0)
            return is_final(count)

        if not is_final(count):
            self._poll(read_again)
        return count

    def _poll(self, is_done: Callable[[], bool]) -> None:
        """The store's own wait locks other threads out and ignores signals."""
        started = time.monotonic()
        while not is_done():
            waited = time.monotonic() - started
            if waited > self._timeout:
                raise TimeoutError(f"no answer in {self._timeout:.0f} s")
            time.sleep(min(waited / 8, _LONGEST_SLEEP))

    def _forget(self, rounds: range) -> None:
        for number in rounds:
            for name in ("messages", "count", "read"):
                self._store.delete_key(f"{number}/{name}")
