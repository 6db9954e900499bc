"""How the ranks agree on what to do next, and how they learn of one another's failures."""

import functools
import json
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, unique
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch.distributed as dist

from trainer_rank.distributed.rounds import Attendance, Line, Rounds
from trainer_rank.errors import (
    TrainerRankMemoryError,
    TrainerRankPartialExecutionError,
    TrainerRankRuntimeSupportError,
)
from trainer_rank.utils import interrupts
from trainer_rank.utils.messages import first_line

# The types that keep their identity on other ranks, so that one `except` clause serves every rank.
# The most specific come first. Any other error arrives as a RuntimeError.
_ERROR_TYPES = (
    TrainerRankPartialExecutionError,
    TrainerRankMemoryError,
    TrainerRankRuntimeSupportError,
    ValueError,
    TypeError,
    RuntimeError,
)
_MEMORY_ERROR_FIELDS = ("predicted_peak_bytes", "usable_limit_bytes", "suggestion")
_SILENT_WAIT_SECONDS = 10


@unique
class Step(Enum):
    """A point at which the ranks meet. They send its name, and its value is for error messages."""

    # The public calls.
    LOOP = "forward_micro_batches()"
    FORWARD = "forward()"
    GENERATE = "generate()"
    REDUCE = "reduce()"
    ALL_REDUCE = "the all-reduce of reduce()"
    WARM_UP = "the warm-up of the collectives"

    # A loop, under either engine.
    START_OF_LOOP = "the start of the loop"
    ASSIGN_ITEMS = "the assignment of items to ranks"
    NEXT_MICRO_BATCH = "the next micro-batch"
    WEIGHTS = "the comparison of the weights"
    END_OF_LOOP = "the end of the loop"

    # DDP.
    COUNT_TRAINED = "the count of trained parameters"
    ANY_GRADIENTS = "the exchange of gradient modes"
    BUFFERS = "the broadcast of the buffers at the start of forward() or a loop"
    LOOP_BODY = "the loop body"
    WEIGHTS_IN_DOUBT = "the start or end of a loop or backward"
    EARLIER_GRADIENTS = "the comparison of earlier gradients"
    SUM_GRADIENTS = "the sum of the gradients"
    MAP_LOGITS = "the backward of map_logits"
    BUCKET_SIZE = "the choice of a bucket size"

    # FSDP2.
    FORWARD_KEYS = "the exchange of adapters and gradient modes"
    SELF_CHECK = "the self-check"
    PLANS = "the exchange of plans"
    ADMISSION = "admission"
    CHILD_FORWARD = "a forward of the model"
    INSIDE_PASS = "one of FSDP2's collectives, or the end of a forward or backward of the model"
    END_OF_FORWARDS = "the end of the forwards"
    FORWARD_IN_BODY = "forward() in a loop's body"
    BACKWARD = "a backward"
    CHILD_BACKWARD = "a backward of the model"
    NEXT_TOKEN = "the next forward of generate()"
    END_OF_BACKWARD = "the end of a backward"

    # Trouble. A rank sends one of these in place of the step that the others are at.
    OUT_OF_MEMORY = "a forward that ran out of memory"
    FAILED = "an error"
    LEFT = "an early exit"
    READ_FAILURE = "another rank's failure"
    SETTLE = "the clean-up after a failure"


class Departure(Enum):
    """Why a rank left without waiting. Ranks send the name, and the value is for the message."""

    LOOP_BODY = "left the loop early, by a break or an error in its body"
    INTERRUPT = "left the call early, by KeyboardInterrupt, SystemExit or the like"
    BACKWARD = "left a backward early, by an error in it"


class Message(NamedTuple):
    """What one rank says in one round."""

    rank: int  # global
    step: Step
    value: Any  # anything that JSON can carry
    open_loops: int
    last: bool  # the rank's process may exit after this round

    def encode(self) -> str:
        """Without the rank, so that ranks which say the same have the same text."""
        return json.dumps([self.step.name, *self[2:]])

    @classmethod
    def decode(cls, line: Line) -> "Message":
        step_name, *rest = json.loads(line.text)
        return cls(line.rank, Step[step_name], *rest)


class OpenLoop(Protocol):
    def settle(self, error: Exception) -> None:
        """Puts the loop's results in order after a failure. Every rank calls it, then raises."""


