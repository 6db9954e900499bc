"""The user's model: what it is made of, and how to call it without changing it.

`causal_lm.py` is the view that the rest of the library has. `checks/` tells which plans are right.
"""
