"""The patches that put a model's modules and config in the state that one child runs in.

For a packed child that includes tree attention, which is registered with transformers as an
implementation of attention and of its masks.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from trainer_rank.attention.function import MaskHandle, traceable_tree_attention, tree_attention
from trainer_rank.attention.layout import Layout, MaskRule, NotPackableError, RequestMask, TreeMask
from trainer_rank.model import hf_internals
from trainer_rank.model.discovery import configured_size
from trainer_rank.utils.modules import having
from trainer_rank.utils.patching import Patch, holding, on_this_thread, patched, shadow

_WINDOW_OPTIONS = ("sliding_window", "attention_chunk_size")
# Some models call this when they get no mask. It reads the tokens from the device, to warn of
# padding, which does no harm where a child has it.
_PADDING_WARNING = "warn_if_padding_and_no_attention_mask"

_layout: ContextVar[Layout | None] = ContextVar("layout")


def child_patches(modules: Sequence[nn.Module], *, packed: bool) -> list[Patch]:
    """Most of these patches hold the values of this moment, and change nothing in a forward.

    They matter in the backward, which may recompute layers after the caller has called `eval()`.
    """
    flags = "training", "gradient_checkpointing"
    patches = [holding(having(modules, name), name) for name in flags]
    for module in having(modules, "config"):
        if (config := vars(module)["config"]) is not None:
            if packed:
                patches += tree_attention_for(config)
            elif _has_flex_attention_on_a_cpu(module, config):  # where it has no backward
                patches += hf_internals.choose_attention(config, "eager")
            # On a GPU, "auto" copies an expert for each token when there are few tokens. A probe
            # has few, and would then say nothing about a long child.
            patches += hf_internals.replace_experts(config, "auto", "grouped_mm")
            if hasattr(type(module), _PADDING_WARNING):
                patches.append(shadow(module, _PADDING_WARNING, lambda *_args, **_kwargs: None))
    return patches


def tree_attention_for(config: object) -> list[Patch]:
    return hf_internals.choose_attention(config, _implementation_name())


def _has_flex_attention_on_a_cpu(module: nn.Module, config: object) -> bool:
    from transformers import PreTrainedConfig

    return (
        isinstance(config, PreTrainedConfig)
        and hf_internals.attention_implementation(config) == "flex_attention"
        and not any(weight.is_cuda for weight in module.parameters())
    )


def window_sizes(config: Any) -> dict[str, int]:
    """The options of `config` from which transformers' masks read a window or a chunk size."""
    sizes = {name: configured_size(config, name) for name in _WINDOW_OPTIONS}
    return {name: size for name, size in sizes.items() if size}


def with_window_size(config: Any, size: int) -> list[Patch]:
    return [shadow(config, name, size) for name in window_sizes(config)]


@functools.cache
def _implementation_name() -> str:
    """The value of `config._attn_implementation` that selects tree attention."""
    from transformers import AttentionInterface, AttentionMaskInterface

    name = "trainer_rank_tree"
    AttentionInterface.register(name, _attend)
    AttentionMaskInterface.register(name, _mask)
    return name


@contextmanager
def masks_from(layout: Layout | None) -> Iterator[None]:
    """Makes the masks that the model builds inside the block follow `layout`. Without one, each is
    only a `RequestMask`.

    Layers get the layout from their mask, so a checkpointed layer still has it when it runs again.
    """
    from transformers import masking_utils

    # These two functions of transformers would make a child wait for the device.
    space = vars(masking_utils)
    patches = [on_this_thread(space, "find_packed_sequence_indices", _no_packed_sequences)]
    if layout is not None and layout.positions is not None:
        patches.append(on_this_thread(space, "chunked_causal_mask_function", _chunked_rule))
    token = _layout.set(layout)
    try:
        with patched(patches):
            yield
    finally:
        _layout.reset(token)


def _no_packed_sequences(_original: object, _positions: torch.Tensor) -> None:
    """transformers reads the positions, to see whether a padded row holds several sequences."""


def _chunked_rule(original: Any, chunk_size: int, left_padding: torch.Tensor) -> object:
    """A tree's mask asks this rule on the host, so its table must be there. No row is padding."""
    return original(chunk_size, torch.zeros_like(left_padding, device="cpu"))


def _mask(
    *,
    mask_function: MaskRule,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    attention_mask: object = None,
    **_: object,
) -> TreeMask | RequestMask:
    """transformers calls this to make the mask for one kind of layer."""
    if (layout := _layout.get()) is None:
        return RequestMask(mask_function, device)
    if isinstance(attention_mask, TreeMask):  # a multimodal model made it for its language model
        return attention_mask
    if use_vmap:  # set for a rule with overlays of the model's own, which may have any form
        raise NotPackableError("it has a custom mask rule")
    return TreeMask(layout, mask_function, device, window_size=local_size)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sliding_window: object = None,  # the mask has it. Unread, it costs compiled layers no graph
    **others: object,
) -> tuple[torch.Tensor, None]:
    """transformers calls this in each attention layer. `s_aux` is its name for the sinks."""
    if not isinstance(attention_mask, (TreeMask, MaskHandle)) or key.shape[2] != query.shape[2]:
        raise NotPackableError("it builds its own attention mask")
    for name, other in others.items():
        if isinstance(other, torch.Tensor) and other.is_floating_point():
            raise NotPackableError(f"its attention takes {name!r}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options: dict[str, Any] = {
        "scale": scale,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout": dropout,
    }
    if isinstance(attention_mask, MaskHandle):
        return traceable_tree_attention(query, key, value, attention_mask, **options), None
    attend: Callable[..., torch.Tensor] = tree_attention
    if torch.compiler.is_compiling():  # in compiled code that `compiled.py` cannot reach
        attend = torch.compiler.disable(tree_attention)
    return attend(query, key, value, attention_mask, name=module, **options), None
