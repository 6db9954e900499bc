"""Counts the bytes that the head allocates. All of that counting is in this package.

The model's memory is probed, because its code is somebody else's. The head's code is ours, so its
memory is counted from the sizes of the requests, without running anything. Each module here
mirrors the code that allocates, and has to change with it:

    sizes.py     names the bytes of one logprob, token and index
    workload.py  mirrors how `head/readout.py` groups requests into projections
    readout.py   mirrors the order in which `head/readout.py` and its backward run them,
                 and what `head/{parts,statistics,support}.py` add
    linear.py    mirrors one projection by `head/{linear,forward,backward,tiles}.py`
    module.py    mirrors one projection by `head/module.py`

`tests/head/test_cost.py` compares the counts with real allocations.
"""

from trainer_rank.head.cost.module import Workspaces, variant
from trainer_rank.head.cost.readout import HeadBytes, HeadCost

__all__ = ["HeadBytes", "HeadCost", "Workspaces", "variant"]
