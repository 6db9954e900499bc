"""Keeps what is known of the model up to date: the self-check, and the probes behind each price."""

import warnings
from collections import defaultdict
from collections.abc import Set
from pathlib import Path

from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.cost.plan_memory import PlanMemory
from trainer_rank.cost.profile import ForwardKey, ModelProfile, Profile
from trainer_rank.cost.profile_file import ProfileFile
from trainer_rank.cost.scaling import Shape
from trainer_rank.errors import TrainerRankRuntimeSupportError, TrainerRankWarning
from trainer_rank.execution.runner import Runner
from trainer_rank.memory import ledgers
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.restore import restoring_state
from trainer_rank.model.self_check import ModelTraits, self_check
from trainer_rank.profiling.probe import Prober
from trainer_rank.profiling.probe_shapes import SECOND_PROBE, best_scaling
from trainer_rank.utils.digest import digest
from trainer_rank.utils.precision import gradient_mode


class Profiler:
    def __init__(self, profile_path: Path | None) -> None:
        self.profile = Profile()
        self._path = profile_path
        self._file: ProfileFile | None = None
        self._traits: dict[str, ModelTraits] = {}
        self._said: set[str] = set()
        self._too_large: defaultdict[str, dict[Shape, int]] = defaultdict(dict)

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, TrainerRankWarning, stacklevel=2)

    def load(self, model: CausalLM) -> None:
        """At first, and again when the model has moved to another type or device."""
        if self._path is None:
            return
        key = model.identity()
        if self._file is None or self._file.key != key:
            self.save()
            self._file = ProfileFile(self._path, key, self.say_once)
            self.profile = self._file.load()

    def save(self) -> None:
        if self._file is not None:
            self._file.save(self.profile)

    def reset(self) -> None:
        self.profile = Profile()
        self._too_large.clear()
        if self._file is not None:
            self._file.reset()

    def runner(self, model: CausalLM, limit_bytes: int) -> Runner:
        if model.max_positions is not None and model.max_positions < SECOND_PROBE.length:
            raise TrainerRankRuntimeSupportError(
                f"{model.name} has {model.max_positions} positions, and measuring it takes "
                f"{SECOND_PROBE.length}."
            )
        key = repr(model.numerics())
        if model.sharding.on_any_rank("the self-check", key not in self._traits):
            with (
                ledgers.held_to(model.device, limit_bytes),
                gradient_mode(False),
                restoring_state(model),
            ):
                self._traits[key] = self_check(model)
        traits = self._traits[key]
        if traits.why_not_packed is not None:
            self.say_once(
                f"{model.name} runs as padded rows, without shared prefixes, because "
                f"{traits.why_not_packed}."
            )
        if model.was_compiled:
            self.say_once("The model runs uncompiled, because every child has another shape.")
        if getattr(model.config, "output_router_logits", False):
            self.say_once("The router's auxiliary loss is in none of the outputs.")
        return Runner(model, traits)

    def cost(
        self, runner: Runner, kinds: Set[ForwardKey], longest: int, limit_bytes: int
    ) -> MemoryModel:
        """The cost model for the model as it is now. A mode not seen before is probed first."""
        window = None if runner.packed else runner.model.window
        past_window = window is not None and SECOND_PROBE.length <= window <= longest
        mode = digest((runner.model.mode(), runner.packed, runner.plain_head, past_window))
        models = {}
        for kind in sorted(kinds):
            key = digest((mode, kind))
            memory = self.profile.models.get(key)
            known = None if memory is None else memory.scaling
            with ledgers.held_to(runner.model.device, limit_bytes):
                prober, too_large = Prober(runner, *kind, past_window), self._too_large[key]
                measured = best_scaling(prober, known, limit_bytes, too_large)
            models[kind] = memory if memory and measured is known else ModelProfile(measured)
            self.profile.remember(key, models[kind])
            adapter, grad = kind
            if grad and not measured.info.gradients:
                self.say_once(
                    f"Gradients were asked for, but every parameter of {adapter} is frozen. Set "
                    "requires_grad on them, or pass no_grad=True."
                )
        parameters = runner.model.parameters.items()
        absent = {name for name, p in parameters if p.requires_grad and p.grad is None}
        heads = {kind: runner.head_cost(models[kind].scaling.info) for kind in kinds}
        plan_memory = PlanMemory(
            models, heads, absent, runner.attention_bytes, runner.model.sharding.gathered
        )
        return MemoryModel(self.profile, mode, plan_memory)
