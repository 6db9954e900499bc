"""Makes the model's own activation checkpointing work with children.

A checkpointed layer runs again inside the caller's backward, long after its child's patches were
undone, so each checkpoint function is wrapped to apply them again. Also, a replayed child frees its
activations through autograd's saved-tensor hooks. Checkpointing keeps some tensors outside of those
hooks, and the wrappers here hand these to autograd or drop them. They also see to it that what a
recomputation has made goes once backward has passed it, even if backward never read it.
"""

import copy
import enum
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping, MutableSequence, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.checkpoint import GraphExecGroup

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model.hf_internals import CHECKPOINT_FUNCTION
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.patching import Patch, call_patched, first_pre_hook, patched
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.sweep import Placeholder, Sweep
from trainer_rank.utils.torch_internals import (
    FORWARD_PRE_HOOKS,
    current_backward_id,
    inner_saved_tensor_hooks,
    saved_tensor_hooks,
)

Function = Callable[..., Any]

OUR_CHECKPOINT = "trainer_rank_checkpoint"  # the name in a patch that brings a checkpoint function
_WRAPPERS_CHECKPOINT = "checkpoint_fn"  # of PyTorch's `checkpoint_wrapper`


class Checkpointing(enum.Enum):
    """Whether the model's own activation checkpointing is in effect."""

    OURS = enum.auto()  # each child's plan says which layers, and they are never reentrant
    ON = enum.auto()  # of any kind
    IDLE_IN_EVAL_MODE = enum.auto()  # transformers checkpoints only layers that are in train mode
    OFF = enum.auto()
    UNSUPPORTED = enum.auto()  # `gradient_checkpointing_enable()` would raise


def checkpointing_of(modules: Sequence[nn.Module]) -> Checkpointing:
    """`modules` are all of a model's, the outermost first."""
    if any(is_checkpoint_wrapper(vars(module)) for module in modules):
        return Checkpointing.ON
    enabled = [module for module in modules if vars(module).get("gradient_checkpointing")]
    # transformers also flags the backbone around the layers, whose own mode does not matter.
    flagged = set(enabled)
    layers = [one for one in enabled if len(flagged.intersection(one.modules())) == 1]
    if layers:
        training = any(layer.training for layer in layers)
        return Checkpointing.ON if training else Checkpointing.IDLE_IN_EVAL_MODE
    return Checkpointing.OFF if supports_checkpointing(modules) else Checkpointing.UNSUPPORTED


def supports_checkpointing(modules: Sequence[nn.Module]) -> bool:
    declared = (getattr(type(one), "supports_gradient_checkpointing", None) for one in modules)
    return next((flag for flag in declared if flag is not None), False)


def checkpoint_options(checkpoint: object) -> dict[str, Any] | None:
    """The keywords that are bound to PyTorch's `checkpoint`, or None for any other function."""
    if not isinstance(checkpoint, functools.partial):
        return None
    return checkpoint.keywords if checkpoint.func is torch.utils.checkpoint.checkpoint else None


def may_be_reentrant(namespaces: Iterable[dict[str, Any]]) -> bool:
    """Whether one of these modules has a checkpoint in force that is reentrant or of unknown kind.
    Such a layer's forward builds no graph, so only its results can carry gradients."""
    functions = []
    for namespace in namespaces:
        if is_checkpoint_wrapper(namespace):
            functions.append(namespace[_WRAPPERS_CHECKPOINT])
        elif namespace.get("gradient_checkpointing") and namespace.get("training"):
            functions.append(namespace.get(CHECKPOINT_FUNCTION))
    options = (checkpoint_options(function) or {} for function in functions)
    return any(one.get("use_reentrant") is not False for one in options)


def is_checkpoint_wrapper(namespace: dict[str, Any]) -> bool:
    return _WRAPPERS_CHECKPOINT in namespace and "checkpoint_impl" in namespace


