"""Runs the self-check when it is due, and makes the `Runner` that follows from it."""

from collections.abc import Callable

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.execution.runner import Runner
from trainer_rank.memory import ledgers
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.restore import restoring_state
from trainer_rank.model.self_check import ModelTraits, self_check
from trainer_rank.profiling.probe_shapes import SECOND_PROBE
from trainer_rank.sharding.steps import Step
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.precision import gradient_mode


class SelfChecks:
    """The results of one `TrainerRank`'s self-checks, by the model settings that they depend on.

    They are never stored in a profile, so that no output or gradient depends on a file.
    """

    def __init__(self, warn_once: Callable[[str], None]) -> None:
        self._warn_once = warn_once
        self._traits: dict[str, ModelTraits] = {}

    @interruptible
    def runner(self, model: CausalLM, limit_bytes: int) -> Runner:
        if model.max_positions is not None and model.max_positions < SECOND_PROBE.length:
            raise TrainerRankRuntimeSupportError(
                f"{model.name} has {model.max_positions} positions, and measuring it takes "
                f"{SECOND_PROBE.length}."
            )
        key = repr(model.numerics())
        if model.sharding.on_any_rank(Step.SELF_CHECK, key not in self._traits):
            with (
                ledgers.held_to(model.device, limit_bytes),
                gradient_mode(False),
                restoring_state(model),
            ):
                self._traits[key] = self_check(model)
        traits = self._traits[key]
        if traits.why_not_packed is not None:
            self._warn_once(
                f"{model.name} runs as padded rows, without shared prefixes, because "
                f"{traits.why_not_packed.explanation}."
            )
        if model.compiled.is_ignored:
            self._warn_once(
                f"{model.name} runs uncompiled, because it was compiled as a whole. Call "
                "compile() on each of its layers instead, and they stay compiled."
            )
        for name in model.adapters.penalised:
            self._warn_once(
                f"The orthogonality penalty of AdaLoRA adapter {name!r} is in none of the outputs, "
                "so the adapter trains without it. Add it to your loss once for each step, from "
                "the lora_A and lora_B weights. Setting orth_reg_weight=0 silences this warning."
            )
        return Runner(model, traits, limit_bytes)
