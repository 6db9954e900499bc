"""Runs the model on a few tokens, to learn how its memory grows.

profiler.py          decides when to probe, and makes the `MemoryModel`
probe.py             chooses the probes that fit, and runs them
allocation_trace.py  records a probe's allocations
extrapolation.py     derives from two probes the peaks at any size
"""
