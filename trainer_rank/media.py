"""Reads a request's `media` into a checked copy on the host. Equal media are copied only once.

Whether the model can use them is found later, by running it (`model/checks/media.py`).
"""

import hashlib
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainer_rank import reading
from trainer_rank.requests import Ints, Media, MediaContent
from trainer_rank.utils.device import untracked_empty
from trainer_rank.utils.torch_internals import leaves_of

# A processor or a collator returns these beside the media. A request has its own.
_IGNORED = ("input_ids", "attention_mask", "labels")
_MAX_BYTES = 2**36  # of one entry. An expanded tensor takes no memory until it is copied


def is_per_token(name: str) -> bool:
    """Whether a processor's entry of this name has a value for each token."""
    return name.endswith("token_type_ids")


class MediaReader:
    """Reads the media of one call, for a model whose placeholders have these ids. With a `dtype`,
    their floating-point tensors are cast to it."""

    def __init__(
        self, placeholder_ids: Collection[int], model_name: str, dtype: torch.dtype | None = None
    ) -> None:
        self._dtype = dtype
        self._placeholder_ids, self._model_name = sorted(placeholder_ids), model_name
        # The entries are held beside their ids, so that no other object can get those.
        self._by_identity: dict[object, tuple[object, MediaContent]] = {}
        self._by_digest: dict[bytes, MediaContent] = {}

    def read(self, given: object, tokens: Ints) -> Media | None:
        """It is None if `given` has nothing but what a processor returns for text alone."""
        if given is None:
            return None
        if not isinstance(given, Mapping):
            raise TypeError(
                "media must be a mapping, such as the output of the model's processor; found "
                f"{type(given).__name__}"
            )
        entries = {name: value for name, value in given.items() if value is not None}
        if not all(isinstance(name, str) for name in entries):
            raise TypeError(f"media must have names for keys; found {list(entries)}")
        if (count := _sequences_in(entries.get("input_ids"))) > 1:
            raise ValueError(_batch_of(count))
        per_token = {
            name: _for_each_token(name, value, len(tokens))
            for name, value in sorted(entries.items())
            if is_per_token(name)
        }
        own = {n: entries[n] for n in sorted(entries) if n not in (*_IGNORED, *per_token)}
        if not own and not any(values.any() for values in per_token.values()):
            return None
        if not self._placeholder_ids:
            raise ValueError(
                f"media has {', '.join(own or per_token)}, but {self._model_name} is a text model: "
                "its config names no placeholder token. If the checkpoint has an encoder, load it "
                "with AutoModelForImageTextToText. A model that takes media without placeholders, "
                "such as GIT or Kosmos-2, can only be given text"
            )
        if "position_ids" in own:
            raise ValueError("media has position_ids, which the model computes. Leave them out")
        if not own:
            raise ValueError(f"media has {', '.join(per_token)}, and no image, video or audio")
        placeholders = np.flatnonzero(np.isin(tokens, self._placeholder_ids))
        if not len(placeholders):
            raise ValueError(
                f"media has {', '.join(own)}, but input_tokens has none of the model's placeholder "
                f"ids {self._placeholder_ids}. Take the tokens from the processor too"
            )
        for name, values in per_token.items():
            _check_lines_up(name, values, placeholders)
            # A sampled completion may have the placeholder of a kind that the request has none of.
            if values.ndim == 1 and values[placeholders].any():
                in_use = tokens[placeholders][values[placeholders] != 0]
                placeholders = placeholders[np.isin(tokens[placeholders], in_use)]
        return Media(self._content(own), tokens, per_token, placeholders)

    def _content(self, entries: dict[str, Any]) -> MediaContent:
        identity = tuple((name, id(value)) for name, value in entries.items())
        if identity not in self._by_identity:
            content = _copied(entries, self._dtype)
            content = self._by_digest.setdefault(content.digest, content)
            self._by_identity[identity] = entries, content
        return self._by_identity[identity][1]


def _sequences_in(input_ids: Any) -> int:
    is_nested = input_ids is not None and len(input_ids) and np.ndim(_first(input_ids)) > 0
    return len(input_ids) if is_nested else 1


def _first(values: Any) -> Any:
    return values[0].cpu() if isinstance(values[0], torch.Tensor) else values[0]


def _batch_of(count: int) -> str:
    return (
        f"media is the processor's output for a batch of {count}; expected that for this one "
        "request. Call the processor for each request"
    )


