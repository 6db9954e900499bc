"""Measures the memory that tensors take, and how much a device has free."""
