"""The memory of the caller's loop body: what has been measured of it, and what that predicts.

"The loss" is all that the body allocates, such as a teacher's forward or padded copies of the
outputs. We cannot see its code. So it is known by its *signature*, the kinds of output it gets,
and it is taken to need a fixed amount plus amounts in proportion to the `LossSizes`.

A `LossProfile` keeps the measurements of one signature, and `LossModel` predicts from them all.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trainer_rank.cost.bounds import CONTRADICTION, Bound, Bounds, Observation, is_at_least
from trainer_rank.cost.child_memory import OutputCost
from trainer_rank.requests import Request

# The kinds of request in a micro-batch, such as {"targets", "targets+logits+no_grad"}. Each of them
# is an *entry*.
OutputSignature = frozenset[str]
# `LossSizes`, followed by the output bytes of each entry if the signature has several.
Sizes = tuple[int, ...]

_MAX_OVERRUNS = 32
_MAX_UNSAVED = 256
_OUTLIER = 4  # an item of this many times the others' outputs
_MASK_BYTES_PER_PAIR = 8  # as booleans, as float32, and their temporaries
_MOST_FOR_PADDING = 4  # times the loss without it, so that a light loss stays light
# Until a loss has been measured, an item's plan leaves room for this many copies of its outputs.
_UNKNOWN_LOSS_COPIES = 4


class LossSizes(NamedTuple):
    """What a loss's memory can be in proportion to. Profiles store these in this order."""

    output_bytes: int  # a loss that concatenates the outputs
    item_bytes: int  # of the largest item: one that works on an item at a time
    request_bytes: int  # of the largest request
    padded_bytes: int  # one that pads the outputs to the largest
    requests: int  # one that pads to a fixed width
    scored_rows: int  # one that selects the rows with targets
    tokens: int  # a teacher or a reward model, which reads the inputs
    padded_tokens: int  # one that pads the inputs to the micro-batch's longest
    call_padded_tokens: int  # or to the call's longest, as `to_padded` does
    padded_pairs: int  # a padded teacher's mask and attention scores

    @property
    def is_ragged(self) -> bool:
        return self.padded_tokens > self.tokens


def signature_entry(request: Request) -> str:
    return request.spec.kinds if request.grad else f"{request.spec.kinds}+no_grad"


def signature_of(requests: Iterable[Request]) -> OutputSignature:
    return frozenset(map(signature_entry, requests))


def _is_part_of(entry: str, other: str) -> bool:
    """Whether `other` has all the outputs of `entry`, in the same gradient mode."""
    few, many = set(entry.split("+")), set(other.split("+"))
    return few <= many and "no_grad" not in many - few


def _named(sizes: Sizes) -> LossSizes:
    return LossSizes(*sizes[: len(LossSizes._fields)])


class LossMemory(NamedTuple):
    """What the caller's loop body adds to a micro-batch, in each of its three phases."""

    loss_bytes: int = 0  # while the loss runs: above what the children retain
    backward_bytes: int = 0  # while the model's backward runs: above that backward's peak
    after_backward_bytes: int = 0  # once that has ended: above the outputs and the gradients

    def union(self, other: "LossMemory") -> "LossMemory":
        return LossMemory(*map(max, self, other))


class Measured(NamedTuple):
    """A loop body that ran to its end."""

    sizes: Sizes
    memory: LossMemory
    output_gradient_bytes: int  # `memory` leaves these out, because they can be counted
    leftover_bytes: int  # what it left alive, besides parameter gradients
    repeats_backward: bool = False
    retains_graph: bool = False
    cached_bytes: int = 0  # replaces that of the `LossProfile`


class Overrun(NamedTuple):
    """A loop body that passed the budget, or ran out of memory."""

    sizes: Sizes
    memory: LossMemory  # it is known to need at least this
    assumed_bytes: int  # plans of that size leave this much for it

    def assumed_at(self, sizes: Sizes) -> int:
        """It shrinks with the outputs. If the failed micro-batch had an item far larger than any
        at `sizes`, that item is taken for the cause, and nothing is assumed."""
        failed, asked = _named(self.sizes), _named(sizes)
        if _OUTLIER * asked.item_bytes < failed.item_bytes:
            return 0
        return round(self.assumed_bytes * min(1, asked.output_bytes / failed.output_bytes))