def _for_each_token(name: str, value: object, length: int) -> NDArray[Any]:
    """`[length, ...]`. Values for a prompt alone are continued with zeros, which stand for text.
    `from_completion` leaves the last token out, so there may also be more than `length`."""
    values = reading.as_array(f"media[{name!r}]", value, reading.MAX_LENGTH)
    if values.ndim == 0 or values.dtype.kind not in "biu":
        raise TypeError(f"media[{name!r}] must hold an integer for each token")
    if values.ndim > 1:
        if len(values) != 1:
            raise ValueError(_batch_of(len(values)))
        values = values[0]
    if len(values) > length + 1:
        raise ValueError(
            f"media[{name!r}] has {len(values)} values; expected at most one for each of the "
            f"{length} tokens. Pass the processor's output without padding"
        )
    whole = np.zeros((length, *values.shape[1:]), values.dtype)
    whole[: len(values)] = values[:length]
    return whole


def _check_lines_up(name: str, values: NDArray[Any], placeholders: Ints) -> None:
    """A model would take the marks of a padded prompt as they are, and compute something else."""
    marked = np.flatnonzero(values)
    if values.ndim == 1 and len(marked) == len(placeholders) and (marked != placeholders).any():
        first = (marked != placeholders).argmax()
        raise ValueError(
            f"media[{name!r}] marks media from position {marked[first]}, but their placeholders in "
            f"input_tokens begin at {placeholders[first]}. Pad or cut neither, or both alike"
        )


def _copied(entries: Mapping[str, Any], dtype: torch.dtype | None) -> MediaContent:
    values = {name: _on_the_host(name, value, dtype) for name, value in entries.items()}
    whole, form, sizes = hashlib.sha256(), hashlib.sha256(), []
    for name, value in values.items():
        for leaf in leaves_of(value):
            if isinstance(leaf, torch.Tensor):
                sizes.append((name, str(leaf.dtype), *leaf.shape))
                data = leaf.reshape(-1).view(torch.uint8).numpy().data
            else:
                sizes.append((name, type(leaf).__name__))
                data = memoryview(repr(leaf).encode())
            form.update(repr(sizes[-1]).encode())
            is_signal = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
            (whole if is_signal else form).update(data)
    whole.update(form.digest())
    return MediaContent(values, tuple(sizes), form.digest(), whole.digest())


def _on_the_host(name: str, value: Any, dtype: torch.dtype | None) -> Any:
    """What the processor would have returned with `return_tensors="pt"`, in NumPy's memory, which
    no budget counts. A list of tensors that differ in shape stays a list."""
    if isinstance(value, numbers.Number):
        return value
    if isinstance(value, list | tuple) and isinstance(_innermost(value), torch.Tensor | np.ndarray):
        parts = [_on_the_host(name, part, dtype) for part in value]
        if not all(torch.is_tensor(part) and _are_alike(part, parts[0]) for part in parts):
            return parts
        return torch.stack(
            parts, out=untracked_empty((len(parts), *parts[0].shape), parts[0].dtype)
        )
    tensor = value if isinstance(value, torch.Tensor) else _as_tensor(name, value)
    if tensor.requires_grad:
        raise ValueError(f"media[{name!r}] requires a gradient, and would get none. Detach it")
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"media[{name!r}] must be an ordinary tensor")
    if tensor.numel() * tensor.itemsize > _MAX_BYTES:
        raise ValueError(f"media[{name!r}] has more than {_MAX_BYTES // 2**30} GiB")
    if not tensor.numel():
        raise ValueError(f"media[{name!r}] is empty. Leave it out for a request without it")
    kept_as = dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
    return untracked_empty(tensor.shape, kept_as).copy_(tensor)


def _are_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype)


def _as_tensor(name: str, value: object) -> torch.Tensor:
    """NumPy would also take Pillow's images, for their raw pixels."""
    is_numeric = isinstance(_innermost(value), numbers.Number | np.ndarray | np.generic | list)
    try:
        array = np.asarray(value) if is_numeric else None
    except ValueError:  # its rows differ in length
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise TypeError(
            f"media[{name!r}] must be a tensor; found {type(_innermost(value)).__name__}. Pass "
            'the output of the model\'s processor, with return_tensors="pt"'
        )
    return torch.from_numpy(array.astype(np.float32 if array.dtype == np.float64 else array.dtype))


def _innermost(value: object) -> object:
    """The first value in nested lists."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value
