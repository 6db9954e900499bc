"""The model's part of a micro-batch's memory: children in order, then their backward in reverse."""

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
from trainer_rank.cost.media_memory import EncoderBytes, MediaMemory
from trainer_rank.cost.profile import ModelProfile
from trainer_rank.cost.scaling import AttentionCallFields, Peaks, Scaling, Terms
from trainer_rank.head.cost import HeadBytes
from trainer_rank.planning.chunks import Chunk
from trainer_rank.planning.plan import Child, ForwardKey, requests_of
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Request

_Keys = frozenset[ForwardKey]


# A child, its memory, and by how much real forwards retained more than the probes predict.
TrainedChild = tuple[Child, ChildBytes, int]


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
    offloaded: int  # the most carried state that waits outside the device
    offloaded_surplus: int  # how much of that smaller chunks may do without
    # The most that is alive between two children, without any activations or surplus state:
    between_forwards: int
    between_backwards: int
    trained: Sequence[TrainedChild]  # the children with gradients, in order
    kept_by_encoders: int  # what their backward takes besides, if it frees nothing


class _BackwardBytes(NamedTuple):
    peak: int  # above what is retained, and the outputs' gradients
    alone: int
    gradients: int
    before_a_replay: int | None  # the highest level at which one begins, measured as `peak` is


class _JoiningBytes(NamedTuple):
    """What it takes to join the outputs of the chunks' pieces into those of their requests."""

    largest: int  # one request's outputs exist twice at a time
    zeros: int  # for the positions that no piece has, because they have no output
    gradients: int  # of those zeros


@dataclass(eq=False)
class _Known:
    """What has been worked out for the trees of earlier plans, since a search tries each tree in
    many. None of it depends on the corrections, or on which gradients exist."""

    children: dict[object, ChildBytes] = field(default_factory=dict)
    alike: dict[Chunk, Chunk] = field(default_factory=dict)  # the first with the same memory
    by_form: dict[object, Chunk] = field(default_factory=dict)
    heads: dict[object, HeadBytes] = field(default_factory=dict)
    joining: dict[PrefixTree, _JoiningBytes] = field(default_factory=dict)
    attention: dict[object, list[int]] = field(default_factory=dict)
    sized: dict[object, tuple[Terms, Peaks]] = field(default_factory=dict)
    peaks: dict[object, Peaks] = field(default_factory=dict)  # most chunks have the same


