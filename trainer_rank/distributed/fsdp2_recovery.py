"""How the ranks get out of FSDP2's collectives when one of them fails, or runs other units."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from trainer_rank.distributed.rendezvous import Rendezvous, Step
from trainer_rank.sharding.fsdp2_collectives import CollectiveCall, Peers
from trainer_rank.utils import interrupts
from trainer_rank.utils.keys import digest

_STALL_SECONDS = 0.25  # without a new collective, after which a rank looks whether one has stopped
_KINDS_OF_PASS = 64  # that are remembered for one model

# For each model, the collectives of its latest pass of each kind, the least recent kind first. A
# kind is a forward, or a backward that reaches certain parameters.
_earlier_calls: WeakKeyDictionary[nn.Module, dict[str, list[CollectiveCall]]] = WeakKeyDictionary()


class AnotherRankRanOutOfMemory(Exception):
    """Stops this rank's forwards, so that all ranks can start theirs again."""


class StorePeers(Peers):
    """Sees to it that a rank starts a collective only if every other rank will join it.

    Nothing can call a rank back from a collective, and two that do not match hang or crash. Yet a
    meeting before each would hold up FSDP2's prefetch. So the ranks meet before a pass, and agree
    to *expect* the collectives of the last pass of that kind. They start those without meeting, and
    meet before any other. Most passes then have one more meeting, at their end, so a child
    costs four meetings whatever the number of layers, and none of them waits for the device.

    A rank may be unable to go on as expected, because it has failed or runs other units. Then:

    1. It posts in the store how many of the expected collectives it has started.
    2. The others do the same, or soon stall, in a collective or at the end of the pass. A thread on
       each of them then finds that post, and adds its own rank's count.
    3. Every rank goes as far as the highest count, and no further. One that cannot do so raises,
       and makes up the rest with dummies, which carry zeros.
    4. No rank is now in a collective, so all meet. They go on if all want the same next collective.

    Whatever was computed from a dummy is thrown away, because that meeting raises on every rank.
    """

    are_present = True

    def __init__(self, rendezvous: Rendezvous, model: nn.Module) -> None:
        self._rendezvous, self._earlier = rendezvous, _earlier_calls.setdefault(model, {})
        self._pass: _Pass | None = None

    def exchange(self, step: Step, value: Any, *, last: bool = False) -> list[Any]:
        """`Rendezvous.exchange`, which also raises if another rank has run out of memory."""
        try:
            messages = self._rendezvous.gather(step, value, last=last)
            if any(message.step is Step.OUT_OF_MEMORY for message in messages):
                raise AnotherRankRanOutOfMemory
            self._rendezvous.expect_one_step(messages)
        except Exception:
            self.interrupted = True
            raise
        return [message.value for message in messages]

    def on_any_rank(self, value: bool) -> bool:
        return any(self.exchange(Step.SELF_CHECK, value))

    @interrupts.held()
    def begin(self, value: Any, *, is_backward: bool) -> list[Any]:
        step = Step.CHILD_BACKWARD if is_backward else Step.CHILD_FORWARD
        kind = digest([step.name, value])
        expected = self._earlier.get(kind, [])
        everyone = self.exchange(step, [digest(expected), value])
        all_expect_it = len({theirs for theirs, _ in everyone}) == 1
        self._pass = _Pass(self._rendezvous, kind, expected if all_expect_it else [])
        return [theirs for _, theirs in everyone]

    def announce(self, call: CollectiveCall) -> None:
        assert self._pass is not None
        if not self._pass.start_if_expected(call):
            self._meet(self._pass, call)
            self._pass.calls.append(call)

    def end(self, value: Any = None) -> list[Any]:
        current = self._pass
        assert current is not None
        values = self._meet(current, None, value)
        self._pass = None
        self._earlier.pop(current.kind, None)
        self._earlier[current.kind] = current.calls
        if len(self._earlier) > _KINDS_OF_PASS:
            del self._earlier[next(iter(self._earlier))]
        return values

    def abandon(self) -> Sequence[CollectiveCall]:
        current, self._pass = self._pass, None
        if current is not None:
            # If the others cannot be reached, the error that brought us here says more.
            with suppress(RuntimeError):
                return current.give_up()
        return ()

    def _meet(self, current: "_Pass", call: CollectiveCall | None, value: Any = None) -> list[Any]:
        """Raises unless `call` is every rank's next collective. None is the end of the pass."""
        if current.stop_early():
            raise self._other_units()
        everyone = self.exchange(Step.INSIDE_PASS, [call, value])
        current.expect_no_more()
        if any(theirs != everyone[0][0] for theirs, _ in everyone):
            raise self._other_units()
        return [theirs for _, theirs in everyone]

    def _other_units(self) -> RuntimeError:
        self.interrupted = True
        return RuntimeError(
            "The ranks are out of step: they run different numbers of FSDP2's units, or its units "
            "in different orders. Every rank must run the same units, whatever its tokens are."
        )


class _Pass:
    """The collectives that this rank has started in one pass, and the thread that watches them."""

    def __init__(
        self, rendezvous: Rendezvous, kind: str, expected: Sequence[CollectiveCall]
    ) -> None:
        self.kind = kind
        self.calls: list[CollectiveCall] = []
        self._rendezvous, self._number, self._expected = rendezvous, rendezvous.round, expected
        self._has_posted = False
        self._highest_count: int | None = None
        self._lock = threading.Lock()  # so that no call starts unnoticed while the count is posted
        self._is_over = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="trainer_rank", daemon=True)
        self._watcher.start()

    def start_if_expected(self, call: CollectiveCall) -> bool:
        """Adds the call to the list, if it may start without a meeting."""
        with self._lock:
            count = len(self.calls)
            if count >= len(self._expected) or call != self._expected[count]:
                return False
            if self._has_posted and not self._missed():
                return False
            self.calls.append(call)
            return True

    def stop_early(self) -> Sequence[CollectiveCall]:
        """Keeps all ranks from going further. Returns the calls that only others have started."""
        if len(self.calls) >= len(self._expected):
            return ()
        self._post()
        return self._missed()

    def give_up(self) -> Sequence[CollectiveCall]:
        """The same, for a rank that will not watch the others any longer."""
        self._stop_watching()
        if self._expected:
            self._post()
        return self.stop_early()

    def expect_no_more(self) -> None:
        """Follows a meeting. From then on, no rank starts a collective without another one."""
        self._stop_watching()
        self._expected = ()

    def _stop_watching(self) -> None:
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
                self._rendezvous.post_note(self._number, str(len(self.calls)))

    def _missed(self) -> Sequence[CollectiveCall]:
        if self._highest_count is None:
            self._highest_count = 0  # if the wait times out, there is no second one
            self._highest_count = max(map(int, self._rendezvous.wait_for_notes(self._number)))
        return self._expected[len(self.calls) : self._highest_count]
