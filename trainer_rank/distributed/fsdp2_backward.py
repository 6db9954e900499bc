"""A micro-batch's backward under FSDP2, which is put off until the caller's own has ended."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from trainer_rank.distributed.coordinator import Outputs
from trainer_rank.execution.chunks import Chunks, join_pieces
from trainer_rank.execution.encoding import CutFeature, Encodings
from trainer_rank.execution.replay import Replays
from trainer_rank.execution.runner import Runner, watch_for_backward
from trainer_rank.memory.tracker import MemoryMonitor
from trainer_rank.outputs import ForwardOutput, differentiable_tensors
from trainer_rank.planning.balance import AlignedForward
from trainer_rank.planning.plan import Child
from trainer_rank.sharding.base import ForwardOrder
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.precision import gradient_mode
from trainer_rank.utils.torch_internals import call_after_backward

_Gradients = list[torch.Tensor | None]


@dataclass(eq=False)
class _ChildGraph:
    """What the backward of one aligned forward needs."""

    aligned: AlignedForward
    root: torch.Tensor  # a scalar whose backward sends `gradients` into the child's graph
    order: ForwardOrder
    replay: Callable[[], None] | None
    gradients: _Gradients  # one for each differentiable output, once the caller's backward has run
    has_link: bool  # it is a chunk that has handed on state which needs a gradient
    is_read: bool = False  # by a later chunk that has gradients

    @property
    def has_gradients(self) -> bool:
        return self.is_read or any(gradient is not None for gradient in self.gradients)

    @property
    def ignored_inputs(self) -> set[int]:
        """Those of `root`: its leaf, the hidden states, and whatever else gets no gradient."""
        link = [self.is_read] if self.has_link else []
        counted = [False, False, *link, *(gradient is not None for gradient in self.gradients)]
        return {position for position, counts in enumerate(counted) if not counts}


class DeferredBackward:
    """Keeps the graphs of a micro-batch's children apart from the graph of the caller's loss.

    If the caller's backward ran through the model, each rank's loss would decide which collectives
    run and in what order, and the ranks would disagree. Instead:

    1. `forward` runs the children, keeps their graphs here, and returns detached outputs.
    2. The caller's backward stops at those outputs, and leaves their gradients with `receive`.
    3. When it has ended, `on_backward` lets `FSDP2Coordinator` find out which children got a
       gradient on any rank.
    4. `backward` runs one backward for each of those children, last to first, on every rank.

    Each child's gradients are thus reduce-scattered before the next child's are computed.

    If any rank has media, all join one more pass before the children, in which each encodes its
    own. The children read the features as leaves, and the encoders' backward is a last joint pass.

    Args:
        runner: Runs the children.
        scale: A factor on the outputs' gradients.
        on_backward: Called at the end of a backward that reached the outputs.
    """

    def __init__(self, runner: Runner, scale: float, on_backward: Callable[[], None]) -> None:
        self.was_reached = False  # by a backward of the caller's, and ours has yet to run
        self._runner, self._scale, self._on_backward = runner, scale, on_backward
        self._graphs: list[_ChildGraph] | None = []  # None once they are used or dropped
        self._monitor: MemoryMonitor | None = None
        self._replays: Replays | None = None
        self._encoders: list[CutFeature] | None = None  # if they have a graph on any rank

    def forward(self, forwards: Sequence[AlignedForward], monitor: MemoryMonitor) -> Outputs:
        outputs: Outputs = {}
        any_is_replayed = any(
            aligned.child.replayed or aligned.child.encoder for aligned in forwards
        )
        self._replays = replays = Replays(self._runner.model) if any_is_replayed else None
        children = [aligned.child for aligned in forwards]
        chunks = Chunks(children, self._runner.new_store, separate_backwards=True)
        encodings = self._encode([aligned.own for aligned in forwards if aligned.own])
        for aligned, child in zip(forwards, children, strict=True):
            with nullcontext() if aligned.is_dummy else monitor.child(), gradient_mode(child.grad):
                own_replays = replays if child.replayed else None
                found = self._run_child(aligned, own_replays, chunks, encodings)
            if not aligned.is_dummy:
                outputs.update(zip(child.tree.requests, found, strict=True))
            del found
        outputs = self._detached(outputs, monitor)
        join_pieces(children, outputs)
        watch_for_backward(outputs.values(), monitor)
        return outputs

    def _encode(self, children: Sequence[Child]) -> Encodings | None:
        model, has_media = self._runner.model, any(child.tree.has_media for child in children)
        if not (self._runner.joins_encoders and model.sharding.on_any_rank(has_media)):
            return None
        with model.whole_encoders():
            encodings = self._runner.encode(children, self._replays)
        features = encodings.cut_from_the_encoders()
        if model.sharding.on_any_rank(bool(features)):
            self._encoders = features
        return encodings

    def _detached(self, outputs: Outputs, monitor: MemoryMonitor) -> Outputs:
        tensors = differentiable_tensors(outputs.values())
        if not tensors:
            return outputs
        with gradient_mode(True):
            detached = _CollectGradients.apply(_leaf(tensors[0].device), self, tensors)
        self._monitor = monitor
        by_id = dict(zip(map(id, tensors), detached, strict=True))
        return {request: _with_tensors(output, by_id) for request, output in outputs.items()}

    def receive(self, gradients: Sequence[torch.Tensor | None]) -> None:
        """Takes the gradients of all the differentiable outputs, inside the caller's backward."""
        scaled = (g if g is None or self._scale == 1 else g * self._scale for g in gradients)
        for graph in self._unused_graphs():
            graph.gradients[:] = [next(scaled) for _ in graph.gradients]
        read = set()  # the chunks whose carried state a later chunk with gradients has read
        for graph in reversed(self._unused_graphs()):
            chunk = graph.aligned.child.chunk
            if chunk is not None:
                graph.is_read = graph.has_link and chunk in read
                if graph.has_gradients:
                    read.add(chunk.parent)
        self.was_reached = True
        # If the loss includes a plain forward of the model, FSDP2 queues a callback too. Queuing
        # ours from a callback puts it after that one.
        call_after_backward(lambda: call_after_backward(self._on_backward))

    def has_gradients(self) -> list[bool]:
        """For each child with a graph, whether this rank's loss gave it a gradient."""
        return [graph.has_gradients for graph in self._unused_graphs()]

    @interruptible
    def backward(self, needed: Sequence[bool]) -> None:
        """Runs the backward of each child that any rank needs, and frees all the graphs."""
        graphs, sharding = self._unused_graphs(), self._runner.model.sharding
        encoders = self._encoders
        self.drop()
        read = [graph.aligned.child for graph in graphs if graph.has_gradients]
        for is_needed in reversed(needed):
            graph = graphs.pop()
            if not is_needed:
                continue
            if graph.aligned.replayed_somewhere:
                with sharding.forward():
                    self._replay(graph)
            sharding.backward(graph.root, graph.order, ignored=graph.ignored_inputs)
        if encoders is not None and any(needed):
            model = self._runner.model
            sharding.whole_backward(model.front_end.parts, _root_of(encoders, read, model.device))
        if self._replays is not None:  # now, while the other ranks can still hear of a failure
            self._replays.confirm()
        if self._monitor is not None:
            self._monitor.backward_ends()

    def drop(self) -> None:
        self._graphs, self._encoders, self.was_reached = None, None, False

    def _unused_graphs(self) -> list[_ChildGraph]:
        if self._graphs is None:
            raise RuntimeError(
                "Under FSDP2 a micro-batch gets exactly one backward, inside the loop body. Add "
                "its losses up first."
            )
        return self._graphs

    def _run_child(
        self,
        aligned: AlignedForward,
        replays: Replays | None,
        chunks: Chunks,
        encodings: Encodings | None,
    ) -> list[ForwardOutput]:
        child = aligned.child
        with self._runner.model.sharding.forward() as order, chunks.carry(child) as carry:
            hidden, outputs = self._runner.run_child(child, replays, carry, encodings)
        if child.grad:
            link = chunks.links.get(child.chunk)
            tensors = differentiable_tensors(outputs)
            gradients: _Gradients = [None] * len(tensors)
            root = _SupplyGradients.apply(_leaf(hidden.device), gradients, hidden, link, *tensors)
            replay = replays.latest() if replays else None
            graph = _ChildGraph(aligned, root, order, replay, gradients, link is not None)
            self._unused_graphs().append(graph)
        return outputs

    def _replay(self, graph: _ChildGraph) -> None:
        """A rank that kept its child's activations runs a dummy, to join the all-gathers."""
        if graph.replay is not None:
            graph.replay()
        else:
            with gradient_mode(False):
                self._runner.run_child(graph.aligned.dummy, None)


