"""Tries every causal LM in the installed transformers against the plain model."""
