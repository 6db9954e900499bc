"""The patches that put a model's modules and config in the state that one child runs in."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from trainer_rank.model import hf_internals
from trainer_rank.model.attention_interface import implementation_name
from trainer_rank.model.discovery import configured_size
from trainer_rank.utils.patching import Patch, shadow

_WINDOW_OPTIONS = ("sliding_window", "attention_chunk_size")
# Some models call this when they get no mask. It reads the tokens from the device, to warn of
# padding, which does no harm where a child has it.
_PADDING_WARNING = "warn_if_padding_and_no_attention_mask"


def child_patches(modules: Iterable[nn.Module], *, packed: bool) -> list[Patch]:
    """Most of these patches hold the values of this moment, and change nothing in a forward.

    They matter in the backward, which may recompute layers after the caller has called `eval()`.
    """
    patches: list[Patch] = []
    for module in modules:
        namespace = vars(module)
        for name in ("training", "gradient_checkpointing"):
            if name in namespace:
                patches.append((namespace, name, namespace[name]))
        if (config := namespace.get("config")) is not None:
            if packed:
                patches += hf_internals.choose_attention(config, implementation_name())
            elif _has_flex_attention_on_a_cpu(module, config):  # where it has no backward
                patches += hf_internals.choose_attention(config, "eager")
            # On a GPU, "auto" copies an expert for each token when there are few tokens. A probe
            # has few, and would then say nothing about a long child.
            patches += hf_internals.replace_experts(config, "auto", "grouped_mm")
            if hasattr(type(module), _PADDING_WARNING):
                patches.append(shadow(module, _PADDING_WARNING, lambda *_args, **_kwargs: None))
    return patches


def _has_flex_attention_on_a_cpu(module: nn.Module, config: object) -> bool:
    from transformers import PreTrainedConfig

    return (
        isinstance(config, PreTrainedConfig)
        and hf_internals.attention_implementation(config) == "flex_attention"
        and not any(weight.is_cuda for weight in module.parameters())
    )


def window_sizes(config: Any) -> dict[str, int]:
    """The options of `config` from which transformers' masks read a window or a chunk size."""
    return {name: size for name in _WINDOW_OPTIONS if (size := configured_size(config, name))}


def with_window_size(config: Any, size: int) -> list[Patch]:
    return [shadow(config, name, size) for name in window_sizes(config)]
