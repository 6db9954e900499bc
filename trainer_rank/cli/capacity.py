"""What fits in a budget, asked of the cost model that admission itself uses."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
from torch import nn

from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.cost.profile_file import ProfileStore
from trainer_rank.inputs import Unset
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.planning.plan import Child, Estimate
from trainer_rank.planning.tree import PackingOptions, PrefixIndex
from trainer_rank.profiling.profiler import Profiler
from trainer_rank.profiling.self_checks import SelfChecks
from trainer_rank.requests import OutputSpec, Request
from trainer_rank.utils.messages import warn

MOST_TOKENS = 2**22  # where the search ends
# A run corrects its estimates by what it sees, which would refuse a length that only just fitted.
RESERVE_PERCENT = 5


class Capacity:
    """For sequences that share nothing and have a target at every position.

    A step's first micro-batch makes the gradients as its activations go. A later one runs beside
    all of them, and beside the outputs of the one before. A size must fit as both.
    """

    def __init__(self, module: nn.Module, budget_bytes: int) -> None:
        self.model = CausalLM(module)
        self._budget_bytes = budget_bytes
        self._profiler = Profiler(ProfileStore(None, warn), warn)
        self._runner = SelfChecks(warn).runner(self.model, budget_bytes)
        self._adapter = self.model.adapters.label(Unset)
        self.gradient_bytes = self._cost(1).plan_memory.new_gradients([(self._adapter, True)])

    @property
    def packed(self) -> bool:
        return self._runner.packed

    def longest(self, *, alone: bool = False) -> int:
        """`alone` is as the only micro-batch of its step."""
        most = min(self.model.max_positions or MOST_TOKENS, MOST_TOKENS)
        return self._largest(lambda length: self.uses(1, length, alone=alone), most)

    def sequences(self, length: int) -> int:
        """How many of this length one micro-batch takes."""
        return self._largest(lambda count: self.uses(count, length), MOST_TOKENS // length)

    def uses(self, count: int, length: int, *, alone: bool = False) -> dict[str, int]:
        """What a budget goes to at the peak. It fits if their sum does."""
        cost, children = self._cost(length), self._children(count, length)
        first = cost.estimate(children)
        uses = [_uses(first, 0, 0)]
        if not alone:
            later = cost.after_backward([(self._adapter, True)]).estimate(children)
            uses.append(_uses(later, self.gradient_bytes, later.output_bytes))
        return max(uses, key=lambda one: sum(one.values()))

    def _largest(self, uses: Callable[[int], dict[str, int]], most: int) -> int:
        def too_many(count: int) -> bool:
            return sum(uses(count).values()) > self._budget_bytes

        above = 1
        while above <= most and not too_many(above):
            above *= 2
        known = above // 2
        return known + bisect_left(range(known + 1, min(above, most + 1)), True, key=too_many)

    def _cost(self, length: int) -> MemoryModel:
        kinds = {(self._adapter, True)}
        return self._profiler.memory_model(self._runner, kinds, length, self._budget_bytes)

    def _children(self, count: int, length: int) -> list[Child]:
        tokens = np.zeros(length, np.int64)
        spec, packing = (
            OutputSpec(length, tokens),
            PackingOptions(self.packed, share_prefixes=False),
        )
        requests = [Request(item, (), tokens, spec, self._adapter, True) for item in range(count)]
        return [Child(tree) for tree in PrefixIndex(requests, packing).trees(requests)]


def _uses(estimate: Estimate, gradient_bytes: int, held_bytes: int) -> dict[str, int]:
    outputs = estimate.output_bytes + estimate.output_gradient_bytes + estimate.loss_bytes
    gradients = min(estimate.gradient_bytes, max(0, estimate.peak_bytes - outputs))
    reserve = estimate.peak_bytes * RESERVE_PERCENT // 100
    return {
        "activation_bytes": estimate.peak_bytes - outputs - gradients,
        "gradient_bytes": gradients + gradient_bytes,
        "output_bytes": outputs + held_bytes,
        "margin_bytes": estimate.required_bytes - estimate.peak_bytes + reserve,
    }
