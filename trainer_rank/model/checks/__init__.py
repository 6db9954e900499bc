"""The self-check, which tells by running a model which plans are right for it.

`self_check.py` runs for every model, and calls `packing.py` and `scan.py`. A model with code of the
user's (`users_code.py`) also gets `backward.py` and `size.py`. They compare forwards through
`trials.py`, and write their findings into the `ModelTraits` of `traits.py`.
`profiling/self_checks.py` decides when each is due.

The checks use made-up tokens and the active adapter. They cannot see code that acts only on certain
tokens or that a variable switches on later, or a count that is kept outside the modules.
"""
