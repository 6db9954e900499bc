"""Turns `torch_compile=True`, which compiles the model as a whole, into compiled layers.

A child cannot run a graph of the whole model, since it has our hooks and masks in it. It does keep
compiled layers compiled (`model/compiled.py`).
"""

from collections.abc import Iterator

from torch import nn

from trainer_rank.sharding.wrappers import unwrap
from trainer_rank.utils import dynamo
from trainer_rank.utils.patching import Patch, shadow


def compiled_layers(model: nn.Module) -> list[Patch]:
    """Patches that give each layer the compiler of the whole `model`, if it has one.

    They are in force only for our own passes, so generation and the trained model are as stock.
    """
    module = unwrap(model).module
    for wrapper in model.modules():  # the outermost first
        if (compilation := dynamo.compilation_of(wrapper)) is not None:
            layers = _uncompiled_layers(module)
            return [shadow(one, "forward", compilation.compiler(one.forward)) for one in layers]
        if wrapper is module:
            break
    return []


def _uncompiled_layers(module: nn.Module) -> Iterator[nn.Module]:
    from transformers import GradientCheckpointingLayer

    for part in module.children():
        if dynamo.compilation_of(part) is not None or dynamo.is_disabled(part):
            continue
        if isinstance(part, GradientCheckpointingLayer):
            yield part
        else:
            yield from _uncompiled_layers(part)
