"""How much memory a call may still use: by its own budget, and beside other calls on its thread.

Another call, on any `TrainerRank`, may hold memory while this one runs. That is a loop in whose
body this call is made, such as a student's around its teacher's forward, or an earlier `forward()`
whose graph still waits for its backward. What is alive together shares one budget, so a call aims
for what the others have left. If it cannot fit there, it takes its smallest plan: only its own
budget refuses it. The calls of a trainer's step share one budget in the same way.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakSet

import torch

from trainer_rank.memory import ledgers
from trainer_rank.memory.free import free_bytes, heap_ceiling
from trainer_rank.memory.tracker import MemoryMonitor
from trainer_rank.outputs import ForwardOutput, floating_tensors
from trainer_rank.planning.plan import MARGIN_PERCENT
from trainer_rank.utils.patching import patched
from trainer_rank.utils.torch_internals import call_after_backward, current_backward_id

# Tensors of ragged sizes need about twice their peak in malloc's heap. Allowing less would have
# every micro-batch page its activations in again.
_HEAP_PER_BUDGET = 2


class Budget:
    """Tracks what one call has left of its `memory_budget`, and what the device has free.

    A meter opens with the call, so whatever the call or its loop body allocates and keeps, such as
    gradients, counts against the budget. A `forward()` in a loop's body passes that loop's budget
    as `outer`, and is also charged for what the loop holds.
    """

    def __init__(
        self, device: torch.device, total_bytes: int | None, outer: "Budget | None" = None
    ) -> None:
        self.device = ledgers.resolve(device)
        self.total_bytes = total_bytes
        self._meter = ledgers.open_meter(self.device)
        self.outer = outer

    @property
    def own_bytes(self) -> int:
        """By how much the level has risen since this call began."""
        return self._meter.read().current_bytes

    @property
    def used_bytes(self) -> int:
        own = self.own_bytes
        return own if self.outer is None else max(own, self.outer.used_bytes)

    @property
    def new_bytes(self) -> int:
        """What has been allocated since the call began, and is alive."""
        return self._meter.read().own_bytes

    def left_bytes(self) -> int | None:
        """What is left of `memory_budget`, or None without one."""
        return None if self.total_bytes is None else max(0, self.total_bytes - self.used_bytes)

    def cap_bytes(self) -> int | None:
        """The most that the user allows the call, by `memory_budget` or by `cpu_memory_limit`."""
        headroom = ledgers.ledger(self.device).headroom_bytes()
        if headroom is None:
            return self.total_bytes
        cap_bytes = headroom + max(0, self.used_bytes)
        return cap_bytes if self.total_bytes is None else min(cap_bytes, self.total_bytes)

    def heap_bytes(self) -> int | None:
        """What new tensors and malloc's unused heap may take together, on the CPU."""
        cap_bytes = self.cap_bytes()
        return None if cap_bytes is None else _HEAP_PER_BUDGET * cap_bytes - self.used_bytes

    def limit_bytes(self) -> int:
        """The most that may be allocated now."""
        free, left = free_bytes(self.device), self.left_bytes()
        return free if left is None else min(free, left)

    def is_the_limit(self) -> bool:
        """Whether it is `memory_budget` that limits the call, and not the device."""
        left = self.left_bytes()
        return left is not None and left <= free_bytes(self.device)

    def take_excess_peak(self) -> int | None:
        """The call's peak since this was last asked, if that was above `memory_budget`."""
        peak_bytes = self._meter.read().child_peak_bytes  # the peak since the last reset
        self._meter.reset_child()
        return peak_bytes if self.total_bytes and peak_bytes > self.total_bytes else None

    def close(self) -> None:
        self._meter.close()


@dataclass(eq=False)
class LoopBody:
    """A loop that is suspended in its caller's body. It counts for as long as it is kept."""

    budget: Budget
    monitor: MemoryMonitor


@dataclass(eq=False)
class _Graph:
    """What a `forward()` has returned. Only the hooks on that graph keep this object."""

    device: torch.device
    budget_bytes: int | None
    live_bytes: int
    heap_bytes: int | None
    latest_backward: int | None = None

    def backward_begins(self, _gradients: object) -> None:
        """The call has ended, and its ceiling for the heap with it. So backward gets its own."""
        if self.latest_backward == current_backward_id():
            return
        self.latest_backward, self.live_bytes = current_backward_id(), 0
        ceiling = heap_ceiling(self.device, self.heap_bytes, above_unused=bool(loop_bodies()))
        if ceiling is not None:
            call_after_backward(ceiling.close)  # a backward that fails drops it instead


class _OnThisThread(threading.local):
    def __init__(self) -> None:
        self.bodies: WeakSet[LoopBody] = WeakSet()
        self.graphs: WeakSet[_Graph] = WeakSet()
        self.shared: Budget | None = None


_here = _OnThisThread()


def note_body(budget: Budget, monitor: MemoryMonitor) -> LoopBody:
    body = LoopBody(budget, monitor)
    _here.bodies.add(body)
    return body


def note_graph(
    outputs: Iterable[ForwardOutput], budget: Budget, live_bytes: int, heap_bytes: int | None
) -> None:
    """For a `forward()` that leaves `live_bytes` alive, and whose heap may grow by `heap_bytes`."""
    graph = _Graph(budget.device, budget.total_bytes, live_bytes, heap_bytes)
    _here.graphs.add(graph)
    for node in {tensor.grad_fn for output in outputs for tensor in floating_tensors(output)}:
        if node is not None:
            node.register_prehook(graph.backward_begins)


@contextmanager
def sharing(budget: Budget) -> Iterator[None]:
    """This thread's calls inside the block aim for what is left of `budget`."""
    with patched([(vars(_here), "shared", budget)]):
        yield


def loop_bodies() -> list[LoopBody]:
    return list(_here.bodies)


def shared_room_bytes(budget: Budget) -> int | None:
    """What the other calls leave to the call that has `budget`, or None if they do not bind it."""
    rooms, shared = [], _here.shared
    if shared is not None and shared.device == budget.device and shared.total_bytes is not None:
        # Freeing the previous step's tensors makes no room, because a resumed run has none to free.
        # A step that has used everything still binds its calls, which take their smallest plans.
        rooms.append(max(1, shared.total_bytes - shared.new_bytes))
    for body in loop_bodies():
        loop = body.budget
        if loop is budget.outer:  # its memory is already charged to the call's own budget
            continue
        if loop.device == budget.device and loop.total_bytes is not None:
            # The loop learns this call's memory as its loss's. With its margin left to it, it will
            # admit the same plan again.
            reserved_bytes = max(0, loop.used_bytes) * (100 + MARGIN_PERCENT) // 100
            rooms.append(loop.total_bytes - reserved_bytes)
    if budget.total_bytes is not None:
        total_bytes, live_bytes = budget.total_bytes, 0
        for graph in _here.graphs:
            if graph.device == budget.device and graph.budget_bytes and graph.live_bytes:
                total_bytes = max(total_bytes, graph.budget_bytes)
                live_bytes += graph.live_bytes
        if live_bytes:
            rooms.append(total_bytes - live_bytes - budget.own_bytes)
    # Any other budget that has been passed cannot be kept, and a slower plan would gain nothing.
    return min((room for room in rooms if room > 0), default=None)