def _root_of(
    features: list[CutFeature], read: Sequence[Child], device: torch.device
) -> torch.Tensor:
    """A scalar whose backward gives the features what their leaves have collected, if the children
    that this rank's loss has `read` have them. It empties `features`, so backward can free them."""
    keys = {r.encoding_key for child in read for r in child.tree.requests if r.media is not None}
    used = [cut for cut in features if cut.key in keys and cut.leaf.grad is not None]
    features.clear()
    gradients = [cut.leaf.grad for cut in used]
    for cut in used:
        cut.leaf.grad = None
    with gradient_mode(True):
        leaf = _leaf(device)
        outputs = (cut.feature for cut in used)
        root: torch.Tensor = _SupplyGradients.apply(leaf, gradients, leaf, None, *outputs)
    return root


def _leaf(device: torch.device) -> torch.Tensor:
    """An empty input that makes autograd record a function, whatever its other inputs are."""
    return torch.empty(0, device=device, requires_grad=True)


def _with_tensors(output: ForwardOutput, by_id: dict[int, torch.Tensor]) -> ForwardOutput:
    """A copy of `output`, in which each tensor whose id is in `by_id` is replaced."""
    fields: dict[str, Any] = {name: by_id.get(id(old), old) for name, old in vars(output).items()}
    top = output.top_k
    if top is not None:
        fields["top_k"] = top._replace(logprobs=by_id.get(id(top.logprobs), top.logprobs))
    return type(output)(**fields)


