"""Decides, by how a trainer's loss behaves, how far ahead of it the policy may run.

| The loss | Its rows |
|---|---|
| Treats rows or pairs apart | Those of all the step's batches are the items of one loop |
| Couples rows, and the batches have prompts in common | All the batches are one item |
| Couples rows otherwise | Each batch is one item, and runs when its loss asks for it |

Only TRL's own loss is rehearsed. So if a subclass has a part in the loss, its first step goes as
in the last line, and is watched. Later steps go as far ahead as that one would have allowed.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.distributed import ReduceOp

from trainer_rank.distributed.ddp import checksum
from trainer_rank.integrations.core import POLICY, MeasuredLoop
from trainer_rank.integrations.trl.calls import FusedCall, ModelCall
from trainer_rank.integrations.trl.rehearsal import Rehearsal, StandIn, are_equal
from trainer_rank.model.checks.users_code import fingerprint, has_users_forward
from trainer_rank.model.hf_internals import PREPARE_INPUTS
from trainer_rank.requests import IGNORE, Ints
from trainer_rank.utils.checking import attempt, describe_error

if TYPE_CHECKING:
    from trainer_rank.integrations.trl.base import TrlTrainer

# One item that does not fit has a second forward. So batches are joined into one only if that
# saves this share of their rows.
_WORTH_JOINING = 0.2
_PLAIN = (bool, int, float, str)

Batches = Sequence[Mapping[str, Any]]


class Outlook(NamedTuple):
    """How some batches are to run."""

    rehearsals: list[Rehearsal]  # one for each batch. Without any, one batch runs when it asks
    units: list[Ints] | None  # for each batch, every request's item. None means one item for all


class Lookahead:
    """What a trainer's steps have shown of its loss. The first three are never set again once the
    loss has proved them wrong.

    Attributes:
        calls_are_known: The loss makes the calls of its rehearsal.
        gradients_are_known: It also has the rehearsal's gradients.
        may_join: It takes each batch as it comes, and leaves the models alone between them.
        has_users_code: A subclass has a part in it.
        failure: Why TRL's own loss could not be rehearsed.
    """

    def __init__(self) -> None:
        self.calls_are_known = self.gradients_are_known = self.may_join = True
        self.has_users_code = False
        self.failure: str | None = None
        self._was_watched = False  # a whole step has been compared with its rehearsals
        self._models: Hashable | None = None  # their state at an earlier batch of the step
        self._step_apart: int | None = None  # one whose batches were not worth joining

    @property
    def is_watching(self) -> bool:
        return self.has_users_code and not self._was_watched

    def expected_batches(
        self, trainer: "TrlTrainer", batches: Sequence[Any], first: Mapping[str, Any] | None
    ) -> Batches:
        """What the loss will get for the data loader's `batches`, as far as that is known. `first`
        is what it has got for the first of them, which a subclass may have edited."""
        expected = attempt(lambda: trainer._prepared_batches(batches))
        if isinstance(expected, Exception):
            self.failure = describe_error(expected)
            return []
        if first is not None and not are_equal(first, expected[0]):
            self.may_join = False
            return [first]
        return expected

    def note_the_models(self, trainer: "TrlTrainer") -> None:
        if self.has_users_code and not trainer.is_fsdp_enabled:
            self._models = _state_of(trainer)

    def finds_changed_models(self, trainer: "TrlTrainer") -> bool:
        """Whether they differ from what was noted in this step."""
        if self._models is None or self._models == _state_of(trainer):
            return False
        self.may_join, self._models = False, None
        return True

    def step_ended(self) -> None:
        self._was_watched, self._models = self.has_users_code, None

    def plan(
        self, trainer: "TrlTrainer", loop: MeasuredLoop, batches: Batches, stand_in: StandIn
    ) -> Outlook:
        """The outlook for the first of the `batches`, and for those after it that can join it.

        Every rank must call this. They agree on how many batches that is.
        """
        found: Outlook | Exception = Outlook([], None)
        if self.calls_are_known and batches:
            found = attempt(lambda: self._rehearse(trainer, loop, batches, stand_in))
        if isinstance(found, Exception):
            if not stand_in.skipped:  # which may prepare the batch for TRL's loss
                self.failure = describe_error(found)
            self.calls_are_known, found = False, Outlook([], None)
        rehearsals, units = found
        as_one_item = len(rehearsals)
        if as_one_item > 1 and not _are_worth_joining(trainer, rehearsals):
            as_one_item = 1
        counts = torch.tensor([len(units or ()), as_one_item])
        apart, as_one_item = loop.role.rank.reduce(counts, ReduceOp.MIN).tolist()
        if (apart or as_one_item) < len(rehearsals):
            self._step_apart = trainer.state.global_step
        if units and apart:
            return Outlook(rehearsals[:apart], units[:apart])
        return Outlook(rehearsals[:as_one_item], None)

    def _rehearse(
        self, trainer: "TrlTrainer", loop: MeasuredLoop, batches: Batches, stand_in: StandIn
    ) -> Outlook:
        rehearsals = [stand_in.rehearse(batches[0])]
        if stand_in.skipped or trainer._is_overridden(PREPARE_INPUTS):
            self.has_users_code = True
        has_own_step = trainer._is_overridden("training_step")
        if self.is_watching or (self.has_users_code and has_own_step):
            return Outlook(rehearsals, None)
        if len(batches) > 1 and not has_own_step and self._can_join(trainer, loop):
            later = [stand_in.rehearse(batch, like=rehearsals[0]) for batch in batches[1:]]
            if all(_other_calls(other) == _other_calls(rehearsals[0]) for other in later):
                rehearsals += later
        return Outlook(rehearsals, self._units(rehearsals))

    def _can_join(self, trainer: "TrlTrainer", loop: MeasuredLoop) -> bool:
        """Batches cannot be joined if anyone may look at the gradient between them, or if each has
        noise of its own scale. Nor can they if a subclass might change what `_state_of` misses.
        """
        from transformers import TrainerCallback

        default = TrainerCallback.on_substep_end
        callbacks = map(type, trainer.callback_handler.callbacks)
        is_observed = any(getattr(c, "on_substep_end", default) is not default for c in callbacks)
        if is_observed or loop.has_hooks or trainer.neftune_noise_alpha is not None:
            return False
        if self.has_users_code and (
            trainer.is_fsdp_enabled or has_users_forward(_modules_of(trainer))
        ):
            return False
        return self.may_join and self._step_apart != trainer.state.global_step

    def _units(self, rehearsals: Sequence[Rehearsal]) -> list[Ints] | None:
        """The smallest items that the loss treats apart: requests, or else the pairs of rows that
        are half a batch apart."""
        if not self.gradients_are_known or any(own.operations is None for own in rehearsals):
            return None
        largest = max(rehearsals, key=lambda own: len(own.update.call.requests))
        for units_of in (_each_request, _pairs):
            if largest.keeps_apart(units_of(largest.update.call)):
                return [units_of(own.update.call) for own in rehearsals]
        return None


def _state_of(trainer: "TrlTrainer") -> Hashable:
    """Changes with the weights, the hooks or any plain setting of a trainer's models."""
    modules = _modules_of(trainer)
    configs = {id(config): config for m in modules if (config := vars(m).get("config"))}
    settings: list[object] = []
    for holder in (*modules, *configs.values()):
        for value in getattr(holder, "__dict__", {}).values():
            if type(value) in (dict, list):
                entries = value.values() if isinstance(value, dict) else value
                settings += [entry for entry in entries if type(entry) in _PLAIN]
            elif type(value) in _PLAIN:
                settings.append(value)
    tensors = [t for m in modules for t in (*m.parameters(False), *m.buffers(False))]
    trained = tuple(tensor.requires_grad for tensor in tensors)
    values = checksum({str(place): tensor for place, tensor in enumerate(tensors)})
    return tuple(settings), trained, values, fingerprint(modules)


