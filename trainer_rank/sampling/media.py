"""The images, video and audio of a call's prompts.

`generate` is given none of them, so it encodes nothing and copies nothing for each row. It gets
only the positions that they come to, and each prompt is then prefilled as if it were text:

- Before a wave's prefill, its distinct media are encoded. Features that a later wave needs too wait
  on the host, and the others are freed before the first token is decoded.
- In each chunk, a prompt's own front end makes the rows that have placeholders, and those are
  swapped in at the language model (`model/media/packing.py`).

FSDP2's ranks reach their prefills at different times. They therefore encode all their media ahead,
in one pass that they make together.
"""

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from trainer_rank.cost.media_memory import MediaMemory
from trainer_rank.execution.encoding import Encodings
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.media.encoding import Encoding
from trainer_rank.model.media.packing import Run, patches_for_runs
from trainer_rank.planning.plan import EncoderPlan, requests_to_encode
from trainer_rank.requests import Ints, Request
from trainer_rank.utils.device import untracked_empty
from trainer_rank.utils.patching import Patch


class _Bytes(NamedTuple):
    """What the media of one prompt take."""

    features: int
    encoder: int  # the peak while they are encoded, above the features
    front_end: int
    row: int  # for each token that the language model is given


@dataclass(frozen=True, eq=False)
class PromptMedia:
    """The media of one call.

    Attributes:
        requests: The prompts that have media, by their number and without their padding.
        width: The columns of the prompts with their padding.
        divisible: The towers that may be called for one image at a time.
        ahead: The encodings on the host, if all have been made before the first wave.
    """

    model: CausalLM
    requests: Mapping[int, Request]
    width: int
    memory: MediaMemory
    divisible: Set[nn.Module]
    ahead: Mapping[tuple[str, bool, bytes], Encoding] = field(default_factory=dict)
    _on_the_host: dict[tuple[str, bool, bytes], Encoding] = field(default_factory=dict, init=False)

    @cached_property
    def is_two_way(self) -> bool:
        """Whether any of them has rows that see later ones."""
        return any(self.memory.size(request).is_two_way for request in self.requests.values())

    def shortest_of_each_kind(self) -> dict[object, Request]:
        """For each set of entries among the prompts, the one whose media end soonest."""
        found: dict[object, Request] = {}
        ends = [(r.media.placeholders[-1], n) for n, r in self.requests.items() if r.media]
        for request in (self.requests[number] for _, number in sorted(ends)):
            assert request.media is not None
            found.setdefault(request.media.content.kind, request)
        return found

    def encoded_ahead(self) -> "PromptMedia":
        """A copy that runs no encoder. Under FSDP2 all ranks must call it, with media or none."""
        ahead = {}
        with self.model.whole_encoders():
            for request in requests_to_encode(self.requests.values()):
                encodings = Encodings(self.model, [request], EncoderPlan.KEPT, self.divisible, None)
                ahead[request.encoding_key] = encodings.of(request).with_features(_to_the_host)
                del encodings
        torch.clear_autocast_cache()
        return replace(self, ahead=ahead)

    def ahead_bytes(self) -> int:
        """The peak of `encoded_ahead`."""
        each = [[request] for request in self.requests.values()] or [[]]
        return max(self.memory.encoders(one, EncoderPlan.KEPT).forward for one in each)

    def encode(self, numbers: Ints, later: Collection[int]) -> dict[int, Encoding]:
        """The encoding of each of these prompts that has media. `later` are those that will still
        be asked for."""
        requests = {number: self.requests[number] for number in self._having(numbers)}
        wanted_later = {self.requests[n].encoding_key for n in later if n in self.requests}
        self._on_the_host.update(self.ahead)
        new = [r for r in requests.values() if r.encoding_key not in self._on_the_host]
        torch.clear_autocast_cache()  # the encoders' casts and the language model's never add up
        encodings = Encodings(self.model, new, EncoderPlan.KEPT, self.divisible, None)
        torch.clear_autocast_cache()

        found = {r.encoding_key: encodings.of(r) for r in new}
        for key in {request.encoding_key for request in requests.values()} - found.keys():
            found[key] = self._on_the_host[key].with_features(self._to_the_device)
        for key in self._on_the_host.keys() - wanted_later:
            del self._on_the_host[key]
        for key in (found.keys() & wanted_later) - self._on_the_host.keys():
            self._on_the_host[key] = found[key].with_features(_to_the_host)
        return {number: found[request.encoding_key] for number, request in requests.items()}

    def patches(
        self, numbers: Ints, encodings: Mapping[int, Encoding], begin: int, end: int
    ) -> list[Patch]:
        """The patches for one forward, of these prompts' columns from `begin` up to `end`."""
        runs = []
        for number in numbers.tolist():
            run = Run(0)
            if (request := self.requests.get(number)) is not None:
                padding = self.width - len(request.tokens)
                first = min(end, max(begin, padding))
                reach = self._reach[number]
                if first - padding < reach.stop and end - padding > reach.start:
                    run = Run(end - first, first - padding, request.media, encodings[number])
            runs += [part for part in (Run(end - begin - run.rows), run) if part.rows]
        if all(run.media is None for run in runs):
            return []
        return patches_for_runs(self.model, runs, len(numbers))

    def possible_cuts(self, numbers: Ints, start: int) -> Ints:
        """The columns from `start` to the end that lie inside no two-way image of these prompts."""
        is_inside = np.zeros(self.width + 1, bool)
        for number in self._having(numbers):
            is_inside |= self._inside_images[number]
        return start + np.flatnonzero(~is_inside[start:])

    def prefill_bytes(
        self, numbers: Ints, chunk: int, text_bytes: int, before_bytes: int, cache_bytes: int
    ) -> int:
        """The peak of the prefill of these distinct prompts, `chunk` columns at a time.

        Args:
            text_bytes: What it would be without any media.
            before_bytes: What the wave holds before it.
            cache_bytes: What the wave holds between two chunks.
        """
        costs = {number: self._bytes[number] for number in self._having(numbers)}
        if not costs:
            return text_bytes
        features = {self.requests[n].encoding_key: cost.features for n, cost in costs.items()}
        most = _Bytes(*map(max, zip(*costs.values(), strict=True)))
        # The rows exist as text, in the runs' parts, and joined. Two of those last.
        rows_bytes = len(numbers) * chunk * most.row
        return sum(features.values()) + max(
            before_bytes + most.encoder,
            cache_bytes + most.front_end + 3 * rows_bytes,
            text_bytes + rows_bytes,
        )

    def measure(self) -> None:
        """Runs any probes of the encoders that are due."""
        _ = self._bytes

    @cached_property
    def _bytes(self) -> dict[int, _Bytes]:
        costs = {}
        for number, request in self.requests.items():
            size = self.memory.size(request)
            encoder = self.memory.encoders([request], EncoderPlan.KEPT)
            costs[number] = _Bytes(
                size.feature_bytes,
                0 if self.ahead else encoder.forward - size.feature_bytes,
                self.memory.front_end_bytes(request),
                size.row_bytes,
            )
        return costs

    @cached_property
    def _reach(self) -> dict[int, range]:
        """For each prompt, the positions whose rows its media may change. The token on either side
        of the placeholders may be a marker that gets a feature too."""
        return {
            number: range(max(0, media.placeholders[0] - 1), len(media.up_to_its_end().tokens))
            for number, request in self.requests.items()
            if (media := request.media) is not None
        }

    @cached_property
    def _inside_images(self) -> dict[int, NDArray[np.bool_]]:
        """For each prompt, whether a cut before each column would divide a two-way image."""
        found = {number: np.zeros(self.width + 1, bool) for number in self.requests}
        for number, request in self.requests.items():
            assert request.media is not None
            padding = self.width - len(request.tokens)
            for block in request.media.blocks if self.memory.size(request).is_two_way else ():
                found[number][padding + block.start + 1 : padding + block.stop] = True
        return found

    def _having(self, numbers: Ints) -> list[int]:
        return [number for number in numbers.tolist() if number in self.requests]

    def _to_the_device(self, feature: torch.Tensor) -> torch.Tensor:
        return feature.to(self.model.device, copy=True, non_blocking=True)


def _to_the_host(feature: torch.Tensor) -> torch.Tensor:
    return untracked_empty(feature.shape, feature.dtype).copy_(feature)
