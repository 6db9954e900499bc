"""Finds what a model's forward writes, and whether that adds up over the tokens."""

from typing import NamedTuple

import numpy as np
import torch

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.tallies import Place, Tallies, places_of_tensors
from trainer_rank.model.trials import Trials, side_by_side
from trainer_rank.requests import Ints
from trainer_rank.utils.precision import relative_difference
from trainer_rank.utils.torch_internals import version_counter

_MOST_VALUES = 2**16  # in a larger tensor, only a write that autograd counts is seen
# An average or an overwritten value is off by about half. Rounding moves a token to another expert
# now and then.
_TOLERANCE = 0.25

Marks = dict[Place, object]


def marks_of(model: CausalLM) -> Marks:
    """Values that change when one of the model's tensors does. Its parameters are left out."""
    marks: Marks = {}
    for place, tensor in places_of_tensors(model.modules):
        if tensor.numel() <= _MOST_VALUES and tensor.layout == torch.strided:
            values = tensor.detach().cpu().contiguous().view(-1)
            marks[place] = values.view(torch.uint8).numpy().tobytes()
        elif not tensor.is_inference():
            marks[place] = version_counter(tensor)
    return marks


def written_since(model: CausalLM, before: Marks) -> list[Place]:
    return [place for place, mark in marks_of(model).items() if before.get(place, mark) != mark]


class FoundTallies(NamedTuple):
    of_tokens: tuple[Place, ...] = ()
    of_forwards: tuple[Place, ...] = ()


def find_tallies(
    trials: Trials, written: list[Place], sequences: tuple[Ints, Ints], *, packed: bool
) -> FoundTallies:
    """Sorts the `written` tensors by what two sequences do to them, together and one by one.

    A buffer that counts neither tokens nor forwards would come to depend on the micro-batches, so
    the model is refused. Such an attribute is taken for a hook's note of the latest forward.
    """
    if not written:
        return FoundTallies()
    model, of_tokens, of_forwards = trials.model, [], []
    apart = _changes(trials, written, [[sequence] for sequence in sequences], packed)
    together = _changes(trials, written, [list(sequences)], packed)
    for place, by_two, by_one in zip(written, apart, together, strict=True):
        if torch.equal(by_two, 2 * by_one):
            of_forwards.append(place)
        elif by_one.shape == by_two.shape and relative_difference(by_one, by_two) <= _TOLERANCE:
            of_tokens.append(place)
        elif place.is_buffer:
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


def _changes(
    trials: Trials, places: list[Place], forwards: list[list[Ints]], packed: bool
) -> list[torch.Tensor]:
    """What these forwards add to each tensor. It is NaN if the tensor has changed its shape."""
    modules = trials.model.modules

    def values() -> list[torch.Tensor]:
        tensors = (place.namespace(modules)[place.name] for place in places)
        return [tensor.detach().to("cpu", torch.float64, copy=True) for tensor in tensors]

    with Tallies(modules, places).unchanged():
        before = values()
        for sequences in forwards:
            trials.run(side_by_side(sequences, packed=packed), np.arange(1))
        pairs = zip(before, values(), strict=True)
        return [
            new - old if new.shape == old.shape else torch.tensor(torch.nan) for old, new in pairs
        ]