class Rendezvous:
    """Lets a set of ranks exchange small messages, and turns one rank's failure into everyone's.

    In each round, every rank says which `Step` it is at and adds a value. It then waits for the
    others' messages, and one of four things happens:

    - All ranks are at the same step, and each gets all the values.
    - A rank failed, and sent its error instead. Every rank settles its open loops, and raises.
    - A rank left without waiting, as after a `break` or a Ctrl-C. The others raise at once.
    - The ranks are at different steps, and all raise.

    After any of these the ranks are at the same round, so the next call works.

    The messages go through the process group's store, because a collective could do none of this: a
    rank cannot leave one, or look into one without joining it. We start collectives only after
    a round has shown that every rank is about to start them too.

    All the models on one set of ranks use one `Rendezvous`, and a failure ends all their loops.
    """

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks, self.rank = ranks, dist.get_rank()
        self.loops: list[OpenLoop] = []  # the outermost first
        self._rounds = Rounds(ranks)
        self._failure_count = 0  # of failures and early exits that the other ranks know of

    @property
    def round(self) -> int:
        """The number of the next round."""
        return self._rounds.next_number

    def exchange(self, step: Step, value: Any = None, *, last: bool = False) -> list[Any]:
        """Returns every rank's value, in the order of `ranks`. All must be at this step.

        Pass `last` if the process may exit before another round. The store's host then waits until
        all ranks have read this one.
        """
        messages = self.gather(step, value, last=last)
        self.expect_one_step(messages)
        return [message.value for message in messages]

    @interrupts.held()
    def gather(self, step: Step, value: Any = None, *, last: bool = False) -> list[Message]:
        """Returns every rank's message, whatever its step. Raises if a rank has failed or left."""
        messages = self._run_round(self._message(step, value, last))
        for message in messages:
            if message.step is Step.FAILED:
                error = _decode_error(message.rank, *message.value)
                raise self._end_loops(error, messages)
        for message in messages:
            if message.step is Step.LEFT:
                error = RuntimeError(
                    f"Rank {message.rank} {Departure[message.value].value}. The gradients are "
                    "incomplete: zero them before going on."
                )
                raise self._end_loops(error, messages)
        return messages

    def expect_one_step(self, messages: Sequence[Message]) -> None:
        """Raises unless all the messages of the latest round are from the same step."""
        first_at: dict[Step, Message] = {}
        for message in messages:
            first_at.setdefault(message.step, message)
        if len(first_at) > 1:
            self._wait_for_readers()
            places = [f"rank {first.rank} is at {step.value}" for step, first in first_at.items()]
            text = (
                f"The ranks are out of step: {', '.join(places)}. All must make the same calls in "
                "the same order. They get different numbers of micro-batches, so a loop body that "
                "calls reduce() or another sharded model needs yield_empty=True."
            )
            raise self._end_loops(RuntimeError(text), messages)

    def raise_if_any_failed(self) -> None:
        """Raises if a rank has failed or left. Otherwise it waits for nobody, and uses no round."""
        attendance = self._rounds.peek()
        if attendance.failed or attendance.left:
            self.gather(Step.READ_FAILURE)

    def post_note(self, number: int, text: str) -> None:
        """Leaves a note under `number`, which uses no round. Any thread may do so."""
        self._rounds.post_note(number, text)

    def has_notes(self, number: int) -> bool:
        """Whether any rank has left a note under `number`."""
        return self._rounds.has_notes(number)

    def wait_for_notes(self, number: int) -> list[bytes]:
        """Returns the notes under `number`, when every rank has left one."""
        with self._reaching(Step.SETTLE):
            return self._rounds.wait_for_notes(number)

    def cancel_start(self, loop_number: int) -> None:
        """Says that this rank has dropped a loop's generator without starting it."""
        with suppress(RuntimeError):  # the others may have exited
            self._rounds.cancel_start(loop_number)

    def wait_for_start(self, loop_number: int) -> None:
        """Waits for the other ranks to start a loop's generator, and raises if one never will."""
        with self.propagating_errors(), self._reaching(Step.START_OF_LOOP):
            cancelled_by = self._rounds.wait_for_start(loop_number)
        if cancelled_by is not None:  # every rank that starts the loop finds this for itself
            raise RuntimeError(
                f"Rank {cancelled_by} left the loop early: it closed or dropped the generator "
                "without starting it. Every rank must iterate over forward_micro_batches(), even "
                "one that has no items."
            )

    @contextmanager
    def propagating_errors(self) -> Iterator[None]:
        """Tells the other ranks of anything that ends the block early, unless they know already.

        After an error this rank waits for them, so that all can settle their loops. After an
        interrupt, `SystemExit` or the closing of a generator, it leaves at once.
        """
        failure_count = self._failure_count
        try:
            yield
        except BaseException as error:
            if self._failure_count == failure_count:
                if isinstance(error, Exception):
                    self._fail(error)
                elif isinstance(error, GeneratorExit):
                    self.leave(Departure.LOOP_BODY)
                else:
                    self.leave(Departure.INTERRUPT)
            raise

    @interrupts.held()
    def leave(self, reason: Departure) -> None:
        """Ends this rank's loops without waiting: the others may be in the caller's collective."""
        self._forget_loops()
        with suppress(RuntimeError, TimeoutError):
            self._rounds.post(self._farewell(reason), Attendance(arrived=1, left=1))

    @interrupts.held()
    def _fail(self, error: Exception) -> None:
        message = self._message(Step.FAILED, _encode_error(error), last=True)
        # If the others cannot be reached, `error` says more than that would.
        with suppress(RuntimeError), _shown_if_slow(self.rank, error):
            self._end_loops(error, self._run_round(message))

    def _message(self, step: Step, value: Any = None, last: bool = False) -> Message:
        return Message(self.rank, step, value, len(self.loops), last)

    def _farewell(self, reason: Departure) -> str:
        return self._message(Step.LEFT, reason.name).encode()

    @contextmanager
    def _reaching(self, step: Step) -> Iterator[None]:
        """Gives a clear error if the store, or the other ranks, do not answer in the block."""
        try:
            yield
        except (dist.DistError, TimeoutError) as error:
            self._forget_loops()
            raise RuntimeError(
                f"The other ranks did not come to {step.value} ({first_line(error)}). One has "
                "died, or is not making this call."
            ) from error

    def _run_round(self, own: Message) -> list[Message]:
        arrival = Attendance(arrived=1, failed=int(own.step is Step.FAILED))
        farewell = functools.partial(self._farewell, Departure.INTERRUPT)
        with self._reaching(own.step):
            attendance, lines = self._rounds.post_and_wait(own.encode(), arrival, farewell)
        messages = list(map(Message.decode, lines))
        if not attendance.left:
            # A rank without a line said the same as the first. One that tried to leave too late is
            # still in the round.
            said = {message.rank: message for message in messages if message.step is not Step.LEFT}
            messages = [said.get(rank, messages[0])._replace(rank=rank) for rank in self.ranks]
        messages.sort(key=lambda message: message.rank)
        if not attendance.left and (attendance.failed or all(message.last for message in messages)):
            self._wait_for_readers()
        return messages

    def _wait_for_readers(self) -> None:
        with suppress(dist.DistError, TimeoutError):  # this rank has read all that it needs
            self._rounds.wait_for_readers()

    def _end_loops(self, error: Exception, messages: Sequence[Message]) -> Exception:
        """Ends the open loops, and settles them if every rank is here to do so. Returns `error`."""
        loops = self._forget_loops()
        any_left = any(message.step is Step.LEFT for message in messages)
        if not any_left and all(message.open_loops == len(loops) for message in messages):
            for loop in loops:
                loop.settle(error)
        return error

    def _forget_loops(self) -> list[OpenLoop]:
        self._failure_count += 1
        loops, self.loops = self.loops, []
        return loops


