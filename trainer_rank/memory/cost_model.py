"""Prices plans from what was measured, and learns from the ones that ran."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from trainer_rank.memory.curve import Curve
from trainer_rank.memory.envelope import Shape
from trainer_rank.memory.floors import Share
from trainer_rank.memory.profile import CallerMemory, Kind, Mix, ModelMemory, Profile
from trainer_rank.memory.watch import BodySeen, ForwardSeen
from trainer_rank.planning.plan import Child, Estimate, Plan
from trainer_rank.planning.tree import PrefixTree

# Until a loss has been seen, it is taken to make this many copies of the outputs.
_UNSEEN_LOSS_COPIES = 4
# Token ids, positions and the like, which a child keeps even when it is replayed.
_LAYOUT_BYTES_PER_ROW = 32


@dataclass(frozen=True)
class _ChildBytes:
    outputs: int
    forward: int  # the peak of its forward
    retained: int  # what is left after that, outputs included
    # The peak of its backward, above `retained`:
    backward: int = 0  # adding to gradients that exist
    first_backward: int = 0  # creating them
    backward_alone: int = 0  # not counting what backward frees of `retained`


@dataclass(frozen=True)
class _PlanBytes:
    """The model's part of a micro-batch."""

    outputs: int
    forward: int
    retained: int
    output_gradients: int
    gradients: int
    backward: int  # above `retained`, with both kinds of gradient
    backward_alone: int


