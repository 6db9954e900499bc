"""Finds races between streams on the simulated card, where all work is done as it is queued.

PyTorch's own sanitizer knows a tensor by its address, and forgets it when it is freed. This follows
bytes, on the host too, so it also sees memory that is reused while a copy may still be using it.
"""

from collections import Counter, defaultdict
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_NO_KERNEL = {torch.ops.aten.empty, torch.ops.aten.empty_like}


class _RaceCheck(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        # For each stream, how many operators of every stream are sure to have run before its next.
        self.clocks = defaultdict(Counter)
        self.accesses = defaultdict(list)  # of each stream: (number, start, stop, writes)

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view and operator.overloadpacket not in _NO_KERNEL:
            stream = torch.cuda.current_stream()
            self.clocks[stream][stream] += 1
            for tensors, writes in ((args, False), (result, True)):
                for tensor in filter(torch.is_tensor, tree_leaves(tensors)):
                    self._access(stream, tensor.data_ptr(), tensor.nbytes, writes, operator)
        return result

    def _access(self, stream, start, nbytes, writes, operator):
        clock = self.clocks[stream]
        for other, accesses in self.accesses.items():
            for number, low, high, wrote in reversed(accesses):
                if number <= clock[other]:
                    break
                overlaps = max(start, low) < min(start + nbytes, high)
                assert not (overlaps and (writes or wrote)), f"{operator} races with {other}"
        self.accesses[stream].append((clock[stream], start, start + nbytes, writes))


@contextmanager
def no_races():
    """Fails at an operator whose bytes another stream may still be using. It gives the streams'
    clocks."""
    check, record = _RaceCheck(), torch.cuda.Event.record

    def on_record(event, stream):
        record(event, stream)
        event.clock = check.clocks[stream].copy()

    def on_wait(event, stream):
        check.clocks[stream] |= event.clock

    with mock.patch.multiple(torch.cuda.Event, record=on_record, wait=on_wait), check:
        yield check.clocks
