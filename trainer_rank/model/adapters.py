"""Chooses a PEFT adapter for one child, without touching `requires_grad`."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.inputs import UnsetType
from trainer_rank.model import hf_internals
from trainer_rank.utils.modules import instances
from trainer_rank.utils.patching import Patch

# The three forms of a label. Profiles store digests of them, so they must never be reworded.
_NO_ADAPTER_LABEL = "the base model"
_ONE_ADAPTER_LABEL = "adapter {!r}"
_MIXTURE_LABEL = "the active adapters {}"


class _Activation(NamedTuple):
    names: Sequence[str]  # of the adapters that it activates
    patches: list[Patch]


class Adapters:
    """A model's PEFT adapters, as they are at one call.

    A request chooses an adapter by name, the base model with None, or whatever is active with
    `Unset`. `label` turns that choice into a key, which is the same for choices that run the same
    weights, so that their requests can go into one child. `patches` activates a label's adapters,
    and `describe` words a label for a message.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._layers: list[Any] = []
        self._wrappers: list[Any] = []  # for `modules_to_save` and trainable tokens
        configs: dict[str, Any] = {}
        if "peft" in sys.modules:
            from peft.tuners.tuners_utils import BaseTunerLayer
            from peft.utils.other import AuxiliaryTrainingWrapper

            self._layers = instances(modules, BaseTunerLayer)
            self._wrappers = instances(modules, AuxiliaryTrainingWrapper)
            configs = getattr(modules[0], "peft_config", {})
        self._holders = self._layers + self._wrappers
        if not self._holders:
            # `merge_and_unload()` and `unload()` take the layers out, and leave their configs.
            configs = {name: c for name, c in configs.items() if not _makes_tuner_layers(c)}
        for name, config in configs.items():
            check_adapter(name, config)
        if configs and not self._holders:
            raise TrainerRankRuntimeSupportError(
                f"Adapters {list(configs)} are not made of PEFT's tuner layers, so they cannot be "
                "told from the base model."
            )
        self.methods = sorted({type(config).__name__ for config in configs.values()})
        self._configs = configs
        self._active, names = self._find_active()
        patches: list[Patch] = []
        for holder in self._holders:
            patches += hf_internals.keep_adapters(holder)
        self._activations = {self._active: _Activation(names, patches)}

    def label(self, adapter: str | UnsetType | None) -> str:
        """The key for this choice. It raises if the model cannot be switched to it."""
        if isinstance(adapter, UnsetType):
            return self._active
        if adapter is not None and not isinstance(adapter, str):
            raise TypeError(f"adapter must be a name or None; found {type(adapter).__name__}")
        if adapter is not None and adapter not in self._configs:
            raise ValueError(
                f"adapter {adapter!r} is unknown; expected one of {[*self._configs, None]}"
            )
        label = _label(adapter)
        if label not in self._activations:
            self._activations[label] = self._switch_to(adapter)
        return label

    def learn(self, label: str) -> None:
        """Prepares a label that another rank uses. Under FSDP2 this rank must run it too."""
        if label not in self._activations:
            adapters = {_label(name): name for name in (*self._configs, None)}
            if label not in adapters:
                raise ValueError(f"Another rank uses {label}, which this one does not have.")
            self.label(adapters[label])

    def patches(self, label: str) -> list[Patch]:
        return self._activations[label].patches

    def describe(self, label: str) -> str:
        return _describe(self._activations[label].names)

    @property
    def penalised(self) -> list[str]:
        """The trained adapters that add a penalty to the model's own loss, as AdaLoRA does."""
        return [
            name
            for name, config in self._configs.items()
            if getattr(config, "orth_reg_weight", 0) and not config.inference_mode
        ]

    def _find_active(self) -> tuple[str, list[str]]:
        """The label of what the user has left active, and the names of those adapters."""
        states = {(tuple(m.active_adapters), m.disable_adapters) for m in self._layers}
        wrappers_in_use = any(m.active_adapters and not m.disable_adapters for m in self._wrappers)
        if all(disabled for _, disabled in states) and not wrappers_in_use:
            return _NO_ADAPTER_LABEL, []
        names = sorted({name for active, _ in states for name in active})
        if len(states) == 1 and len(names) == 1:
            return _label(names[0]), names
        return _MIXTURE_LABEL.format(sorted(states)), names

    def _switch_to(self, adapter: str | None) -> _Activation:
        names = [] if adapter is None else [adapter]
        if any(layer.merged for layer in self._layers):
            raise TrainerRankRuntimeSupportError(
                f"Cannot switch to {_describe(names)} while an adapter is merged into the weights. "
                "Call unmerge_adapter() first."
            )
        if any(getattr(config, "bias", "none") != "none" for config in self._configs.values()):
            raise TrainerRankRuntimeSupportError(
                f"Cannot switch to {_describe(names)}: an adapter trains the base model's own "
                "biases."
            )
        patches: list[Patch] = []
        for holder in self._holders:
            patches += hf_internals.choose_adapter(holder, adapter)
        return _Activation(names, patches)


def _label(adapter: str | None) -> str:
    return _NO_ADAPTER_LABEL if adapter is None else _ONE_ADAPTER_LABEL.format(adapter)


def _describe(names: Sequence[str]) -> str:
    if not names:
        return "the base model"
    return f"adapter {names[0]!r}" if len(names) == 1 else f"adapters {list(names)}"


def _makes_tuner_layers(config: Any) -> bool:
    from peft import PEFT_TYPE_TO_TUNER_MAPPING
    from peft.tuners.tuners_utils import BaseTuner

    return issubclass(PEFT_TYPE_TO_TUNER_MAPPING.get(config.peft_type, object), BaseTuner)


def check_adapter(name: str, config: Any) -> None:
    """Refuses one of PEFT's configs whose adapter cannot run as requests."""
    # A new adapter still adds zero, so the self-check could not see what these methods do.
    activated = getattr(config, "alora_invocation_tokens", None)
    if config.is_prompt_learning or activated or config.peft_type == "LILY":
        raise TrainerRankRuntimeSupportError(
            f"Adapter {name!r} adds tokens or looks along a whole row (prompt learning, "
            "activated LoRA, Lily), which is not supported."
        )
