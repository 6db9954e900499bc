"""What a model may be wrapped in, and how one forward and backward run under FSDP2."""
