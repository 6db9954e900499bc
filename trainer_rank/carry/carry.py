"""Connects one chunk's forward and backward with those of the other chunks of its tree.

A tree has one `CarriedState`: the tensors that all of its chunks have handed on, and the gradients
that have come back for them. Each chunk has a `ChunkCarry`, through which its layers use that
state.

The tensors and their gradients do not travel through autograd, which would keep them all on the
device. Autograd only has to run the chunks' backwards in the right order. Empty tensors, called
links, tell it that order::

    earlier chunk                                        later chunk
    layer 0's keys ──► _HandOn ──┐                   ┌──► layer 0's attention
    layer 1's keys ──► _HandOn ──┼──► _Link ──► link ┼──► layer 1's attention
    its own parent's link ───────┘                   └──► its own _Link

Whatever reads carried state takes the link as an input, and adds to that state's gradients in its
backward. So those are complete when backward reaches `_HandOn`, which gives them to autograd.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainer_rank.carry.stores import Store, Tensors
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.planning.chunks import Chunk
from trainer_rank.utils.precision import sum_dtype
from trainer_rank.utils.recomputation import however_backward_ends
from trainer_rank.utils.torch_internals import backward_keeps_graph, current_backward_id


class StateSize(NamedTuple):
    """The size of what one layer hands on, as the self-check measured it.

    That is keys and values for each row, or a recurrent state for each exit. An exit is a position
    from which a later chunk goes on.
    """

    nbytes: int
    gradient_bytes: int
    per_row: bool
    window: int | None  # the positions that a row sees, with its own

    def count(self, chunk: Chunk) -> int:
        """For how many rows, or exits, `chunk` hands this on."""
        return len(chunk.kept(self.window) if self.per_row else chunk.exits)


# The index of the chunk that handed some tensors on, and its name for them.
Key = tuple[int, Hashable]


class CarriedState:
    """All that the chunks of one tree have handed on, and the sums of its gradients.

    Both are kept in a `Store`, without a graph. The sums are in float32 at least, because hundreds
    of chunks may add to one. They belong to one backward of the caller's, and what that leaves
    unused is dropped. With `separate_backwards`, each chunk has a backward of its own, and the sums
    last from one to the next.
    """

    def __init__(self, store: Store, *, separate_backwards: bool = False) -> None:
        self._store, self._separate_backwards = store, separate_backwards
        self._requires_grad: dict[int, dict[Hashable, tuple[bool, ...]]] = {}  # by chunk and name
        self._summed: set[Key] = set()
        self._backward_id: int | None = None

    def put(self, key: Key, tensors: Sequence[Tensor]) -> None:
        chunk, name = key
        flags = tuple(tensor.requires_grad for tensor in tensors)
        self._requires_grad.setdefault(chunk, {})[name] = flags
        self._store.put(key, tuple(tensor.detach() for tensor in tensors))

    def requires_grad(self, key: Key) -> tuple[bool, ...]:
        """For each of these tensors, whether it required a gradient when it was handed on."""
        chunk, name = key
        return self._requires_grad[chunk][name]

    def prefetch(self, key: Key) -> None:
        if key in self._store:
            self._store.prefetch(key)

    def get(self, key: Key) -> Tensors:
        if key not in self._store:
            raise RuntimeError(
                "An earlier backward has freed the state that this chunk starts from. The outputs "
                "of a micro-batch share one graph: add their losses up, or pass retain_graph=True."
            )
        return self._store.get(key)

    def drop(self, key: Key) -> None:
        if key in self._store:
            self._store.drop(key)

    def drop_chunk(self, chunk: int) -> None:
        for name in self._requires_grad.get(chunk, ()):
            self.drop((chunk, name))

    def drop_all(self) -> None:
        for chunk in self._requires_grad:
            self.drop_chunk(chunk)

    def sums(self, key: Key, like: Sequence[Tensor]) -> Tensors:
        """The gradients so far, or zeros. Add to them in place, and then call `put_sums`."""
        self.join_backward()
        if key in self._summed:
            return self._store.get(_of_sums(key))
        return tuple(part.new_zeros(part.shape, dtype=sum_dtype(part.dtype)) for part in like)

    def prefetch_sums(self, key: Key) -> None:
        self.join_backward()
        if key in self._summed:
            self._store.prefetch(_of_sums(key))

    def put_sums(self, key: Key, sums: Tensors) -> None:
        self._summed.add(key)
        self._store.put(_of_sums(key), sums)

    def take_sums(self, key: Key) -> Tensors | None:
        """The whole gradients, once all later chunks have had their backward. None if none came."""
        self.join_backward()
        if key not in self._summed:
            return None
        sums = self._store.get(_of_sums(key))
        self._summed.remove(key)
        self._store.drop(_of_sums(key))
        return sums

    def join_backward(self) -> None:
        """Has the running backward clean up when it ends, also for chunks that it never reached.

        The graph of one that raises may live on for hours in a traceback, and must not keep a file
        open for that long.
        """
        if not self._separate_backwards and self._backward_id != current_backward_id():
            self._drop_sums()  # those of a backward that raised
            self._backward_id = current_backward_id()
            clean_up = functools.partial(self._end, self._backward_id, backward_keeps_graph())
            however_backward_ends(clean_up)

    def _end(self, backward_id: int, keeps_graph: bool) -> None:
        if backward_id != self._backward_id:  # a later one has begun
            return
        self._drop_sums()
        if not keeps_graph:
            self.drop_all()

    def _drop_sums(self) -> None:
        while self._summed:
            self._store.drop(_of_sums(self._summed.pop()))


def _of_sums(key: Key) -> Hashable:
    return *key, "gradients"


# A recurrent state is read only by the row that follows it, as if through a window of two.
_RECURRENT_WINDOW = 2


class NotChunkableError(TrainerRankRuntimeSupportError):
    """The model did what chunks cannot repeat. The self-check catches this, and no chunks run."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.add_note("The model cannot run these tokens in chunks.")


