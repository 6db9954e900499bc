"""Measures what a model does, so that nothing has to be known about its architecture.

A few forwards of about ten tokens answer four questions. What does the model do to its head's
output? Is it causal? Does a sequence give the same result inside a packed tree as alone? And does
it give the same result in chunks?
"""

from dataclasses import dataclass

import numpy as np
import torch

from trainer_rank.attention.layout import pad
from trainer_rank.carry.sizes import StateSize
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.head.protocol import Transform
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.choices import Choices
from trainer_rank.model.chunk_check import carried_sizes
from trainer_rank.model.logit_transform import LogitTransforms
from trainer_rank.model.observers import Rounding
from trainer_rank.model.packing_check import PackingCheck, WhyNotPacked
from trainer_rank.requests import Ints
from trainer_rank.utils.patching import patched
from trainer_rank.utils.precision import matmul_dtype, relative_difference
from trainer_rank.utils.simulation import has_values

# The sample is two sequences with a common prefix, each with a branch of its own.
_PREFIX, _BRANCH = 3, 4
# Fused recurrent kernels pad their input to blocks of this size, where no observer can see it.
_USUAL_CHUNK_ROWS = 64
# Multiples of this fraction never repeat, and spread evenly.
_GOLDEN_FRACTION = 0.618
# Relative differences that rounding can explain.
_SIXTEEN_BIT_TOLERANCE, _TF32_TOLERANCE, _FLOAT32_TOLERANCE = 0.06, 0.02, 1e-4


@dataclass(frozen=True)
class ModelTraits:
    """What the self-check found."""

    transform: Transform  # what the model did to its head's output in the self-check
    transforms: LogitTransforms  # which finds the same for each later forward
    why_not_packed: WhyNotPacked | None
    chunk_rows: int | None  # a recurrent layer pads each sequence or segment to a multiple
    router_row_bytes: int  # of one row's logits from all the routers
    carried_sizes: tuple[StateSize, ...] | None  # None if it cannot run in chunks


def sample_tokens(model: CausalLM, count: int) -> Ints:
    """Token ids spread over the middle of the vocabulary, clear of the special ones at its ends."""
    fractions = 0.1 + 0.8 * (np.arange(1, count + 1) * _GOLDEN_FRACTION % 1)
    return (fractions * model.input_vocabulary).astype(np.int64)


@torch.no_grad()
def self_check(model: CausalLM) -> ModelTraits:
    tokens = sample_tokens(model, _PREFIX + 2 * _BRANCH)
    sequence, sibling = tokens[:-_BRANCH], np.delete(tokens, np.s_[_PREFIX:-_BRANCH])
    plain = model.in_eval_mode(packed=False)
    routers = model.router_recorder()
    with model.sharding.forward():
        with Choices(len(sequence)) as choices:
            hidden, response = model.forward(pad([sequence]), plain, routers)
        with patched([*plain, *model.sharding.head_unhooked]):
            found = model.head(hidden[:1]).shape[-1]
    if found != model.vocabulary:
        raise TrainerRankRuntimeSupportError(
            f"The head of {model.name} gives {found} logits, but declares {model.vocabulary}."
        )
    transforms = model.logit_transforms()
    transform = transforms.of(response)

    tolerance = _tolerance(model, hidden)
    same_choices = choices.repeated(len(sibling), np.arange(_PREFIX), tolerance)
    with model.sharding.forward(), Rounding(len(sibling)) as rounding, same_choices:
        other, other_response = model.forward(pad([sibling]), plain)
    if not relative_difference(other[:_PREFIX], hidden[:_PREFIX]) <= tolerance:
        finite = bool(hidden.isfinite().all())
        fault = "is not causal: later tokens change earlier ones" if finite else "computes NaN"
        raise TrainerRankRuntimeSupportError(f"{model.name} {fault}.")
    if has_values(model.device) and not torch.equal(response.logits, other_response.logits):
        raise TrainerRankRuntimeSupportError(
            f"{model.name} does more to its head's output than scale and softcap it: what it does "
            "differs from one input to the next."
        )
    packing = PackingCheck(model, sequence, sibling, _PREFIX, hidden, choices, tolerance)
    why_not_packed, chunk_rows = packing.why_not_packed(), None
    if why_not_packed is not None:
        chunk_rows = rounding.chunk_rows or _USUAL_CHUNK_ROWS
    elif model.mixers:
        chunk_rows = packing.scans.block_rows or _USUAL_CHUNK_ROWS
    router_row_bytes = routers.row_bytes(len(sequence))
    carried = None if why_not_packed else carried_sizes(model, sequence, hidden, choices, tolerance)
    return ModelTraits(transform, transforms, why_not_packed, chunk_rows, router_row_bytes, carried)


def _tolerance(model: CausalLM, hidden: torch.Tensor) -> float:
    dtypes = {matmul_dtype(hidden), *(p.dtype for p in model.parameters.values())}
    if any(dtype.itemsize < 4 for dtype in dtypes):
        return _SIXTEEN_BIT_TOLERANCE
    tf32 = model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _TF32_TOLERANCE if tf32 else _FLOAT32_TOLERANCE
