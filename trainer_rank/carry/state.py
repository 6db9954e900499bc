"""All that the chunks of one tree have handed on, and the gradients that have come back for it."""

import functools
from collections.abc import Hashable, Sequence

from torch import Tensor

from trainer_rank.carry.store import Store, Tensors
from trainer_rank.utils.precision import sum_dtype
from trainer_rank.utils.sweep import however_backward_ends
from trainer_rank.utils.torch_internals import backward_keeps_graph, current_backward_id

# The index of the chunk that handed some tensors on, and its name for them.
Key = tuple[int, Hashable]


class CarriedState:
    """Keeps tensors in a `Store`, beside the sums of their gradients. It holds no graph.

    The sums are in float32 at least, because hundreds of chunks may add to one. They belong to one
    backward of the caller's, and what that leaves unused is dropped. With `separate_backwards`,
    each chunk has a backward of its own, and the sums last from one to the next.
    """

    def __init__(self, store: Store, *, separate_backwards: bool = False) -> None:
        self._store, self._separate_backwards = store, separate_backwards
        self._names: dict[int, dict[Hashable, tuple[bool, ...]]] = {}  # by chunk
        self._summed: set[Key] = set()
        self._backward_id: int | None = None

    def put(self, key: Key, tensors: Sequence[Tensor]) -> None:
        chunk, name = key
        self._names.setdefault(chunk, {})[name] = tuple(one.requires_grad for one in tensors)
        self._store.put(key, tuple(tensor.detach() for tensor in tensors))

    def requires_grad(self, key: Key) -> tuple[bool, ...]:
        """For each of these tensors, whether it required a gradient when it was handed on."""
        chunk, name = key
        return self._names[chunk][name]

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
        for name in self._names.get(chunk, ()):
            self.drop((chunk, name))

    def drop_all(self) -> None:
        for chunk in self._names:
            self.drop_chunk(chunk)

    def sums(self, key: Key, like: Sequence[Tensor]) -> Tensors:
        """The gradients so far, or zeros. Add to them in place, and then call `put_sums`."""
        self.join_backward()
        if key in self._summed:
            return self._store.get(_of_sums(key))
        return tuple(one.new_zeros(one.shape, dtype=sum_dtype(one.dtype)) for one in like)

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
