"""Finds what TRL's loss will do with a batch, before the model has run.

The loss runs once on a stand-in for the trainer, and its calls of a model get blank answers. That
shows which calls it makes. A `Tape` notes its arithmetic on the answers, which can then be done
again on other values, without the metrics, the gathers and the waits for the device.

A rehearsal runs none of a subclass's code, and changes nothing. It proves nothing either, so
`shared_forward.py` compares it with what the loss really does.
"""

import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer_rank.integrations.trl.calls import Fields, ModelCall, active_adapter, answer_from
from trainer_rank.requests import Ints
from trainer_rank.sharding.wrappers import unwrap
from trainer_rank.utils.checking import Tolerances, holds
from trainer_rank.utils.cleanup import Undo
from trainer_rank.utils.device import upload
from trainer_rank.utils.diverting import Diverted
from trainer_rank.utils.patching import patched, shadow
from trainer_rank.utils.rng import RandomState, watching_draws
from trainer_rank.utils.tape import Operation, Tape, Traced, leading_to, repeat
from trainer_rank.utils.torch_internals import map_leaves, tensors_of, version_counter

if TYPE_CHECKING:
    from trainer_rank.integrations.trl.base import TrlTrainer

_COLLECTIVES = ("gather", "reduce", "pad_across_processes")  # of the accelerator
_SWITCHES = (  # of the policy
    "disable_adapter",
    "set_adapter",
    "activation_checkpointing_disable",
    "activation_checkpointing_enable",
)
_NOISE = 0.01  # made-up values stay this near to zero, where few losses clip or saturate


@dataclass(eq=False)
class Foreseen:
    """A call of a model that the loss is expected to make."""

    model: nn.Module
    adapter: str | None  # None if the call has gradients
    keywords: dict[str, Any]  # as a `_snapshot`
    call: ModelCall
    names: Sequence[Traced]  # of the answer's tensors, on the tape
    answer: Any = None  # of a call without gradients, once it has run

    def is_made_by(self, diverted: Diverted) -> bool:
        """Whether this call gives the same answer, while the models stay as they are."""
        is_update = self.adapter is None
        if unwrap(diverted.called).module is not self.model or torch.is_grad_enabled() != is_update:
            return False
        is_alike = are_equal(_snapshot(diverted), self.keywords)
        return is_alike and (is_update or active_adapter(self.model) == self.adapter)


@dataclass(eq=False)
class Rehearsal:
    """What the loss did with one batch. It made one call with gradients, the `update`.

    `operations` lead from the answers to the `loss`. They are None if that depends on more, such
    as a router's logits or the values of another process.
    """

    update: Foreseen
    others: list[Foreseen]  # the calls without gradients, in their order
    loss: Traced
    operations: list[Operation] | None

    def loss_of(self, fields: Fields, others: Sequence[Any] | None = None) -> Tensor:
        """The loss, if the update's outputs were these, and the other calls had these answers."""
        assert self.operations is not None
        if others is None:
            others = [o.answer or answer_from(o.call, o.call.blank()) for o in self.others]
        answers = *others, answer_from(self.update.call, fields)
        values: dict[Traced, Tensor] = {}
        for call, answer in zip((*self.others, self.update), answers, strict=True):
            values.update(zip(call.names, tensors_of(answer), strict=True))
        repeat(self.operations, values)
        return values[self.loss]

    def keeps_apart(self, units: Ints) -> bool:
        """Whether, on made-up values, a unit's gradient stays the same when the others change.

        `units` numbers each request's unit. Any two differ in some bit of that, so the units with
        a given value of each bit are changed in turn.
        """
        call = self.update.call
        of_places = upload(np.repeat(units, call.lengths), call.device)
        generator = torch.Generator(call.device).manual_seed(0)

        def made_up(call: ModelCall) -> Fields:
            fields = call.blank()
            for values in filter(torch.is_floating_point, fields.values()):
                values.uniform_(-_NOISE, 0, generator=generator)
            return fields

        def gradients(fields: Fields) -> Sequence[Tensor]:
            leaves = [v.requires_grad_() for v in filter(torch.is_floating_point, fields.values())]
            return torch.autograd.grad(self.loss_of(fields, others), leaves, materialize_grads=True)

        others, first = [answer_from(o.call, made_up(o.call)) for o in self.others], made_up(call)
        expected = gradients({name: values.clone() for name, values in first.items()})
        differs = torch.zeros_like(of_places, dtype=torch.bool)
        for bit, value in product(range(int(units.max()).bit_length()), (0, 1)):
            stays, fields = (of_places >> bit) % 2 == value, made_up(call)
            for name, values in fields.items():
                values.copy_(first[name].where(stays.view(-1, *[1] * (values.ndim - 1)), values))
            for pair in zip(gradients(fields), expected, strict=True):
                differs |= stays & places_that_differ(*pair)
        return holds(not differs.any(), call.device)