class _CollectGradients(torch.autograd.Function):
    """Where the caller's graph begins. The outputs come in a list, which autograd ignores."""

    @staticmethod
    def forward(
        ctx: Any, _leaf: torch.Tensor, deferred: DeferredBackward, outputs: list[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        ctx.deferred = deferred
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, None, None]:
        ctx.deferred.receive(gradients)
        return None, None, None


class _SupplyGradients(torch.autograd.Function):
    """Where a child's graph ends: a scalar whose backward gives the outputs their `gradients`.

    Unlike `torch.autograd.backward(outputs, gradients)`, it does not keep the outputs alive, and
    lets each gradient go as soon as it is used.
    """

    @staticmethod
    def forward(
        ctx: Any,
        _leaf: torch.Tensor,
        gradients: _Gradients,
        hidden: torch.Tensor,
        link: torch.Tensor | None,
        *_outputs: torch.Tensor,
    ) -> torch.Tensor:
        ctx.gradients, ctx.hidden_shape, ctx.has_link = gradients, hidden.shape, link is not None
        return hidden.new_zeros(())

    @staticmethod
    def backward(ctx: Any, of_root: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = ctx.gradients[:]
        ctx.gradients.clear()
        of_link = of_root.new_empty(0) if ctx.has_link else None
        if any(gradient is not None for gradient in gradients):
            return None, None, None, of_link, *gradients
        # The loss ignored these outputs. Zeros still take the backward through every collective.
        return None, None, of_root.new_zeros(ctx.hidden_shape), of_link, *gradients