@dataclass(eq=False)
class LossProfile:
    """Bounds on the loop body's memory for one signature, and the overruns that must not recur.

    Ordinary observations give way to later ones. An overrun is dropped only when a micro-batch that
    is at least as large has been lighter, since a smaller one cannot show that it would now fit, or
    when it is the oldest of more than `_MAX_OVERRUNS`.
    """

    loss: Bounds = field(default_factory=Bounds)
    padded: Bounds = field(default_factory=Bounds)  # see `_with_padding`
    backward: Bounds = field(default_factory=Bounds)
    after_backward: Bounds = field(default_factory=Bounds)
    leftover: Bounds = field(default_factory=Bounds)
    skipped_trials: int = 0  # bodies that ran no backward while the loss was unknown; not stored
    repeats_backward: bool = False  # a body has run more than one
    retains_graph: bool = False  # a body's backward has retained its graph
    # What a call's first body leaves alive and its later ones reuse, as autocast does with a
    # teacher's weights. Those later bodies look that much lighter than a first one is.
    cached_bytes: int = 0
    overruns: list[Overrun] = field(default_factory=list)
    unsaved: deque[Measured | Overrun] = field(default_factory=lambda: deque(maxlen=_MAX_UNSAVED))

    @property
    def is_known(self) -> bool:
        """False until a body has been measured, and again if a failure contradicts all of them."""
        return bool(self.loss.seen and self.backward.seen)

    def add(self, result: Measured | Overrun) -> None:
        self.unsaved.append(result)
        if isinstance(result, Measured):
            self._add_measured(result)
        else:
            self._add_overrun(result)

    def read(self, bound: Bound, sizes: Sizes, output_gradient_bytes: int) -> LossMemory:
        """The loop body's memory in a micro-batch of these sizes."""
        phases = self.loss, self.backward, self.after_backward
        memory = LossMemory(*(phase.read(bound, sizes) for phase in phases))
        if bound is Bound.UPPER and _named(sizes).requests > 1:
            loss_bytes = self._with_padding(memory.loss_bytes, sizes, output_gradient_bytes)
            memory = memory._replace(loss_bytes=loss_bytes)
        return memory.union(self.read_overruns(bound, sizes))

    def read_overruns(self, bound: Bound, sizes: Sizes) -> LossMemory:
        memory = LossMemory()
        for overrun in self.overruns:
            if is_at_least(sizes, overrun.sizes):
                memory = memory.union(overrun.memory)
            if bound is Bound.UPPER:
                assumed = overrun.assumed_at(sizes)
                memory = memory.union(LossMemory(assumed, assumed))
        return memory

    def _with_padding(self, loss_bytes: int, sizes: Sizes, output_gradient_bytes: int) -> int:
        """Raises the upper bound for what observations without padding cannot show.

        A second model builds a square attention mask only for a batch that has padding. And a loss
        that pads has its peak before the outputs' gradients exist, so subtracting those makes it
        look lighter than it is. Both are allowed for, unless ragged micro-batches rule them out.
        """
        batch = _named(sizes)
        hidden_bytes = output_gradient_bytes * (batch.call_padded_tokens - batch.tokens)
        hidden_bytes //= batch.tokens
        mask_bytes = _MASK_BYTES_PER_PAIR * batch.padded_pairs if batch.is_ragged else 0
        allowed_bytes = min(loss_bytes + hidden_bytes + mask_bytes, _MOST_FOR_PADDING * loss_bytes)
        if not self.padded.seen or not loss_bytes:
            return allowed_bytes
        measured_bytes = self.padded.upper(sizes) - output_gradient_bytes
        return max(loss_bytes, min(allowed_bytes, measured_bytes))

    def _add_measured(self, measured: Measured) -> None:
        sizes, (loss_bytes, backward_bytes, after_bytes) = measured.sizes, measured.memory
        self.loss.add(Observation(sizes, loss_bytes))
        if _named(sizes).is_ragged:
            # A loss that takes little besides the gradients has no large peak that they could hide.
            hidden_bytes = min(loss_bytes, measured.output_gradient_bytes)
            self.padded.add(Observation(sizes, loss_bytes + hidden_bytes))
        self.backward.add(Observation(sizes, backward_bytes))
        self.after_backward.add(Observation(sizes, after_bytes))
        self.leftover.add(Observation(sizes, measured.leftover_bytes))
        self.repeats_backward |= measured.repeats_backward
        self.retains_graph |= measured.retains_graph
        self.cached_bytes = measured.cached_bytes

        overruns = []
        for overrun in self.overruns:
            if not is_at_least(sizes, overrun.sizes):
                overruns.append(overrun)
            elif max(measured.memory) >= CONTRADICTION * max(overrun.memory) > 0:
                overruns.append(overrun._replace(assumed_bytes=0))  # there is no need to guess
        self.overruns = overruns

    def _add_overrun(self, overrun: Overrun) -> None:
        loss, backward, after = (Observation(overrun.sizes, nbytes) for nbytes in overrun.memory)
        self.loss.drop_contradicted_by(loss)
        self.padded.drop_contradicted_by(loss)
        self.backward.drop_contradicted_by(backward)
        self.after_backward.drop_contradicted_by(after)
        self.overruns = [*self.overruns, overrun][-_MAX_OVERRUNS:]


class LossEstimate(NamedTuple):
    memory: LossMemory = LossMemory()
    leftover_bytes: int = 0  # what the body's variables still hold during the next micro-batch
    cached_bytes: int = 0  # what it takes besides, if it is the first body of its call


