"""Chooses a PEFT adapter for one child, without touching `requires_grad`."""

import copy
import sys
from collections.abc import Sequence
from typing import Any

import torch

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.inputs import UnsetType
from trainer_rank.utils.patching import Patch

BASE = "the base model"


class Adapters:
    """A model's adapters at one call. Choices that mean the same layers get the same label."""

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self._layers: list[Any] = []
        self._wrappers: list[Any] = []  # `modules_to_save` and trainable tokens
        configs: dict[str, Any] = {}
        if "peft" in sys.modules:
            from peft.tuners.tuners_utils import BaseTunerLayer
            from peft.utils.other import AuxiliaryTrainingWrapper

            self._layers = [m for m in modules if isinstance(m, BaseTunerLayer)]
            self._wrappers = [m for m in modules if isinstance(m, AuxiliaryTrainingWrapper)]
            configs = getattr(modules[0], "peft_config", {})
        for name, config in configs.items():
            _check_supported(name, config)
        if configs and not self._layers and not self._wrappers:
            raise TrainerRankRuntimeSupportError(
                f"Adapters {list(configs)} are not made of PEFT's tuner layers, so they cannot be "
                "told from the base model."
            )
        self.methods = sorted({type(config).__name__ for config in configs.values()})
        self._configs = configs
        self._patches: dict[str, list[Patch]] = {}
        self._active = self._label_active()

    def label(self, adapter: str | UnsetType | None) -> str:
        if isinstance(adapter, UnsetType):
            return self._active
        if adapter is not None and not isinstance(adapter, str):
            raise TypeError(f"adapter must be a name or None; found {type(adapter).__name__}")
        if adapter is not None and adapter not in self._configs:
            raise ValueError(
                f"adapter {adapter!r} is unknown; expected one of {[*self._configs, None]}"
            )
        label = _label(adapter)
        if label not in self._patches:
            self._check_switchable(label)
            self._patches[label] = self._choose(adapter)
        return label

    def learn(self, label: str) -> None:
        """One that another rank handed out."""
        if label not in self._patches:
            names = {_label(name): name for name in (*self._configs, None)}
            if label not in names:
                raise ValueError(f"Another rank uses {label}, which this one does not have.")
            self.label(names[label])

    def patches(self, label: str) -> list[Patch]:
        return self._patches[label]

    def _label_active(self) -> str:
        holders = self._layers + self._wrappers
        states = {(tuple(m.active_adapters), m.disable_adapters) for m in self._layers}
        if all(disabled for _, disabled in states) and not self._wrappers_in_use():
            label = BASE
        elif len(states) == 1 and len(self._layers[0].active_adapters) == 1:
            label = _label(self._layers[0].active_adapters[0])
        else:
            label = f"the active adapters {sorted(states)}"
        self._patches[label] = [
            (vars(holder), name, copy.copy(getattr(holder, name)))
            for holder in holders
            for name in ("_active_adapter", "_disable_adapters")
        ]
        return label

    def _wrappers_in_use(self) -> bool:
        return any(m.active_adapters and not m.disable_adapters for m in self._wrappers)

    def _choose(self, adapter: str | None) -> list[Patch]:
        patches: list[Patch] = []
        for holder in self._layers + self._wrappers:
            patches.append((vars(holder), "_disable_adapters", adapter is None))
            if adapter is not None:
                has_it = adapter in vars(holder).get("_adapters", [adapter])
                patches.append((vars(holder), "_active_adapter", [adapter] if has_it else []))
        return patches

    def _check_switchable(self, label: str) -> None:
        if any(layer.merged for layer in self._layers):
            raise TrainerRankRuntimeSupportError(
                f"Cannot switch to {label} while an adapter is merged into the weights. Call "
                "unmerge_adapter() first."
            )
        if any(getattr(config, "bias", "none") != "none" for config in self._configs.values()):
            raise TrainerRankRuntimeSupportError(
                f"Cannot switch to {label}: an adapter trains the base model's own biases."
            )


def _label(adapter: str | None) -> str:
    return BASE if adapter is None else f"adapter {adapter!r}"


def _check_supported(name: str, config: Any) -> None:
    # The self-check cannot see these while a new adapter still adds zero.
    activated = getattr(config, "alora_invocation_tokens", None)
    if config.is_prompt_learning or activated or config.peft_type == "LILY":
        raise TrainerRankRuntimeSupportError(
            f"Adapter {name!r} adds tokens or looks along a whole row (prompt learning, "
            "activated LoRA, Lily), which is not supported."
        )
