"""The model's part of a micro-batch's memory: children in order, then their backward in reverse."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from trainer_rank.cost.bounds import Bound
from trainer_rank.cost.child_memory import (
    ChildBytes,
    ChunkMemory,
    OutputCost,
    UnshardedBytes,
    child_bytes,
)
from trainer_rank.cost.profile import ModelProfile
from trainer_rank.cost.scaling import AttentionCallFields, Peaks, Scaling, shape_of
from trainer_rank.planning.plan import Child, ForwardKey, requests_of
from trainer_rank.requests import Request

# MERGED The memory of a child that checkpoints some layers, from probes with none and with all.
#
# The checkpointed layers are the first ones. While one of them runs, forward or backward, memory is
# as it would be with all layers checkpointed. While a later one runs, it is as it would be with none,
# less what the checkpointed layers have not kept. So a peak is the larger of two probed figures, for
# any count of layers and however much the layers differ.


@dataclass(frozen=True, eq=False)
class Recomputation:
    """The probes with all layers checkpointed. Each runs only when a plan first needs it."""

    layers: int = 0  # the most that a child may checkpoint
    # How many the model's own settings would checkpoint, or None if that is not a count of ours.
    own_layers: int | None = 0
    by_the_model: bool = False  # whether its own checkpointing is in force, in every child
    # It gives None if the probe failed. Checkpointing is then not expected to save anything.
    probe: Callable[[ForwardKey], ModelProfile | None] = lambda _: None
    models: dict[ForwardKey, ModelProfile | None] = field(default_factory=dict)

    def model(self, key: ForwardKey) -> ModelProfile | None:
        if key not in self.models:
            self.models[key] = self.probe(key)
        return self.models[key]

    def unlearned(self) -> Self:
        def probe(key: ForwardKey) -> ModelProfile | None:
            model = self.model(key)
            return model and ModelProfile(model.scaling)

        return replace(self, probe=probe, models={})


def partly_checkpointed(plain: Peaks, checkpointed: Peaks, later_bytes: int) -> Peaks:
    """`later_bytes` is how much more the other layers keep than if they were checkpointed too."""
    unkept_bytes = max(0, plain.retained - (checkpointed.retained + later_bytes))
    less = plain._replace(
        forward=plain.forward - unkept_bytes,
        retained=plain.retained - unkept_bytes,
        backward=plain.backward - unkept_bytes,
        first_backward=plain.first_backward - unkept_bytes,
    )
    return Peaks(*map(max, less, checkpointed))


Keys = frozenset[ForwardKey]


@dataclass(frozen=True)
class PlanBytes:
    """A plan's memory without the caller's loss, above the level before its first child."""

    outputs: int
    forward: int  # the peak of the forwards
    retained: int  # what is alive after them, outputs included
    output_gradients: int
    gradients: int  # the most parameter gradients that are new, or wait for another child
    backward: int  # backward's peak above `retained`, with both kinds of gradient
    backward_alone: int  # the peak of backward's own allocations, whatever it frees
    second_backward: int  # as `backward`, for one that begins beside the gradients of the first
    least_second_backward: int  # the same, if its replays saved no activations
    retained_by_heads: int  # what `backward` counts on freeing, and `retain_graph` would keep
    offloaded: int  # the most carried state that waits outside the device
    # The most that is alive between two children, without any activations:
    between_forwards: int
    between_backwards: int


class _TrainedChild(NamedTuple):
    child: Child
    cost: ChildBytes
    excess: int  # by how much real forwards retained more than the probes predict


class _BackwardBytes(NamedTuple):
    peak: int  # above what is retained, and the outputs' gradients
    alone: int
    gradients: int
    second_peak: int
    least_second_peak: int
    before_a_replay: int | None  # the highest level at which one begins, measured as `peak` is


class _JoiningBytes(NamedTuple):
    """What it takes to join the outputs of the chunks' pieces into those of their requests."""

    largest: int  # one request's outputs exist twice at a time
    zeros: int  # for the positions that no piece has, because they have no output
    gradients: int  # of those zeros