class LossModel:
    """Predicts the loop body's memory for some requests. It is made for one micro-batch.

    While an item's own signature has not been measured, its loss is *unknown*, and the loop runs
    one small such item alone. Items of several signatures may then make a new one together. Each
    entry in it is taken to cost what it did in the latest micro-batch that had it.
    """

    def __init__(
        self,
        losses: Mapping[OutputSignature, LossProfile],
        head: Callable[[Request], OutputCost],
        longest_in_call: int,
    ) -> None:
        self._losses, self._head, self._longest_in_call = losses, head, longest_in_call
        # Splitting tries many plans for the same requests.
        self._estimates: dict[tuple[Bound, frozenset[Request]], LossEstimate] = {}

    def is_known(self, signature: OutputSignature) -> bool:
        return signature in self._losses and self._losses[signature].is_known

    def repeats_backward(self) -> bool:
        """Whether a loop body has been seen to run several backwards, whatever its outputs."""
        return any(profile.repeats_backward for profile in self._losses.values())

    def retains_graph(self) -> bool:
        """Whether a loop body has been seen to use `retain_graph`, whatever its outputs."""
        return any(profile.retains_graph for profile in self._losses.values())

    def sizes(self, requests: Sequence[Request], signature: OutputSignature) -> Sizes:
        """The sizes of these requests. Only the outputs that `signature` knows of count."""
        by_item: Counter[int] = Counter()
        by_entry = dict.fromkeys(sorted(signature), 0)
        largest = 0
        for request in requests:
            entry = signature_entry(request)
            if entry not in signature:
                entry = max(known for known in signature if _is_part_of(known, entry))
            nbytes = self._head(request).output_bytes(request.spec, entry)
            by_item[request.item] += nbytes
            by_entry[entry] += nbytes
            largest = max(largest, nbytes)
        lengths, count = [request.spec.length for request in requests], len(requests)
        sizes = LossSizes(
            output_bytes=by_item.total(),
            item_bytes=max(by_item.values()),
            request_bytes=largest,
            padded_bytes=count * largest,
            requests=count,
            scored_rows=sum(len(request.spec.scored) for request in requests),
            tokens=sum(lengths),
            padded_tokens=count * max(lengths),
            call_padded_tokens=count * max(self._longest_in_call, *lengths),
            padded_pairs=count * max(lengths) ** 2,
        )
        each_entry = by_entry.values() if len(by_entry) > 1 else ()
        return tuple(max(1, size) for size in (*sizes, *each_entry))

    def estimate(self, requests: Sequence[Request], bound: Bound) -> LossEstimate:
        key = bound, frozenset(requests)
        if key not in self._estimates:
            self._estimates[key] = self._estimate(requests, bound)
        return self._estimates[key]

    def _estimate(self, requests: Sequence[Request], bound: Bound) -> LossEstimate:
        signature = signature_of(requests)
        profile = self._losses.get(signature)
        if profile is not None and profile.is_known:
            return self._measured(requests, signature, bound)
        guess = self._guess(requests) if bound is Bound.UPPER else LossEstimate()
        if profile is None:
            return guess
        overruns = profile.read_overruns(bound, self.sizes(requests, signature))
        return guess._replace(memory=guess.memory.union(overruns))

    def _measured(
        self, requests: Sequence[Request], signature: OutputSignature, bound: Bound
    ) -> LossEstimate:
        profile, sizes = self._losses[signature], self.sizes(requests, signature)
        gradient_bytes = self._differentiable_bytes(request for request in requests if request.grad)
        memory = profile.read(bound, sizes, gradient_bytes)
        return LossEstimate(memory, profile.leftover.read(bound, sizes), profile.cached_bytes)

    def _guess(self, requests: Sequence[Request]) -> LossEstimate:
        by_entry = defaultdict(list)
        for request in requests:
            by_entry[signature_entry(request)].append(request)
        loss_bytes = backward_bytes = after_bytes = leftover_bytes = 0
        for entry, alike in by_entry.items():
            signature = self._latest_with(entry)
            if signature is None:
                loss_bytes += _UNKNOWN_LOSS_COPIES * self._differentiable_bytes(alike)
                signature = self._latest_with(entry, or_a_part=True)
            if signature is not None:
                part = self._measured(alike, signature, Bound.UPPER)
                loss_bytes += part.memory.loss_bytes
                backward_bytes += part.memory.backward_bytes
                after_bytes += part.memory.after_backward_bytes
                leftover_bytes += part.leftover_bytes
        return LossEstimate(LossMemory(loss_bytes, backward_bytes, after_bytes), leftover_bytes)

    def _latest_with(self, entry: str, *, or_a_part: bool = False) -> OutputSignature | None:
        """The most recently used known signature that has `entry`, or some of its outputs."""
        for signature in filter(self.is_known, reversed(list(self._losses))):
            if entry in signature:
                return signature
            if or_a_part and any(_is_part_of(known, entry) for known in signature):
                return signature
        return None

    def _differentiable_bytes(self, requests: Iterable[Request]) -> int:
        return sum(self._head(request).output_gradient_bytes(request.spec) for request in requests)
