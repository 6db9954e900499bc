"""Chooses which probes to run: the largest that fits in the free memory."""

import math
from contextlib import suppress
from dataclasses import replace

import torch

from trainer_rank.cost.scaling import Scaling, Shape
from trainer_rank.memory import ledgers
from trainer_rank.profiling.extrapolation import Trace, extrapolate, needs_a_witness
from trainer_rank.profiling.probe import Prober

# Lengths are primes, so that a block's size tells how it grows. Every probe is compared with the
# first, and the second is the least that a prediction can be made from.
FIRST_PROBE, SECOND_PROBE = Shape(1, 5), Shape(1, 11)
# Larger probes predict better. They are listed best first, and wait for a call that has the memory.
# Padded rows need several sequences, and a length that nearly fills two of a scan's blocks of 64.
# So does a packed hybrid, whose recurrent layers pad each branch.
_PACKED_PROBES = (Shape(1, 67),)
_PADDED_PROBES = (Shape(3, 127), Shape(3, 61), Shape(1, 127), Shape(3, 11))
# A varlen scan keeps a float32 state for each segment, and makes a 16-bit one for each block. With
# two blocks in a segment, their sizes could not be told apart.
_VARLEN_PROBES = (Shape(3, 131), Shape(3, 61), Shape(3, 11))
# The witnesses of the best probes. Rounding up to a kernel's block gives each another size.
_WITNESSES = {Shape(1, 67): Shape(1, 131), Shape(3, 127): Shape(2, 61), Shape(3, 131): Shape(2, 61)}
# A larger probe runs if this many times its predicted peak is free.
_MARGIN = 1.25
_MARGIN_FROM_FIRST_PROBE = 2


def best_scaling(
    prober: Prober, best: Scaling | None, limit_bytes: int, too_large: dict[Shape, int]
) -> Scaling:
    """Returns `best`, unless there is none yet or a better probe now fits.

    A probe that runs out of memory is noted in `too_large`, with the bytes that were too few
    for it: the limit, less what other threads took meanwhile.
    """
    runner, model = prober.runner, prober.runner.model
    longest = min(filter(None, (model.max_positions, model.rope_length_limit)), default=math.inf)
    chunk_rows, first = runner.traits.chunk_rows, None
    shapes: tuple[Shape, ...] = _PACKED_PROBES if chunk_rows is None else _PADDED_PROBES
    if varlen := runner.traits.varlen_scans:
        shapes = _VARLEN_PROBES
    larger = [shape for shape in shapes if shape.length <= longest]

    def measure(first: Trace, shape: Shape) -> Scaling:
        traces, witness = prober.traces(shape), _WITNESSES.get(shape)
        has_odd_sizes = needs_a_witness(first, traces[0], chunk_rows)
        if has_odd_sizes:  # they may be the shares of experts that run one at a time
            with suppress(torch.OutOfMemoryError):
                traces += replace(prober, one_token=True).traces(shape)
        scaling = extrapolate(first, traces, chunk_rows, varlen=varlen)
        if (
            witness is not None
            and witness.length <= longest
            and _MARGIN * _probe_bytes(scaling, witness) <= limit_bytes
            and has_odd_sizes
        ):
            with suppress(torch.OutOfMemoryError):
                return extrapolate(
                    first, traces, chunk_rows, prober.baseline(witness), varlen=varlen
                )
        return scaling

    if best is None:
        first, second = prober.baseline(FIRST_PROBE), SECOND_PROBE
        # Nothing in a packed child grows faster than its rows, so the first probe bounds the best.
        row_bytes = first.events.sizes.cumsum().max() / FIRST_PROBE.rows
        affordable_rows = limit_bytes / (_MARGIN_FROM_FIRST_PROBE * row_bytes)
        if chunk_rows is None and larger and larger[0].rows <= affordable_rows:
            second = larger[0]
        best = measure(first, second)
    for shape in larger:
        if shape == best.probed:
            break
        if _MARGIN * max(_probe_bytes(best, shape), too_large.get(shape, 0)) <= limit_bytes:
            with ledgers.meter(model.device) as meter:
                try:
                    first = first or prober.baseline(FIRST_PROBE)
                    return measure(first, shape)
                except torch.OutOfMemoryError:
                    too_large[shape] = limit_bytes - meter.read().other_threads_child_peak_bytes
    return best


def _probe_bytes(scaling: Scaling, shape: Shape) -> int:
    peaks = scaling.at(shape, [0] * len(scaling.attention_calls))
    return max(peaks.forward, peaks.backward)  # not `first_backward`: a probe keeps no gradients
