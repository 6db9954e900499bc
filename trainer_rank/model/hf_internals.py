"""The private names of transformers, PEFT and accelerate that this library relies on.

An upgrade that renames one should break only this file. Patches go through `vars(...)`, because the
public setters have side effects: PEFT's change `requires_grad`, and those of transformers validate
and walk the whole model.
"""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer_rank.utils.patching import Patch, shadow
from trainer_rank.utils.private_names import Feature, require_names

# The attribute of a layer that holds the function with which it checkpoints itself.
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
# The method of the `Trainer` that each batch goes through before its loss.
PREPARE_INPUTS = "_prepare_inputs"

_ATTENTION, _EXPERTS = "_attn_implementation_internal", "_experts_implementation_internal"
_ACTIVE_ADAPTERS, _ADAPTERS_DISABLED = "_active_adapter", "_disable_adapters"


def attention_implementation(config: Any) -> str | None:
    require_names(Feature.CALLS, config, "_attn_implementation")
    name: str | None = config._attn_implementation
    return name


def experts_implementation(config: Any) -> str | None:
    return getattr(config, "_experts_implementation", None)


def choose_attention(config: object, name: str) -> list[Patch]:
    """Selects a registered attention function. Nothing, if `config` is not one of transformers'."""
    namespace = getattr(config, "__dict__", {})
    return [(namespace, _ATTENTION, name)] if _ATTENTION in namespace else []


def replace_experts(config: object, chosen: str, replacement: str) -> list[Patch]:
    """Selects the experts' implementation `replacement`, if `config` has `chosen`."""
    namespace = getattr(config, "__dict__", {})
    return [(namespace, _EXPERTS, replacement)] if namespace.get(_EXPERTS) == chosen else []


def requires_input_gradients(model_attributes: Mapping[str, Any]) -> bool:
    """Whether `enable_input_require_grads()` is in effect for the model with these `vars`."""
    return bool(model_attributes.get("_require_grads_hooks"))


def modules_kept_in_float32(model: Any) -> list[str]:
    """The names of the modules that transformers never quantises, for their precision."""
    return list(getattr(model, "_keep_in_fp32_modules", None) or ())


def is_offloaded(module: nn.Module) -> bool:
    """Whether accelerate fetches this module's weights for each forward, as a `device_map` asks."""
    hook = vars(module).get("_hf_hook")
    return any(getattr(part, "offload", False) for part in getattr(hook, "hooks", [hook]))


def keep_adapters(holder: nn.Module) -> list[Patch]:
    """Patches that bring back the adapters that a PEFT layer or wrapper has active now."""
    names = _ACTIVE_ADAPTERS, _ADAPTERS_DISABLED
    require_names(Feature.ADAPTERS, holder, " ".join(names))
    return [shadow(holder, name, copy.copy(getattr(holder, name))) for name in names]


def choose_adapter(holder: nn.Module, adapter: str | None) -> list[Patch]:
    """Activates one adapter in a PEFT layer or wrapper. None disables them all."""
    if adapter is None:
        return [shadow(holder, _ADAPTERS_DISABLED, True)]
    # A wrapper (`modules_to_save`) fails on a name that it does not have. A layer ignores it.
    active = [adapter] if adapter in vars(holder).get("_adapters", [adapter]) else []
    return [shadow(holder, _ADAPTERS_DISABLED, False), shadow(holder, _ACTIVE_ADAPTERS, active)]
