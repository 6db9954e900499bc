"""The mixin for transformers' `Trainer`."""
