"""NEFTune's noise in a child, at the scale that it has in the padded batch.

transformers adds uniform noise to the embeddings, within `alpha / sqrt(columns * hidden size)`. A
child has other columns than the batch that it came from: a packed one is a single long row. So the
noise would shrink as micro-batches grow, and training would depend on the budget.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model.checkpointing import release_embedding_leaf
from trainer_rank.utils.patching import Patch, patched
from trainer_rank.utils.torch_internals import FORWARD_HOOKS

_ALPHA = "neftune_noise_alpha"  # an attribute of the embeddings, while NEFTune is on


def noise_at_width(embeddings: nn.Module, width: int) -> list[Patch]:
    """Patches that give every child the noise of a batch with `width` columns.

    There are none while NEFTune is off. They need to be in force only during the forward.
    """
    if _ALPHA not in vars(embeddings):
        return []
    from transformers.integrations.neftune import neftune_post_forward_hook

    hooks = vars(embeddings)[FORWARD_HOOKS]
    patches: list[Patch] = [
        (hooks, key, _ScaledNoise(hook, width))
        for key, hook in hooks.items()
        if hook is neftune_post_forward_hook
    ]
    if not patches:
        raise TrainerRankRuntimeSupportError(
            f"The input embeddings have a {_ALPHA}, but not transformers' own NEFTune hook. Other "
            f"noise may depend on the padded width, which a child does not have. Set {_ALPHA} in "
            "the Trainer's arguments instead."
        )
    return patches


def no_noise(embeddings: nn.Module) -> list[Patch]:
    """Patches that switch NEFTune off."""
    return [(vars(embeddings), _ALPHA, 0.0)] if _ALPHA in vars(embeddings) else []


def present_noise(embeddings: nn.Module) -> list[Patch]:
    """The patches of `noise_at_width` that are in force now, for a replay to apply again."""
    hooks = vars(embeddings)[FORWARD_HOOKS]
    return [(hooks, key, hook) for key, hook in hooks.items() if isinstance(hook, _ScaledNoise)]


@dataclass(frozen=True)
class _ScaledNoise:
    """Calls transformers' hook with an alpha that makes up for the child's number of columns."""

    hook: Callable[[nn.Module, object, torch.Tensor], torch.Tensor]
    width: int

    def __call__(self, module: nn.Module, args: object, embedded: torch.Tensor) -> torch.Tensor:
        released = release_embedding_leaf(module, args, embedded)  # the sum would hide the leaf
        alpha = vars(module)[_ALPHA] * math.sqrt(embedded.shape[1] / self.width)
        with patched([(vars(module), _ALPHA, alpha)]):
            return self.hook(module, args, embedded if released is None else released)
