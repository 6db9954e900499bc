"""Answers the forwards of one wave's `generate`, with less work and the same logits.

`generate` calls the model once on all the prompts, which is the *prefill*, and then once for each
new token. It is always given the logits of every row, so its random draws are the stock ones.

- In the prefill, each distinct prompt runs once, in chunks if need be. The cache's `reorder_cache`
  then copies its state to its rows. That is beam search's operation, which every kind of layer has.
- A row that has finished is taken out of the cache. It gets another row's logits, and `generate`
  replaces whatever it draws from them with padding.
- A prompt that has more rows in the next wave can be kept for it, as a copy of one row's state.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from trainer_rank.memory.free import release_cache_for
from trainer_rank.model.cache import appending_in_place, cache_in, drop_rows, states_of
from trainer_rank.requests import Ints
from trainer_rank.sampling.media import PromptMedia
from trainer_rank.sampling.prompts import PER_TOKEN, TOKEN_TYPES
from trainer_rank.utils.device import upload
from trainer_rank.utils.diverting import Diverted
from trainer_rank.utils.patching import Patch, patched

# The cache grows by this many tokens at a time, so that rows which end early never take the rest.
# On CUDA each new size needs new segments, so a wave that fills the card takes all at once.
_GROWTH_TOKENS = {"cpu": 32, "cuda": 1024}

# It makes one real call of the model, in place of the one that was diverted.
Forward = Callable[[Diverted], Any]


class KeptPrompt(NamedTuple):
    """What the prefill of one prompt gave, for a later wave."""

    number: int
    output: Any  # the model's, with the last token's logits and a cache of one row


class Forker:
    """One wave's `answer` and `on_step`, for `run_generate`.

    Args:
        forward: Runs the model.
        numbers: For each row, the number of its prompt.
        cuts: The columns at which the chunks begin. Any before the first are padding in every row.
        drops_rows: Whether finished rows leave the cache.
        length: The most columns that `generate` may reach, if the cache is to grow in place.
        earlier: One of these prompts, if the previous wave has kept it. It is used up.
        keep: The number of the prompt to leave in `kept`.
        tight_bytes: What the wave needs, if the device has too little to spare for fragments.
        media: Those of the call, if it has any.
        later: The numbers of the prompts that later waves compute.
    """

    def __init__(
        self,
        forward: Forward,
        numbers: Ints,
        cuts: Sequence[int],
        *,
        drops_rows: bool = False,
        length: int | None = None,
        earlier: KeptPrompt | None = None,
        keep: int | None = None,
        tight_bytes: int = 0,
        media: PromptMedia | None = None,
        later: Collection[int] = (),
    ) -> None:
        self._media, self._later = media, later
        self._forward, self._numbers, self._cuts = forward, numbers, cuts
        self._drops_rows, self._length, self._tight_bytes = drops_rows, length, tight_bytes
        self._keep, self.kept = keep, earlier
        self.steps = 0  # the calls that have been answered, each of which gave a token
        self._finished = np.zeros(len(numbers), bool)
        self._in_cache = np.arange(len(numbers))
        # On the device, once a row has left: the cache's rows, and each row's place among them.
        self._live_rows: torch.Tensor | None = None
        self._places: torch.Tensor | None = None

    def answer(self, call: Diverted) -> Any:
        self.steps += 1
        return self._prefill(call) if self.steps == 1 else self._decode(call)

    def on_step(self, done: torch.Tensor) -> None:
        if self._drops_rows:  # `generate` is about to wait for these flags too
            self._finished |= done.cpu().numpy()

    def _prefill(self, call: Diverted) -> Any:
        rows, device = len(call.kwargs["input_ids"]), call.kwargs["input_ids"].device
        numbers = self._numbers.repeat(rows // len(self._numbers))  # each beam is a row here
        earlier, self.kept = self.kept, None
        distinct, first_rows = np.unique(numbers, return_index=True)
        if earlier is not None:
            is_new = distinct != earlier.number
            distinct, first_rows = distinct[is_new], first_rows[is_new]

        output: Any = None
        if len(distinct):
            inputs = _of_rows(call.kwargs, upload(first_rows, device))
            output = self._in_chunks(call._replace(kwargs=inputs), distinct)
            output["logits"] = output.logits[:, -1:].clone()
        if earlier is not None:
            output = earlier.output if output is None else _append(output, earlier.output)
            distinct = np.append(distinct, earlier.number)
            del earlier

        release_cache_for(device, self._tight_bytes)
        place_of = {number: place for place, number in enumerate(distinct.tolist())}
        if self._keep is not None:
            kept = _copy_without_tensors(output)
            _select(kept, np.array([place_of[self._keep]]))
            self.kept = KeptPrompt(self._keep, kept)
        with patched(self._in_place(output)):
            _select(output, np.array([place_of[number] for number in numbers.tolist()]))
        return output

    def _in_chunks(self, call: Diverted, numbers: Ints) -> Any:
        """Computes these distinct prompts, and returns the output of their last chunk."""
        width, device = call.kwargs["input_ids"].shape[1], call.kwargs["input_ids"].device
        media, from_start = self._media, ["attention_mask"]
        encodings = {} if media is None else media.encode(numbers, self._later)
        if media is not None and media.is_two_way:  # the masks look up each key's type
            from_start += TOKEN_TYPES
        for begin, end in pairwise([*self._cuts, width]):
            output = None  # its logits are not wanted
            chunk = _of_columns(call.kwargs, from_start, self._cuts[0], begin, end)
            release_cache_for(device, self._tight_bytes)
            swaps = [] if media is None else media.patches(numbers, encodings, begin, end)
            with patched([*self._in_place(call.kwargs, width), *swaps]):
                output = self._forward(call._replace(kwargs=chunk))
        return output

    def _decode(self, call: Diverted) -> Any:
        inputs, device = call.kwargs, call.kwargs["input_ids"].device
        stays = ~self._finished[self._in_cache]
        if stays.any() and not stays.all():
            self._in_cache = self._in_cache[drop_rows(cache_in(inputs), stays, device)]
            places = np.zeros(len(self._finished), np.int64)
            places[self._in_cache] = np.arange(len(self._in_cache))
            self._live_rows, self._places = upload(self._in_cache, device), upload(places, device)
        if self._live_rows is not None:
            inputs = _of_rows(inputs, self._live_rows)
        if self._cuts[0] and inputs.get("attention_mask") is not None:
            inputs = inputs | {"attention_mask": inputs["attention_mask"][:, self._cuts[0] :]}
        with patched(self._in_place(inputs)):
            output = self._forward(call._replace(kwargs=inputs))
        if self._places is not None:
            output["logits"] = output.logits[self._places]
        return output

    def _in_place(self, values: Mapping[str, Any], columns: int | None = None) -> list[Patch]:
        """Patches that let the cache among `values` grow in place, up to so many columns or to the
        last. `generate` never computes its last token."""
        if self._length is None:
            return []
        columns = columns or self._length - 1
        device = next(value.device for value in values.values() if torch.is_tensor(value))
        capacity = partial(self._capacity, device, columns - self._cuts[0])
        return appending_in_place(cache_in(values), capacity)

    def _capacity(self, device: torch.device, most: int, wanted: int, token_bytes: int) -> int:
        if device.type == "cpu" or not self._tight_bytes:
            return min(most, wanted + _GROWTH_TOKENS[device.type])
        release_cache_for(device, most * token_bytes)
        return most


def _of_rows(inputs: Mapping[str, Any], rows: torch.Tensor) -> dict[str, Any]:
    return {
        name: value.index_select(-2, rows) if name in PER_TOKEN and value is not None else value
        for name, value in inputs.items()
    }


def _of_columns(
    inputs: Mapping[str, Any], from_start: Collection[str], start: int, begin: int, end: int
) -> dict[str, Any]:
    """One chunk's inputs. Those `from_start` also cover the cache, which begins at `start`."""
    chunk = dict(inputs)
    for name in PER_TOKEN:
        if inputs.get(name) is not None:
            first = start if name in from_start else begin
            chunk[name] = inputs[name][..., first:end].contiguous()
    return chunk


def _select(output: Any, rows: Ints) -> None:
    """Replaces the rows of a model's output with these ones, one layer at a time."""
    indices = upload(rows, output.logits.device)
    cache_in(output).reorder_cache(indices)
    output["logits"] = output.logits[indices]


def _append(output: Any, other: Any) -> Any:
    """Adds the rows of `other` to `output`, for prompts of one width."""
    pairs = zip(states_of(cache_in(output)), states_of(cache_in(other)), strict=True)
    for (space, name), (other_space, other_name) in pairs:
        space[name] = torch.cat([space[name], other_space[other_name]])
    output["logits"] = torch.cat([output.logits, other.logits])
    return output


def _copy_without_tensors(output: Any) -> Any:
    """A copy that shares its rows with `output`, until `_select` gives it its own."""
    shared = [output.logits, *(space[name] for space, name in states_of(cache_in(output)))]
    return type(output)(**copy.deepcopy(dict(output), {id(tensor): tensor for tensor in shared}))
