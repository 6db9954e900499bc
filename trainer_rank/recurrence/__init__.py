"""Convolutions and scans along a packed prefix tree, with their state forked at each branch."""
