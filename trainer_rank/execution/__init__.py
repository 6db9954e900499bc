"""Calling the model. transformers and PEFT are imported only here, and only when first needed."""