def recomputing_under(
    patches: Sequence[Patch], namespaces: Iterable[dict[str, Any]], device: torch.device
) -> Iterator[Patch]:
    """Replaces the checkpoint functions of these modules, and those that `patches` bring, with
    ones that recompute under `patches`."""
    for namespace, name, checkpoint in patches:
        if name == OUR_CHECKPOINT:
            yield namespace, name, _applying(patches, checkpoint, device)
    for namespace in namespaces:
        if CHECKPOINT_FUNCTION in namespace:
            checkpoint = _applying(patches, namespace[CHECKPOINT_FUNCTION], device)
            yield namespace, CHECKPOINT_FUNCTION, checkpoint
        if is_checkpoint_wrapper(namespace):
            checkpoint = _applying(patches, namespace[_WRAPPERS_CHECKPOINT], device)
            yield namespace, _WRAPPERS_CHECKPOINT, functools.partial(_bind_keywords, checkpoint)


class RecomputationGuard:
    """Refuses activation checkpointing that `recomputing_under` cannot reach.

    A probe runs its backward inside `watching()`, which puts a hook on every module. It adds
    `exemption` to its child's patches, which takes those hooks off again. So a hook fires only if
    its module is recomputed without the child's patches, and compiled code never meets one.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self.exemption: list[Patch] = [
            (vars(one), FORWARD_PRE_HOOKS, vars(one)[FORWARD_PRE_HOOKS]) for one in modules
        ]

    def watching(self) -> AbstractContextManager[object]:
        return patched([first_pre_hook(module, _refuse_recomputation) for module in self._modules])


def _refuse_recomputation(module: nn.Module, _args: object) -> None:
    raise TrainerRankRuntimeSupportError(
        f"{type(module).__name__} runs again in backward, under activation checkpointing that "
        "cannot be given a child's attention and adapter. Use gradient_checkpointing_enable() or "
        "PyTorch's checkpoint_wrapper()."
    )


def _bind_keywords(checkpoint: Function, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `checkpoint` as transformers does, with the layer's keywords bound into a partial."""
    return checkpoint(functools.partial(function, **kwargs), *args)


