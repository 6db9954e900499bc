"""transformers' cache of keys, values and recurrent states: finding, growing and shrinking it."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainer_rank.requests import Ints
from trainer_rank.utils.device import upload
from trainer_rank.utils.patching import Patch, patched, shadow

# Given the tokens that a new tensor must hold and the bytes of each, it says how many it gets.
Capacity = Callable[[int, int], int]


def cache_in(values: Mapping[str, Any]) -> Any:
    """The cache among a model's arguments or outputs, whose name depends on release and model."""
    return next((value for value in values.values() if hasattr(value, "reorder_cache")), None)


def states_of(cache: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Where the cache's layers keep their tensors that have rows, as a dict and a key."""
    for layer in cache.layers:
        nested = [value for value in vars(layer).values() if isinstance(value, dict)]
        for space in (vars(layer), *nested):
            for name in list(space):
                if isinstance(space[name], torch.Tensor) and space[name].ndim > 1:
                    yield space, name


def drop_rows(cache: Any, stays: NDArray[np.bool_], device: torch.device) -> Ints:
    """Removes the rows that do not stay, and returns the former place of each that is left.

    The last rows move into the gaps, so a plain layer copies only those, and keeps its room.
    """
    from transformers import DynamicCache, DynamicLayer

    count = int(stays.sum())
    gaps, last = np.flatnonzero(~stays[:count]), count + np.flatnonzero(stays[count:])
    places = np.arange(count)
    places[gaps] = last
    order, targets, sources = (upload(rows, device) for rows in (places, gaps, last))

    def move_last_rows(layer: Any, _order: torch.Tensor) -> None:
        if layer.get_seq_length():
            layer.keys[targets] = layer.keys[sources]
            layer.values[targets] = layer.values[sources]
            layer.keys, layer.values = layer.keys[:count], layer.values[:count]

    layers = cache.layers if type(cache) is DynamicCache else ()
    with patched(
        shadow(layer, "reorder_cache", partial(move_last_rows, layer))
        for layer in layers
        if type(layer) is DynamicLayer
    ):
        cache.reorder_cache(order)
    return places


def appending_in_place(cache: Any, capacity: Capacity) -> list[Patch]:
    """Patches under which the layers that keep all their keys leave room for more.

    transformers concatenates, which copies the whole cache for every token. That takes longer than
    attention itself, and on CUDA no freed block is ever large enough for the next. Here a layer's
    keys and values are the front of a longer tensor. Only their strides say so, so anything else
    may still replace them.
    """
    from transformers import DynamicLayer

    patches = []
    for layer in getattr(cache, "layers", ()):
        if getattr(type(layer), "update", None) is DynamicLayer.update:
            patches.append(shadow(layer, "update", partial(_update, layer, capacity)))
            patches.append(shadow(layer, "reorder_cache", partial(_reorder, layer, capacity)))
    return patches


def _update(
    layer: Any, capacity: Capacity, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    if not layer.is_initialized or not layer.keys.numel():
        type(layer).update(layer, keys[..., :0, :], values[..., :0, :])
    layer.keys = _extended(layer.keys, keys, capacity)
    layer.values = _extended(layer.values, values, capacity)
    return layer.keys, layer.values


def _reorder(layer: Any, capacity: Capacity, rows: torch.Tensor) -> None:
    """Makes the room at once, so that the next layer reuses the memory of the copy without it."""
    type(layer).reorder_cache(layer, rows)
    if layer.is_initialized and layer.keys.numel():
        layer.keys = _with_room(layer.keys, 1, capacity)
        layer.values = _with_room(layer.values, 1, capacity)


def _extended(old: torch.Tensor, new: torch.Tensor, capacity: Capacity) -> torch.Tensor:
    """Equals `torch.cat([old, new], dim=2)`, for `[rows, heads, tokens, width]` tensors."""
    rows, heads, added, width = new.shape
    if old.ndim != new.ndim:  # a layer starts with an empty tensor of one axis
        old = new[:, :, :0]
    old = _with_room(old.to(torch.promote_types(old.dtype, new.dtype)), added, capacity)
    extended = old.as_strided((rows, heads, old.shape[2] + added, width), old.stride())
    extended[:, :, old.shape[2] :] = new
    return extended


def _with_room(states: torch.Tensor, added: int, capacity: Capacity) -> torch.Tensor:
    """`states`, or a copy, as the front of a tensor that has room for `added` more tokens."""
    rows, heads, tokens, width = states.shape
    wanted = tokens + added
    if tokens and states.stride()[2:] == (width, 1) and states.stride(1) >= wanted * width:
        return states
    token_bytes = rows * heads * width * states.element_size()
    room = states.new_empty(rows, heads, max(wanted, capacity(wanted, token_bytes)), width)
    return room[:, :, :tokens].copy_(states)