def _modules_of(trainer: "TrlTrainer") -> list[nn.Module]:
    models = trainer.model, *trainer._other_models().values()
    return [module for model in models if model is not None for module in model.modules()]


def _each_request(call: ModelCall) -> Ints:
    return np.arange(len(call.requests))


def _pairs(call: ModelCall) -> Ints:
    return call.rows % max(1, call.height // 2)


def _other_calls(rehearsal: Rehearsal) -> list[tuple[nn.Module, str | None]]:
    return [(other.model, other.adapter) for other in rehearsal.others]


def _are_worth_joining(trainer: "TrlTrainer", rehearsals: Sequence[Rehearsal]) -> bool:
    calls = [own.update.call for own in rehearsals if isinstance(own.update.call, FusedCall)]
    apart = sum(_distinct_rows([call]) for call in calls)
    saves_rows = _distinct_rows(calls) < (1 - _WORTH_JOINING) * apart
    return saves_rows and bool(trainer._rank_options(POLICY)["share_prefixes"])


def _distinct_rows(calls: Iterable[FusedCall]) -> int:
    """Their tokens, if equal prompts count once. A prompt ends where the targets begin."""
    prompts, rest = {}, 0
    for batch in (call.batch for call in calls):
        for tokens, targets in zip(batch.tokens, batch.targets, strict=True):
            length = 1 + int((targets != IGNORE).argmax())
            prompts[tokens[:length].tobytes()] = length
            rest += len(tokens) - length
    return rest + sum(prompts.values())