class ChunkCarry:
    """One chunk's access to its tree's `CarriedState`: its layers read from it and hand on to it.

    A layer calls it alike in the chunk's first forward and whenever it is recomputed. Only the
    first forward, which `close` ends, hands anything on. A layer's `name` is usually its module.
    """

    def __init__(self, chunk: Chunk, state: CarriedState, link: Tensor | None) -> None:
        self.chunk, self.state = chunk, state
        self.link = link  # of its parent, if that has handed on anything that needs a gradient
        self.handed_on: dict[Hashable, StateSize] = {}
        self._markers: list[Tensor] | None = []

    def hand_on_keys(self, name: Hashable, window: int | None, tensors: Sequence[Tensor]) -> None:
        """`tensors` have a row for each position of `chunk.kept(window)`, and are copies."""
        self._hand_on(name, tensors, len(tensors[0]), window)

    def hand_on(self, name: Hashable, position: int, tensors: Sequence[Tensor]) -> None:
        """Leaves a recurrent layer's state after the tokens before `position`, which is an exit."""
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        self._hand_on((name, position), copies, None, _RECURRENT_WINDOW)

    def state_at(self, name: Hashable, position: int) -> Tensors:
        """What an earlier chunk handed on for a piece that starts here. Do not write to it."""
        ancestor = next(chunk for chunk, _ in self.chunk.path() if chunk.kept().start < position)
        key = ancestor.index, (name, position)
        if not any(self.state.requires_grad(key)):
            return self.state.get(key)
        tensors: Tensors = _Take.apply(self.link, self.state, key)
        return tensors

    def pass_backward_through(self, hidden: Tensor) -> None:
        """Has a backward that comes from later chunks reach `hidden` too, with zeros. Otherwise it
        enters the layers at their keys, and PyTorch calls no hook of a module that it did not pass
        from the output on."""
        if self._markers is not None and hidden.requires_grad:
            self._markers.append(_Zeros.apply(hidden))

    def close(self) -> Tensor | None:
        """Ends the first forward, and returns the link for the chunks that go on from this one."""
        markers, self._markers = self._markers or [], None
        if self.link is not None:
            markers.append(self.link)
            # The graph holds this object. A recomputation needs only a link that looks the same.
            self.link = self.link.detach().requires_grad_()
        if not markers or not self.chunk.exits:
            return None
        link: Tensor = _Link.apply(self.state, self.chunk.index, *markers)
        return link

    def _hand_on(
        self, name: Hashable, tensors: Sequence[Tensor], rows: int | None, window: int | None
    ) -> None:
        if self._markers is None:
            return
        if name in self.handed_on:  # a recomputation could not tell which of the calls it repeats
            raise NotChunkableError("it runs one layer several times")
        key, count = (self.chunk.index, name), rows or 1
        sum_bytes = sum(tensor.numel() * sum_dtype(tensor.dtype).itemsize for tensor in tensors)
        self.handed_on[name] = StateSize(
            nbytes=sum(tensor.nbytes for tensor in tensors) // count,
            gradient_bytes=sum_bytes // count,
            per_row=rows is not None,
            window=window,
        )
        self.state.put(key, tensors)
        if any(tensor.requires_grad for tensor in tensors):
            self._markers.append(_HandOn.apply(self.state, key, *tensors))


class _HandOn(torch.autograd.Function):
    """Its backward gives tensors the gradients that later chunks have summed for them."""

    @staticmethod
    def forward(ctx: Any, state: CarriedState, key: Key, *tensors: Tensor) -> Tensor:
        ctx.state, ctx.key, ctx.count = state, key, len(tensors)
        return torch.empty(0, device=tensors[0].device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(ctx.state.take_sums(ctx.key) or [None] * ctx.count)


class _Zeros(torch.autograd.Function):
    """Its backward gives a tensor a gradient of zeros, which takes no memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = tensor.shape, tensor.dtype
        return torch.empty(0, device=tensor.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, empty: Tensor) -> Tensor:
        return empty.new_zeros((), dtype=ctx.dtype).expand(ctx.shape)


class _Link(torch.autograd.Function):
    """Backward passes here when all the chunks that read this chunk's state have had theirs."""

    @staticmethod
    def forward(ctx: Any, state: CarriedState, chunk: int, *markers: Tensor) -> Tensor:
        ctx.state, ctx.chunk, ctx.count = state, chunk, len(markers)
        return torch.empty_like(markers[0])

    @staticmethod
    def backward(ctx: Any, empty: Tensor) -> tuple[Tensor | None, ...]:
        if not backward_keeps_graph():
            ctx.state.drop_chunk(ctx.chunk)
        return None, None, *[empty] * ctx.count


class _Take(torch.autograd.Function):
    """Brings carried tensors into a chunk's graph. Its backward adds to their gradients."""

    @staticmethod
    def forward(ctx: Any, _link: Tensor, state: CarriedState, key: Key) -> Tensors:
        ctx.state, ctx.key = state, key
        tensors = tuple(tensor.detach() for tensor in state.get(key))
        pairs = zip(tensors, state.requires_grad(key), strict=True)
        ctx.mark_non_differentiable(*(tensor for tensor, needed in pairs if not needed))
        return tensors

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        sums = ctx.state.sums(ctx.key, gradients)
        for total, gradient in zip(sums, gradients, strict=True):
            total.add_(gradient)
        ctx.state.put_sums(ctx.key, sums)
        return torch.empty(0, device=sums[0].device), None, None