class StandIn:
    """A trainer of our own class, with a copy of a real one's state and no other process.

    Attributes:
        skipped: The methods that the loss has called, and that the real trainer overrides.
    """

    def __init__(self, trainer: "TrlTrainer", model: nn.Module, num_items_in_batch: object) -> None:
        self._model, self._num_items = model, num_items_in_batch
        ours = next(k for k in type(trainer).__mro__ if k.__module__.startswith("trainer_rank."))
        twin: Any = object.__new__(ours)
        self._trainer = twin
        self._tape, self.skipped = Tape(), set[str]()
        self._has_peers = trainer.accelerator.num_processes > 1
        vars(twin).update({name: _copied(value) for name, value in vars(trainer).items()})
        for name in dir(ours):
            is_method = callable(getattr(ours, name)) and not name.startswith("__")
            if is_method and trainer._is_overridden(name):
                vars(twin).pop(name, None)
                vars(twin)[name] = partial(self._skipping, name, getattr(twin, name))
        twin.args, twin.accelerator = copy.copy(twin.args), copy.copy(twin.accelerator)
        twin.args.report_to = []  # TRL would log how long the loss has taken
        vars(twin.accelerator).update(dict.fromkeys(_COLLECTIVES, self._alone))
        twin._update = None

    def close(self) -> None:
        """Lets go of the copy's batches, which would otherwise wait for the garbage collector."""
        vars(self._trainer).clear()
        vars(self).clear()

    def run(self, inputs: Mapping[str, Any], answer: Callable[[Diverted], Any]) -> Tensor:
        """The loss that TRL's step would differentiate, if its calls got these answers."""
        twin = self._trainer
        twin._answer_call = lambda diverted, caller: answer(diverted)
        with watching_draws(), Undo(RandomState(twin.args.device).restore), torch.enable_grad():
            with twin.compute_loss_context_manager():
                loss = twin.compute_loss(
                    self._model, {**inputs}, num_items_in_batch=self._num_items
                )
            divided: Tensor = loss / twin._accumulation_divisor(self._num_items)
        return divided

    def rehearse(self, inputs: Mapping[str, Any], like: Rehearsal | None = None) -> Rehearsal:
        """Raises unless the loss makes only calls that we can answer, and trains on one.

        Switching an adapter or checkpointing takes longer than all the rest. So a batch that is
        `like` an earlier one switches neither, and its calls are expected to have its adapters.
        """
        self._tape = tape = Tape()
        calls: list[Foreseen] = []
        policy = unwrap(self._model).module
        adapters = iter([other.adapter for other in like.others] if like else [])
        switches = [name for name in _SWITCHES if like and hasattr(policy, name)]

        def answer(diverted: Diverted) -> Any:
            if not self._trainer._is_for_requests(diverted):
                raise ValueError("A call is for a whole batch's logits")
            called = unwrap(diverted.called).module
            adapter = (
                None if torch.is_grad_enabled() else next(adapters, None) or active_adapter(called)
            )
            call = self._trainer._read(called, diverted.keywords, adapter is not None)
            blank = answer_from(call, call.blank())
            names = tape.follow(tensors_of(blank))
            calls.append(Foreseen(called, adapter, _snapshot(diverted), call, names))
            return blank

        with (
            patched([shadow(policy, name, lambda *_, **__: nullcontext()) for name in switches]),
            tape,
        ):
            loss = tape.name(self.run(inputs, answer))
        updates = [call for call in calls if call.adapter is None]
        if len(updates) != 1:
            raise ValueError(f"It makes {len(updates)} calls with gradients")
        [update] = updates
        if update.model is not policy or not isinstance(loss, Traced):
            raise ValueError("It does not come from the policy's answer")
        operations, needed = leading_to(loss, tape.operations)
        needed.difference_update(*(call.names for call in calls), *(o.results for o in operations))
        operations = [o._replace(arguments=map_leaves(_detached, o.arguments)) for o in operations]
        is_whole = not needed and not update.call.has_router_loss
        calls.remove(update)
        return Rehearsal(update, calls, loss, operations if is_whole else None)

    def _alone(self, given: Any, *_: object, **__: object) -> Any:
        """Stands in for a collective. With other processes, its result cannot be known."""
        result = map_leaves(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, given)
        if self._has_peers:
            self._tape.follow(tensors_of(result))
        return result

    def _skipping(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.skipped.add(name)
        return method(*args, **kwargs)


def are_equal(one: Any, other: Any) -> bool:
    """Whether two batches, or the keywords of two calls, are known to have the same values."""
    if one is other:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.device == other.device and holds(torch.equal(one, other), one.device)
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(are_equal(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(are_equal, one, other))
    return type(one) is type(other) and isinstance(one, int | float | str | bytes) and one == other


def places_that_differ(found: Tensor, expected: Tensor) -> Tensor:
    """For each position, whether two gradients differ by more than those of one loss could."""
    tolerance = Tolerances.LOSS_GRADIENT.of(found.dtype)
    are_close = torch.isclose(found, expected, rtol=tolerance, atol=0, equal_nan=True)
    return ~are_close.view(len(are_close), -1).all(1)


def _snapshot(diverted: Diverted) -> dict[str, Any]:
    """A call's keywords, such that a later edit in place shows. Ids and masks are copied to the
    host, outside the budget. Pixels are too large for that, so their edits are counted."""

    def of(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        if value.is_floating_point():
            return value, version_counter(value)
        return tuple(value.shape), value.cpu().numpy().tobytes()

    return {name: of(value) for name, value in diverted.keywords.items() if name != "use_cache"}


def _copied(value: Any) -> Any:
    """Copies plain containers, such as that of the metrics, and shares what is in them."""
    if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
        copied = copy.copy(value)
        copied.update({key: _copied(entry) for key, entry in value.items()})
        return copied
    return copy.copy(value) if isinstance(value, list | set | deque) else value


def _detached(argument: object) -> object:
    """What the loss does to a parameter directly gets its gradient when the loss really runs."""
    return argument.detach() if isinstance(argument, Tensor) else argument
