"""Runs a child's checkpointed layers: those that its plan recomputes, and the model's own.

`checkpointing_layers` puts the plan's layers under PyTorch's `checkpoint`. From there on both kinds
are treated alike, by `recomputing_under`, which wraps every checkpoint function:

- A layer runs again inside the caller's backward, long after its child's patches were undone. The
  wrapper applies them again.
- A replayed child frees its activations through autograd's saved-tensor hooks. A checkpoint keeps
  some tensors outside of those, and the wrapper hands these to autograd or drops them.
- What a recomputation has made goes once backward has passed it, even if backward never read it.

`layers.py` tells how the model's own checkpointing is set up.
"""

import copy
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
from trainer_rank.model.layers import WRAPPERS_CHECKPOINT, checkpoint_options, is_checkpoint_wrapper
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.patching import (
    Args,
    Interceptor,
    Kwargs,
    Patch,
    call_patched,
    first_pre_hook,
    patched,
    shadow,
)
from trainer_rank.utils.recomputation import Comparison, PendingChecks, Placeholder, Sweep
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.torch_internals import (
    FORWARD_PRE_HOOKS,
    current_backward_id,
    inner_saved_tensor_hooks,
    leaves_of,
    saved_tensor_hooks,
    tensors_of,
    version_counter,
)

Function = Callable[..., Any]

_OUR_CHECKPOINT = "trainer_rank_checkpoint"  # the name in the patch that brings our function


class UnrepeatableLayerError(TrainerRankRuntimeSupportError):
    """A recomputation gave other results than its forward."""


