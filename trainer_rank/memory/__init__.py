"""Measuring memory, and learning from what was measured."""
