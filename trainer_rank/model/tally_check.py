"""Finds what a model's forward writes, and whether that adds up over the tokens."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.tallies import Place, Tallies, possible_tallies
from trainer_rank.model.trials import Trials, side_by_side
from trainer_rank.requests import Ints
from trainer_rank.utils.precision import relative_difference
from trainer_rank.utils.torch_internals import version_counter

_MOST_VALUES = 2**16  # in a larger tensor, only a write that autograd counts is seen
# An average or an overwritten value is off by about half. Rounding moves a token to another expert
# now and then.
_TOLERANCE = 0.25
_ROUNDING = 1e-6

Marks = dict[Place, object]


def marks_of(model: CausalLM) -> Marks:
    """Values that change when one of the model's numbers or untrained tensors does."""
    marks: Marks = {}
    for place, value in possible_tallies(model.modules):
        if not isinstance(value, torch.Tensor):
            marks[place] = repr(value)  # which is equal to itself even for NaN
        elif value.numel() <= _MOST_VALUES and value.layout == torch.strided:
            values = value.detach().cpu().contiguous().view(-1)
            marks[place] = values.view(torch.uint8).numpy().tobytes()
        elif place.kind != "parameter" and not value.is_inference():
            marks[place] = version_counter(value)
    return marks


def written_since(model: CausalLM, before: Marks) -> list[Place]:
    return [place for place, mark in marks_of(model).items() if before.get(place, mark) != mark]


class FoundTallies(NamedTuple):
    of_tokens: tuple[Place, ...] = ()
    of_forwards: tuple[Place, ...] = ()


def find_tallies(
    trials: Trials, written: list[Place], first: Ints, second: Ints, *, packed: bool
) -> FoundTallies:
    """Sorts the `written` values by what two sequences do to them, together and one by one.

    A maximum is right under any plan. Any other buffer that counts neither tokens nor forwards
    would come to depend on the micro-batches, so the model is refused. Such an attribute is taken
    for a hook's note of the latest forward.
    """
    if not written:
        return FoundTallies()
    model, of_tokens, of_forwards = trials.model, [], []
    changes = partial(_changes, trials, written, packed)
    once, twice, doubled = changes([first]), changes([first], [first]), changes([first, first])
    other, shorter = changes([second]), changes([second[:-2]])
    in_order, in_reverse = changes([first], [second]), changes([second], [first])
    for place in written:
        adds_up = _close(twice[place], 2 * once[place]) and bool(once[place].any())
        if adds_up and _close(doubled[place], twice[place]):
            of_tokens.append(place)
        elif adds_up and all(
            _close(one[place], once[place], 0) for one in (doubled, other, shorter)
        ):
            of_forwards.append(place)
        elif not adds_up and _close(in_order[place], in_reverse[place], 0):
            continue
        elif place.kind == "buffer":
            raise TrainerRankRuntimeSupportError(
                f"The forward of {model.name} writes to the buffer {describe(model, place)}, and "
                "not as a sum over the tokens. Its value would depend on the micro-batches. Update "
                "it outside the forward, once for each step."
            )
    if of_tokens and model.under_fsdp2:
        raise TrainerRankRuntimeSupportError(
            f"The forward of {model.name} keeps count in {describe(model, of_tokens[0])}. Under "
            "FSDP2 a rank may run made-up tokens to keep in step, and they would count too. Count "
            "from router_logits in your loop, or use DDP."
        )
    return FoundTallies(tuple(of_tokens), tuple(of_forwards))


def describe(model: CausalLM, place: Place) -> str:
    owner = model.modules[place.module]
    path = next(name for name, module in model.module.named_modules() if module is owner)
    return f"{path}.{place.name}".removeprefix(".")


def _close(found: torch.Tensor, expected: torch.Tensor, tolerance: float = _TOLERANCE) -> bool:
    if found.shape != expected.shape:
        return False
    return relative_difference(found, expected) <= tolerance + _ROUNDING


def _changes(
    trials: Trials, places: list[Place], packed: bool, *forwards: list[Ints]
) -> dict[Place, torch.Tensor]:
    """What these forwards add to each value. It is NaN if a tensor has changed its shape."""
    modules = trials.model.modules

    def value_at(place: Place) -> torch.Tensor:
        value = torch.as_tensor(place.namespace(modules)[place.name])
        return value.detach().to("cpu", torch.float64, copy=True)

    with Tallies(modules, places).unchanged():
        before = {place: value_at(place) for place in places}
        for sequences in forwards:
            trials.run(side_by_side(sequences, packed=packed), np.arange(1))
        after = {place: value_at(place) for place in places}
    return {
        place: new - before[place] if new.shape == before[place].shape else torch.tensor(torch.nan)
        for place, new in after.items()
    }
