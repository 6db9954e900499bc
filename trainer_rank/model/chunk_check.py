"""Checks whether a sequence gives the same result in two chunks as it does whole."""

import traceback

import numpy as np
import torch

from trainer_rank.attention.layout import lay_out
from trainer_rank.carry.carry import Carry
from trainer_rank.carry.sizes import StateSize
from trainer_rank.carry.state import CarriedState
from trainer_rank.carry.store import DeviceStore
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.choices import Choices
from trainer_rank.planning.chunks import cut_into_chunks
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Ints, OutputSpec, Request
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.precision import relative_difference


@interruptible
def carried_sizes(
    model: CausalLM, sequence: Ints, expected: torch.Tensor, choices: Choices, tolerance: float
) -> tuple[StateSize, ...] | None:
    """What each layer of a model that can be packed hands on, or None if it cannot be chunked.

    `expected` and `choices` are the hidden states and the routers' choices of `sequence` whole.
    """
    request = Request(0, (), sequence, OutputSpec(len(sequence)), "", False)
    tree = PrefixTree((request,), np.zeros(1, np.int64), packed=True)
    state, patches = CarriedState(DeviceStore()), model.in_eval_mode(packed=True)
    carries = [Carry(chunk, state, None) for chunk in cut_into_chunks(tree, tree.rows // 2 + 1)]
    found = []
    try:
        for carry in carries:
            pieces, first = carry.chunk.pieces, carry.chunk.path_length
            same_choices = choices.repeated(pieces.rows, np.arange(pieces.rows), tolerance, first)
            with model.sharding.forward(), same_choices:
                found.append(model.forward(lay_out(pieces, carry), patches)[0])
    except (torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:
        if model.sharding.interrupted:  # the error is another rank's
            raise
        traceback.clear_frames(error.__traceback__)
        return None
    if not relative_difference(torch.cat(found), expected) <= tolerance:
        return None
    return tuple(carries[0].handed_on.values())
