"""Attention through kernels that take many sequences in one call. It is the GPU's back end."""
