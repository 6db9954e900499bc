"""Measures what a model does, so that nothing has to be known about its architecture.

Every plan assumes that a model is a pure function of each sequence. A few forwards of about ten
tokens test that, in the mode in which the user runs it. What does the model do to its head's
output? Is it causal? Does a sequence give the same result inside a packed tree as alone, and in
chunks as whole? What does a forward write? For a model that runs code of the user's,
`backward_check.py` and `size_check.py` go on from here.
"""

from dataclasses import replace

import numpy as np
import torch

from trainer_rank.attention.layout import pad
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.chunk_check import carried_sizes
from trainer_rank.model.draws import HeldDraws
from trainer_rank.model.observers import Rounding
from trainer_rank.model.packing_check import PackingCheck
from trainer_rank.model.tally_check import describe, find_tallies, marks_of, written_since
from trainer_rank.model.traits import ModelTraits
from trainer_rank.model.trials import Result, Trials, sample_tokens, without_saving
from trainer_rank.model.users_code import UsersCode, has_backward_hooks
from trainer_rank.requests import Ints
from trainer_rank.utils.patching import patched
from trainer_rank.utils.precision import gradient_mode
from trainer_rank.utils.simulation import has_values

# The sample is two sequences with a common prefix, each with a branch of its own.
_PREFIX, _BRANCH = 3, 4
# Fused recurrent kernels pad their input to blocks of this size, where no observer can see it.
_USUAL_BLOCK_ROWS = 64
_REPEATS = 3  # that must agree, before a difference is put down to the tokens and not to chance


def self_check(model: CausalLM, grad: bool = False) -> ModelTraits:
    """`grad` is whether the model is going to run with gradients."""
    trials, tokens = Trials(model, grad), sample_tokens(model, _PREFIX + 2 * _BRANCH)
    sequence, sibling = tokens[:-_BRANCH], np.delete(tokens, np.s_[_PREFIX:-_BRANCH])
    rows = np.arange(len(sequence))

    draws, users_code = HeldDraws(), UsersCode()
    with torch.no_grad():  # only the size of the routers' logits is wanted
        routers = model.router_recorder()
    expected = trials.run(pad([sequence]), rows, modes=[draws, users_code], recorder=routers)
    routers.hooks.clear()  # they refer to the recorder, which would wait for the garbage collector
    if not expected.is_finite:
        raise TrainerRankRuntimeSupportError(f"{model.name} computes NaN.")
    _check_the_heads_width(trials)
    response, transforms = trials.response, model.logit_transforms()
    transform = transforms.of(response)

    marks, rounding = marks_of(model), Rounding(len(sibling))
    prefix = trials.run(pad([sibling]), rows[:_PREFIX], like=expected, modes=[rounding])
    written = written_since(model, marks)
    if has_values(model.device) and not torch.equal(response.logits, trials.response.logits):
        raise TrainerRankRuntimeSupportError(
            f"{model.name} does more to its head's output than scale and softcap it: what it does "
            "differs from one input to the next."
        )
    traits = ModelTraits(
        transform,
        transforms,
        router_row_bytes=routers.row_bytes(len(sequence)),
        runs_users_code=users_code.ran or has_backward_hooks(model.modules),
        padded_block_rows=rounding.chunk_rows or _USUAL_BLOCK_ROWS,
    )
    if trials.agree(prefix, expected):
        packing = PackingCheck(trials, sequence, sibling, _PREFIX, expected)
        traits = replace(traits, why_not_packed=packing.why_not_packed())
        if traits.packed and model.mixers:
            block_rows = packing.scans.block_rows or _USUAL_BLOCK_ROWS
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
    elif traits.packed:
        found = carried_sizes(trials, sequence, expected)
        if isinstance(found, str):
            traits = replace(traits, why_not_chunked=found)
        else:
            traits = replace(traits, carried_sizes=found)

    tallies = find_tallies(trials, written, sequence, sequence[::-1] + 1, packed=traits.packed)
    if tallies.of_tokens:
        why = f"its forward counts each token in {describe(model, tallies.of_tokens[0])}"
        traits = replace(traits, why_unshared=why)
    return replace(traits, tallies=(*tallies.of_tokens, *tallies.of_forwards))


def _check_the_heads_width(trials: Trials) -> None:
    model = trials.model
    patches = [*model.repeatable(packed=False), *model.sharding.head_unhooked]
    with gradient_mode(trials.grad), without_saving(), model.sharding.forward(), patched(patches):
        found = model.head(model.sharding.enter_head(trials.head_input)).shape[-1]
    if found != model.vocabulary:
        raise TrainerRankRuntimeSupportError(
            f"The head of {model.name} gives {found} logits, but declares {model.vocabulary}."
        )


def _repeats(trials: Trials, sequence: Ints, expected: Result) -> bool:
    layout, rows = pad([sequence]), np.arange(len(sequence))
    again = (trials.run(layout, rows, like=expected) for _ in range(_REPEATS))
    return all(trials.agree(result, expected) for result in again)


def _draws_for_whole_sequences(
    trials: Trials, sequence: Ints, expected: Result, draws: HeldDraws
) -> bool:
    """Whether a result depends on a draw that is not one for each token. Each chunk would then make
    its own. Many models draw for LayerDrop even where its probability is zero."""
    if all(len(sequence) in shape for shape in draws.shapes):
        return False
    other = HeldDraws(other_unless_of_length=len(sequence))
    found = trials.attempt(
        lambda: trials.run(pad([sequence]), np.arange(len(sequence)), like=expected, modes=[other])
    )
    return isinstance(found, Exception) or not trials.agree(found, expected)
