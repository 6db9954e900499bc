"""Keeps what is known of the model up to date: the self-check, and the probes behind each price."""

import warnings
from collections.abc import Set

from trainer_rank.errors import TrainerRankRuntimeSupportError, TrainerRankWarning
from trainer_rank.execution.model import Model
from trainer_rank.execution.probe import probe
from trainer_rank.execution.runner import Runner, gradient_mode
from trainer_rank.execution.self_check import Findings, self_check
from trainer_rank.memory.cost_model import MeasuredCost
from trainer_rank.memory.envelope import LONG_PROBE, SHORT_PROBES, Measurement, Shape, measure
from trainer_rank.memory.profile import Kind, ModelMemory, Profile


class Calibration:
    def __init__(self) -> None:
        self.profile = Profile()
        self._findings: dict[str, Findings] = {}
        self._said: set[str] = set()

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, TrainerRankWarning, stacklevel=2)

    def runner(self, model: Model) -> Runner:
        if model.max_positions is not None and model.max_positions < max(SHORT_PROBES):
            raise TrainerRankRuntimeSupportError(
                f"{model.name} has {model.max_positions} positions, and measuring it takes "
                f"{max(SHORT_PROBES)}."
            )
        key = repr(model.numerics())
        if key not in self._findings:
            with gradient_mode(False):
                self._findings[key] = self_check(model)
        findings = self._findings[key]
        if findings.why_not_packed is not None:
            self.say_once(
                f"{model.name} runs as padded rows, without shared prefixes, because "
                f"{findings.why_not_packed}."
            )
        if model.was_compiled:
            self.say_once("The model runs uncompiled, because every child has another shape.")
        if getattr(model.config, "output_router_logits", False):
            self.say_once("The router's auxiliary loss is in none of the outputs.")
        return Runner(model, findings)

    def cost(self, runner: Runner, kinds: Set[Kind], limit_bytes: int) -> MeasuredCost:
        """The cost model for the model as it is now. A mode not seen before is probed first."""
        mode = runner.model.mode()
        models = {}
        for kind in sorted(kinds):
            memory = self.profile.models.get((mode, kind))
            if memory is None:
                memory = ModelMemory(measure(*(probe(runner, *kind, n) for n in SHORT_PROBES)))
            if _wants_long_probe(runner.model, memory.measurement, limit_bytes):
                trace = probe(runner, *kind, LONG_PROBE)
                memory = ModelMemory(measure(memory.measurement.trace, trace))
            self.profile.remember(mode, kind, memory)
            models[kind] = memory
            adapter, grad = kind
            if grad and not memory.measurement.trace.gradients:
                self.say_once(
                    f"Gradients were asked for, but every parameter of {adapter} is frozen. Set "
                    "requires_grad on them, or pass no_grad=True."
                )
        parameters = runner.model.parameters.items()
        absent = {name for name, p in parameters if p.requires_grad and p.grad is None}
        return MeasuredCost(self.profile, mode, models, absent, runner.shape)


def _wants_long_probe(model: Model, measured: Measurement, limit_bytes: int) -> bool:
    lengths = (model.max_positions, model.mixable_length)
    if measured.trace.rows >= LONG_PROBE or any(n and n < LONG_PROBE for n in lengths):
        return False
    shape = Shape(LONG_PROBE, LONG_PROBE**2)
    return 2 * max(measured.forward.at(shape), measured.backward.at(shape)) <= limit_bytes
