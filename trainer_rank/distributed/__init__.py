"""Several processes on PyTorch's own engines: what the ranks agree on, and when."""
