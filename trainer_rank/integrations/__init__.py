"""Integrations with other libraries. Each can be imported without the library that it is for."""

from trainer_rank.integrations.hf_trainer.mixin import TrainerRankMixin
from trainer_rank.integrations.padded import from_padded, to_padded

__all__ = ["TrainerRankMixin", "from_padded", "to_padded"]
