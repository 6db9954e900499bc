"""Decides what a call's waves may take, and refuses the call if even the smallest cannot fit."""

from bisect import bisect_right
from dataclasses import replace

import numpy as np

from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.loop.budget import Budget, shared_room_bytes
from trainer_rank.memory.free import fragmentation
from trainer_rank.requests import Ints
from trainer_rank.sampling.prompts import Prompts
from trainer_rank.sampling.waves import Wave, WavePlanner
from trainer_rank.utils.sizes import format_bytes

_ID_BYTES, _SCORE_BYTES = 8, 4


class WaveAdmission:
    """Gives the waves for a call's rows. They keep to every aim if they can, and only the limit
    refuses them.

    Attributes:
        length: The columns that each row has room for. That is the call's `max_length`, unless not
            even one row could reach it. A row may still end sooner, so it then gets all the room
            there is, and is refused only if it outgrows that.
    """

    def __init__(
        self, prompts: Prompts, planner: WavePlanner, budget: Budget, vocabulary: int
    ) -> None:
        self._prompts, self._planner, self._budget = prompts, planner, budget
        self._vocabulary = vocabulary
        self.length = self._length_that_fits()

    def waves(self, rows: Ints, aim_bytes: int | None = None) -> list[Wave]:
        """`aim_bytes` is one more aim, besides the allocator's and those of other calls."""
        planner, limit_bytes = (
            replace(self._planner, length=self.length),
            self._budget.limit_bytes(),
        )
        allocators_aim = fragmentation(self._budget.device).aim_bytes(0, split=False)
        aims = (limit_bytes, aim_bytes, shared_room_bytes(self._budget), allocators_aim)
        aim_bytes = int(min(aim for aim in aims if aim is not None) / planner.memory.correction)

        whole, is_all = planner.whole(rows, aim_bytes), len(rows) == self._prompts.count
        if is_all and whole.required_bytes <= aim_bytes:
            return [whole]
        smallest, beside_bytes = whole, 0
        if self._prompts.count > 1 and "streamer" not in self._prompts.given:
            smallest, beside_bytes = planner.longest_row(rows), self._bytes_beside(self.length)
            if smallest.required_bytes + beside_bytes <= limit_bytes:
                return planner.waves(rows, aim_bytes - beside_bytes)
        if is_all and whole.required_bytes <= limit_bytes:
            return [whole]
        raise self._refusal(smallest, beside_bytes, limit_bytes)

    def outgrown(self, wave: Wave, limit_bytes: int) -> TrainerRankMemoryError:
        """The error for a wave that has reached `length`, and has a row that goes on."""
        row = self._planner.longest_row(wave.rows)
        return self._refusal(row, self._bytes_beside(self._planner.length), limit_bytes)

    def _length_that_fits(self) -> int:
        planner, limit_bytes = self._planner, self._budget.limit_bytes()
        rows = np.arange(self._prompts.count)

        def required_bytes(length: int) -> int:
            row = replace(planner, length=length).longest_row(rows)
            return row.required_bytes + self._bytes_beside(length)

        may_end_sooner = planner.abilities.forks and self._prompts.rows_can_end
        if not may_end_sooner or required_bytes(planner.length) <= limit_bytes:
            return planner.length
        if planner.whole(rows, limit_bytes).required_bytes <= limit_bytes:
            return planner.length
        lengths = range(planner.width + 1, planner.length)
        fitting = bisect_right(lengths, limit_bytes, key=required_bytes)
        return lengths[fitting - 1] if fitting else planner.length

    def _bytes_beside(self, length: int) -> int:
        """What only a call of several waves needs: their results, and a copy that joins them."""
        prompts = self._prompts
        rows: int = prompts.count * prompts.config.num_beams
        nbytes = rows * length * _ID_BYTES
        if prompts.users_processors:  # which are given the whole batch's scores, and return them
            nbytes += rows * self._vocabulary * _SCORE_BYTES
        scores_bytes = self._planner.memory.collected_bytes(prompts.count, length - prompts.width)
        return 2 * nbytes + scores_bytes

    def _refusal(self, wave: Wave, beside_bytes: int, limit_bytes: int) -> TrainerRankMemoryError:
        what = "one row" if len(wave.rows) == 1 else f"{len(wave.rows)} rows for a streamer"
        needs = format_bytes(wave.required_bytes)
        cure = "lower max_new_tokens, or shorten the prompts"
        if self._planner.media is not None:
            cure = "lower max_new_tokens, shorten the prompts, or make their media smaller"
        if wave.required_bytes <= limit_bytes:
            needs += (
                f", beside {format_bytes(beside_bytes)} for all the rows' results and for the "
                "scores that any logits processor of yours is given"
            )
            cure = "or pass fewer rows in each call"
        more = "Raise memory_budget" if self._budget.is_the_limit() else "Free memory on the device"
        width = self._prompts.width
        return TrainerRankMemoryError(
            f"Sampling {what} of {width - wave.cuts[0]:,} tokens and up to "
            f"{self._planner.length - width:,} new ones needs {needs}, and "
            f"{format_bytes(limit_bytes)} is available.",
            predicted_peak_bytes=wave.required_bytes + beside_bytes,
            usable_limit_bytes=limit_bytes,
            suggestion=f"{more}, {cure}.",
        )
