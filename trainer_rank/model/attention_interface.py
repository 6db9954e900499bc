"""Registers tree attention with transformers, as an attention and a mask implementation."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from trainer_rank.attention.function import tree_attention
from trainer_rank.attention.layout import Layout
from trainer_rank.attention.mask import MaskRule, NotPackableError, TreeMask
from trainer_rank.attention.operator import MaskHandle, traceable_tree_attention
from trainer_rank.utils.patching import patched

_layout: ContextVar[Layout] = ContextVar("layout")


@functools.cache
def implementation_name() -> str:
    """The value of `config._attn_implementation` that selects tree attention."""
    from transformers import AttentionInterface, AttentionMaskInterface

    name = "trainer_rank_tree"
    AttentionInterface.register(name, _attend)
    AttentionMaskInterface.register(name, _mask)
    return name


@contextmanager
def masks_from(layout: Layout) -> Iterator[None]:
    """Makes the masks that the model builds inside the block follow `layout`.

    Layers get the layout from their mask, so a checkpointed layer still has it when it runs again.
    """
    from transformers import masking_utils

    name = "find_packed_sequence_indices"
    unless_in_child = functools.partial(_find_sequences, getattr(masking_utils, name))
    token = _layout.set(layout)
    try:
        with patched([(vars(masking_utils), name, unless_in_child)]):
            yield
    finally:
        _layout.reset(token)


def _find_sequences(original: Callable[[torch.Tensor], object], positions: torch.Tensor) -> object:
    """transformers reads the positions from the device, to see whether a row holds several
    sequences. A padded child's rows never do. Other threads' models still get the real answer."""
    return None if _layout.get(None) is not None else original(positions)


def _mask(
    *,
    mask_function: MaskRule,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: object,
) -> TreeMask:
    """transformers calls this to make the mask for one kind of layer."""
    if use_vmap:  # set for a rule with overlays of the model's own, which may have any form
        raise NotPackableError("it has a custom mask rule")
    return TreeMask(_layout.get(), mask_function, device, window_size=local_size)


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
    attend: Callable[..., torch.Tensor] = tree_attention
    if isinstance(attention_mask, MaskHandle):
        attend = traceable_tree_attention
    elif torch.compiler.is_compiling():  # in compiled code that `compiled.py` cannot reach
        attend = torch.compiler.disable(tree_attention)
    out = attend(
        query,
        key,
        value,
        attention_mask,
        scale=scale,
        softcap=softcap,
        sinks=s_aux,
        dropout=dropout,
    )
    return out, None
