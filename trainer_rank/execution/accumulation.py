"""Adds each child's part of a parameter's gradient to `.grad` as soon as backward has made it.

Autograd sums the parts in a buffer, and adds that to `.grad` when the last part has come. With
several children in one backward, those buffers are a second copy of all the gradients. So each node
that makes a part gets a hook, which adds the part to `.grad` and passes nothing on.

A part is left to autograd wherever that could make a difference:

- The backward does not write to this `.grad`, as under `torch.autograd.grad`, or it builds a graph.
- There is no `.grad` yet. Autograd's buffer then becomes it, and is no second copy.
- The parameter has a hook, which must be called once and with the whole sum.
- The gradient is sparse, or is made on another stream than the children's.
"""

import functools
import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import Node

from trainer_rank.outputs import ForwardOutput, floating_tensors
from trainer_rank.utils import torch_internals
from trainer_rank.utils.patching import any_listens, hook_tables

_Gradients = tuple[torch.Tensor | None, ...]
# Which of a node's results go to a parameter, each with the node that accumulates it there.
_Edges = Sequence[tuple[int, Node]]


def nodes_of(outputs: Iterable[ForwardOutput]) -> set[Node]:
    """The nodes at which a backward enters the graph of these outputs."""
    tensors = (tensor for output in outputs for tensor in floating_tensors(output))
    return {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}


def accumulate_early(roots: Iterable[Node], device: torch.device) -> None:
    """Hooks the graph that ends in `roots`, which are the nodes of a micro-batch's outputs."""
    adder = _Adder(device)
    for node, edges in edges_to_parameters(roots):
        node.register_hook(functools.partial(adder.add, edges))


def edges_to_parameters(roots: Iterable[Node]) -> Iterator[tuple[Node, _Edges]]:
    """Walks the graph from its newest node to its oldest, as backward does.

    All that leads to a node is newer than it, so a visited node is not met again and can be
    forgotten. A graph of a thousand chunks has millions of nodes.
    """
    waiting: set[Node] = set()
    newest_first: list[tuple[int, int, Node]] = []

    def reach(node: Node) -> None:
        if node not in waiting:
            waiting.add(node)
            heapq.heappush(newest_first, (-torch_internals.sequence_number(node), id(node), node))

    for root in roots:
        reach(root)
    while newest_first:
        *_, node = heapq.heappop(newest_first)
        waiting.remove(node)
        edges = []
        for position, (target, _) in enumerate(node.next_functions):
            if isinstance(target, torch_internals.ACCUMULATOR):
                edges.append((position, target))
            elif target is not None:
                reach(target)
        if edges:
            yield node, edges


class _Adder:
    """The hook of one micro-batch's nodes. It refers to none of them, and keeps no graph alive."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = self._current_stream()
        self._backward = -1  # the backward to which `_takes_parts` applies
        self._takes_parts: dict[Node, bool] = {}

    def add(self, edges: _Edges, results: _Gradients, _: _Gradients) -> _Gradients | None:
        """Autograd has already given each result the shape and type of its parameter's gradient."""
        if torch.is_grad_enabled() or self._current_stream() != self._stream:
            return None
        backward = torch_internals.current_backward_id()
        if backward != self._backward:
            self._backward, self._takes_parts = backward, {}
            torch_internals.call_after_backward(self._join_streams)
        passed_on = list(results)
        for position, accumulator in edges:
            part = results[position]
            if part is not None:
                # Autograd adds to its buffer in place only if that is no view of another tensor.
                passed_on[position] = None if self._added(part, accumulator) else part.detach()
        return tuple(passed_on)

    def _added(self, part: torch.Tensor, accumulator: Any) -> bool:
        parameter = accumulator.variable
        gradient = parameter.grad
        if gradient is None or not gradient.layout == part.layout == torch.strided:
            return False
        if accumulator not in self._takes_parts:
            self._takes_parts[accumulator] = (
                parameter.requires_grad
                and torch_internals.backward_accumulates_in(accumulator)
                and not any_listens(hook_tables(parameter, accumulator))
            )
        if self._takes_parts[accumulator]:
            gradient.add_(part)
        return self._takes_parts[accumulator]

    def _current_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None

    def _join_streams(self) -> None:
        """Makes the stream that called backward wait for our additions, as for autograd's own."""
        caller = self._current_stream()
        if caller is not None and self._stream is not None and caller != self._stream:
            caller.wait_stream(self._stream)