@dataclass(eq=False)
class PlanMemory:
    """Adds up the memory of a plan's children, for the model as it is at one micro-batch.

    Each child's own figures come from `child_memory.py`. This class follows the level as they run
    one after another: what they retain adds up, and their temporaries do not.
    """

    models: Mapping[ForwardKey, ModelProfile]  # probed with no layer checkpointed by us
    heads: Mapping[ForwardKey, OutputCost]
    without_gradient: Set[str]  # the trained parameters whose `.grad` is None
    attention_bytes: Callable[[AttentionCallFields, Child], int]
    unsharded: UnshardedBytes | None  # under FSDP2, where each child has its own backward
    hooked: Set[str]  # the parameters with a hook that sees their whole gradient
    # Tries chunks on the model, when a plan first needs them. It gives None if they do not work.
    find_chunks: Callable[[], ChunkMemory | None]
    recomputable_layers: int  # the most that a child may checkpoint
    checkpoints_itself: bool  # whether the model's own checkpointing is in force
    # Probes the model with all those layers checkpointed, when a plan first needs it. It gives None
    # if the probe fails, and checkpointing is then not expected to save anything.
    probe_checkpointed: Callable[[ForwardKey], ModelProfile | None]
    checkpointed: dict[ForwardKey, ModelProfile | None] = field(default_factory=dict)  # its results
    media: MediaMemory | None = None  # if the call has any
    is_corrected: bool = True  # whether to add by how much real forwards exceeded the probes
    _known: _Known = field(default_factory=_Known)  # which copies of this model share
    _gradient_bytes: dict[tuple[_Keys, _Keys], int] = field(default_factory=dict, init=False)

    @property
    def chunks(self) -> ChunkMemory | None:
        return self.find_chunks()

    def plan(self, children: Sequence[Child], bound: Bound) -> PlanBytes:
        """`bound` says how to read the corrections, by which real forwards exceeded the probes."""
        costs = list(map(self.child, children))
        offloaded = surplus = offloaded_surplus = 0
        if any(child.chunk for child in children) and self.chunks:
            costs, offloaded = self.chunks.together(children, costs)
            surplus, offloaded_surplus = self.chunks.surplus(children)

        encoders = EncoderBytes()
        if self.media is not None and children:
            plan = max(child.encoder for child in children)  # FSDP2's dummies have none
            encoders = self.media.encoders(requests_of(children), plan)
        forward = between_forwards = encoders.forward
        level, outputs = encoders.retained, 0
        trained, any_is_kept = [], False
        firsts: dict[ForwardKey, int] = {}
        corrections: dict[tuple[ForwardKey, int, int], tuple[int, int]] = {}
        for child, cost in zip(children, costs, strict=True):
            _, grad = key = child.key
            alike = key, child.recomputed_layers, cost.forward
            if alike not in corrections:
                corrections[alike] = self._corrections(child, cost, bound)
            excess, in_forward = corrections[alike]
            forward = max(forward, level + cost.forward + max(excess, in_forward))
            level += cost.retained
            outputs += cost.outputs
            if grad:
                trained.append((child, cost, excess))
                firsts.setdefault(key, len(trained) - 1)
                if not child.replayed:
                    level, any_is_kept = level + excess, True
            if not any_is_kept and level > between_forwards:
                between_forwards = level
        joined = self._joining(children, costs)
        forward = max(forward, level + joined.zeros + joined.largest)
        level, outputs = level + joined.zeros, outputs + joined.zeros

        output_gradients = joined.gradients + sum(cost.output_gradients for _, cost, _ in trained)
        backward, alone, gradients, before_a_replay = self._backward(trained, firsts, encoders)
        at_backward = level + output_gradients - surplus
        return PlanBytes(
            outputs=outputs,
            forward=forward,
            retained=level,
            output_gradients=output_gradients,
            gradients=gradients,
            backward=output_gradients + backward,
            backward_alone=alone,
            offloaded=offloaded,
            offloaded_surplus=offloaded_surplus,
            between_forwards=between_forwards - surplus,
            between_backwards=0 if before_a_replay is None else at_backward + before_a_replay,
            trained=trained,
            kept_by_encoders=max(0, encoders.backward_alone - encoders.backward),
        )

    def child(self, child: Child) -> ChildBytes:
        """One child's memory, without the corrections and without what other chunks add."""
        known, tree, chunk = self._known, child.tree, child.chunk
        if chunk is not None:
            chunk = known.alike.get(chunk) or self._first_alike(chunk)
            tree = chunk.pieces
        key = tree, child.replayed, child.head_replayed, child.offloaded, child.recomputed_layers
        if (cost := known.children.get(key)) is None:
            alike = child if chunk is child.chunk else replace(child, tree=tree, chunk=chunk)
            cost = known.children[key] = self._new_child(alike)
        return cost

    def activation_bytes(self, child: Child) -> int:
        """What the model saves for this child's backward, in its forward or in its replay."""
        if child.chunk is not None:
            alike = self._first_alike(child.chunk)
            child = replace(child, tree=alike.pieces, chunk=alike)
        return self._peaks(child).retained

    def recomputes(self, child: Child) -> bool:
        """Whether this child is predicted to checkpoint some layers, by its plan or the model's."""
        return len(self.profiles(child)) > 1 or (child.grad and self.checkpoints_itself)

    def profiles(self, child: Child) -> list[ModelProfile]:
        """The probes that predict this child: the plain one, and then any with checkpointing."""
        plain = self.models[child.key]
        if not (child.recomputed_layers and plain.scaling.has_backward):
            return [plain]
        if child.key not in self.checkpointed:
            self.checkpointed[child.key] = self.probe_checkpointed(child.key)
        checkpointed = self.checkpointed[child.key]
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

    def _first_alike(self, chunk: Chunk) -> Chunk:
        known, chunks = self._known, self.chunks
        form = chunk.form_in_place(chunks.widest_window) if chunks else chunk
        known.alike[chunk] = alike = known.by_form.setdefault(form, chunk)
        return alike

    def _new_child(self, child: Child) -> ChildBytes:
        tree, head_cost, heads = child.tree, self.heads[child.key], self._known.heads
        trains = child.grad and self.models[child.key].scaling.has_backward
        form = tree if child.chunk is None else child.chunk.form
        if form not in heads:
            specs = [request.spec for request in tree.requests]
            heads[form] = head_cost.of(specs, tree.shared.tolist(), tree.rows, trains)
        peaks = self._peaks(child)
        cost = child_bytes(child, peaks, head_cost, heads[form], self.unsharded, trains=trains)
        return self.chunks.alone(child, cost) if child.chunk and self.chunks else cost

    def _corrections(self, child: Child, cost: ChildBytes, bound: Bound) -> tuple[int, int]:
        """By how much the child may exceed the probes: in what it retains, and in its forward."""
        retained = forward = 0
        for model in self.profiles(child) if self.is_corrected else ():
            retained = max(retained, model.retained_excess.read(bound, [cost.forward]))
            forward = max(forward, model.forward_excess.read(bound, [cost.forward]))
        return retained, forward

    def _joining(self, children: Sequence[Child], costs: Sequence[ChildBytes]) -> _JoiningBytes:
        largest = zeros = gradients = 0
        for child, cost in zip(children, costs, strict=True):
            if child.chunk is None:
                continue
            zeros, gradients = zeros - cost.outputs, gradients - cost.output_gradients
            if child.chunk.is_last:
                whole = self._joining_of_no_pieces(child.chunk.whole)
                largest = max(largest, whole.largest)
                zeros, gradients = zeros + whole.zeros, gradients + whole.gradients
        return _JoiningBytes(largest, zeros, gradients)

    def _joining_of_no_pieces(self, tree: PrefixTree) -> _JoiningBytes:
        if tree not in self._known.joining:
            head, specs = self.head(tree.requests[0]), [request.spec for request in tree.requests]
            outputs = list(map(head.output_bytes, specs))
            gradients = sum(map(head.output_gradient_bytes, specs)) if tree.grad else 0
            self._known.joining[tree] = _JoiningBytes(max(outputs), sum(outputs), gradients)
        return self._known.joining[tree]

    def _peaks(self, child: Child) -> Peaks:
        peaks = self._peaks_for_text(child)
        return peaks if self.media is None else self.media.with_front_ends(child, peaks)

    def _peaks_for_text(self, child: Child) -> Peaks:
        """The model's peaks, for any count of checkpointed layers, from probes with none and all.

        The checkpointed layers are the first ones. While one of them runs, forward or backward,
        memory is as it would be with all layers checkpointed. While a later one runs, it is as it
        would be with none, less what the checkpointed layers have not kept. So a peak is the larger
        of two probed figures, however much the layers differ.
        """
        scalings, layers = (
            [model.scaling for model in self.profiles(child)],
            child.recomputed_layers,
        )
        terms, peaks = self._at_the_size_of(child, scalings[-1])
        if len(scalings) == 1 or layers == self.recomputable_layers:
            return peaks
        plain, checkpointed = scalings
        plain_terms, plain_peaks = self._at_the_size_of(child, plain)
        # What the layers before the first uncheckpointed one keep, in each of the two probes.
        kept_plainly = plain_peaks.retained - plain.retained_from(layers, plain_terms)
        kept_checkpointed = peaks.retained - checkpointed.retained_from(layers, terms)
        unkept = max(0, kept_plainly - kept_checkpointed)
        in_later_layers = plain_peaks._replace(
            forward=plain_peaks.forward - unkept,
            retained=plain_peaks.retained - unkept,
            backward=plain_peaks.backward - unkept,
            first_backward=plain_peaks.first_backward - unkept,
        )
        return Peaks(*map(max, in_later_layers, peaks))

    def _at_the_size_of(self, child: Child, scaling: Scaling) -> tuple[Terms, Peaks]:
        key, known = (scaling, child.tree, child.offloaded), self._known
        if key not in known.sized:
            terms = scaling.terms_of(child)
            calls = scaling.attention_calls, child.tree, child.offloaded  # probes share them
            if calls not in known.attention:
                known.attention[calls] = [self.attention_bytes(call, child) for call in calls[0]]
            attention = known.attention[calls]
            size = scaling, *terms.values(), *attention
            if size not in known.peaks:
                known.peaks[size] = scaling.peaks(terms, attention)
            known.sized[key] = terms, known.peaks[size]
        return known.sized[key]

    def _backward(
        self,
        trained: Sequence[TrainedChild],
        firsts: Mapping[ForwardKey, int],
        encoders: EncoderBytes,
    ) -> _BackwardBytes:
        """Follows backward through the children, last to first, and then through the encoders. At
        each child, `gradients` are the parameter gradients alive so far, and `freed` is what the
        later children have freed. `firsts` has the place of each key's first child."""
        waiting, done = frozenset(firsts), frozenset[ForwardKey]()
        peak = alone = most_gradients = gradients = freed = 0
        before_replays = []
        for place in reversed(range(len(trained))):
            child, cost, excess = trained[place]
            key, own, gradients_after = child.key, cost.backward, gradients
            if key not in done or place == firsts[key]:
                done |= {key}
                waiting -= {key} if place == firsts[key] else set()
                gradients_after = self._live_gradients(done, waiting)
                own += max(0, gradients_after - gradients)
                most_gradients = max(most_gradients, gradients_after)
            own = min(own, cost.first_backward)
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
        if (of_features := encoders.feature_gradients) or encoders.backward:
            is_replayed = any(child.encoder for child, _, _ in trained)
            level = gradients - freed if is_replayed else max(0, gradients - freed)
            in_encoders = level + encoders.backward + self._hooked_in_encoders(done)
            before_replays = [*before_replays, in_encoders] if before_replays else []
            peak = max(peak, in_encoders) + of_features
            alone = max(alone, most_gradients + encoders.backward_alone) + of_features
        return _BackwardBytes(peak, alone, most_gradients, max(before_replays, default=None))

    def _hooked_in_encoders(self, keys: _Keys) -> int:
        """The gradients that autograd sums apart from existing ones, over all the images."""
        assert self.media is not None
        sizes = (pair for key in keys for pair in self.media.gradients.get(key, {}).items())
        return sum(size for name, size in sizes if name in self.hooked - self.without_gradient)

    def _live_gradients(self, done: _Keys, waiting: _Keys) -> int:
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

    def _gradients(self, keys: _Keys) -> dict[str, int]:
        tables: list[Mapping[str, int]] = [self.models[key].scaling.info.gradients for key in keys]
        if self.media is not None:
            tables += [self.media.gradients.get(key, {}) for key in keys]
        return {name: size for table in tables for name, size in table.items()}
