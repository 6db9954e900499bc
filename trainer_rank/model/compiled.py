"""Keeps the layers that the user has compiled running as compiled code in every child.

Called as the user left it, a compiled layer would be compiled for each new length, would break its
graph at tree attention, and would run wholly uncompiled inside our checkpoint function. So a child
takes `torch.compile` off wherever it was put, and applies the same compiler to *regions*:

    compiled by the user                 its regions
    a layer, or a part of one            that module's `forward`
    the model, or its backbone           none, as its forward has our hooks and masks in it
    a `checkpoint_wrapper`               what is inside the wrapper
    a recurrent layer, in a packed child its parts but the mixer, whose calls follow the tree

A region's lengths are dynamic from its first call, and attention is one operator in its graph. Its
own hooks and its checkpointing stay outside, so FSDP2 and recomputation work as they do uncompiled.
"""

import copy
import functools
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from trainer_rank.attention.function import MaskHandle
from trainer_rank.attention.layout import TreeMask
from trainer_rank.model.hf_internals import CHECKPOINT_FUNCTION
from trainer_rank.model.layers import is_checkpoint_wrapper
from trainer_rank.utils import dynamo
from trainer_rank.utils.patching import Patch, shadow
from trainer_rank.utils.torch_internals import compiled_original, leaves_of, map_leaves

Function = Callable[..., Any]

# Inductor tunes its kernels for the length that it first compiles, which is a probe's few tokens.
# So children of at least this many rows, which no probe has, get a graph of their own.
_LONG_ROWS = 512


class CompiledLayers:
    """The compiled parts of a model, as they are at one call.

    Args:
        modules: Any `torch.compile` or DDP around the model, and then its own, outermost first.
        ends: The embeddings and the head, which are never compiled.
        mixers: Layers that the compiler cannot follow. What is beside them is compiled instead.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        ends: Iterable[nn.Module],
        mixers: Collection[nn.Module] = (),
    ) -> None:
        found = dynamo.compilations(modules)
        self.uncompiled: list[Patch] = [
            shadow(module, name, value)
            for module, how in found.items()
            for name, value in how.without.items()
        ]
        self._regions: dict[nn.Module, _Region] = {}
        covered = {part for end in ends for part in end.modules()}
        for module, how in found.items():  # the outermost first, whose compiler then decides
            if module in covered or _holds_a_model(module):
                continue
            covered.update(module.modules())
            for part in _regions_of(module, mixers):
                forward = found[part].without.get("forward") if part in found else None
                self._regions[part] = _Region(part, forward or part.forward, how.compiler)
        # Whether the whole model was compiled, and nothing that a child can run compiled.
        self.is_ignored = not self._regions and any(map(_holds_a_model, found))

    def __bool__(self) -> bool:
        return bool(self._regions)

    def switched_off(self) -> "CompiledLayers":
        """The same parts without any region, so that its `patches` only take the compiler off."""
        off = copy.copy(self)
        off._regions = {}
        return off

    def settings(self, modules: Sequence[nn.Module]) -> list[object]:
        """What the memory of these regions depends on, beyond the model's mode."""
        return [
            (index, dynamo.describe(self._regions[module].compiler))
            for index, module in enumerate(modules)
            if module in self._regions
        ]

    def patches(self, *, own_checkpointing: bool) -> list[Patch]:
        """These must follow a child's other patches."""
        patches = list(self.uncompiled)
        for module, region in self._regions.items():
            forward: Function = region
            # transformers may checkpoint inside the forward that we compile, so we do it instead.
            flagged = _is_layer(module) and vars(module).get("gradient_checkpointing")
            if flagged and own_checkpointing:
                patches.append((vars(module), "gradient_checkpointing", False))
                forward = region.checkpointed
            patches.append(shadow(module, "forward", forward))
        return patches


def _regions_of(module: nn.Module, mixers: Collection[nn.Module]) -> Iterator[nn.Module]:
    if dynamo.is_disabled(module) or module in mixers:
        return
    inside = list(module.modules())[1:]
    if (
        compiled_original(module) is not None
        or type(module).forward is nn.Module.forward  # a container, which is never called
        or any(is_checkpoint_wrapper(vars(part)) for part in (module, *inside))
        or any(_is_layer(part) or part in mixers for part in inside)
    ):
        for part in module.children():
            yield from _regions_of(part, mixers)
    else:
        yield module


def _holds_a_model(module: nn.Module) -> bool:
    from transformers import PreTrainedModel

    return any(isinstance(part, PreTrainedModel) for part in module.modules())


def _is_layer(module: nn.Module) -> bool:
    from transformers import GradientCheckpointingLayer

    return isinstance(module, GradientCheckpointingLayer)


class _Region:
    """Stands in for one module's `forward`, and calls it compiled."""

    def __init__(self, module: nn.Module, forward: Function, compiler: dynamo.Compiler) -> None:
        self._module, self._forward, self.compiler = module, forward, compiler
        self._compiled: dict[bool, Function] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves = leaves_of((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        for tensor in tensors:
            dynamo.mark_dynamic(tensor, _length_axes(tensor, tensors[0]))
        handles = {leaf: MaskHandle(leaf) for leaf in leaves if isinstance(leaf, TreeMask)}
        if handles:
            args, kwargs = map_leaves(
                lambda leaf: handles[leaf] if isinstance(leaf, TreeMask) else leaf, (args, kwargs)
            )
        is_long = bool(tensors) and tensors[0].shape[:-1].numel() >= _LONG_ROWS
        if is_long not in self._compiled:
            name = f"{type(self._module).__name__}_{'long' if is_long else 'short'}"
            self._compiled[is_long] = self.compiler(_entry(name))
        with dynamo.for_children():
            output = self._compiled[is_long](self._forward, args, kwargs)
        if handles:
            _keep_with_graph(list(handles.values()), leaves_of(output), tensors)
        return output

    def checkpointed(self, *args: Any, **kwargs: Any) -> Any:
        if not (self._module.training and torch.is_grad_enabled()):
            return self(*args, **kwargs)
        return vars(self._module)[CHECKPOINT_FUNCTION](functools.partial(self, **kwargs), *args)


def _length_axes(tensor: torch.Tensor, hidden: torch.Tensor) -> range:
    """The axes that may count rows. The compiler fixes any of them that meets a weight's shape.

    Rows of features, such as hidden states and rotary tables, have a last axis that does not.
    """
    has_rows = not set(hidden.shape[-2:-1]).isdisjoint(tensor.shape[:-1])
    has_features = has_rows and tensor.is_floating_point() and tensor.ndim <= 3
    return range(tensor.ndim - 1 if has_features else tensor.ndim)


@functools.cache
def _entry(name: str) -> Function:
    """A function for the compiler to trace. Graphs are cached by code, so each name has its own."""

    def call(forward: Function, args: Any, kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    return types.FunctionType(call.__code__.replace(co_name=name), globals())


def _keep_with_graph(kept: object, outputs: Iterable[Any], inputs: Iterable[torch.Tensor]) -> None:
    """Keeps an object alive while any autograd node between these inputs and outputs is."""
    earlier = {tensor.grad_fn for tensor in inputs}
    nodes: list[Any] = [output.grad_fn for output in outputs if isinstance(output, torch.Tensor)]
    while nodes:
        node = nodes.pop()
        # A node with no next one belongs to a parameter, and may outlive the graph.
        if node is None or node in earlier or not node.next_functions or __name__ in node.metadata:
            continue
        node.metadata[__name__] = kept
        nodes += (following for following, _ in node.next_functions)
