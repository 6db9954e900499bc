"""Measures what a model does, so that nothing has to be known about its architecture.

Every plan assumes that a model is a pure function of each sequence. A few forwards of about ten
tokens test that, in the mode in which the user runs it. What does the model do to its head's
output? Is it causal? Does a sequence give the same result inside a packed tree as alone, and in
chunks as whole? What does a forward write?
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from trainer_rank.attention.layout import pad
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.packing import PackingCheck, carried_sizes
from trainer_rank.model.checks.traits import ModelTraits
from trainer_rank.model.checks.trials import (
    TrialResult,
    Trials,
    sample_tokens,
    side_by_side,
    without_saving,
)
from trainer_rank.model.checks.users_code import UsersCalls, has_backward_hooks
from trainer_rank.model.draws import HeldDraws
from trainer_rank.model.tallies import Tallies, TallyPlace, possible_tallies
from trainer_rank.requests import Ints
from trainer_rank.utils.checking import Tolerances, agree, holds
from trainer_rank.utils.patching import Args, Function, Interceptor, Kwargs, patched
from trainer_rank.utils.precision import gradient_mode
from trainer_rank.utils.torch_internals import version_counter

# The sample is two sequences with a common prefix, each with a branch of its own.
_PREFIX, _BRANCH = 3, 4
# Fused recurrent kernels pad their input to blocks of this size, where no observer can see it.
USUAL_BLOCK_ROWS = 64
_REPEATS = 3  # that must agree, before a difference is put down to the tokens and not to chance
_MOST_VALUES = 2**16  # in a larger tensor, only a write that autograd counts is seen


def self_check(model: CausalLM, grad: bool = False, *, chunks: bool = True) -> ModelTraits:
    """`grad` is whether the model is going to run with gradients. Without `chunks`, those are left
    to `check_chunks`."""
    trials, tokens = Trials(model, grad), sample_tokens(model, _PREFIX + 2 * _BRANCH)
    sequence, sibling = tokens[:-_BRANCH], np.delete(tokens, np.s_[_PREFIX:-_BRANCH])
    rows = np.arange(len(sequence))

    # The sequence alone, which all that follows is compared with.
    draws, users_code = HeldDraws(), UsersCalls()
    with torch.no_grad():  # only the size of the routers' logits is wanted
        routers = model.router_recorder()
    expected = trials.run(pad([sequence]), rows, draws=draws, observer=users_code, recorder=routers)
    routers.hooks.clear()  # they refer to the recorder, which would wait for the garbage collector
    _check_finite(model, expected)
    _check_the_heads_width(trials)
    response, transforms = trials.response, model.logit_transforms()
    transform = transforms.of(response)

    # Its prefix, before other tokens. This second forward also shows what a forward writes.
    marks, padding = _marks_of(model), BlockPadding(len(sibling))
    prefix = trials.run(pad([sibling]), rows[:_PREFIX], like=expected, observer=padding)
    written = [place for place, mark in _marks_of(model).items() if marks.get(place, mark) != mark]
    if not holds(torch.equal(response.logits, trials.response.logits), model.device):
        raise TrainerRankRuntimeSupportError(
            f"{model.name} does more to its head's output than scale and softcap it: what it does "
            "differs from one input to the next."
        )
    traits = ModelTraits(
        transform,
        transforms,
        router_row_bytes=routers.row_bytes(len(sequence)),
        runs_users_code=users_code.ran or has_backward_hooks(model.modules),
        padded_block_rows=padding.block_rows or USUAL_BLOCK_ROWS,
    )
    if trials.agree(prefix, expected):
        packing = PackingCheck(trials, sequence, sibling, _PREFIX, expected)
        traits = replace(traits, why_not_packed=packing.why_not_packed())
        if traits.packed and model.mixers:
            block_rows = packing.scans.block_rows or USUAL_BLOCK_ROWS
            traits = replace(
                traits, packed_block_rows=block_rows, has_varlen_kernel=packing.scans.varlen
            )
    elif _repeats(trials, sequence, expected):
        raise TrainerRankRuntimeSupportError(
            f"{model.name} is not causal: later tokens change earlier ones."
        )
    else:
        traits = replace(traits, why_alone="the same tokens give other results each time")

    if _draws_for_whole_sequences(trials, sequence, expected, draws):
        why = "it draws random numbers for a sequence as a whole, as LayerDrop does"
        traits = replace(traits, draws_for_whole_sequences=True, why_not_chunked=why)
    elif traits.packed and chunks:
        traits = _with_chunks(trials, traits, sequence, expected)

    return _with_tallies(trials, traits, written, sequence) if written else traits


def check_chunks(model: CausalLM, traits: ModelTraits, grad: bool) -> ModelTraits:
    """Adds what `self_check` has left out, for a model that can be packed."""
    trials, sequence = Trials(model, grad), sample_tokens(model, _PREFIX + _BRANCH)
    expected = trials.run(pad([sequence]), np.arange(len(sequence)))
    _check_finite(model, expected)
    return _with_chunks(trials, traits, sequence, expected)


def _check_finite(model: CausalLM, expected: TrialResult) -> None:
    """Two trials that are both NaN agree, so a comparison with such a one could not fail."""
    if not expected.is_finite:
        raise TrainerRankRuntimeSupportError(f"{model.name} computes NaN.")


def _with_chunks(
    trials: Trials, traits: ModelTraits, sequence: Ints, expected: TrialResult
) -> ModelTraits:
    found = carried_sizes(trials, sequence, expected)
    if isinstance(found, str):
        return replace(traits, why_not_chunked=found)
    return replace(traits, carried_sizes=found)


def _check_the_heads_width(trials: Trials) -> None:
    model = trials.model
    patches = [*model.repeatable(packed=False), *model.sharding.head_unhooked]
    with gradient_mode(trials.grad), without_saving(), model.sharding.forward(), patched(patches):
        found = model.head(model.sharding.enter_head(trials.head_input)).shape[-1]
    if found != model.vocabulary:
        raise TrainerRankRuntimeSupportError(
            f"The head of {model.name} gives {found} logits, but declares {model.vocabulary}."
        )


def _repeats(trials: Trials, sequence: Ints, expected: TrialResult) -> bool:
    layout, rows = pad([sequence]), np.arange(len(sequence))
    again = (trials.run(layout, rows, like=expected) for _ in range(_REPEATS))
    return all(trials.agree(result, expected) for result in again)


def _draws_for_whole_sequences(
    trials: Trials, sequence: Ints, expected: TrialResult, draws: HeldDraws
) -> bool:
    """Whether a result depends on a draw that is not one for each token. Each chunk would then make
    its own. Many models draw for LayerDrop even where its probability is zero."""
    if all(len(sequence) in shape for shape in draws.shapes):
        return False
    other = HeldDraws(other_unless_of_length=len(sequence))
    found = trials.attempt(
        lambda: trials.run(pad([sequence]), np.arange(len(sequence)), like=expected, draws=other)
    )
    return isinstance(found, Exception) or not trials.agree(found, expected)


class BlockPadding(Interceptor):
    """Notices `rows` being padded to a power of two, as a recurrent layer fills its blocks."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows, self.block_rows = rows, 0

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        if func is torch.nn.functional.pad:
            for before, after in zip(args[0].shape, result.shape, strict=True):
                if before == self._rows and after.bit_count() == 1:
                    self.block_rows = max(self.block_rows, after)
        return result


