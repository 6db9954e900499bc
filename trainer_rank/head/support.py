"""Normalises target logprobs over the tokens that a sampler could draw.

A position's support is projected as more targets. The vocabulary's own normaliser then cancels in
`logprob[target] - logsumexp(logprob[support])`, so every kind of head serves, in its one pass.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainer_rank.head.parts import select
from trainer_rank.requests import IGNORE, Ints, OutputSpec
from trainer_rank.utils.transfer import upload


def within_support(targets: Tensor, support: Tensor, specs: Sequence[OutputSpec]) -> Tensor:
    """The logprobs of the `targets` of these requests, given those of their `support` tokens.

    Both are in the order of the requests and their positions, without the ignored ids. A request
    that has no support keeps its logprobs.
    """
    # The scored positions that have a support are numbered from 1. Number 0 normalises nothing.
    count, of_targets, of_support = 1, list[Ints](), list[Ints]()
    for spec in specs:
        if spec.targets is None or spec.support is None:
            of_targets.append(np.zeros(spec.target_count, np.int64))
            continue
        for numbers, ids in ((of_targets, spec.targets), (of_support, spec.support)):
            numbers.append(count + np.nonzero(ids[spec.scored] != IGNORE)[0])
        count += len(spec.scored)

    positions = upload(np.concatenate(of_support), support.device)
    maxima, sums = support.new_zeros(count), support.new_zeros(count)
    maxima.scatter_reduce_(0, positions, support.detach(), "amax", include_self=False)
    sums[:1].fill_(1)
    terms = torch.exp(support - maxima.index_select(0, positions))
    normalisers = sums.scatter_add(0, positions, terms).log() + maxima
    return targets - select(normalisers, np.concatenate(of_targets))