@dataclass(eq=False)
class PlanMemory:
    """Adds up the memory of a plan's children, for the model as it is at one micro-batch.

    Each child's own figures come from `child_memory.py`. This class follows the level as they run
    one after another: what they retain adds up, and their temporaries do not.
    """

    models: Mapping[ForwardKey, ModelProfile]
    heads: Mapping[ForwardKey, OutputCost]
    without_gradient: Set[str]  # the trained parameters whose `.grad` is None
    attention_bytes: Callable[[AttentionCallFields, Child], int]
    unsharded: UnshardedBytes | None = None  # under FSDP2, where each child has its own backward
    hooked: Set[str] = frozenset()  # the parameters with a hook that sees their whole gradient
    chunks: ChunkMemory | None = None  # if the model can run in chunks
    recomputation: Recomputation = field(default_factory=Recomputation)
    _children: dict[object, ChildBytes] = field(default_factory=dict, init=False)
    _probed_peaks: dict[object, Peaks] = field(default_factory=dict, init=False)
    _gradient_bytes: dict[tuple[Keys, Keys], int] = field(default_factory=dict, init=False)

    def plan(self, children: Sequence[Child], bound: Bound) -> PlanBytes:
        """`bound` says how to read the corrections, by which real forwards exceeded the probes."""
        forward = level = outputs = between_forwards = 0
        trained, any_is_kept = [], False
        costs, offloaded = list(map(self.child, children)), 0
        if self.chunks and any(child.chunk for child in children):
            costs, offloaded = self.chunks.together(children, costs)
        for child, cost in zip(children, costs, strict=True):
            profiles = self.profiles(child)
            excess = max(one.retained_excess.read(bound, [cost.forward]) for one in profiles)
            in_forward = (one.forward_excess.read(bound, [cost.forward]) for one in profiles)
            peak = cost.forward + max(excess, *in_forward)
            forward = max(forward, level + peak)
            level += cost.retained
            outputs += cost.outputs
            if child.grad:
                trained.append(_TrainedChild(child, cost, excess))
                if not child.replayed:
                    level, any_is_kept = level + excess, True
            if not any_is_kept:
                between_forwards = max(between_forwards, level)
        joined = self._joining(children)
        forward = max(forward, level + joined.zeros + joined.largest)
        level, outputs = level + joined.zeros, outputs + joined.zeros
        output_gradients = joined.gradients + sum(one.cost.output_gradients for one in trained)
        backward, alone, gradients, second, least_second, before_a_replay = self._backward(trained)
        at_backward = level + output_gradients
        return PlanBytes(
            outputs=outputs,
            forward=forward,
            retained=level,
            output_gradients=output_gradients,
            gradients=gradients,
            backward=output_gradients + backward,
            backward_alone=alone,
            second_backward=output_gradients + second,
            least_second_backward=output_gradients + least_second,
            retained_by_heads=_retained_by_heads(trained),
            offloaded=offloaded,
            between_forwards=between_forwards,
            between_backwards=0 if before_a_replay is None else at_backward + before_a_replay,
        )

    def child(self, child: Child) -> ChildBytes:
        key = (
            child.tree,
            child.replayed,
            child.head_replayed,
            child.offloaded,
            child.recomputed_layers,
        )
        if key not in self._children:
            self._children[key] = child_bytes(
                child,
                self._peaks(child),
                self.heads[child.key],
                self.unsharded,
                trains=child.grad and self.models[child.key].scaling.has_backward,
            )
            if self.chunks and child.chunk:
                self._children[key] = self.chunks.alone(child, self._children[key])
        return self._children[key]

    def activation_bytes(self, child: Child) -> int:
        """What the model saves for this child's backward, in its forward or in its replay."""
        return self._peaks(child).retained

    def recomputes(self, child: Child) -> bool:
        """Whether this child is predicted to checkpoint some layers, by its plan or the model's."""
        return len(self.profiles(child)) > 1 or (child.grad and self.recomputation.by_the_model)

    def profiles(self, child: Child) -> list[ModelProfile]:
        """The probes that predict this child: the plain one, and then any with checkpointing."""
        plain = self.models[child.key]
        recomputes = child.recomputed_layers and plain.scaling.has_backward
        checkpointed = self.recomputation.model(child.key) if recomputes else None
        return [plain] if checkpointed is None else [plain, checkpointed]

    def head(self, request: Request) -> OutputCost:
        return self.heads[request.adapter, request.grad]

    def item_output_bytes(self, item: Iterable[Request]) -> int:
        return sum(self.head(request).output_bytes(request.spec) for request in item)

    def new_gradients(self, keys: Iterable[ForwardKey]) -> int:
        """The bytes of the parameter gradients that forwards with these keys would create."""
        return self._live_gradients(frozenset(keys), frozenset())

    def gradient_bytes_of(self, names: Iterable[str]) -> int:
        """The bytes of these parameters' gradients on this rank, as the probes saw them."""
        sizes = self._gradients(frozenset(self.models))
        return sum(sizes.get(name, 0) for name in names)

    def after_backward(self, keys: Iterable[ForwardKey]) -> Self:
        """The same model once those gradients exist."""
        absent = self.without_gradient - self._gradients(frozenset(keys)).keys()
        return replace(self, without_gradient=absent)

    def _joining(self, children: Sequence[Child]) -> _JoiningBytes:
        chunks = [child for child in children if child.chunk]
        requests, costs = requests_of(chunks), list(map(self.child, chunks))
        outputs = [self.head(request).output_bytes(request.spec) for request in requests]
        gradients = (self.head(one).output_gradient_bytes(one.spec) for one in requests if one.grad)
        return _JoiningBytes(
            largest=max(outputs, default=0),
            zeros=sum(outputs) - sum(cost.outputs for cost in costs),
            gradients=sum(gradients) - sum(cost.output_gradients for cost in costs),
        )

    def _peaks(self, child: Child) -> Peaks:
        shape, layers = shape_of(child), child.recomputed_layers

        def at_this_size(scaling: Scaling) -> Peaks:
            key = scaling, child.tree, child.offloaded
            if key not in self._probed_peaks:
                attention = [self.attention_bytes(call, child) for call in scaling.attention_calls]
                self._probed_peaks[key] = scaling.at(shape, attention)
            return self._probed_peaks[key]

        scalings = [profile.scaling for profile in self.profiles(child)]
        if len(scalings) == 1 or layers == self.recomputation.layers:
            return at_this_size(scalings[-1])
        plain, checkpointed = scalings
        more = plain.retained_from(layers, shape) - checkpointed.retained_from(layers, shape)
        return partly_checkpointed(at_this_size(plain), at_this_size(checkpointed), more)

    def _backward(self, trained: Sequence[_TrainedChild]) -> _BackwardBytes:
        """Follows backward through the children, last to first. At each child, `gradients` are
        the parameter gradients alive so far, and `freed` is what the later children have freed."""
        waiting = Counter(one.child.key for one in trained)
        done: Keys = frozenset()
        peak = alone = most_gradients = gradients = freed = second = 0
        least_second = -sum(one.cost.released for one in trained)
        before_replays = []
        for child, cost, excess in reversed(trained):
            waiting -= Counter([child.key])
            done |= {child.key}
            gradients_after = self._live_gradients(done, frozenset(waiting))
            own = min(cost.backward + max(0, gradients_after - gradients), cost.first_backward)
            most_gradients = max(most_gradients, gradients_after)
            again = cost.backward + (excess if child.replayed else 0) - freed
            emptied = -freed - cost.released  # the level from which a second backward replays
            second = max(second, again, emptied + cost.replay)
            least_second = max(least_second, emptied + cost.least_replay)
            if child.replayed:
                # A replay first makes the other children free their activations.
                before_replays.append(gradients - freed)
                peak = max(peak, gradients - freed + own + excess)
                alone = max(alone, most_gradients + cost.backward_alone + excess)
                freed += cost.released
            else:
                # A child that the loss ignores frees nothing, but makes no gradients either.
                peak = max(peak, max(0, gradients - freed) + own)
                alone = max(alone, most_gradients + cost.backward_alone)
                freed += cost.released + excess
            gradients = gradients_after
        return _BackwardBytes(
            peak=peak,
            alone=alone,
            gradients=most_gradients,
            second_peak=most_gradients + second,
            least_second_peak=most_gradients + least_second,
            before_a_replay=max(before_replays, default=None),
        )

    def _live_gradients(self, done: Keys, waiting: Keys) -> int:
        """The gradients that take new memory once the `done` forwards have had their backward.

        Those are the ones that did not exist before. A child adds to the others in place, unless
        they are `hooked`: then autograd sums the parts apart until no forward is `waiting`.
        """
        if (done, waiting) not in self._gradient_bytes:
            made = self._gradients(done)
            to_come = {} if self.unsharded else self._gradients(waiting)
            live = made.keys() & (to_come.keys() & self.hooked | self.without_gradient)
            self._gradient_bytes[done, waiting] = sum(made[name] for name in live)
        return self._gradient_bytes[done, waiting]

    def _gradients(self, keys: Keys) -> dict[str, int]:
        probes = (self.models[key].scaling.info for key in keys)
        return {name: size for probe in probes for name, size in probe.gradients.items()}


def _retained_by_heads(trained: Sequence[_TrainedChild]) -> int:
    """What the heads have saved, where the estimate of backward takes it to be freed already.

    That estimate frees a kept child's share for the rest of backward, so those shares add up. It
    leaves out a replayed child's share only while that child is replayed, so the largest counts.
    """
    kept = [cost.head_saved for child, cost, _ in trained if not child.replayed]
    replayed = [cost.head_saved for child, cost, _ in trained if child.replayed]
    return sum(kept) + max(replayed, default=0)
