"""Checkpoints as many of a model's layers as a child's plan says."""

from collections.abc import Sequence

from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checkpointing import UnrepeatableLayerError as UnrepeatableLayerError
from trainer_rank.model.checkpointing import checkpointing_layers
from trainer_rank.utils.patching import Patch


def with_recomputation(model: CausalLM, patches: Sequence[Patch], layers: int) -> list[Patch]:
    """A child's `patches`, and then those that checkpoint the model's first `layers` layers."""
    if not layers:
        return list(patches)
    chosen = model.layers.now()[:layers]
    assert len(chosen) == layers
    return [*patches, *checkpointing_layers(chosen, patches, model.device)]
