"""Predicts the memory of a plan, and keeps what real micro-batches have shown."""
