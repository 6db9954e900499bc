"""The mixin for transformers' `Trainer`. "Stock" means the `Trainer` without the mixin."""
