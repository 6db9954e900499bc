"""Predicts the memory of a plan, and keeps what real micro-batches have shown.

A prediction is built from the bottom up:

    scaling.py         the model's peaks at any size, from the probes of `profiling/`
    child_memory.py    one child: those peaks, the head's counted ones, and any carried state
    plan_memory.py     the children in order, and then their backward in reverse
    retained_graph.py  what more it takes if that backward retains the graph, or runs again
    loss_profile.py    the caller's loop body, bounded by earlier measurements (`bounds.py`)
    memory_model.py    all of these and any floor, as the `Estimate` that the planner asks for

`learning.py` writes each micro-batch's measurements to the `Profile` (`profile.py`). Only
`profile_keys.py` and `profile_file.py` know how one is named and stored.

The planner's searches rely on an estimate never falling when work is added. So no coefficient of a
probe is negative, and neither bound on a loss falls as a size grows. There are two exceptions: a
request that is given the others' `top_k` joins their projection, and a larger set of outputs may
have been measured with a lighter loss. A search may then stop early, but its plan still fits.
"""
