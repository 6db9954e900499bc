"""How much memory a call may still use."""

import torch

from trainer_rank.memory import ledgers
from trainer_rank.memory.free import free_bytes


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

    def left_bytes(self) -> int | None:
        """What is left of `memory_budget`, or None without one."""
        return None if self.total_bytes is None else max(0, self.total_bytes - self.used_bytes)

    def cap_bytes(self) -> int | None:
        """The most that the user allows the call, by `memory_budget` or by `cpu_memory_limit`."""
        headroom = ledgers.ledger(self.device).headroom_bytes()
        caps = self.total_bytes, None if headroom is None else headroom + max(0, self.used_bytes)
        return min((cap for cap in caps if cap is not None), default=None)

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
