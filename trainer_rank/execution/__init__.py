"""Runs the children of a plan, and recomputes in backward what they did not keep."""