def _marks_of(model: CausalLM) -> dict[TallyPlace, object]:
    """Values that change when one of the model's numbers or untrained tensors does."""
    marks: dict[TallyPlace, object] = {}
    for place, value in possible_tallies(model.modules):
        if not isinstance(value, torch.Tensor):
            marks[place] = repr(value)  # which is equal to itself even for NaN
        elif value.numel() <= _MOST_VALUES and value.layout == torch.strided:
            values = value.detach().cpu().contiguous().view(-1)
            marks[place] = values.view(torch.uint8).numpy().tobytes()
        elif place.kind != "parameter" and not value.is_inference():
            marks[place] = version_counter(value)
    return marks


def _with_tallies(
    trials: Trials, traits: ModelTraits, written: list[TallyPlace], sequence: Ints
) -> ModelTraits:
    """Sorts the `written` values by what two sequences do to them, together and one by one.

    A maximum is right under any plan. Any other buffer that counts neither tokens nor forwards
    would come to depend on the micro-batches, so the model is refused. Such an attribute is taken
    for a hook's note of the latest forward.
    """
    model, first, second = trials.model, sequence, sequence[::-1] + 1
    changes = partial(_changes, trials, written, traits.packed)
    once, twice, doubled = changes([first]), changes([first], [first]), changes([first, first])
    other, shorter = changes([second]), changes([second[:-2]])
    in_order, in_reverse = changes([first], [second]), changes([second], [first])
    close = partial(agree, tolerance=Tolerances.TALLY + Tolerances.EXACT_TALLY)
    equal = partial(agree, tolerance=Tolerances.EXACT_TALLY)

    of_tokens, of_forwards = [], []
    for place in written:
        adds_up = close(twice[place], 2 * once[place]) and bool(once[place].any())
        ignores_tokens = all(equal(run[place], once[place]) for run in (doubled, other, shorter))
        if adds_up and close(doubled[place], twice[place]):
            of_tokens.append(place)
        elif adds_up and ignores_tokens:
            of_forwards.append(place)
        elif not adds_up and equal(in_order[place], in_reverse[place]):
            continue
        elif place.kind == "buffer":
            raise TrainerRankRuntimeSupportError(
                f"The forward of {model.name} writes to the buffer {_path_of(model, place)}, and "
                "not as a sum over the tokens. Its value would depend on the micro-batches. Update "
                "it outside the forward, once for each step."
            )
    if of_tokens:
        path = _path_of(model, of_tokens[0])
        if model.under_fsdp2:
            raise TrainerRankRuntimeSupportError(
                f"The forward of {model.name} keeps count in {path}. Under FSDP2 a rank may run "
                "made-up tokens to keep in step, and they would count too. Count from "
                "router_logits in your loop, or use DDP."
            )
        traits = replace(traits, why_unshared=f"its forward counts each token in {path}")
    return replace(traits, tallies=(*of_tokens, *of_forwards))


def _changes(
    trials: Trials, places: list[TallyPlace], packed: bool, *forwards: list[Ints]
) -> dict[TallyPlace, torch.Tensor]:
    """What these forwards add to each value. It is NaN if a tensor has changed its shape."""
    modules = trials.model.modules

    def value_at(place: TallyPlace) -> torch.Tensor:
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


def _path_of(model: CausalLM, place: TallyPlace) -> str:
    owner = model.modules[place.module]
    path = next(name for name, module in model.module.named_modules() if module is owner)
    return f"{path}.{place.name}".removeprefix(".")
