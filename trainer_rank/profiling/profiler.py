"""Runs the probes when they are due, and makes the `MemoryModel` that follows from them."""

from collections import defaultdict
from collections.abc import Callable, Set

from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.cost.plan_memory import PlanMemory
from trainer_rank.cost.profile import ForwardKey, ModelProfile
from trainer_rank.cost.profile_file import ProfileStore
from trainer_rank.cost.scaling import Shape
from trainer_rank.execution.runner import Runner
from trainer_rank.memory import ledgers
from trainer_rank.profiling.probe import Prober
from trainer_rank.profiling.probe_shapes import SECOND_PROBE, best_scaling
from trainer_rank.utils.digest import digest


class Profiler:
    """Probes the model for each mode that the profile does not know yet."""

    def __init__(self, store: ProfileStore, warn_once: Callable[[str], None]) -> None:
        self._store, self._warn_once = store, warn_once
        self._too_large: defaultdict[str, dict[Shape, int]] = defaultdict(dict)

    def reset(self) -> None:
        self._too_large.clear()

    def memory_model(
        self, runner: Runner, kinds: Set[ForwardKey], longest: int, limit_bytes: int
    ) -> MemoryModel:
        """The cost model for the model as it is now. A mode not seen before is probed first."""
        window = None if runner.packed else runner.model.window
        past_window = window is not None and SECOND_PROBE.length <= window <= longest
        mode = digest((runner.model.mode(), runner.packed, runner.plain_head, past_window))
        models = {}
        for kind in sorted(kinds):
            key = digest((mode, kind))
            memory = self._store.profile.models.get(key)
            known = None if memory is None else memory.scaling
            with ledgers.held_to(runner.model.device, limit_bytes):
                prober, too_large = Prober(runner, *kind, past_window), self._too_large[key]
                measured = best_scaling(prober, known, limit_bytes, too_large)
            models[kind] = memory if memory and measured is known else ModelProfile(measured)
            self._store.profile.remember(key, models[kind])
            adapter, grad = kind
            if grad and not measured.info.gradients:
                self._warn_once(
                    f"Gradients were asked for, but every parameter of {adapter} is frozen. Set "
                    "requires_grad on them, or pass no_grad=True."
                )
        parameters = runner.model.parameters.items()
        absent = {name for name, p in parameters if p.requires_grad and p.grad is None}
        heads = {kind: runner.head_cost(models[kind].scaling.info) for kind in kinds}
        plan_memory = PlanMemory(
            models, heads, absent, runner.attention_bytes, runner.model.sharding.gathered
        )
        return MemoryModel(self._store.profile, mode, plan_memory)
