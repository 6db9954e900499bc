"""Turns `torch_compile=True`, which would compile the model as a whole, into compiled layers.

A child cannot run a graph of the whole model, since it has our hooks and masks in it. It does keep
compiled layers compiled (`model/compiled.py`).
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer_rank.model.discovery import name_of
from trainer_rank.utils import dynamo
from trainer_rank.utils.messages import WarnOnce
from trainer_rank.utils.patching import Patch, call_patched, shadow


class LayerCompiler:
    """Takes compilation over from an `Accelerator`, which then prepares its models uncompiled."""

    def __init__(self, accelerator: Any) -> None:
        from accelerate.utils import DynamoBackend

        self._warn_once = WarnOnce()
        plugin = accelerator.state.dynamo_plugin
        self._options: dict[str, Any] | None = None
        if plugin.backend == DynamoBackend.NO:
            return
        self._options = plugin.to_kwargs()
        # All the accelerators of a process share the plugin, so it cannot be changed for good.
        switched_off = [(vars(plugin), "backend", DynamoBackend.NO)]
        accelerator.prepare = partial(call_patched, switched_off, accelerator.prepare)
        accelerator.prepare_model = partial(call_patched, switched_off, accelerator.prepare_model)

    def patches(self, model: nn.Module) -> list[Patch]:
        """These go around our own passes, so generation and the trained model stay uncompiled."""
        if self._options is None:
            return []
        if not (layers := list(_layers_in(model))):
            self._warn_once(
                f"{name_of(model)} runs uncompiled, because transformers does not mark its layers. "
                "Call compile() on each of them in place of torch_compile, and they stay compiled."
            )
        compiler = torch.compile(**self._options)
        return [
            shadow(layer, "forward", compiler(layer.forward))
            for layer in layers
            if dynamo.compilation_of(layer) is None and not dynamo.is_disabled(layer)
        ]


def _layers_in(module: nn.Module) -> Iterator[nn.Module]:
    from transformers import GradientCheckpointingLayer

    if isinstance(module, GradientCheckpointingLayer):
        yield module
    else:
        for part in module.children():
            yield from _layers_in(part)
