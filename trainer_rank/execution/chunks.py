"""Runs the chunks among a plan's children, and joins their pieces' outputs.

Chunks are ordinary replayed children in the caller's graph, and not a nested backward. So
`torch.autograd.grad`, `retain_graph` and hooks need no special case. Only the carried state and its
gradients go around autograd (see `carry/carry.py`). Each chunk's graph takes roughly 0.15 MiB of
host memory for each layer, which no prediction counts.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from trainer_rank.carry.carry import CarriedState, ChunkCarry, Key
from trainer_rank.carry.stores import Store
from trainer_rank.execution.accumulation import nodes_of
from trainer_rank.outputs import ForwardOutput, TopK
from trainer_rank.planning.chunks import Chunk, last_readers
from trainer_rank.planning.plan import Child
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import STATISTICS, Request
from trainer_rank.utils.precision import concatenate, gradient_mode

# These have a row for every position. The other outputs have rows only where they were asked for.
_FOR_EVERY_POSITION = ("target_logprobs", "entropy", *STATISTICS)


class Chunks:
    """Gives each chunk of one micro-batch its `ChunkCarry`, while their first forwards run.

    It holds their graphs, so it must not outlive those forwards. The carried state lives on in the
    graphs until their backward. Without gradients, a chunk's state goes after its last reader.

    With `separate_backwards`, as under FSDP2, the chunks' graphs are not connected. The backward of
    each must then start from its entry in `links` too, and the later chunks must go first.
    """

    def __init__(
        self,
        children: Sequence[Child],
        new_store: Callable[[Child], Store],
        *,
        separate_backwards: bool = False,
    ) -> None:
        self.links: dict[Chunk | None, Tensor] = {}
        self._new_store, self._separate_backwards = new_store, separate_backwards
        self._chunks = [child.chunk for child in children if child.chunk is not None]
        self._states: dict[PrefixTree, CarriedState] = {}
        self._last_readers: dict[int | None, dict[Chunk, Chunk]] = {}  # by window
        self._spent_after: defaultdict[Chunk, list[Key]] = defaultdict(list)

    @contextmanager
    def carry(self, child: Child) -> Iterator[ChunkCarry | None]:
        """A block for this child's first forward. A child that is no chunk gets None."""
        if (chunk := child.chunk) is None:
            yield None
            return
        if chunk.whole not in self._states:
            store, separate = self._new_store(child), self._separate_backwards
            self._states[chunk.whole] = CarriedState(store, separate_backwards=separate)
        link = self.links.get(chunk.parent)
        if link is not None and self._separate_backwards:
            link = link.detach().requires_grad_()
        carry = ChunkCarry(chunk, self._states[chunk.whole], link)
        try:
            yield carry
        except BaseException:  # whose traceback would keep the state, and a file open
            for state in self._states.values():
                state.drop_all()
            raise
        finally:
            link = carry.close()
        if link is not None:
            self.links[chunk] = link
        if not child.grad:
            self._drop_spent_state(carry)

    def clean_up_after_backward(self, outputs: Mapping[Request, ForwardOutput]) -> None:
        """Has a backward that reaches a tree's joined outputs free its state, however it ends."""
        for tree, state in self._states.items():
            for node in nodes_of(outputs[request] for request in tree.requests):
                node.register_prehook(functools.partial(_join_backward, state))

    def _drop_spent_state(self, carry: ChunkCarry) -> None:
        chunk = carry.chunk
        for name, size in carry.handed_on.items():
            if size.window not in self._last_readers:
                self._last_readers[size.window] = last_readers(self._chunks, size.window)
            self._spent_after[self._last_readers[size.window][chunk]].append((chunk.index, name))
        for key in self._spent_after.pop(chunk, ()):
            carry.state.drop(key)


def _join_backward(state: CarriedState, _gradients: object) -> None:
    state.join_backward()


def join_pieces(children: Sequence[Child], outputs: dict[Request, ForwardOutput]) -> None:
    """Replaces the outputs of the chunks' pieces with those of their requests, one at a time."""
    pieces: defaultdict[Request, list[Request]] = defaultdict(list)
    for child in children:
        if child.chunk is not None:
            for piece, owner in zip(child.tree.requests, child.chunk.owners, strict=True):
                if owner is None:
                    del outputs[piece]
                else:
                    pieces[owner].append(piece)
    for request, own in pieces.items():
        skipped = request.spec.length - sum(piece.spec.length for piece in own)
        with gradient_mode(request.grad):
            outputs[request] = _joined([outputs.pop(piece) for piece in own], skipped)


def _joined(parts: Sequence[ForwardOutput], skipped: int) -> ForwardOutput:
    """The `skipped` positions before the first part have no outputs, and get zeros."""
    fields: dict[str, Any] = {}
    for name, first in vars(parts[0]).items():
        values = [getattr(part, name) for part in parts]
        if isinstance(first, TopK):
            fields[name] = TopK(*map(_concatenated, zip(*values, strict=True)))
        elif first is not None:
            if skipped and name in _FOR_EVERY_POSITION:
                values.insert(0, first.new_zeros(skipped, *first.shape[1:]))
            fields[name] = _concatenated(values)
    return type(parts[0])(**fields)


def _concatenated(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else concatenate(parts)