def _applying(patches: Sequence[Patch], checkpoint: Function, device: torch.device) -> Function:
    def with_any_checkpoint(function: Function, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(functools.partial(call_patched, patches, function), *args, **kwargs)

    def with_pytorchs_checkpoint(function: Function, *args: Any, **kwargs: Any) -> Any:
        function, lifted = _lift_keywords(function)
        options = checkpoint_options(checkpoint) or {}
        # PyTorch would keep the random state as a tensor, which no replay could free.
        preserves = options.get("preserve_rng_state", True)
        random, calls = RandomState(device) if preserves else None, 0
        is_swept = options.get("use_reentrant") is False and torch.is_grad_enabled()

        @interruptible
        def layer(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            calls += 1
            with (
                random.restored() if random and calls > 1 else nullcontext(),
                _SweptCheckpoint().hooks() if is_swept and calls == 1 else nullcontext(),
                patched(patches),
            ):
                return function(*map(_SharedContainer.opened, args), **kwargs)

        args = tuple(map(_SharedContainer.around, args))
        return checkpoint(layer, *args, *lifted, preserve_rng_state=False, **kwargs)

    is_pytorchs = checkpoint_options(checkpoint) is not None
    return with_pytorchs_checkpoint if is_pytorchs else with_any_checkpoint


class _SharedContainer:
    """A dict or a list in which layers leave tensors for later ones, such as shared keys.

    A recomputation must read what its forward read, and what it writes must reach nobody. A tensor
    that it left in the original would also keep its whole graph alive.
    """

    def __init__(self, container: Any) -> None:
        self._original, self._as_it_was = container, copy.copy(container)

    @classmethod
    def around(cls, argument: Any) -> Any:
        return cls(argument) if isinstance(argument, MutableMapping | MutableSequence) else argument

    @classmethod
    def opened(cls, argument: Any) -> Any:
        if not isinstance(argument, cls):
            return argument
        original, argument._original = argument._original, None
        return copy.copy(argument._as_it_was) if original is None else original


class _Recomputed(Placeholder):
    """Wraps the placeholder that a non-reentrant checkpoint has for one tensor."""

    __slots__ = ("checkpoint", "inner", "taken_from")

    def __init__(self, checkpoint: "_SweptCheckpoint", inner: object) -> None:
        super().__init__()
        self.checkpoint, self.inner = checkpoint, inner
        self.taken_from = 0  # the latest recomputation that has given up this tensor

    def release(self) -> None:
        self.checkpoint.discard(self)


class _SweptCheckpoint:
    """Lets a `Sweep` free the recomputed tensors of the checkpoint inside which this is made.

    PyTorch recomputes them once in each backward, and holds each until it is unpacked. So the way
    to free one is to unpack it. To be recomputed again, it must be unpacked in a new group.
    """

    def __init__(self) -> None:
        hooks = saved_tensor_hooks()
        assert hooks is not None
        self._inner_pack, self._inner_unpack = hooks
        self._saved: list[weakref.ref[_Recomputed]] = []
        self._recomputations = 0
        self._backward: int | None = None  # that of the latest recomputation
        self._group: AbstractContextManager[object] = nullcontext()

    def hooks(self) -> AbstractContextManager[object]:
        return inner_saved_tensor_hooks(self._pack, self._unpack)

    def discard(self, saved: _Recomputed) -> None:
        if self._backward == current_backward_id() and saved.taken_from < self._recomputations:
            self._take(saved)

    def _pack(self, tensor: torch.Tensor) -> _Recomputed:
        saved = _Recomputed(self, self._inner_pack(tensor))
        self._saved.append(weakref.ref(saved))
        return saved

    def _unpack(self, saved: _Recomputed) -> torch.Tensor:
        if (backward := current_backward_id()) < 0:
            return self._inner_unpack(saved.inner)
        sweep = Sweep.of_this_backward()
        sweep.reach(saved)
        if backward != self._backward:
            self._group = nullcontext()
        elif saved.taken_from < self._recomputations:
            return self._take(saved)
        else:  # this backward has come back, as it can when another thread runs a part of the loss
            for reference in self._saved:
                if (other := reference()) is not None:
                    self.discard(other)
            self._group = GraphExecGroup()
        self._backward = None  # until the recomputation has succeeded
        self._recomputations += 1
        tensor = self._take(saved)
        self._backward = backward
        sweep.follow(self._saved)
        return tensor

    def _take(self, saved: _Recomputed) -> torch.Tensor:
        saved.taken_from = self._recomputations
        with self._group:
            return self._inner_unpack(saved.inner)


def _lift_keywords(function: Function) -> tuple[Function, list[torch.Tensor]]:
    """Turns a partial's tensor keywords into trailing positional arguments, and returns those too.

    transformers binds masks and rotary tables into the partial that it checkpoints, and the graph
    keeps that partial alive. As arguments they become saved tensors, which a replay can free.
    Its dicts and lists become `_SharedContainer`s.
    """
    if not isinstance(function, functools.partial):
        return function, []
    others: dict[str, Any] = {}
    counts: dict[str, int | None] = {}
    lifted: list[torch.Tensor] = []
    for name, value in function.keywords.items():
        parts = value if type(value) is tuple else (value,)
        if parts and all(type(part) is torch.Tensor and not part.requires_grad for part in parts):
            counts[name] = len(parts) if parts is value else None
            others[name] = None  # holds its place, or the compiler would compile the layer again
            lifted += parts
        else:
            others[name] = _SharedContainer.around(value)
    unbound, total = functools.partial(function.func, *function.args), len(lifted)

    def bound_again(*args: Any, **kwargs: Any) -> Any:
        kwargs = {name: _SharedContainer.opened(value) for name, value in others.items()} | kwargs
        own = len(args) - total
        tensors = iter(args[own:])
        for name, count in counts.items():
            kwargs[name] = (
                next(tensors) if count is None else tuple(itertools.islice(tensors, count))
            )
        return unbound(*args[:own], **kwargs)

    return bound_again, lifted


def release_embedding_leaf(_module: object, _args: object, embedded: Any) -> torch.Tensor | None:
    """A forward hook for the input embeddings that keeps their output out of the graph.

    For checkpointing, transformers makes the output of frozen embeddings a leaf that requires a
    gradient. The graph would hold that leaf, and later a gradient that nobody reads.
    """
    if isinstance(embedded, torch.Tensor) and embedded.is_leaf and embedded.requires_grad:
        result: torch.Tensor = _Source.apply(embedded.new_empty(0).requires_grad_(), [embedded])
        return result
    return None


class _Source(torch.autograd.Function):
    """Makes a tensor require a gradient, which is dropped. In a list, autograd does not see it."""

    @staticmethod
    def forward(ctx: Any, _anchor: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0].detach()

    @staticmethod
    def backward(ctx: Any, _gradient: torch.Tensor) -> tuple[None, None]:
        return None, None
