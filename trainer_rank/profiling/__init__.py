"""Runs the model on a few tokens, to learn what it does and how its memory grows.

self_checks.py       decides when the self-check is due, and makes the `Runner`
profiler.py          decides when to probe, and makes the `MemoryModel`
probe.py             chooses the probes that fit, and runs them
allocation_trace.py  records a probe's allocations
extrapolation.py     derives from two probes the peaks at any size
"""