def checkpointing_layers(
    layers: Sequence[nn.Module], patches: Sequence[Patch], device: torch.device
) -> list[Patch]:
    """The patches that checkpoint these layers, to follow a child's other `patches`.

    They wrap a layer's `forward`, and not its call as transformers' flags do. So they work in eval
    mode too, and the layer's own hooks and FSDP2's run once: ranks need not agree on how many
    layers they recompute. The checkpoint is non-reentrant. The graph is that of the plain forward,
    so gradients also flow through whatever a layer hands on beside its result.
    """
    with patched(patches):
        forwards = [layer.forward for layer in layers]  # which may be compiled
    # A recomputation would otherwise stop at the last saved tensor, and give no results.
    ours = functools.partial(
        torch.utils.checkpoint.checkpoint, use_reentrant=False, early_stop=False
    )
    slot: dict[str, Function] = {_OUR_CHECKPOINT: ours}  # `recomputing_under` patches this
    checks = PendingChecks()

    def checkpointed(layer: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        comparison = Comparison(checks, device, functools.partial(_other_results, layer))
        call = _CheckedCall(layer, forward, comparison)
        return _bind_keywords(slot[_OUR_CHECKPOINT], call, *args, **kwargs)

    more: list[Patch] = [(slot, _OUR_CHECKPOINT, ours)]
    for layer, forward in zip(layers, forwards, strict=True):
        more.append(shadow(layer, "forward", functools.partial(checkpointed, layer, forward)))
    return more


class _CheckedCall:
    """One forward of a layer, and its recomputations. The user may never have asked for those, so
    they must use the same weights and give the same results, or raise."""

    def __init__(self, layer: nn.Module, forward: Function, comparison: Comparison) -> None:
        self._layer, self._forward, self._comparison = layer, forward, comparison
        self._versions: list[tuple[torch.Tensor, int]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(self._forward, *args, **kwargs)
        return self._again(run) if self._comparison.is_ready else self._first(run)

    def _first(self, run: Function) -> Any:
        before = [(weight, version_counter(weight)) for weight in self._layer.parameters()]
        results = run()
        # A parametrization assigns a weight to itself in every forward, which counts as a write.
        self._versions = [(weight, old) for weight, old in before if version_counter(weight) == old]
        self._comparison.expect(rows_to_compare(results))
        return results

    def _again(self, run: Function) -> Any:
        changed = {id(weight) for weight, old in self._versions if version_counter(weight) != old}
        with _RefusingWeights(changed) if changed else nullcontext():
            results = run()
        self._comparison.compare(rows_to_compare(results))
        return results


def rows_to_compare(results: object) -> list[torch.Tensor]:
    """The part of a module's results that must repeat when it runs again, as tables of rows."""
    trained = (leaf for leaf in tensors_of(results) if leaf.requires_grad and leaf.ndim > 1)
    return [leaf.detach().flatten(0, -2) for leaf in trained]


def _other_results(layer: nn.Module) -> UnrepeatableLayerError:
    return UnrepeatableLayerError(
        f"{type(layer).__name__} did not repeat its forward when it was recomputed: the results "
        "differ. A hook, buffer or attribute changed between the forward and its backward, the "
        "forward keeps state of its own, or another thread drew random numbers beside its dropout. "
        "Change the model only after backward, or pass recompute='model'."
    )


class _RefusingWeights(Interceptor):
    """Raises when a weight with one of these ids is used. Another adapter's may change freely."""

    def __init__(self, changed: set[int]) -> None:
        super().__init__()
        self._changed = changed

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        is_used = not self._changed.isdisjoint(map(id, leaves_of((args, kwargs))))
        if is_used and isinstance(result, torch.Tensor):
            raise RuntimeError(
                "A weight changed between a recomputed layer's forward and its backward. Run "
                "backward before the optimizer's step."
            )
        return result


def recomputing_under(
    patches: Sequence[Patch], namespaces: Iterable[dict[str, Any]], device: torch.device
) -> Iterator[Patch]:
    """Replaces the checkpoint functions of these modules, and those that `patches` bring, with
    ones that recompute under `patches`."""
    for namespace, name, checkpoint in patches:
        if name == _OUR_CHECKPOINT:
            yield namespace, name, _applying(patches, checkpoint, device)
    for namespace in namespaces:
        if CHECKPOINT_FUNCTION in namespace:
            checkpoint = _applying(patches, namespace[CHECKPOINT_FUNCTION], device)
            yield namespace, CHECKPOINT_FUNCTION, checkpoint
        if is_checkpoint_wrapper(namespace):
            checkpoint = _applying(patches, namespace[WRAPPERS_CHECKPOINT], device)
            yield namespace, WRAPPERS_CHECKPOINT, functools.partial(_bind_keywords, checkpoint)


def _bind_keywords(checkpoint: Function, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `checkpoint` as transformers does, with the layer's keywords bound into a partial."""
    return checkpoint(functools.partial(function, **kwargs), *args)


def _applying(patches: Sequence[Patch], checkpoint: Function, device: torch.device) -> Function:
    """Wraps one checkpoint function. One that is not PyTorch's gets the patches, and no more."""
    options = checkpoint_options(checkpoint)

    def with_any_checkpoint(function: Function, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(functools.partial(call_patched, patches, function), *args, **kwargs)

    def with_pytorchs_checkpoint(function: Function, *args: Any, **kwargs: Any) -> Any:
        assert options is not None
        function, lifted = _lift_keywords(function)
        # PyTorch would keep the random state as a tensor, which no replay could free.
        random = RandomState(device) if options.get("preserve_rng_state", True) else None
        is_swept = options.get("use_reentrant") is False and torch.is_grad_enabled()
        calls = 0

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

    return with_any_checkpoint if options is None else with_pytorchs_checkpoint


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


class _CheckpointPlaceholder(Placeholder):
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
        self._saved: list[weakref.ref[_CheckpointPlaceholder]] = []
        self._recomputations = 0
        self._backward: int | None = None  # that of the latest recomputation
        self._group: AbstractContextManager[object] = nullcontext()

    def hooks(self) -> AbstractContextManager[object]:
        return inner_saved_tensor_hooks(self._pack, self._unpack)

    def discard(self, saved: _CheckpointPlaceholder) -> None:
        if self._backward == current_backward_id() and saved.taken_from < self._recomputations:
            self._take(saved)

    def _pack(self, tensor: torch.Tensor) -> _CheckpointPlaceholder:
        saved = _CheckpointPlaceholder(self, self._inner_pack(tensor))
        self._saved.append(weakref.ref(saved))
        return saved

    def _unpack(self, saved: _CheckpointPlaceholder) -> torch.Tensor:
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

    def _take(self, saved: _CheckpointPlaceholder) -> torch.Tensor:
        saved.taken_from = self._recomputations
        with self._group:
            return self._inner_unpack(saved.inner)


def release_embedding_leaf(_module: object, _args: object, embedded: Any) -> torch.Tensor | None:
    """A forward hook for the input embeddings that keeps their output out of the graph.

    For checkpointing, transformers makes the output of frozen embeddings a leaf that requires a
    gradient. The graph would hold that leaf, and later a gradient that nobody reads.
    """
    if isinstance(embedded, torch.Tensor) and embedded.is_leaf and embedded.requires_grad:
        return _as_source(embedded)
    return None


def require_a_gradient(_module: object, _args: object, embedded: Any) -> torch.Tensor | None:
    """A forward hook for frozen input embeddings, which makes backward go down to their output."""
    is_needed = torch.is_grad_enabled() and torch.is_tensor(embedded) and not embedded.requires_grad
    return _as_source(embedded) if is_needed else None


def _as_source(tensor: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = _Source.apply(tensor.new_empty(0).requires_grad_(), [tensor])
    return result


class _Source(torch.autograd.Function):
    """Makes a tensor require a gradient, which is dropped. In a list, autograd does not see it."""

    @staticmethod
    def forward(ctx: Any, _anchor: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0].detach()

    @staticmethod
    def backward(ctx: Any, _gradient: torch.Tensor) -> tuple[None, None]:
        return None, None


class RecomputationGuard:
    """Refuses activation checkpointing that `recomputing_under` cannot reach.

    A probe runs its backward inside `watching()`, which puts a hook on every module. It adds
    `exemption` to its child's patches, which takes those hooks off again. So a hook fires only if
    its module is recomputed without the child's patches, and compiled code never meets one.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self.exemption: list[Patch] = [
            (vars(module), FORWARD_PRE_HOOKS, vars(module)[FORWARD_PRE_HOOKS]) for module in modules
        ]

    def watching(self) -> AbstractContextManager[object]:
        return patched([first_pre_hook(module, _refuse_recomputation) for module in self._modules])


def _refuse_recomputation(module: nn.Module, _args: object) -> None:
    raise TrainerRankRuntimeSupportError(
        f"{type(module).__name__} runs again in backward, under activation checkpointing that "
        "cannot be given a child's attention and adapter. Use gradient_checkpointing_enable() or "
        "PyTorch's checkpoint_wrapper()."
    )
