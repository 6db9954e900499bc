"""The model's part of a micro-batch: children in order, and then their backward in reverse."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trainer_rank.cost.bounds import Bounds
from trainer_rank.cost.profile import ForwardKey, ModelProfile
from trainer_rank.cost.scaling import AttentionCallFields, Peaks, Shape
from trainer_rank.head.cost import HeadBytes, HeadCost
from trainer_rank.planning.plan import Child
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Request


@dataclass(frozen=True)
class ChildBytes:
    outputs: int
    forward: int  # the peak of its forward
    retained: int  # what is left after that, outputs included
    output_gradients: int = 0
    released: int = 0  # by its backward, of those two
    # The peak of its backward, above `retained` and the outputs' gradients:
    backward: int = 0  # adding to gradients that exist
    first_backward: int = 0  # creating them
    backward_alone: int = 0  # not counting what backward frees of `retained`


@dataclass(frozen=True)
class PlanBytes:
    outputs: int
    forward: int
    retained: int
    output_gradients: int
    gradients: int  # the most that are new, or wait for another child
    backward: int  # above `retained`, with both kinds of gradient
    backward_alone: int


class UnshardedBytes(NamedTuple):
    """Under FSDP2, the whole weights that are alive at moments which no probe shows."""

    head_forward: int
    head_backward: int
    all_gather_peak: int  # the peak of gathering them for a backward


@dataclass(eq=False)
class PlanMemory:
    models: Mapping[ForwardKey, ModelProfile]
    heads: Mapping[ForwardKey, HeadCost]
    without_gradient: Set[str]  # trained parameters whose `.grad` is None
    attention_bytes: Callable[[AttentionCallFields, PrefixTree], int]
    gathered: UnshardedBytes | None = None  # and then each child has a backward of its own
    _children: dict[object, ChildBytes] = field(default_factory=dict, init=False)
    _held: dict[tuple[frozenset[ForwardKey], frozenset[ForwardKey]], int] = field(
        default_factory=dict, init=False
    )

    def plan(
        self, children: Sequence[Child], read: Callable[[Bounds, Sequence[int]], int]
    ) -> PlanBytes:
        """`read` takes a bound from what real forwards exceeded the probes by."""
        forward = level = 0
        trained = []
        for child in children:
            cost, memory = self.child(child), self.models[child.kind]
            excess = read(memory.retained_excess, [cost.forward])
            peak = cost.forward + max(excess, read(memory.forward_excess, [cost.forward]))
            forward = max(forward, level + peak)
            level += cost.retained + (excess if child.grad and not child.replayed else 0)
            if child.grad:
                trained.append((child, cost, excess))

        output_gradients = sum(cost.output_gradients for _, cost, _ in trained)
        waiting = Counter(child.kind for child, _, _ in trained)
        done: frozenset[ForwardKey] = frozenset()
        backward = alone = gradients = held = freed = 0
        for child, cost, excess in reversed(trained):
            waiting -= Counter([child.kind])
            done |= {child.kind}
            after = self._held_gradients(done, frozenset(waiting))
            own = min(cost.backward + max(0, after - held), cost.first_backward)
            gradients = max(gradients, after)
            if child.replayed:  # by then the children after it have let go, whatever the loss did
                backward = max(backward, held - freed + own + excess)
            else:  # a child that the loss ignores frees nothing, but makes no gradients either
                backward = max(backward, max(0, held - freed) + own)
            alone = max(alone, gradients + cost.backward_alone + child.replayed * excess)
            freed += cost.released + (0 if child.replayed else excess)
            held = after
        return PlanBytes(
            outputs=sum(self.child(child).outputs for child in children),
            forward=forward,
            retained=level,
            output_gradients=output_gradients,
            gradients=gradients,
            backward=output_gradients + backward,
            backward_alone=alone,
        )

    def output_bytes(self, request: Request, only: str | None = None) -> int:
        return self.heads[request.adapter, request.grad].output_bytes(request.spec, only)

    def new_gradients(self, children: Sequence[Child]) -> int:
        return self._held_gradients(frozenset(child.kind for child in children), frozenset())

    def child(self, child: Child) -> ChildBytes:
        key = child.tree, child.replayed, child.head_replayed
        if key not in self._children:
            self._children[key] = self._price(child)
        return self._children[key]

    def _held_gradients(self, done: frozenset[ForwardKey], waiting: frozenset[ForwardKey]) -> int:
        """Those that did not exist, and those that autograd holds until the last child has added
        to them."""
        if (done, waiting) not in self._held:
            made, to_come = self._gradients(done), {} if self.gathered else self._gradients(waiting)
            held = made.keys() & (to_come.keys() | self.without_gradient)
            self._held[done, waiting] = sum(made[name] for name in held)
        return self._held[done, waiting]

    def _gradients(self, kinds: frozenset[ForwardKey]) -> dict[str, int]:
        info = (self.models[kind].scaling.info for kind in kinds)
        return {name: size for one in info for name, size in one.gradients.items()}

    def _price(self, child: Child) -> ChildBytes:
        tree, head_cost = child.tree, self.heads[child.kind]
        measured = self.models[child.kind].scaling
        shape = Shape(1, tree.rows) if tree.packed else Shape(len(tree.requests), tree.longest)
        model = measured.at(
            shape, [self.attention_bytes(call, tree) for call in measured.attention_calls]
        )
        spec = [request.spec for request in tree.requests]
        grad = bool(measured.info.gradients)
        head = head_cost.of(spec, tree.shared.tolist(), tree.rows, grad)
        if self.gathered:
            head = _beside(head, self.gathered)
        hidden = tree.rows * head_cost.hidden_row_bytes
        forward = max(model.forward, model.retained + hidden + head.forward)
        if not grad:
            return ChildBytes(head.outputs, forward, head.outputs)
        if not child.replayed:
            return _trained(model, head, forward, model.retained + head.saved)

        held = model.replayed_retained
        first_forward = max(model.replayed_forward, held + hidden + head.forward)
        if child.head_replayed:  # which makes the outputs again, and then drops them
            again = held + forward + head.output_gradients
            replay = max(again, model.retained + head.saved + head.backward)
            return _trained(model, head, first_forward, held, replay)
        if self.gathered:  # the replay comes before all of the child's backward
            replay = head.saved + max(held + model.forward, model.retained + head.backward)
            return _trained(model, head, first_forward, held + head.saved, replay)
        # The head's backward runs first, and its gradients wait through the replay.
        again = held + model.forward + hidden + head_cost.gradient_bytes - head.output_gradients
        return _trained(model, head, first_forward, held + head.saved, again)


def _beside(head: HeadBytes, gathered: UnshardedBytes) -> HeadBytes:
    backward, alone = (
        max(peak + gathered.head_backward, gathered.all_gather_peak)
        for peak in (head.backward, head.backward_alone)
    )
    forward = head.forward + gathered.head_forward
    return replace(head, forward=forward, backward=backward, backward_alone=alone)


def _trained(
    model: Peaks, head: HeadBytes, forward: int, kept: int, replay: int | None = None
) -> ChildBytes:
    """What it has `kept` and its `replay`'s peak are without the outputs and their gradients."""
    before_the_model = max(kept + head.backward, replay or 0)
    backward, first_backward = (
        max(before_the_model, peak - head.output_gradients)
        for peak in (model.backward, model.first_backward)
    )
    alone = max(head.backward_alone, model.backward_alone)
    return ChildBytes(
        outputs=head.outputs,
        forward=forward,
        retained=kept + head.outputs,
        output_gradients=head.output_gradients,
        released=kept - model.replayed_retained + head.output_gradients,
        backward=backward - kept,
        first_backward=first_backward - kept,
        backward_alone=alone if replay is None else max(alone, backward + head.output_gradients),
    )
