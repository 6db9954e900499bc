"""Divides a call's rows into the fewest waves that fit.

On a GPU, decoding is bound by the host, so a wave takes as long with few rows as with many. Fewer
waves therefore come before all else, even before computing each prompt only once.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainer_rank.planning.plan import with_margin
from trainer_rank.requests import Ints
from trainer_rank.sampling.media import PromptMedia
from trainer_rank.sampling.memory import INPUT_BYTES_PER_TOKEN, WaveMemory

_SMALLEST_CHUNK = 1  # columns, which are rounded up to the fewest that the model allows


class Abilities(NamedTuple):
    """What may be done with a model's cache, without changing its logits."""

    forks: bool = False  # rows may be copied and dropped
    chunks: bool = False  # a prompt may be computed in several forwards
    # The padding that a wave's rows have in common may be left out, and caches may be joined.
    rearranges: bool = False


class Wave(NamedTuple):
    """The rows of one `generate`."""

    rows: Ints  # in ascending order
    cuts: list[int]  # the columns at which its chunks begin
    keep: int | None  # the prompt whose state it leaves for the next wave
    peak_bytes: int

    @property
    def required_bytes(self) -> int:
        return with_margin(self.peak_bytes)


@dataclass(frozen=True)
class WavePlanner:
    """`numbers` and `padding` are those of `Prompts`, and `aim_bytes` is for each wave."""

    memory: WaveMemory
    abilities: Abilities
    numbers: Ints
    padding: Ints
    width: int
    length: int
    # The columns of the longest forward without chunks. Some models begin again past a length.
    longest_forward: int
    media: PromptMedia | None = None

    def whole(self, rows: Ints, aim_bytes: int) -> Wave:
        """All these rows as one wave, whether or not that fits."""
        wave = self._wave(rows, 0, None, aim_bytes)
        if wave.required_bytes <= aim_bytes:
            return wave
        return self._wave(rows, self._common_padding(rows), None, aim_bytes)

    def longest_row(self, rows: Ints) -> Wave:
        """The row that needs the most, as a wave of its own that is as small as it can be."""
        chosen = [self.padding[rows].argmin()]
        if self.media is not None:  # a shorter prompt may have larger media
            chosen = list(np.unique(self.numbers[rows], return_index=True)[1])

        def least_bytes(row: Ints) -> int:
            return self._peak_bytes(row, self._common_padding(row), _SMALLEST_CHUNK, keeps=False)

        row = max(rows[chosen, None], key=least_bytes)
        return self._wave(row, self._common_padding(row), None, aim_bytes=0)

    def waves(self, rows: Ints, aim_bytes: int) -> list[Wave]:
        """A wave is over the aim only if it has one row, which is then as small as it can be."""
        # The longest prompts come first, and equal prompts lie together.
        queue = rows[np.lexsort((self.numbers[rows], self.padding[rows]))]
        plans = [self._fill(queue, aim_bytes, whole_groups=False, keeps=False)]
        if self.abilities.forks and len(np.unique(self.numbers[rows])) < len(rows):
            keeps = self.abilities.rearranges
            plans.insert(0, self._fill(queue, aim_bytes, whole_groups=True, keeps=keeps))
            if keeps:
                plans.insert(1, self._fill(queue, aim_bytes, whole_groups=False, keeps=True))

        def cost(plan: list[Wave]) -> tuple[int, int]:
            return sum(max(0, wave.required_bytes - aim_bytes) for wave in plan), len(plan)

        return min(plans, key=cost)

    def _fill(self, queue: Ints, aim_bytes: int, *, whole_groups: bool, keeps: bool) -> list[Wave]:
        """Gives each wave in turn as many rows as fit.

        With `whole_groups`, a wave ends between two prompts if it has more than one. With `keeps`,
        one that ends inside a prompt's rows leaves room to keep that prompt.
        """
        waves: list[Wave] = []
        while len(queue):
            continues = bool(waves) and waves[-1].keep is not None
            start = waves[-1].cuts[0] if continues else self._common_padding(queue)
            waves.append(self._front(queue, start, aim_bytes, whole_groups, keeps))
            queue = queue[len(waves[-1].rows) :]
        return waves

    def _front(
        self, queue: Ints, start: int, aim_bytes: int, whole_groups: bool, keeps: bool
    ) -> Wave:
        numbers = self.numbers[queue]

        def divides_a_group(count: int) -> bool:
            return count < len(queue) and bool(numbers[count] == numbers[count - 1])

        def least_bytes(count: int, keeps: bool = False) -> int:
            return with_margin(self._peak_bytes(queue[:count], start, _SMALLEST_CHUNK, keeps))

        most = 1  # doubled first, so that the search for a small wave in a long queue is short
        while most < len(queue) and least_bytes(most) <= aim_bytes:
            most = min(2 * most, len(queue))
        count = max(1, bisect_right(range(1, most + 1), aim_bytes, key=least_bytes))
        if whole_groups and divides_a_group(count):
            count = int(np.argmax(numbers == numbers[count - 1])) or count
        while count > 1 and keeps and divides_a_group(count):
            if least_bytes(count, keeps=True) <= aim_bytes:
                break
            count -= 1
        keep = int(numbers[count]) if keeps and divides_a_group(count) else None
        return self._wave(np.sort(queue[:count]), start, keep, aim_bytes)

    def _wave(self, rows: Ints, start: int, keep: int | None, aim_bytes: int) -> Wave:
        """These rows, with the fewest chunks that fit."""
        columns, keeps = self.width - start, keep is not None

        def required_bytes(chunk: int) -> int:
            return with_margin(self._peak_bytes(rows, start, chunk, keeps))

        # Smaller chunks gain nothing once decoding sets the peak.
        most_bytes = max(aim_bytes, required_bytes(_SMALLEST_CHUNK))
        longest = bisect_right(range(1, columns + 1), most_bytes, key=required_bytes)
        cuts = self._cuts(rows, start, max(longest, self.memory.fewest_chunk_columns))
        chunk = int(np.diff([*cuts, self.width]).max())
        return Wave(rows, cuts, keep, self._peak_bytes(rows, start, chunk, keeps))

    def _cuts(self, rows: Ints, start: int, longest: int) -> list[int]:
        """The chunks are equal, unless they have to end between two-way images."""
        columns, possible = self.width - start, self._possible_cuts(rows, start)
        if possible is None:
            count = -(-columns // longest)
            return [start + columns * index // count for index in range(count)]
        cuts = [start]
        while cuts[-1] + longest < self.width:
            cuts.append(int(possible[possible <= cuts[-1] + longest][-1]))
        return cuts

    def _possible_cuts(self, rows: Ints, start: int) -> Ints | None:
        """It is None if a chunk may begin anywhere."""
        if self.media is None or not self.media.is_two_way:
            return None
        return self.media.possible_cuts(np.unique(self.numbers[rows]), start)

    def _peak_bytes(self, rows: Ints, start: int, chunk: int, keeps: bool) -> int:
        memory, width, length = self.memory, self.width - start, self.length - start
        numbers = np.unique(self.numbers[rows])
        prompts = len(numbers) if self.abilities.forks else len(rows)
        if (possible := self._possible_cuts(rows, start)) is not None:
            chunk = max(chunk, int(np.diff(possible).max()))
        if self.abilities.chunks:
            chunk, keys = min(width, max(chunk, memory.fewest_chunk_columns)), width
        else:
            chunk = keys = self.longest_forward - start
        prefill_bytes = memory.prefill_bytes(len(rows), prompts, chunk, keys, length)
        if self.media is not None:
            inputs_bytes = len(rows) * width * INPUT_BYTES_PER_TOKEN
            # While the media are encoded, there may be a prompt that the previous wave has kept.
            held = (inputs_bytes + memory.cache_bytes(count, width) for count in (1, prompts))
            prefill_bytes = self.media.prefill_bytes(numbers, chunk, prefill_bytes, *held)
        kept_bytes = memory.cache_bytes(1, width) if keeps else 0
        decode_bytes = memory.decode_bytes(len(rows), width, length) + kept_bytes
        # `generate` itself keeps the columns that the forwards leave out.
        return max(prefill_bytes, decode_bytes) + len(rows) * start * INPUT_BYTES_PER_TOKEN

    def _common_padding(self, rows: Ints) -> int:
        return int(self.padding[rows].min()) if self.abilities.rearranges else 0
