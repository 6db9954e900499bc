"""Attention over a packed prefix tree, and over the keys of earlier chunks, with no square mask."""
