"""Which probes to run: the best that there is room for."""

import torch

from trainer_rank.cost.scaling import Scaling, Shape, measure
from trainer_rank.profiling.probe import Prober

# Primes, so that an allocation's size tells how it grows. Every probe is compared with the first.
FIRST_PROBE, SECOND_PROBE = Shape(1, 5), Shape(1, 11)
# Better ones, best first, wait for a call that has room for them. Padded rows need several
# sequences, and a length that nearly fills two of the usual chunks of 64.
_PACKED_PROBES = (Shape(1, 67),)
_PADDED_PROBES = (Shape(3, 127), Shape(3, 61), Shape(1, 127), Shape(3, 11))


def best_scaling(
    prober: Prober, best: Scaling | None, limit_bytes: int, too_large: dict[Shape, int]
) -> Scaling:
    """`best`, unless there is none, or there is now room for a better probe. `too_large` keeps the
    probes that ran out of memory, with the limit that they broke."""
    runner, model = prober.runner, prober.runner.model
    longest = min(filter(None, (model.max_positions, model.rope_length_limit)), default=2**62)
    better = [
        s for s in (_PACKED_PROBES if runner.packed else _PADDED_PROBES) if s.length <= longest
    ]
    chunk_rows, first = runner.traits.chunk_rows, None
    if best is None:
        first = prober.first(FIRST_PROBE)
        # Nothing in a packed child grows faster than its rows, so the second can often be skipped.
        row_bytes = first.events.sizes.cumsum().max() / FIRST_PROBE.rows
        roomy = runner.packed and better and 2 * row_bytes * better[0].rows <= limit_bytes
        best = measure(first, prober.traces(better[0] if roomy else SECOND_PROBE), chunk_rows)
    for shape in better:
        if shape == best.probed:
            break
        peaks = best.at(shape, [0] * len(best.attention_calls))  # a probe keeps no gradients
        if 1.25 * max(peaks.forward, peaks.backward, too_large.get(shape, 0)) <= limit_bytes:
            try:
                return measure(first or prober.first(FIRST_PROBE), prober.traces(shape), chunk_rows)
            except torch.OutOfMemoryError:
                too_large[shape] = limit_bytes
    return best
