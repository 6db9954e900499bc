"""How the ranks get out of FSDP2's collectives when one of them fails between two."""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from trainer_rank.distributed.rendezvous import Rendezvous
from trainer_rank.sharding.peers import Call, Peers
from trainer_rank.sharding.steps import Step
from trainer_rank.utils import interrupts
from trainer_rank.utils.digest import digest

_STALL_SECONDS = 0.25  # without a new collective, after which a rank looks for a failure


class AnotherRankRanOutOfMemory(Exception):
    """Stops this rank's forwards, so that all ranks can start theirs again."""


class StorePeers(Peers):
    """The ranks meet before a pass and after it, and between the two FSDP2 runs undisturbed.

    A rank that fails in between would leave the others in a collective, from which nothing can call
    them back. So each rank keeps a list of the collectives that it has started, and then:

    1. The rank that failed posts its list in the store.
    2. The others soon stall, in a collective or at the end of the pass. A thread on each of them
       then finds that post, and adds its own rank's list.
    3. Every rank goes as far as the longest list, and no further. The one that failed does so with
       dummies, which carry zeros.
    4. No rank is now in a collective, so all meet again, and learn there what the failure was.

    Whatever was computed from a dummy is thrown away, because that meeting raises on every rank.
    """

    are_present = True

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._pass: _Pass | None = None

    def exchange(self, step: Step, value: Any, *, last: bool = False) -> list[Any]:
        try:
            messages = self._rendezvous.gather(step, value, last=last)
            if any(message.step is Step.OUT_OF_MEMORY for message in messages):
                raise AnotherRankRanOutOfMemory
            self._rendezvous.expect_one_step(messages)
        except Exception:
            self.interrupted = True
            raise
        return [message.value for message in messages]

    @interrupts.held()
    def begin(self, step: Step, value: Any = None) -> list[Any]:
        values = self.exchange(step, value)
        self._pass = _Pass(self._rendezvous)
        return values

    def announce(self, call: Call) -> None:
        assert self._pass is not None
        if not self._pass.may_start(call):
            self.exchange(Step.COLLECTIVE, None)
            raise AssertionError("the rank that gave up the pass cannot be at this step")

    def end(self, value: Any = None) -> list[Any]:
        current = self._pass
        assert current is not None
        current.is_complete = True
        everyone = self.exchange(Step.END_OF_PASS, [digest(current.calls), value])
        current.stop_watching()
        self._pass = None
        if len({calls for calls, _ in everyone}) > 1:
            self.interrupted = True
            raise RuntimeError(
                "The ranks ran FSDP2's units in different orders, so their weights or gradients "
                "were mixed up. Every rank must run the same units, whatever its tokens are."
            )
        return [theirs for _, theirs in everyone]

    def abandon(self) -> Sequence[Call]:
        current, self._pass = self._pass, None
        if current is not None:
            current.stop_watching()
            # If the others cannot be reached, the error that brought us here says more.
            with suppress(RuntimeError):
                return current.give_up()
        return ()


class _Pass:
    """The collectives that this rank has started in one pass, and the thread that watches them."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.calls: list[Call] = []
        self.is_complete = False
        self._rendezvous, self._number = rendezvous, rendezvous.round
        self._has_posted = False
        self._longest: list[Call] | None = None
        self._lock = threading.Lock()  # so that no call is added unnoticed while the list is posted
        self._is_over = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="trainer_rank", daemon=True)
        self._watcher.start()

    def may_start(self, call: Call) -> bool:
        """Adds the call to the list, unless the pass was given up before any rank came to it."""
        with self._lock:
            if self._has_posted and not self._remaining():
                return False
            self.calls.append(call)
            return True

    def give_up(self) -> list[Call]:
        """Returns the calls that another rank has started, and this one has not."""
        self._post()
        return [] if self.is_complete else self._remaining()

    def stop_watching(self) -> None:
        self._is_over.set()
        self._watcher.join()

    def _watch(self) -> None:
        seen = 0
        with suppress(RuntimeError):  # the store is gone, as the rank's next meeting will find
            while not self._has_posted and not self._is_over.wait(_STALL_SECONDS):
                if len(self.calls) == seen and self._rendezvous.has_notes(self._number):
                    self._post()
                seen = len(self.calls)

    def _post(self) -> None:
        with self._lock:
            if not self._has_posted:
                self._has_posted = True
                self._rendezvous.post_note(self._number, json.dumps(self.calls))

    def _remaining(self) -> list[Call]:
        if self._longest is None:
            self._longest = []  # if the wait times out, there is no second one
            notes = self._rendezvous.wait_for_notes(self._number)
            self._longest = [Call(*fields) for fields in json.loads(max(notes, key=len))]
        return self._longest[len(self.calls) :]