# By the default process group first, so that `destroy_process_group()` lets them go.
_known: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], Rendezvous]]
_known = WeakKeyDictionary()


def rendezvous_of(ranks: Sequence[int]) -> Rendezvous:
    """The one `Rendezvous` of these global ranks, which is made on first use."""
    assert dist.group.WORLD is not None
    by_ranks, key = _known.setdefault(dist.group.WORLD, {}), tuple(sorted(ranks))
    if key not in by_ranks:
        by_ranks[key] = Rendezvous(key)
    return by_ranks[key]


def _encode_error(error: Exception) -> tuple[str, str, dict[str, Any]]:
    """The name of the type that other ranks raise, its text and its keyword arguments."""
    sent_as = next((kind for kind in _ERROR_TYPES if isinstance(error, kind)), RuntimeError)
    text, fields = str(error), {}
    if isinstance(error, TrainerRankMemoryError):
        text = error.args[0]  # without the suggestion, which is a field
        fields = {name: getattr(error, name) for name in _MEMORY_ERROR_FIELDS}
    if type(error) is not sent_as:
        text = f"{type(error).__name__}: {text}"
    return sent_as.__name__, text, fields


def _decode_error(rank: int, type_name: str, text: str, fields: dict[str, Any]) -> Exception:
    kind = next(kind for kind in _ERROR_TYPES if kind.__name__ == type_name)
    return kind(f"Rank {rank} failed: {text}", **fields)


@contextmanager
def _shown_if_slow(rank: int, error: Exception) -> Iterator[None]:
    """Prints `error` if the block, which waits to tell the other ranks of it, takes long.

    Ranks that are in a collective of the caller's never come, and the wait would hide the error.
    """
    text = f"trainer_rank: rank {rank} is waiting for the others, to raise {error!r}\n"
    timer = threading.Timer(_SILENT_WAIT_SECONDS, sys.stderr.write, [text])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
