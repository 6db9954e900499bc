"""The update on one batch, or on several that run together, while TRL's steps go through them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.integrations.core import MeasuredLoop
from trainer_rank.integrations.trl.calls import ModelCall, answer_from
from trainer_rank.integrations.trl.lookahead import Lookahead, Outlook
from trainer_rank.integrations.trl.rehearsal import Foreseen, Rehearsal, StandIn
from trainer_rank.integrations.trl.shared_forward import SharedForward, changed_its_ways
from trainer_rank.sharding.wrappers import unwrap
from trainer_rank.utils.diverting import Diverted
from trainer_rank.utils.precision import no_autocast

if TYPE_CHECKING:
    from trainer_rank.integrations.trl.base import TrlTrainer


class Update:
    """Answers the losses' calls with gradients, and takes their backwards.

    1. When the first batch's loss begins, `look_ahead` rehearses it and any that can join it. The
       calls without gradients of all those run then, so that they have the whole budget.
    2. Its call of the policy starts the `SharedForward`, which has the answers for all the batches.
    3. A call that was not rehearsed runs when it is made, in what the others have left.
    4. The batches' losses wait for one backward, which is the last batch's.
    5. `finish` mends what was run early, and tells the `Lookahead` how the loss has behaved.

    Args:
        batches: The step's batches that have not run, as the data loader gave them.
    """

    def __init__(
        self,
        trainer: "TrlTrainer",
        lookahead: Lookahead,
        loop: MeasuredLoop,
        batches: Sequence[Any],
        num_items_in_batch: Tensor | int | None,
    ) -> None:
        self._trainer, self._lookahead, self._loop = trainer, lookahead, loop
        self._batches, self._num_items_in_batch = batches, num_items_in_batch
        self._stock_backward = stock = trainer.accelerator.backward
        self._scaled_backward = lambda loss, **options: stock(loss / loop.divisor, **options)
        self._outlook, self._has_looked = Outlook([], None), False
        self._shared: SharedForward | None = None
        self._index = 0  # of the batch whose loss is under way
        self._awaited: list[Foreseen] = []  # the calls that it has not yet made
        self._losses: list[Tensor] = []  # of the earlier ones

    def look_ahead(self, inputs: Mapping[str, Any] | None = None) -> None:
        """Every rank must call this, and only the first call counts. `inputs` are the first batch
        as TRL's loss gets it, which a subclass may have edited."""
        if self._has_looked:
            return
        trainer, lookahead, self._has_looked = self._trainer, self._lookahead, True
        batches = lookahead.expected_batches(trainer, self._batches, inputs)
        stand_in = StandIn(trainer, self._loop.role.model, self._num_items_in_batch)
        with closing(stand_in), no_autocast(self._loop.device):
            self._outlook = lookahead.plan(trainer, self._loop, batches, stand_in)
            rehearsals = self._outlook.rehearsals
            if rehearsals:
                self._awaited = [rehearsals[0].update]
                # A subclass may change a model in any of its code that has still to run.
                has_run = set() if inputs is None else {"compute_loss", "_compute_loss"}
                if rehearsals[0].others and stand_in.skipped <= has_run:
                    self._run_other_calls(rehearsals, partial(stand_in.run, batches[0]))
                    self._awaited += rehearsals[0].others

    def foreseen(self, diverted: Diverted, *, by_trl: bool) -> Foreseen | None:
        """The rehearsed call that this is. A subclass may have changed a model for a call of its
        own, so one without gradients must be made `by_trl`."""
        for awaited in self._awaited:
            is_safe = awaited.adapter is None or by_trl or not self._lookahead.has_users_code
            if is_safe and awaited.is_made_by(diverted):
                self._awaited.remove(awaited)
                return awaited
        return None

    def answer(self, call: ModelCall) -> Any:
        """Answers a call with gradients. The loop then waits for TRL's backward."""
        loop, rehearsals = self._loop, self._outlook.rehearsals
        is_foreseen = bool(rehearsals) and call is rehearsals[self._index].update.call
        is_foreseen &= self._shared is not None or not loop.has_begun
        if not loop.has_begun:
            is_foreseen = not loop.role.rank.reduce(torch.tensor(int(not is_foreseen)))
        if not is_foreseen:
            self._lookahead.calls_are_known = False
            with self._trainer._running_calls(loop.role, [call]):
                if loop.has_begun:
                    return call.answer(loop.role.rank.forward(call.requests))
                self._leave_later_batches()
                return call.answer(next(loop.begin([call.requests])).outputs[0])
        if self._lookahead.finds_changed_models(self._trainer) and self._index:
            raise changed_its_ways("changes a model between the batches of a step")
        if self._shared is None:
            self._shared = self._run_policy()
            if self._count > 1 or (self._lookahead.is_watching and len(self._batches) > 1):
                self._lookahead.note_the_models(self._trainer)
        return self._shared.answer(self._index)

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Stands in for the accelerator's."""
        if not self._loop.has_begun:
            self._trainer._warn_once(
                "The loss was computed without a call of the policy that has gradients. The step "
                "is the stock one: the batch size sets its memory, and memory_budget does not."
            )
            self._leave_later_batches()
            self._stock_backward(loss, **options)
            return
        if self._shared is not None and self._shared.was_differentiated:
            self._lookahead.calls_are_known = False
            if self._shared.has_early_backwards:
                raise changed_its_ways("runs a backward of its own")
        if self._index + 1 < self._count:
            self._losses.append(loss)
            return
        loss, self._losses = sum(self._losses, loss), []
        with self._trainer._running(unwrap(self._loop.role.model).module):
            self._scaled_backward(loss, **options)

    def next_batch(self) -> Any | None:
        """After a batch's step, the next one whose rows have run, if there is one."""
        if any(awaited.adapter is None for awaited in self._awaited):
            self._lookahead.calls_are_known = False
        if self._index + 1 == self._count:
            return None
        self._index += 1
        own = self._outlook.rehearsals[self._index]
        self._awaited = [own.update, *(other for other in own.others if other.answer is not None)]
        self._trainer.accelerator.sync_gradients = self._index + 1 == len(self._batches)
        return self._batches[self._index]

    def finish(self) -> None:
        lookahead, shared = self._lookahead, self._shared
        if shared is not None:
            if shared.has_early_backwards:
                call = self._outlook.rehearsals[0].update.call
                with self._trainer._running_calls(self._loop.role, [call]):
                    lookahead.gradients_are_known &= not shared.correct()
            if lookahead.is_watching:
                lookahead.gradients_are_known &= shared.is_as_rehearsed()
        if lookahead.failure is not None:  # the real loss has run, so the batch was not at fault
            self._trainer._warn_once(
                f"TRL's loss could not be rehearsed ({lookahead.failure}). So each batch runs "
                "alone, and one that does not fit is computed twice."
            )
        if self._trainer.accelerator.sync_gradients:
            lookahead.step_ended()

    @property
    def _count(self) -> int:
        return max(1, len(self._outlook.rehearsals))

    def _leave_later_batches(self) -> None:
        self._outlook = Outlook(self._outlook.rehearsals[:1], None)

    def _run_other_calls(self, rehearsals: Sequence[Rehearsal], run: Callable[..., object]) -> None:
        """Goes through the first batch's loss again, so that TRL sets each call's adapter. The
        same call of every other batch runs with it."""
        alike = zip(*(own.others for own in rehearsals), strict=True)
        update = rehearsals[0].update

        def answer(diverted: Diverted) -> Any:
            if update.is_made_by(diverted):
                return answer_from(update.call, update.call.blank())
            others = next(alike)
            answers = self._trainer._without_gradients(diverted.called, [o.call for o in others])
            for other, of_other in zip(others, answers, strict=True):
                other.answer = of_other
            return answers[0]

        run(answer)

    def _run_policy(self) -> SharedForward:
        rehearsals, units = self._outlook
        loop, sums = self._loop, self._loop.sums_gradients
        loop.sums_gradients = sums or self._count == len(self._batches) > 1
        try:
            with self._trainer._running_calls(loop.role, [own.update.call for own in rehearsals]):
                backward, is_watched = self._scaled_backward, self._lookahead.is_watching
                return SharedForward(rehearsals, units, loop, backward, is_watched=is_watched)
        except TrainerRankMemoryError:  # which every rank gets
            if units is not None or self._count == 1:
                raise
        # The outputs of all the batches do not fit at once.
        self._lookahead.may_join, loop.sums_gradients = False, sums
        self._leave_later_batches()
        return self._run_policy()
