"""The life of one call. `scheduler.py` drives it, and is the place to start reading.

`request_batch.py` reads the inputs, and `budget.py` says how much memory is left. `admit.py` then
decides what runs next, or `explain.py` says why nothing can. What each micro-batch shows goes to
`learn.py` and `log.py`.
"""
