"""Runs the policy for the rows of several batches at once, ahead of TRL's losses for them.

A loss that treats rows apart gives each row a gradient that the other rows have no say in. So a
micro-batch need not wait for the rest, and nothing is computed twice:

1. The rows of all the batches are the items of one loop, which keeps a prompt's rows together.
2. Each micro-batch but the last gets its backward at once. The gradient is that of the rehearsed
   losses, with zeros for the outputs that are still to come.
3. TRL's losses then run for real, and make the metrics. They get the real values, which have a
   graph only for the last micro-batch. Their sum gets one backward.
4. That shows the real gradient of every output. A micro-batch that was given another runs again,
   and gets the difference.

Any other loss has all its rows in one item, which is then the last micro-batch.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.inputs import ForwardInput
from trainer_rank.integrations.core import MeasuredLoop
from trainer_rank.integrations.trl.calls import Fields, answer_from, fields_of
from trainer_rank.integrations.trl.rehearsal import Rehearsal, places_that_differ
from trainer_rank.outputs import ForwardOutput, MicroBatch
from trainer_rank.requests import STATISTICS, Ints
from trainer_rank.sharding.fsdp2_state import is_unit
from trainer_rank.sharding.wrappers import unwrap
from trainer_rank.utils.checking import Tolerances, agree
from trainer_rank.utils.device import has_values, upload
from trainer_rank.utils.precision import no_autocast, split
from trainer_rank.utils.rng import RandomState


@dataclass(frozen=True)
class _Part:
    """A micro-batch."""

    requests: list[ForwardInput]
    places: Ints  # of their outputs, among those of all the batches
    draws: RandomState  # before its forward


class SharedForward:
    """The policy's outputs for the updates of some `rehearsals`.

    Args:
        units: For each rehearsal, the number of each request's item within that batch. With None,
            all the batches are one item.
        backward: Scales a loss as the trainer does, and runs its backward.
        is_watched: Whether the real gradients are wanted even if no backward is early.
    """

    def __init__(
        self,
        rehearsals: Sequence[Rehearsal],
        units: Sequence[Ints] | None,
        loop: MeasuredLoop,
        backward: Callable[[Tensor], None],
        *,
        is_watched: bool,
    ) -> None:
        self._rehearsals, self._loop, self._backward = rehearsals, loop, backward
        calls = [rehearsal.update.call for rehearsal in rehearsals]
        self._requests = [request for call in calls for request in call.requests]
        self._sizes = [sum(call.lengths) for call in calls]
        self._starts = [0, *accumulate(length for call in calls for length in call.lengths)]
        self._values: Fields = {}  # without a graph, and zero where they are not known
        self._given: Fields = {}  # the gradients that the early backwards have had
        self._early: list[_Part] = []
        self._joined: Fields = {}  # what TRL's losses get
        items: dict[object, list[int]] = {}
        for index, key in enumerate(_keys(units) if units else [0] * len(self._requests)):
            items.setdefault(key, []).append(index)
        indices, outputs, part = self._run(list(items.values()))
        self._outputs = dict(zip(indices, outputs, strict=True))
        self._firsts = [0, *accumulate(len(call.requests) for call in calls)]
        self._fields: list[Fields] = []
        # A router's logits are too large to copy, and a loss with them has nothing to compare.
        if self._early or (is_watched and not calls[0].has_router_loss):
            self._join(fields_of(outputs), part)

    @property
    def has_early_backwards(self) -> bool:
        return bool(self._early)

    @property
    def was_differentiated(self) -> bool:
        """Whether a backward has reached the outputs that TRL's losses got."""
        return bool(_gradients(self._joined))

    def answer(self, batch: int) -> Any:
        call = self._rehearsals[batch].update.call
        if self._fields:
            return answer_from(call, self._fields[batch])
        return call.answer([self._outputs[i] for i in range(*self._firsts[batch : batch + 2])])

    def is_as_rehearsed(self) -> bool:
        """After TRL's backward, whether the rehearsals give every output its real gradient."""
        if any(rehearsal.operations is None for rehearsal in self._rehearsals):
            return False
        foretold = self._gradients_of(self._joined, range(len(self._rehearsals)))
        return not self._wrong_places(foretold).any()

    def correct(self) -> bool:
        """After TRL's backward, mends the early ones. Returns whether any was wrong."""
        wrong, real = self._wrong_places(self._given), _gradients(self._joined)
        parts = [part for part in self._early if wrong[part.places].any()]
        tolerance = Tolerances.REPLAY_IN_ANOTHER_PLAN
        for part in parts:
            with part.draws.restored():
                fields = fields_of(self._loop.role.rank.forward(part.requests))
            places, missing = upload(part.places, self._loop.device), {}
            for name in real.keys() | self._given.keys():
                if not agree(fields[name].detach(), self._values[name][places], tolerance):
                    raise changed_its_ways("has another gradient, and the model has changed")
                zeros = torch.zeros_like(self._values[name])
                missing[name] = (real.get(name, zeros) - self._given.get(name, zeros))[places]
            _backward_from(fields, missing)
            del fields
        return bool(parts)

    def _run(self, items: list[list[int]]) -> tuple[list[int], list[ForwardOutput], _Part]:
        """Runs the loop, and leaves it suspended in its last micro-batch, which is returned."""
        loop, left = self._loop, len(items)
        in_lockstep = is_unit(unwrap(loop.role.model).module)
        inputs = [[self._requests[index] for index in item] for item in items]
        batches = loop.begin(inputs, yield_empty=in_lockstep)
        while True:
            draws = RandomState(loop.device)
            batch: MicroBatch = next(batches)
            indices = [index for item in batch.indices for index in items[item]]
            outputs = [output for of_item in batch.outputs for output in of_item]
            spans = [np.arange(self._starts[i], self._starts[i + 1]) for i in indices]
            places = np.concatenate([np.empty(0, np.int64), *spans])
            part = _Part([self._requests[index] for index in indices], places, draws)
            left -= len(batch.indices)
            del batch
            # TRL's loss gathers from all the processes, so none may begin it before the others.
            if (in_lockstep or not left) and not loop.role.rank.reduce(torch.tensor(left)):
                return indices, outputs, part
            if outputs:
                self._early.append(part)
                with no_autocast(loop.device):
                    self._backward_early(fields_of(outputs), part)
            del outputs

    def _backward_early(self, fields: Fields, part: _Part) -> None:
        places = upload(part.places, self._loop.device)
        for name, values in fields.items():
            self._known(name, values).index_copy_(0, places, values.detach())
        batches = np.searchsorted(np.cumsum(self._sizes), part.places, side="right")
        gradients = self._gradients_of(self._values, np.unique(batches).tolist())
        # No later backward could take an infinity away. If it is real, `correct` adds it.
        gradients = {name: of_all[places].nan_to_num(0, 0, 0) for name, of_all in gradients.items()}
        for name, gradient in gradients.items():
            if name not in self._given:
                self._given[name] = torch.zeros_like(self._values[name])
            self._given[name].index_copy_(0, places, gradient)
        _backward_from(fields, gradients)

    def _gradients_of(self, values: Fields, batches: Iterable[int]) -> Fields:
        """The gradients that these batches' rehearsed losses give to all the outputs."""
        leaves = {name: _leaf(name, of_all) for name, of_all in values.items()}
        by_batch = self._by_batch(leaves)
        losses = [self._rehearsals[batch].loss_of(by_batch[batch]) for batch in batches]
        self._backward(sum(losses[1:], losses[0]))
        return _gradients(leaves)

    def _join(self, last: Fields, part: _Part) -> None:
        places = upload(part.places, self._loop.device)
        for name in last or self._values:
            joined = _leaf(name, self._known(name, last.get(name)))
            if last:
                joined = joined.index_copy(0, places, last[name])
            if joined.requires_grad:
                joined.retain_grad()
            self._joined[name] = joined
        self._fields = self._by_batch(self._joined)

    def _known(self, name: str, like: Tensor | None) -> Tensor:
        if name not in self._values:
            assert like is not None
            self._values[name] = like.new_zeros(self._starts[-1], *like.shape[1:])
        return self._values[name]

    def _by_batch(self, fields: Fields) -> list[Fields]:
        parts = {name: split(values, self._sizes) for name, values in fields.items()}
        return [dict(zip(parts, own, strict=True)) for own in zip(*parts.values(), strict=True)]

    def _wrong_places(self, gradients: Fields) -> Any:
        """For each place, on the host, whether its real gradient differs from this one."""
        real, device = _gradients(self._joined), self._loop.device
        wrong = torch.zeros(self._starts[-1], dtype=torch.bool, device=device)
        for name in real.keys() | gradients.keys():
            zero = self._joined[name].new_zeros(())
            wrong |= places_that_differ(real.get(name, zero), gradients.get(name, zero))
        return wrong.cpu().numpy() & has_values(device)


def changed_its_ways(found: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"The loss {found}. It had behaved as TRL's own does, so this step's rows were run ahead "
        "of it, and the step's gradient is not right. Override training_step, if only to call it "
        "through super(), and each batch runs when its loss asks for it."
    )


def _keys(units: Sequence[Ints]) -> list[tuple[int, int]]:
    return [(batch, unit) for batch, own in enumerate(units) for unit in own.tolist()]


def _leaf(name: str, values: Tensor) -> Tensor:
    return values.detach().requires_grad_(name not in STATISTICS)


def _gradients(fields: Fields) -> Fields:
    """Those that exist."""
    with_graph = {name: values for name, values in fields.items() if values.requires_grad}
    return {name: values.grad for name, values in with_graph.items() if values.grad is not None}


def _backward_from(fields: Fields, gradients: Fields) -> None:
    names = [name for name in gradients if fields[name].requires_grad]
    if names:
        torch.autograd.backward([fields[n] for n in names], [gradients[n] for n in names])
