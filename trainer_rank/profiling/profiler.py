"""Runs the probes when they are due, and makes the `MemoryModel` that follows from them."""

from collections import defaultdict
from collections.abc import Callable, Set

from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.cost.plan_memory import PlanMemory
from trainer_rank.cost.profile import ModelProfile
from trainer_rank.cost.profile_file import ProfileStore
from trainer_rank.cost.scaling import Shape
from trainer_rank.execution.runner import Runner
from trainer_rank.memory import ledgers
from trainer_rank.planning.plan import ForwardKey
from trainer_rank.profiling.probe import Prober
from trainer_rank.profiling.probe_shapes import SECOND_PROBE, best_scaling
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.digest import digest


class Profiler:
    """Keeps the profile supplied with probes for the model as it is now.

    Memory depends on the model's *mode* (its dtype, autocast, checkpointing, trained parameters and
    so on) and on a child's adapter and gradient mode. Each combination is probed the first time it
    is seen, and once more if a later call has the memory for a larger probe.
    """

    def __init__(self, store: ProfileStore, warn_once: Callable[[str], None]) -> None:
        self._store, self._warn_once = store, warn_once
        self._too_large: defaultdict[str, dict[Shape, int]] = defaultdict(dict)

    def reset(self) -> None:
        self._too_large.clear()

    @interruptible
    def memory_model(
        self, runner: Runner, keys: Set[ForwardKey], longest: int, limit_bytes: int
    ) -> MemoryModel:
        """The memory model for children with these keys, and requests of up to `longest` tokens."""
        window = None if runner.packed else runner.model.window
        past_window = window is not None and SECOND_PROBE.length <= window <= longest
        plain_head = runner.plain_head
        mode = digest((runner.model.mode(), runner.packed, plain_head, past_window))
        entries = {}
        for key in sorted(keys):
            name = digest((mode, key))
            entry = self._store.profile.models.get(name)
            known = None if entry is None else entry.scaling
            with ledgers.held_to(runner.model.device, limit_bytes):
                prober, too_large = Prober(runner, *key, past_window), self._too_large[name]
                scaling = best_scaling(prober, known, limit_bytes, too_large)
            entries[key] = entry if entry and scaling is known else ModelProfile(scaling)
            self._store.profile.remember(name, entries[key])
            adapter, grad = key
            if grad and not scaling.info.gradients:
                self._warn_once(
                    "Gradients were asked for, but every parameter of "
                    f"{runner.model.adapters.describe(adapter)} is frozen. Set requires_grad on "
                    "them, or pass no_grad=True."
                )
        if runner.plain_head != plain_head:  # a probe met a transform that needs the other head
            return self.memory_model(runner, keys, longest, limit_bytes)
        parameters = runner.model.parameters.items()
        absent = {name for name, p in parameters if p.requires_grad and p.grad is None}
        heads = {key: runner.head_cost(entries[key].scaling.info) for key in keys}
        plan_memory = PlanMemory(
            entries, heads, absent, runner.attention_bytes, runner.model.sharding.gathered
        )
        return MemoryModel(self._store.profile, mode, plan_memory)
