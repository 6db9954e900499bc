"""Runs the model on a few tokens, to learn how its memory grows."""
