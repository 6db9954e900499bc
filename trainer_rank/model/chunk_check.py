"""Checks whether a sequence gives the same result in two chunks as it does whole."""

import numpy as np

from trainer_rank.attention.layout import lay_out
from trainer_rank.carry.carry import Carry, NotChunkableError
from trainer_rank.carry.sizes import StateSize
from trainer_rank.carry.state import CarriedState
from trainer_rank.carry.store import DeviceStore
from trainer_rank.model.trials import Result, Trials
from trainer_rank.planning.chunks import cut_into_chunks
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Ints, OutputSpec, Request
from trainer_rank.utils.messages import first_line


def carried_sizes(trials: Trials, sequence: Ints, expected: Result) -> tuple[StateSize, ...] | str:
    """What each layer of a model that can be packed hands on, or else why it cannot be chunked.

    `expected` is the trial of `sequence` whole.
    """
    request = Request(0, (), sequence, OutputSpec(len(sequence)), "", False)
    tree = PrefixTree((request,), np.zeros(1, np.int64), packed=True)
    state, carries = CarriedState(DeviceStore()), []

    def in_chunks() -> list[Result]:
        results, link = [], None
        for chunk in cut_into_chunks(tree, tree.rows // 2 + 1):
            carries.append(carry := Carry(chunk, state, link))
            layout, rows = lay_out(chunk.pieces, carry), np.arange(chunk.pieces.rows)
            results.append(trials.run(layout, rows, like=expected, start=chunk.path_length))
            link = carry.close()
        return results

    found = trials.attempt(in_chunks)
    if isinstance(found, NotChunkableError):
        return str(found)
    if isinstance(found, Exception):
        return f"it fails in them ({type(found).__name__}: {first_line(found)})"
    # The chunks are judged together, since one row's rounding would stand out among a chunk's few.
    squares = [result.difference_from(expected) ** 2 for result in found]
    rows = [carry.chunk.pieces.rows for carry in carries]
    if np.average(squares, weights=rows) > trials.tolerance**2:
        return "a sequence gives other results in them than it does whole"
    return tuple(carries[0].handed_on.values())