@dataclass(eq=False)
class MeasuredCost:
    """The cost model for one micro-batch, with the model as it is now.

    A cautious one reads each learned curve at its upper bound. The other reads the lower bound, and
    is for an item that would otherwise be refused on a guess.
    """

    profile: Profile
    mode: bytes
    models: Mapping[Kind, ModelMemory]
    without_gradient: Set[str]  # trained parameters whose `.grad` is None
    shape: Callable[[PrefixTree], Shape]
    cautious: bool = True
    # What the caller kept from one micro-batch of this call. The budget has been charged for it.
    kept_bytes: int = 0
    _priced: dict[tuple[PrefixTree, bool], _ChildBytes] = field(default_factory=dict, init=False)

    def estimate(self, children: Sequence[Child]) -> Estimate:
        model = self._plan_bytes(children)
        share = self._share(children, model.outputs)
        floor_bytes = 0
        if len({request.item for child in children for request in child.tree.requests}) == 1:
            share = share.union(self.profile.floors.share(children))
            floor_bytes = self.profile.floors.floor_bytes(children, self._floor_mode(children))
        loss = model.retained + model.output_gradients + share.loss_bytes
        backward = model.retained + model.backward + share.backward_bytes
        return Estimate(
            peak_bytes=max(model.forward, loss, backward),
            floor_bytes=floor_bytes,
            output_bytes=model.outputs,
            gradient_bytes=model.gradients,
            caller_bytes=share.loss_bytes if loss > backward else share.backward_bytes,
        )

    def is_cold(self, children: Sequence[Child]) -> bool:
        return any(_mix(children) not in self._model(child).mixes_seen for child in children)

    def learn(self, plan: Plan, forwards: Sequence[ForwardSeen], body: BodySeen) -> bool:
        """Takes in a micro-batch that ran to its end. False if its floor found no room."""
        children = plan.children
        if not children:
            return True
        model = self._plan_bytes(children)
        share = _callers_share(model, body)
        caller = self.profile.callers.setdefault(_mix(children), CallerMemory())
        caller.loss.add(model.outputs, share.loss_bytes)
        caller.backward.add(model.outputs, share.backward_bytes)
        self.kept_bytes = max(self.kept_bytes, body.kept_bytes - self._new_gradients(children))

        for child, seen in zip(children, forwards, strict=True):
            memory = self._model(child)
            memory.mixes_seen.add(_mix(children))
            if not child.replayed:
                predicted = self._probed(child)
                memory.forward_excess.add(predicted.forward, seen.peak_bytes - predicted.forward)
                excess = seen.retained_bytes - predicted.retained
                memory.retained_excess.add(predicted.forward, excess)
        return not plan.split or self.profile.floors.record(
            children, self._floor_mode(children), body.peak_bytes, share
        )

    def _plan_bytes(self, children: Sequence[Child]) -> _PlanBytes:
        priced = [self._probed(child) for child in children]
        forward = level = replay_excess = 0
        for child, cost in zip(children, priced, strict=True):
            memory = self._model(child)
            excess = self._read(memory.retained_excess, cost.forward)
            peak = cost.forward + max(excess, self._read(memory.forward_excess, cost.forward))
            forward = max(forward, level + peak)
            level += cost.retained + (excess if child.grad and not child.replayed else 0)
            replay_excess = max(replay_excess, child.replayed * excess)

        trained = [cost for child, cost in zip(children, priced, strict=True) if child.grad]
        output_gradients = sum(cost.outputs for cost in trained)
        if len(trained) == 1:
            gradients = self._new_gradients(children)
            backward = min(trained[0].backward + gradients, trained[0].first_backward)
        else:  # autograd holds each parameter's gradient until the last child has added to it
            gradients = sum(self._gradients(children).values())
            backward = gradients + max((cost.backward for cost in trained), default=0)
        alone = gradients + max((cost.backward_alone for cost in trained), default=0)
        return _PlanBytes(
            outputs=sum(cost.outputs for cost in priced),
            forward=forward,
            retained=level,
            output_gradients=output_gradients,
            gradients=gradients,
            backward=output_gradients + backward + replay_excess,
            backward_alone=alone + replay_excess,
        )

    def _probed(self, child: Child) -> _ChildBytes:
        key = child.tree, child.replayed
        if key not in self._priced:
            self._priced[key] = self._price(child)
        return self._priced[key]

    def _price(self, child: Child) -> _ChildBytes:
        measured, rows = self._model(child).measurement, child.tree.rows
        shape = measured.rounded(self.shape(child.tree))
        head = measured.trace.head.of([r.wanted for r in child.tree.requests], rows)
        ours = head.outputs + head.saved + _LAYOUT_BYTES_PER_ROW * rows
        activations = measured.retained.at(shape)
        model_forward = measured.forward.at(shape) + shape.workspace_bytes
        forward = max(model_forward, activations + ours + head.forward)
        if not child.grad:
            return _ChildBytes(head.outputs, forward, head.outputs)

        backward, first_backward = (
            max(envelope.at(shape) + shape.workspace_bytes, activations + head.backward)
            for envelope in (measured.backward, measured.first_backward)
        )
        alone = max(measured.backward_alone.at(shape) + shape.workspace_bytes, head.backward)
        if not child.replayed:
            above = backward - activations, first_backward - activations
            return _ChildBytes(head.outputs, forward, activations + ours, *above, alone)
        # The head's backward has run by then, and its gradients wait through the replay.
        replay = model_forward + head.backward
        backward, first_backward = max(replay, backward), max(replay, first_backward)
        return _ChildBytes(head.outputs, forward, ours, backward, first_backward, backward)

    def _share(self, children: Sequence[Child], output_bytes: int) -> Share:
        caller = self.profile.callers.get(_mix(children))
        if caller is None:
            return Share(self.cautious * _UNSEEN_LOSS_COPIES * output_bytes)
        credit = 0 if self.cautious else self.kept_bytes
        loss, backward = (
            self._read(curve, output_bytes) for curve in (caller.loss, caller.backward)
        )
        return Share(max(0, loss - credit), max(0, backward - credit))

    def _read(self, curve: Curve, size: int) -> int:
        return curve.most(size) if self.cautious else curve.least(size)

    def _model(self, child: Child) -> ModelMemory:
        return self.models[child.adapter, child.grad]

    def _gradients(self, children: Sequence[Child]) -> dict[str, int]:
        gradients: dict[str, int] = {}
        for memory in {self._model(child) for child in children}:
            gradients |= memory.measurement.trace.gradients
        return gradients

    def _new_gradients(self, children: Sequence[Child]) -> int:
        gradients = self._gradients(children)
        return sum(gradients[name] for name in gradients.keys() & self.without_gradient)

    def _floor_mode(self, children: Sequence[Child]) -> object:
        return self.mode, self._new_gradients(children)


def _mix(children: Sequence[Child]) -> Mix:
    return frozenset((r.wanted.kinds, r.grad) for child in children for r in child.tree.requests)


def _callers_share(model: _PlanBytes, body: BodySeen) -> Share:
    """The loss is seen apart from the model, so its share is exact. During backward the two are
    mixed: what the model does not explain is the caller's, and may come at any moment."""
    loss_bytes = body.loss_bytes - model.output_gradients
    held = max(0, body.held_bytes - model.output_gradients)
    unexplained = body.backward_bytes - model.backward_alone
    if unexplained <= model.backward_alone // 20:  # within the probes' own error
        return Share(max(0, loss_bytes), held)
    return Share(max(loss_bytes, held + body.backward_bytes - model.gradients), held + unexplained)
