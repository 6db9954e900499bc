"""Attention over a packed prefix tree, with no square mask and no copy of a prefix's keys."""
