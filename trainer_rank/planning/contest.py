"""Compares candidate plans, and keeps the fastest that fits."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from trainer_rank.planning.plan import Child, CostModel, Estimate, Plan

Children = tuple[Child, ...]


class Contest:
    """Takes candidate plans for the same items.

    An estimate of memory costs far more than one of time. So a search asks `too_slow` first, and
    gives up on all candidates that can only be slower than that one.

    Attributes:
        fastest: The fastest candidate so far that fits.
        smallest: The smallest candidate so far that does not.
        latest: The estimate of the latest candidate.
    """

    def __init__(
        self,
        items: tuple[int, ...],
        cost: CostModel,
        limit_bytes: int,
        *,
        time_to_beat: int | None = None,
        first_fit_wins: bool = False,
    ) -> None:
        self.fastest: Plan | None = None
        self.smallest: Plan | None = None
        self.latest = Estimate(0)
        self._items, self._cost, self.limit_bytes = items, cost, limit_bytes
        self._time_to_beat, self._first_fit_wins = time_to_beat, first_fit_wins

    @property
    def is_over(self) -> bool:
        return self._time_to_beat == 0

    def too_slow(self, children: Children) -> bool:
        return self._time_to_beat is not None and self._cost.time.of(children) >= self._time_to_beat

    def enter(self, children: Children) -> bool:
        """Returns whether this candidate fits."""
        return self._fits(self._judge(children))

    def enter_first_that_fits(self, steps: Sequence[int], make: Callable[[int], Children]) -> bool:
        """Searches candidates that get slower and smaller with each step.

        Returns whether further steps would be in vain, as when one of these fits or is too slow.
        """
        make = cache(make)
        plan = cache(lambda step: self._judge(make(step)))

        def fits_by_its_estimate(step: int) -> bool:
            return self._missing_bytes(plan(step)) <= 0

        if not steps or self.is_over:
            return self.is_over
        if is_cut_short := self.too_slow(make(steps[-1])):
            if self.too_slow(make(steps[0])):
                return True
            steps = steps[: bisect_left(steps, True, key=lambda step: self.too_slow(make(step)))]
        if not self._can_offload(plan(steps[-1])):  # smaller chunks carry no less
            return True
        if not fits_by_its_estimate(steps[-1]):
            return is_cut_short
        if self.is_over:
            return True
        first = bisect_left(steps, True, key=fits_by_its_estimate)
        return any(self._fits(plan(step)) for step in steps[first:]) or is_cut_short

    def _judge(self, children: Children) -> Plan:
        plan = Plan(self._items, children, self._cost.estimate(children))
        self.latest = plan.estimate
        if self._fits(plan):
            if not self.too_slow(children):
                self.fastest = plan
                self._time_to_beat = 0 if self._first_fit_wins else self._cost.time.of(children)
        # Plans tie when the loss sets their peak. A later one has more room in the other phases.
        elif self._can_offload(plan) and (
            self.smallest is None or plan.required_bytes <= self.smallest.required_bytes
        ):
            self.smallest = plan
        return plan

    def _missing_bytes(self, plan: Plan) -> int:
        """A floor holds for one candidate and says nothing of its neighbours, so it is left out
        of what steers a search."""
        return replace(plan.estimate, floor_bytes=0).required_bytes - self.limit_bytes

    def _fits(self, plan: Plan) -> bool:
        return plan.required_bytes <= self.limit_bytes and self._can_offload(plan)

    def _can_offload(self, plan: Plan) -> bool:
        nbytes = plan.estimate.offloaded_bytes
        return not nbytes or nbytes <= self._cost.offload_limit_bytes
